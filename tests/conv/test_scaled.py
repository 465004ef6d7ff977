"""Convolution of 8-bit operands: its solvers, `scaled_conv`, and MIOpenDriver's lines."""

import re

import pytest
import torch
from torch.nn import functional

import tridnn
from support.compiling import compile_schedule, uses_matrix_units
from support.conformance import verify_candidates, verify_each_solver
from support.hopper import SMALL_HOPPER, emulate
from support.solving import runnable
from tridnn.core.options import Options
from tridnn.core.problem import Candidate, Problem
from tridnn.core.target import Target
from tridnn.core.tensors import rounded_to
from tridnn.formats.miopen import problems_in
from tridnn.ops.conv.solvers.igemm.fprop import ImplicitGemm
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile
from tridnn.ops.conv.solvers.sm90 import cost_model
from tridnn.planner.choice import choose
from tridnn.runtime.plan import Plan
from tridnn.tuning.verification import laid_out

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def scaled(layer, filters, *, residual=None):
    """The layer with both scales and a bias. It writes 8 bits unless it names `y`."""
    words = f"conv forward {layer} scale={filters}:fp32 bias={filters}:fp32 input_scale=1:fp32"
    words += "" if " y=" in layer else " output_scale=1:fp32"
    return Problem.parse(words + (f" residual={residual} residual_scale=1:fp32" if residual else ""))


def check(problem, candidates, device):
    assert candidates and Problem.parse(str(problem)) == problem
    verify_candidates(problem, candidates, device, 1 if device == GPU else 0)


LAYERS = [
    scaled("int8 x=2x64x5x6:last w=80x64x3x3:last padding=1 activation=relu", 80, residual="2x80x5x6:last"),
    scaled("e4m3 x=1x160x4x5:last w=64x160x1x1 activation=relu", 64, residual="1x64x4x5:last"),
    scaled("e4m3 x=2x40x9 w=24x40x3:e5m2 y=2x24x4:bf16 stride=2 activation=silu", 24, residual="2x24x4"),
    scaled("e5m2 x=1x48x3x3x4:last w=48x12x2x2x2:last groups=4 padding=0,1,1", 48),
    scaled("int8 x=1x3x12x12:last w=32x3x5x5:last y=1x32x6x6:last:fp16 stride=2 padding=2", 32),
    scaled("int8 x=1x160x4x4:misaligned w=20x80x2x2 groups=2 dilation=2 padding=1", 20),
    Problem.parse("conv forward int8 x=1x32x3x4:last w=32x48x2x2:last y=1x48x6x8:last:fp32 stride=2 transposed"),
]


@pytest.mark.interpreter
@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_the_portable_kernel_and_a_model_of_tma(problem, monkeypatch):
    check(problem, runnable(problem, "interpreter")[:1], CPU)
    emulate(monkeypatch)
    check(problem, runnable(problem, SMALL_HOPPER, solver="tma")[:1], CPU)


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", ["int8", "e4m3"])
def test_stream_k(dtype, monkeypatch):
    emulate(monkeypatch)
    monkeypatch.setattr(cost_model, "MAX_CONFIGS", None)
    problem = scaled(f"{dtype} x=1x384x8x8:last w=896x384x1x1:last", 896, residual="1x896x8x8:last")
    check(problem, [each for each in runnable(problem, SMALL_HOPPER, solver="tma") if each.config.stream_k][:1], CPU)


@pytest.mark.interpreter
def test_filters_that_are_loaded_in_pairs(monkeypatch):
    emulate(monkeypatch)
    monkeypatch.setattr(cost_model, "MAX_CONFIGS", None)
    problem = scaled("int8 x=1x128x3x4:last w=288x64x1x2:last groups=2", 288, residual="1x288x3x3:last")
    candidates = runnable(problem, SMALL_HOPPER, solver="tma")
    check(problem, [each for each in candidates if each.schedule.launches[0].arguments["job"].PAIRS.value][:2], CPU)


@pytest.mark.interpreter
def test_a_sum_past_2_24_is_exact_across_splits(monkeypatch):
    """The first splits are large and odd, and the later ones cancel them."""
    emulate(monkeypatch)
    problem = Problem.parse("conv forward int8 x=1x16384x1:last w=16x16384x1 y=1x16x1:fp32")
    x, w = torch.full((1, 16384, 1), 127, dtype=torch.int8), torch.full((16, 16384, 1), 127, dtype=torch.int8)
    w[:, 8192:], w[:, 0] = -127, 126
    split = max(runnable(problem, SMALL_HOPPER, solver="tma"), key=lambda each: each.config.splits)
    assert split.config.splits > 1
    assert Plan(problem, split, CPU).run(x, w).unique().tolist() == [-127]


@pytest.mark.interpreter
def test_a_sum_past_2_31_does_not_wrap():
    problem = Problem.parse(f"conv forward int8 x=1x{2**17}x1:last w=1x{2**17}x1 y=1x1x1:fp32")
    assert {each.solver for each in runnable(problem, "sm_90")} == {ImplicitGemm.name}
    config = IgemmTile(16, 16, 2**14)  # few steps, for the interpreter
    schedule = ImplicitGemm().schedule(problem, SMALL_HOPPER, config)
    x = torch.full((1, 2**17, 1), -128, dtype=torch.int8)
    assert Plan(problem, Candidate(ImplicitGemm.name, config, schedule), CPU).run(x, x.clone()).item() == 2**31


@pytest.mark.interpreter
def test_a_nan_stays_in_its_group(monkeypatch):
    emulate(monkeypatch)
    problem = Problem.parse("conv forward e4m3 x=1x64x4:last w=64x16x1 groups=4")
    x = laid_out(torch.ones(1, 64, 4), problem.x)
    x[0, 20, 1] = torch.nan
    y = Plan(problem, runnable(problem, SMALL_HOPPER, solver="tma")[0], CPU).run(x, torch.ones(64, 16, 1).to(E4M3))
    expected = torch.full((1, 64, 4), 16.0)
    expected[0, 16:32, 1] = torch.nan
    torch.testing.assert_close(y.float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.interpreter
@pytest.mark.parametrize("text", ["bf16 int8 x=5000", "fp32 e4m3 x=77:misaligned", "fp16 e5m2 x=64"])
def test_rounding_to_8_bits(text):
    verify_each_solver(f"quantize forward {text}", CPU)


def operands(dtype, device, samples=2):
    """x, w, their scales, and a bias."""
    x, w = (rounded_to(torch.randn(shape) * 30, dtype).to(device) for shape in ((samples, 32, 5, 4), (16, 32, 3, 3)))
    scales = torch.tensor(0.03, device=device), torch.rand(16, device=device) / 500
    return x.contiguous(memory_format=torch.channels_last), w, *scales, torch.randn(16, device=device)


def by_definition(x, w, input_scale, weight_scale, bias):
    w = w.double() * weight_scale.reshape(-1, 1, 1, 1)
    return functional.conv2d(x.double() * input_scale, w, bias.double(), padding=1)


@pytest.mark.usefixtures("fresh_start")
@pytest.mark.parametrize("kernels", [pytest.param(True, marks=pytest.mark.interpreter), False])
def test_scaled_conv_is_its_definition(kernels):
    x, w, input_scale, weight_scale, bias = given = operands(torch.int8, CPU)
    y = tridnn.scaled_conv(*given, padding=1, out_dtype=torch.float32)
    assert y.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y, by_definition(*given).float())

    one_scale, step = weight_scale[:1].reshape(1, 1), torch.tensor([0.01])
    residual = torch.randint(-128, 128, (16, 5, 4), dtype=torch.int8)
    epilogue = {"residual": residual, "residual_scale": step, "activation": "relu", "output_scale": step}
    y = tridnn.scaled_conv(x[0], w, input_scale, one_scale, bias, padding="same", out_dtype=torch.int8, **epilogue)
    expected = (by_definition(x[0], w, input_scale, one_scale, bias) / step + residual).clamp(0, 127)
    assert (y.dtype, int(y.max())) == (torch.int8, 127)
    assert (y - expected).abs().max() < 0.501

    assert tridnn.scaled_conv(x[:0], *given[1:]).shape == (0, 16, 3, 2)
    assert bool(tridnn.report().served) == kernels != bool(tridnn.report().fallbacks)


@pytest.mark.interpreter
@pytest.mark.usefixtures("fresh_start", "strictly")
def test_scaled_conv_compiles_whole_and_takes_new_scales():
    def layer(x, w, input_scale, weight_scale, bias):
        return tridnn.scaled_conv(x, w, input_scale, weight_scale, bias, out_dtype=E4M3, output_scale=input_scale)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    x, w, input_scale, *rest = operands(E4M3, CPU, samples=1)
    with tridnn.options(check_numerics=True):
        for scale in (input_scale, input_scale * 3):
            assert torch.equal(compiled(x, w, scale, *rest).float(), layer(x, w, scale, *rest).float())
    assert [row.calls for row in tridnn.report().served] == [4]


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input": torch.zeros(1, 32, 5, 4)}, "input must be int8"),
        ({"weight": torch.zeros(16, 32, 3, 3).to(E4M3)}, "w must be int8"),
        ({"input_scale": 0.5}, "input_scale must be a tensor"),
        ({"input_scale": torch.ones(2)}, r"input_scale must have shape \(1,\)"),
        ({"weight_scale": torch.ones(4, 4)}, "one value or a vector of 16"),
        ({"weight_scale": torch.ones(16).half()}, "scales must be float32"),
        ({"out_dtype": torch.int8}, "needs output_scale"),
        ({"out_dtype": torch.int32}, "y must be bf16 or"),
        ({"residual": torch.zeros(2, 16, 3, 2, dtype=torch.int8)}, "needs residual_scale"),
        ({"residual_scale": torch.ones(())}, "and no residual"),
    ],
)
def test_a_bad_call_names_its_cause(change, cause):
    given = dict(zip(("input", "weight", "input_scale", "weight_scale"), operands(torch.int8, CPU), strict=False))
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.scaled_conv(**given | change)


@pytest.mark.interpreter
@pytest.mark.usefixtures("strictly")
def test_no_other_function_turns_8_bits_on():
    x, w, *_ = operands(torch.int8, CPU)
    with pytest.raises(tridnn.TridnnError, match=r"x has dtype torch\.int8"):
        tridnn.conv2d(x, w)


def test_from_tensors_poses_the_problem_of_a_call():
    x, w, input_scale, weight_scale, _ = operands(E5M2, "meta")
    problem = tridnn.ConvProblem.from_tensors(x, w, scale=weight_scale, input_scale=input_scale)
    expected = "x=2x32x5x4:last w=16x32x3x3 y=2x16x3x2:last:bf16 scale=16:fp32 input_scale=1:fp32"
    assert str(problem) == f"conv forward e5m2 {expected}"


@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_a_gpu_without_fp8_says_so(arch):
    with pytest.raises(tridnn.TridnnError, match=f"no torch.float8_e4m3fn on {arch}"):
        choose(LAYERS[1], Target.named(arch), Options())
    assert runnable(LAYERS[0], arch)


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        ("convint8", "int8 x=2x32x8x8 w=16x32x3x3 y=2x16x6x6:fp32"),
        ("convfp8", "e4m3 x=2x32x8x8 w=16x32x3x3"),
        ("convbfp8", "e5m2 x=2x32x8x8 w=16x32x3x3"),
    ],
)
def test_driver_lines(base, expected):
    (problem,) = problems_in(f"./bin/MIOpenDriver {base} -n 2 -c 32 -H 8 -W 8 -k 16 -t 1")
    assert str(problem) == f"conv forward {expected}"


@pytest.mark.interpreter
def test_find_verifies_a_driver_line():
    (problem,) = problems_in("MIOpenDriver convfp8 -n 1 -c 32 -H 4 -W 4 -k 16 -b 1")
    findings = tridnn.find(problem)
    assert findings and all(each.time_us for each in findings if each.schedule)


@pytest.mark.offline
@pytest.mark.parametrize(
    ("dtype", "arch", "instruction"),
    [
        pytest.param("int8", "sm_90", r"wgmma\S+k32\.s32\.s8\.s8", marks=pytest.mark.smoke),
        pytest.param("e4m3", "sm_90", r"wgmma\S+k32\.f32\.e4m3\.e4m3", marks=pytest.mark.smoke),
        ("int8", "sm_80", r"mma\.sync\S+s8\.s8"),
        ("e4m3", "sm_89", r"mma\.sync\S+e4m3\.e4m3"),
        ("int8", "gfx942", r"v_mfma_i32"),
    ],
)
def test_8_bits_reach_the_matrix_units(dtype, arch, instruction):
    layer = f"{dtype} x=8x128x14x14:last w=128x128x3x3:last padding=1 activation=relu"
    assembly = compile_schedule(runnable(scaled(layer, 128, residual="8x128x14x14:last"), arch)[0].schedule, arch)
    assert uses_matrix_units(assembly) and re.search(instruction, assembly[0])


@pytest.mark.offline
def test_narrow_groups_compile_with_their_repair():
    assert len(compile_schedule(runnable(LAYERS[3], "sm_90")[0].schedule, "sm_90")) > 1


def test_a_short_sum_keeps_the_tile_that_stores_pairs():
    """A tile of 192 cannot, and took 1.7 times as long."""
    config = runnable(scaled("int8 x=128x64x56x56:last w=256x64x1x1", 256), "sm_90")[0].config
    assert (config.block_m, config.block_n) == (128, 128)


def skip_without(dtype):
    if dtype != "int8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "e4m3"])
def test_each_tile_on_the_gpu(dtype, monkeypatch):
    """Several waves of tiles, so that the pipelines wrap around. In int8 all must give the same bits."""
    skip_without(dtype)
    monkeypatch.setattr(cost_model, "MAX_CONFIGS", None)
    layer = f"{dtype} x=37x256x23x21:last w=320x256x3x3:last padding=1 activation=relu"
    problem = scaled(layer, 320, residual="37x320x23x21:last")
    unsplit = [each for each in reversed(runnable(problem)) if each.solver != "split_k"]
    tiles = {(each.solver, each.config.block_m, each.config.block_n): each for each in unsplit}
    wanted = [("tma", 128, 256), ("tma", 128, 192), ("tma", 128, 128), ("tma", 64, 128), ("implicit_gemm", 128, 128)]
    split = runnable(problem, solver="split_k")[0]
    check(problem, [*(tiles[each] for each in wanted if each in tiles), split], GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [*LAYERS[2:5], scaled("int8 x=1x1280x8x8:last w=64x1280x3x3:last", 64)], ids=str)
def test_rewritten_and_split_layers_on_the_gpu(problem):
    skip_without(problem.precision)
    check(problem, runnable(problem)[:1], GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("solver", ["tma", "implicit_gemm"])
def test_a_deep_fp8_sum_of_one_sign_keeps_its_bits(solver):
    """Left to the MMA's own accumulator, a sum of 18,432 such terms would lose several per cent."""
    skip_without("e4m3")
    problem = Problem.parse("conv forward e4m3 x=128x2048x18x18:last w=128x2048x3x3:last y=128x128x16x16:last:fp32")
    candidates = [each for each in runnable(problem, solver=solver) if getattr(each.config, "splits", 1) == 1]
    if not candidates:
        pytest.skip("needs Hopper")
    x, w = (laid_out(torch.rand(spec.shape, device=GPU) + 0.5, spec) for spec in problem.inputs.values())
    y = Plan(problem, candidates[0], GPU).run(x, w)[:2]
    error = (y / functional.conv2d(x[:2].double(), w.double()) - 1).abs().max()
    assert error < 2**-8, float(error)


@pytest.mark.gpu
@pytest.mark.usefixtures("strictly")
def test_a_captured_call_reads_new_scales():
    given = operands(torch.int8, GPU)
    tridnn.scaled_conv(*given, padding=1, out_dtype=torch.float32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = tridnn.scaled_conv(*given, padding=1, out_dtype=torch.float32)
    given[2].mul_(2)
    graph.replay()
    torch.testing.assert_close(y, by_definition(*given).float())
