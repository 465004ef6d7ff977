"""What `explain` shows with no GPU: that every problem has a solver, within any workspace and any target's grids."""

import math

import pytest
import torch

import tridnn
from support.conv_cases import CASES, DIRECTIONS, problem_of
from support.random_layers import random_problem
from support.solving import runnable, solver_names
from tridnn.core.target import TARGETS
from tridnn.runtime.signature import Signature, leaves

RESNET_LAYER = "bf16 x=128x256x14x14:last w=256x256x3x3:last padding=1"
HUGE_LAYERS = [
    "bf16 x=65536x64x256x256:last w=64x64x3x3:last padding=1",
    "fp32 x=1x2x4294967297 w=3x2x5 stride=2",
    "fp16 x=8589934592x1x1 w=1x1x1",
    "bf16 x=3x4294967296x2 w=4294967296x1x2 groups=4294967296",
    "bf16 x=70000x1120000x2x2:last w=1120000x16x1x1:last groups=70000",
    "tf32 x=1x16x2048x2048x2048 w=16x16x3x3x3 stride=2 padding=1",
    "fp64 x=2x262144x1 w=262144x262144x1",
    "fp16 x=4x64x32768x32768:last w=64x3x4x4:last stride=4 transposed",
    "bf16 x=1x1x70000x70000 w=1x1x66000x66000",
]


@pytest.mark.parametrize("arch", TARGETS)
def test_every_problem_has_a_solver_that_needs_no_workspace(arch):
    for problem in map(random_problem, range(40)):
        found = runnable(problem, arch, workspace_limit=0)
        assert found and not any(candidate.workspace_bytes for candidate in found), problem


def test_a_workspace_limit_refuses_exactly_what_exceeds_it():
    problem = problem_of(RESNET_LAYER, "backward_weights")
    free = runnable(problem, "sm_90")
    needed = free[0].workspace_bytes
    assert needed > 0 and runnable(problem, "sm_90", workspace_limit=needed)[0].config == free[0].config
    with tridnn.options(workspace_limit=needed - 1):
        limited = [candidate for candidate in tridnn.explain(problem, "sm_90") if candidate.config]
    assert len(limited) == len(free)
    for candidate in limited:
        reason = f"it needs {candidate.workspace_bytes} bytes of workspace, and the limit is {needed - 1}"
        assert candidate.refusal == (reason if candidate.workspace_bytes >= needed else None)


@pytest.mark.parametrize("arch", TARGETS)
def test_every_target_has_both_kinds_of_split_weight_gradient(arch):
    problem = problem_of(RESNET_LAYER, "backward_weights")
    two_pass, atomic = (runnable(problem, arch, solver=name) for name in ("split_k", "atomic"))
    assert any(each.workspace_bytes and each.deterministic for each in two_pass)
    assert any(not each.deterministic for each in atomic)


@pytest.mark.parametrize("direction", DIRECTIONS[:3])
@pytest.mark.parametrize("stride", [1, 2])
def test_hopper_alone_has_tma_in_every_direction(direction, stride):
    problem = problem_of(f"{RESNET_LAYER} stride={stride}", direction)
    assert "tma" in solver_names(problem, "sm_90")
    (refused,) = (each for each in tridnn.explain(problem, "gfx942") if each.solver == "tma")
    assert "Hopper" in refused.refusal


def test_a_forced_solver_that_cannot_serve_is_an_error_with_its_reason(device):
    problem = problem_of("fp64 x=1x8x8 w=8x8x3", "forward")
    with pytest.raises(tridnn.TridnnError, match=r"tma: .*(Hopper|WGMMA)"), tridnn.options(solver="tma"):
        tridnn.plan(problem, device)


def fits(launch, target):
    """The limits, stated apart from the code that enforces them."""
    x, *others = launch.grid
    if target.is_amd:
        per_dimension = max(x * launch.warps * target.warp_size, *others, 0) < 2**32
    else:
        per_dimension = x < 2**31 and all(size <= 65_535 for size in others)
    return per_dimension and 0 < math.prod(launch.grid) < 2**31


@pytest.mark.parametrize("arch", TARGETS)
def test_no_huge_problem_meets_a_launch_limit(arch):
    for problem in (problem_of(layer, direction) for layer in HUGE_LAYERS for direction in DIRECTIONS):
        scheduled = [candidate for candidate in tridnn.explain(problem, arch) if candidate.schedule]
        assert scheduled, problem
        for candidate in scheduled:
            assert candidate.refusal is None, (problem, candidate)
            assert all(fits(launch, TARGETS[arch]) for launch in candidate.schedule.launches), (problem, candidate)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize("mode", ["deterministic", "batch_invariant"])
def test_huge_problems_have_a_solver_in_the_deterministic_modes_too(mode, arch):
    for problem in (problem_of(layer, direction) for layer in HUGE_LAYERS for direction in DIRECTIONS):
        assert runnable(problem, arch, **{mode: True}), problem


def has_wide_integers(candidate):
    signatures = map(Signature.of, candidate.schedule.launches)
    return any(kind == "i64" for signature in signatures for _, kind in leaves(signature.types))


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_offsets_have_64_bits_only_where_they_are_needed(arch):
    just_fits, too_large = (f"bf16 x={batch}x64x128x128:last w=64x64x3x3:last padding=1" for batch in (2046, 2049))
    # The limit leaves out split-K partials that are past 2^31 elements themselves.
    for problem in (problem_of(*case) for case in [*CASES, *((just_fits, each) for each in DIRECTIONS)]):
        assert not any(map(has_wide_integers, runnable(problem, arch, workspace_limit=2**32))), problem
    for direction in DIRECTIONS[:3]:
        assert all(map(has_wide_integers, runnable(problem_of(too_large, direction), arch, solver="implicit_gemm")))


def test_stream_k_is_not_offered_where_its_steps_would_overflow():
    problem = problem_of("bf16 x=1x32x495x495:last w=128x32x300x300:last", "forward")
    assert not any(each.config.stream_k for each in runnable(problem, "sm_90", solver="tma"))


def test_explaining_allocates_and_compiles_nothing(monkeypatch):
    monkeypatch.delattr("triton.compile")
    x, w = torch.empty(2**16, 64, 256, 256, device="meta"), torch.empty(64, 64, 3, 3, device="meta")  # a terabyte
    first, *_, last = tridnn.explain(tridnn.ConvProblem.from_tensors(x, w, "backward_weights"), "sm_80")
    assert first.refusal is None and first.config and first.workspace_bytes >= 0 and first.deterministic
    assert last.refusal


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    "layer", ["x=1x8x4x4 w=8x8x1x1", "x=1x8x4x4 w=8x1x3x3 groups=8", "x=1x8x4x4:last w=8x1x3x3 groups=8"]
)
def test_a_stride_past_the_image_adds_no_work(layer, arch):
    for direction in DIRECTIONS:
        for candidate in runnable(problem_of(f"bf16 {layer} stride=1000000", direction), arch):
            assert sum(math.prod(launch.grid) for launch in candidate.schedule.launches) < 1000, candidate
