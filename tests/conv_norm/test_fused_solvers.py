"""A convolution with its norm: the epilogue on each tile, and the parts in turn, against float64."""

import pytest
import torch

import tridnn
from support.compiling import compile_schedule
from support.conformance import run_candidate, sample_inputs, verify_each_solver
from support.hopper import SMALL_HOPPER, emulate
from support.solving import runnable
from tridnn.core import registry
from tridnn.core.problem import Candidate, Problem
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig
from tridnn.ops.conv_norm.solvers.tma_epilogue import TmaEpilogue
from tridnn.runtime.plan import Plan
from tridnn.tuning.verification import Verifier


def fused(direction, conv, image, norm):
    """`IMAGE` in either part stands for a tensor like the one between them."""
    dtype, channels = conv.split()[0], image.split("x")[1]
    kind, _, settings = norm.partition(" ")
    norm = f"{dtype.replace('tf', 'fp')} {kind} x=IMAGE weight={channels}:fp32 bias={channels}:fp32 {settings}"
    text = f"conv_norm {direction} {conv} norm {direction.removesuffix('_data')} {norm}"
    return Problem.parse(text.replace("IMAGE", f"{image}:last"))


MASKED = "activation=relu masked=yes"
RUNNING = "running_mean=144:fp32 running_var=144:fp32"
FORWARD = [
    (
        "bf16 x=3x64x13x11:last w=144x64x1x1",
        "3x144x13x11",
        f"batch {RUNNING} residual=IMAGE {MASKED}",
    ),
    ("fp16 x=3x32x19x13:last w=72x32x3x3:last stride=2 padding=1 bias=72", "3x72x10x7", "batch activation=hardswish"),
    ("bf16 x=2x64x15x16:last w=96x64x1x1 residual=IMAGE", "2x96x15x16", "group groups=8 activation=silu"),
    ("tf32 x=2x32x3x5x9:last w=64x32x1x1x3:last padding=0,0,1", "2x64x3x5x9", "group groups=64"),
    ("bf16 x=2x128x9x9:last w=128x64x1x1 groups=2 residual=2x128x9x9:24000,1,2600,128", "2x128x9x9", "batch"),
]
BACKWARD = [
    ("bf16 x=3x144x13x11:last w=64x144x1x1 residual=IMAGE", "3x144x13x11", f"batch {MASKED}"),
    ("fp16 x=3x80x11x7:last w=32x80x3x3:last stride=2 padding=1", "3x80x11x7", "batch activation=relu,upper:6"),
    ("bf16 x=2x64x9x9:last w=32x64x3x3:last padding=1", "2x64x9x9", "batch activation=leaky_relu masked=yes"),
    ("bf16 x=2x96x15x16:last w=64x96x1x1", "2x96x15x16", "group groups=8 activation=silu"),
    ("tf32 x=2x72x150:last w=32x72x3 padding=1 residual=IMAGE", "2x72x150", "batch parameter_gradients=no"),
]
PROBLEMS = [*(fused("forward", *each) for each in FORWARD), *(fused("backward_data", *each) for each in BACKWARD)]
TILES = [FpropConfig(*tile) for tile in ((128, 128), (64, 64), (64, 256), (64, 128), (128, 192), (128, 256))]


def in_the_epilogue(problem, config):
    return Candidate(TmaEpilogue.name, config, TmaEpilogue().schedule(problem, SMALL_HOPPER, config))


def fitting_tiles(problem):
    filters = problem.conv.result.shape[1] // problem.conv.geometry.groups
    fit = [each for each in TILES if each.block_m * each.block_n * problem.conv.dtype.itemsize <= 2**16]
    return [each for each in fit if each.block_m == 64 or filters > 64]


@pytest.fixture
def hopper(device, monkeypatch):
    if device.type == "cpu":
        emulate(monkeypatch)
    elif torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("needs Hopper")
    return device


@pytest.mark.parametrize("problem", PROBLEMS, ids=range(len(PROBLEMS)))
def test_the_epilogue(problem, hopper):
    assert Problem.parse(str(problem)) == problem
    verifier = Verifier(problem, hopper, None if hopper.type == "cuda" else 0)
    for config in fitting_tiles(problem)[:: 1 if hopper.type == "cuda" else 4]:
        verifier.check(Plan(problem, in_the_epilogue(problem, config), hopper))


@pytest.mark.parametrize("problem", [PROBLEMS[0], PROBLEMS[5], PROBLEMS[9]], ids=range(3))
def test_each_solver(problem, device):
    verify_each_solver(str(problem), device)


@pytest.mark.parametrize("statistics", ["batch", "group groups=4"])
def test_a_mean_far_from_zero_costs_no_digits(statistics, hopper):
    problem = fused("forward", "fp16 x=2x64x16x24:last w=64x64x1x1 bias=64", "2x64x16x24", statistics)
    inputs = sample_inputs(problem, hopper)
    inputs["conv_bias"].fill_(1500)
    inputs["conv_x"].sign_().mul_(torch.rand_like(inputs["conv_x"]) < 0.05)
    expected = dict(zip(problem.outputs, registry.reference(problem, list(inputs.values())), strict=True))
    found = run_candidate(problem, in_the_epilogue(problem, FpropConfig(64, 128)), inputs, hopper)
    assert (expected["mean"] * expected["invstd"]).min() > 300
    for name, tolerance in (("mean", 2e-7), ("invstd", 2e-5)):
        torch.testing.assert_close(found[name].double(), expected[name], rtol=tolerance, atol=0)


@pytest.mark.parametrize("problem", [PROBLEMS[2], PROBLEMS[8]], ids=["forward", "backward"])
def test_a_nan_stays_in_its_sample(problem, hopper):
    inputs = sample_inputs(problem, hopper)
    next(iter(inputs.values()))[1, 0, 0, 0] = torch.nan
    found = next(iter(run_candidate(problem, in_the_epilogue(problem, TILES[0]), inputs, hopper).values()))
    assert found[0].isfinite().all() and found[1].isnan().all()


LARGE = fused(
    "backward_data",
    "bf16 x=64x256x28x28:last w=64x256x1x1 residual=IMAGE",
    "64x256x28x28",
    f"batch {MASKED}",
)


def test_the_heuristic_and_the_options_choose_between_the_epilogue_and_the_parts():
    assert runnable(LARGE, "sm_90")[0].solver == "tma_epilogue"
    assert {each.solver for each in runnable(LARGE, "sm_90", deterministic=True)} == {"tma_epilogue"}
    assert [each.solver for each in runnable(LARGE, "sm_80")] == ["unfused"]
    assert [each.solver for each in runnable(LARGE, "sm_90", batch_invariant=True)] == ["unfused"]
    (forced,) = runnable(LARGE, "sm_90", solver="implicit_gemm")
    assert forced.config.choices[0][0] == "implicit_gemm"
    split = fused("forward", "bf16 x=2x1280x8x8:last w=1280x1280x3x3:last padding=1", "2x1280x8x8", "batch")
    assert "split-K" in tridnn.explain(split, "sm_90")[-1].refusal


def test_gaps_and_alignment_do_not_change_the_deterministic_order():
    text = str(LARGE).replace("residual=64x256x28x28:last", "residual=64x256x28x28:400000,1,8000,260:misaligned")
    orders = [runnable(each, "sm_90", deterministic=True)[0].schedule.order for each in (LARGE, Problem.parse(text))]
    assert orders[0] == orders[1]


@pytest.mark.offline
@pytest.mark.smoke
@pytest.mark.parametrize("problem", [PROBLEMS[0], PROBLEMS[5]], ids=["forward", "backward"])
def test_the_epilogue_compiles(problem):
    assert "wgmma" in "".join(compile_schedule(in_the_epilogue(problem, FpropConfig(64, 128)).schedule, "sm_90"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        LARGE,
        fused("forward", "bf16 x=128x64x56x56:last w=64x64x1x1", "128x64x56x56", "batch activation=relu"),
        fused("forward", "bf16 x=2x128x96x96:last w=128x128x3x3:last padding=1", "2x128x96x96", "group groups=32"),
        fused(
            "backward_data",
            "bf16 x=64x256x14x14:last w=256x256x3x3:last padding=1",
            "64x256x14x14",
            "batch activation=relu",
        ),
    ],
    ids=range(4),
)
def test_large_layers(problem):
    verify_each_solver(str(problem), torch.device("cuda", 0))
