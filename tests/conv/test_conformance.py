"""Every solver on every case: inside redzones, on poisoned memory, exactly on integers and closely on real data."""

import math

import pytest
import torch

from support.compiling import ARCHITECTURES, compile_schedule, uses_matrix_units
from support.conformance import verify_candidates
from support.conv_cases import CASES, DIRECTIONS, problem_of
from support.hopper import SMALL_HOPPER, emulate
from support.solving import runnable
from tridnn.ops.conv.solvers.igemm import widened
from tridnn.ops.conv.solvers.sm90 import cost_model, fprop_configs

CPU = torch.device("cpu")


def some_of_each_solver(candidates, *places):
    by_solver = {}
    for candidate in candidates:
        by_solver.setdefault(candidate.solver, []).append(candidate)
    return [each[place] for each in by_solver.values() for place in {place % len(each) for place in places}]


def first_of_each_kernel(problem, target):
    """The wgrad of `implicit_gemm` is that of `split_k` at one split, so it is left out where that comes first."""
    firsts = {candidate.solver: candidate for candidate in some_of_each_solver(runnable(problem, target), 0)}
    if "split_k" in firsts and firsts["split_k"].config.splits == 1:
        del firsts["implicit_gemm"]
    return list(firsts.values())


@pytest.mark.interpreter
@pytest.mark.parametrize(("layer", "direction"), CASES)
def test_portable_solvers_in_the_interpreter(layer, direction):
    problem = problem_of(layer, direction)
    candidates = first_of_each_kernel(problem, "interpreter")
    # The interpreter takes seconds over the many programs of narrow groups and of large images.
    if problem.geometry.groups > 3 or math.prod(problem.x.shape[2:]) > 1000:
        candidates = candidates[:1]
    verify_candidates(problem, candidates, CPU, repeats=0)


WIDENED = [
    *(
        (layer, direction)
        for layer in ("stem", "narrow groups", "ragged groups", "fp64")
        for direction in DIRECTIONS[:3]
    ),
    *(("patches", direction) for direction in DIRECTIONS[:3]),
    ("thin output in blocks", "forward"),
    ("thin output", "backward_weights"),
    ("transposed", "forward"),
    ("transposed", "backward_data"),
    ("tf32 thin", "backward_weights"),
]


@pytest.mark.parametrize(("layer", "direction"), WIDENED)
def test_the_portable_kernels_on_widened_layers(layer, direction, device, monkeypatch):
    monkeypatch.setattr(widened, "_SMALL_SAMPLE", 0)
    problem = problem_of(layer, direction)
    verify_candidates(problem, runnable(problem, solver="widened")[:1], device, repeats=0)


def served_by_tma(layer, direction):
    return any(candidate.solver.startswith("tma") for candidate in runnable(problem_of(layer, direction), "sm_90"))


@pytest.mark.interpreter
@pytest.mark.parametrize(("layer", "direction"), [case for case in CASES if served_by_tma(*case)])
def test_tma_solvers_over_a_model_of_tma(layer, direction, monkeypatch):
    emulate(monkeypatch)
    problem = problem_of(layer, direction)
    candidates = [candidate for candidate in runnable(problem, SMALL_HOPPER) if candidate.solver.startswith("tma")]
    by_split = {(each.solver, getattr(each.config, "splits", 1) > 1): each for each in reversed(candidates)}
    verify_candidates(problem, by_split.values(), CPU, repeats=0)


def streams(config):
    return config.stream_k


def has_halo(config):
    return config.halo


def streams_with_halo(config):
    return config.stream_k and config.halo


def is_192_wide(config):
    return config.block_n == 192


def is_64_by_128(config):
    return (config.block_m, config.block_n) == (64, 128)


def has_blocks(config):
    """Under 65 filters, a tile of 128 takes a block of positions for one."""
    return config.block_m == 128


# What only large problems choose: a layer and a direction, and the configs to run.
RARE_CONFIGS = [
    ("bf16 x=1x192x8x8:last w=896x192x1x1:last bias=896 residual=1x896x8x8:last", "forward", streams),
    ("bf16 x=1x128x9x5 w=896x128x2x1 bias=896", "forward", streams),
    ("bf16 x=128x64x2x4:last w=128x64x3x3:last padding=1", "forward", streams),
    ("bf16 x=32x128x7x8:last w=128x128x1x1:last stride=2", "backward_data", streams),
    ("bf16 x=3x128x7x9:last w=128x128x3x3:last padding=1 bias=128 residual=3x128x7x9:last", "forward", has_halo),
    ("fp16 x=2x72x9x8 w=128x72x5x2 padding=2,0", "backward_data", has_halo),
    ("tf32 x=2x40x3x9:last w=72x40x1x4:last padding=0,3 dilation=1,2", "forward", has_halo),
    ("bf16 x=1x32x5x3x4:last w=128x32x3x2x1:last padding=1 stride=1,2,1", "forward", has_halo),
    ("bf16 x=1x32x66x64:last w=32x32x3x3:last padding=1", "forward", has_halo),
    ("bf16 x=7x128x16x8:last w=128x128x3x2:last padding=1,0", "backward_data", streams_with_halo),
    ("bf16 x=4x256x4x14:last w=64x256x1x7:last", "backward_weights", streams),
    ("fp16 x=4x256x4x14 w=56x256x1x7", "backward_weights", streams),
    ("bf16 x=3x64x9x13:last w=136x64x1x1:last bias=136 residual=3x136x9x13:last", "forward", is_192_wide),
    ("fp16 x=5x32x15x16:last w=128x32x2x3:last stride=2 padding=1", "forward", is_192_wide),
    ("bf16 x=1x128x23x32 w=32x128x3x1 stride=2,1", "backward_data", is_192_wide),
    ("bf16 x=2x128x5x6:last w=128x128x1x3:last padding=0,1", "backward_weights", is_192_wide),
    ("bf16 x=2x384x3x5:last w=128x384x1x1:last", "backward_weights", is_64_by_128),  # 2 by 3 tiles
    ("bf16 x=2x256x3x5:last w=192x256x1x1:last", "backward_weights", is_64_by_128),  # 3 by 2, in the other order
    ("bf16 x=1x64x5x7:last w=64x64x3x3:last padding=1 bias=64", "forward", has_blocks),
    ("bf16 x=1x128x4x6:last w=128x32x3x3:last padding=1 groups=4 bias=128", "forward", has_blocks),
    ("fp16 x=1x64x7x8 w=40x64x3x3 padding=1", "backward_data", has_blocks),
    ("bf16 x=2x64x5x6:last w=64x64x3x3:last padding=1", "backward_weights", has_blocks),
    ("fp16 x=2x40x4x8 w=20x40x2x3 padding=1 stride=1,2", "backward_weights", lambda config: config.block_m == 64),
]


@pytest.mark.parametrize(("layer", "direction", "is_wanted"), RARE_CONFIGS)
def test_the_configs_of_large_problems(layer, direction, is_wanted, device, monkeypatch):
    if device == CPU:
        emulate(monkeypatch)
    elif torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(cost_model, "MAX_CONFIGS", None)
    problem = problem_of(layer, direction)
    wanted = [each for each in runnable(problem, SMALL_HOPPER) if each.solver == "tma" and is_wanted(each.config)]
    assert wanted
    verify_candidates(problem, wanted[:1], device, repeats=0)


@pytest.mark.interpreter
def test_a_sum_that_must_be_split_can_have_a_halo(monkeypatch):
    emulate(monkeypatch)
    monkeypatch.setattr(cost_model, "MAX_CONFIGS", None)
    monkeypatch.setattr(fprop_configs, "LONGEST_RUN", 512)
    problem = problem_of("bf16 x=2x128x7x5:last w=64x128x3x2:last padding=1 bias=64", "forward")
    wanted = [each for each in runnable(problem, SMALL_HOPPER) if each.solver == "tma" and each.config.halo]
    assert wanted[0].config.splits == 2
    verify_candidates(problem, wanted[:1], CPU, repeats=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("layer", "direction"), CASES)
def test_every_solver_on_the_gpu(layer, direction):
    problem = problem_of(layer, direction)
    verify_candidates(problem, some_of_each_solver(runnable(problem), 0, -1), torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "layer",
    [
        "bf16 x=37x192x23x21:last w=320x192x3x3:last padding=1",
        "bf16 x=1x512x7x7:last w=192x512x3x3:last padding=1 bias=192 activation=relu",
        "bf16 x=9x48x30x30:last w=48x1x3x3 padding=1 groups=48",
    ],
)
def test_every_config_on_the_gpu(layer, direction):
    """Large enough for several waves of tiles, so that the pipelines of the persistent kernels wrap around."""
    problem = problem_of(layer, direction)
    verify_candidates(problem, runnable(problem), torch.device("cuda", 0))


def compile_each_solver(problem, arch):
    for candidate in first_of_each_kernel(problem, arch):
        yield candidate.solver, compile_schedule(candidate.schedule, arch)


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param(a, marks=[pytest.mark.smoke] * (a == "sm_90")) for a in ARCHITECTURES])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_solver_compiles_and_uses_the_matrix_units(direction, arch):
    dense = problem_of("bf16 x=32x128x28x28:last w=128x128x3x3:last padding=1 bias=128 activation=relu", direction)
    for solver, assembly in compile_each_solver(dense, arch):
        assert uses_matrix_units(assembly) or direction == "backward_bias", solver
    depthwise = problem_of("fp16 x=32x96x28x28:last w=96x1x3x3 padding=1 stride=2 groups=96", direction)
    assert compile_schedule(runnable(depthwise, arch)[0].schedule, arch)


@pytest.mark.offline
@pytest.mark.smoke
def test_a_halo_compiles_with_stream_k():
    first = runnable(problem_of("bf16 x=8x1280x16x16:last w=1280x1280x3x3:last padding=1", "forward"), "sm_90")[0]
    assert streams_with_halo(first.config)
    assert uses_matrix_units(compile_schedule(first.schedule, "sm_90"))


@pytest.mark.offline
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("layer", ["tf32", "fp32", "fp64"])
def test_wider_types_compile(layer, arch):
    for direction in ("forward", "backward_weights"):
        assert compile_schedule(runnable(problem_of(layer, direction), arch)[0].schedule, arch)


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.smoke), "gfx942"])
@pytest.mark.parametrize("direction", DIRECTIONS[:3])
def test_a_widened_layer_compiles_with_its_repair(direction, arch):
    first = runnable(problem_of("fp16 x=2x64x64x64:last w=3x64x3x3:last padding=1", direction), arch)[0]
    assert first.solver == "widened" or direction == "backward_data"
    assert uses_matrix_units(compile_schedule(first.schedule, arch))


@pytest.mark.offline
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("layer", "block_n"), [("bf16 x=128x2048x7x7:last w=512x2048x1x1", 192), ("tf32 x=32x512x1000 w=1024x512x1", 128)]
)
def test_two_accumulators_and_swapped_operands_compile(layer, block_n):
    first = runnable(problem_of(layer, "forward"), "sm_90", records=False)[0]
    assert first.config.block_n == block_n and uses_matrix_units(compile_schedule(first.schedule, "sm_90"))
