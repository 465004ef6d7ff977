"""What tolerances on ordinary data let through: a bias in TF32, and a non-finite value that reaches too far."""

import math

import pytest
import torch

from support.conv_cases import DIRECTIONS, problem_of
from support.hopper import SMALL_HOPPER, emulate
from support.solving import real_inputs, run_poisoned, runnable
from tridnn.ops.conv.reference import reference
from tridnn.ops.conv.solvers.igemm import widened
from tridnn.runtime.plan import Plan
from tridnn.tuning.verification import laid_out

FORWARD, DGRAD, WGRAD = DIRECTIONS[:3]

# Each layer makes some solver multiply by structural zeros, in the directions beside it.
LEAKY = {
    "merged groups": (
        "fp16 x=2x8x3x3:last w=8x2x2x2:last groups=4 bias=8 activation=relu",
        FORWARD,
        DGRAD,
    ),
    "merged pairs": ("bf16 x=2x16x3x3 w=16x8x1x1 groups=2", FORWARD, DGRAD, WGRAD),
    "merged tf32": ("tf32 x=2x16x5 w=16x4x3 groups=4", FORWARD, DGRAD, WGRAD),
    "ragged groups": ("bf16 x=1x80x3x3:last w=80x40x2x2:last groups=2", FORWARD, DGRAD),
    "folded taps": ("bf16 x=2x3x7x11:last w=24x3x3x3:last stride=2 padding=1", FORWARD, DGRAD, WGRAD),
    "folded and dense": ("fp16 x=1x8x3x9:last w=24x8x1x3:last", FORWARD, WGRAD),
    "blocked positions": ("bf16 x=1x24x3x6:last w=40x24x3x3:last padding=1", FORWARD, DGRAD, WGRAD),
    "phases": ("fp16 x=1x24x7x7 w=24x24x3x3 stride=2", DGRAD, WGRAD),
    "transposed": ("bf16 x=1x24x3x5:last w=24x4x3x3:last stride=2 transposed", FORWARD, DGRAD, WGRAD),
    "overhanging boxes": ("bf16 x=1x64x7x7:last w=64x64x3x3:last padding=1", WGRAD),
    "swapped operands": ("bf16 x=1x32x8x8:last w=3x32x3x3:last padding=1", WGRAD),
    "bands": ("tf32 x=3x4x13 w=4x4x3 padding=1", WGRAD),
    "pixels as channels": ("tf32 x=3x64x12:768,1,64 w=64x32x1 groups=2", WGRAD),
    "depthwise strips": ("fp16 x=1x4x3x9:last w=4x1x3x3 padding=1 groups=4", FORWARD, DGRAD, WGRAD),
    "depthwise rows": ("fp32 x=2x2x2x13 w=2x1x1x5 stride=1,2 groups=2", FORWARD, DGRAD, WGRAD),
    "depthwise sequence": ("fp16 x=1x2x14 w=2x1x3 groups=2", WGRAD),
}


def each_kernel(problem, device, monkeypatch):
    """A plan for each solver, and for each way that it rewrites the problem. The CPU runs a model of Hopper."""
    if device.type == "cpu":
        emulate(monkeypatch)
    candidates = runnable(problem, SMALL_HOPPER if device.type == "cpu" else None)
    if device.type == "cpu":  # the portable kernels are slow there, and serve as the repair of the others
        candidates = [each for each in candidates if each.solver == candidates[0].solver]

    def kind(candidate):
        return candidate.solver, getattr(candidate.config, "block_m", None), getattr(candidate.config, "splits", 1) > 1

    firsts = {kind(each): each for each in reversed(candidates)}.values()
    return [Plan(problem, each, device) for each in candidates if any(each is first for first in firsts)]


def planted(tensor, value):
    """A copy with `value` at the first position of the first channel, and at the last of the last."""
    tensor = tensor.clone()
    tensor[(0,) * tensor.dim()] = tensor[(-1,) * tensor.dim()] = value
    return tensor


def meets_padding(problem, expected):
    """Where a non-finite weight of a data gradient may meet the zeros around dy: its channel, in its stride phase."""
    reached, strides = ~expected.isfinite(), problem.geometry.stride
    for dim, stride in enumerate(strides, start=2):
        for phase in range(stride):
            positions = reached.transpose(dim, 0)[phase::stride]
            positions |= positions.any(0)
    return reached & expected.isfinite()


@pytest.mark.parametrize(("layer", "direction"), [(name, each) for name, (_, *all_) in LEAKY.items() for each in all_])
def test_a_non_finite_value_reaches_only_the_sums_that_it_is_a_term_of(layer, direction, device, monkeypatch):
    problem = problem_of(LEAKY[layer][0], direction)
    assert_no_leak(problem, each_kernel(problem, device, monkeypatch), device)


@pytest.mark.parametrize(
    ("layer", "direction"),
    [("merged groups", FORWARD), ("merged groups", DGRAD), ("folded taps", DGRAD), ("swapped operands", WGRAD)],
)
def test_nor_does_it_reach_further_in_a_widened_layer(layer, direction, device, monkeypatch):
    monkeypatch.setattr(widened, "_SMALL_SAMPLE", 0)
    problem = problem_of(LEAKY[layer][0], direction)
    assert_no_leak(problem, [Plan(problem, runnable(problem, solver="widened")[0], device)], device)


def assert_no_leak(problem, plans, device):
    direction = problem.direction
    clean = real_inputs(problem, device)
    is_scatter = direction != WGRAD and problem.geometry.transposed == (direction == FORWARD)
    for plan in plans:
        for place, value in ((0, -math.inf), (1, math.inf), *[(0, math.nan), (1, math.nan)] * (device.type == "cuda")):
            inputs = list(clean)
            inputs[place] = laid_out(planted(clean[place], value), list(problem.inputs.values())[place])
            (expected,), found = reference(problem, inputs), run_poisoned(plan, inputs).double()
            if is_scatter and place == 1:
                found = torch.where(meets_padding(problem, expected), expected, found)
            elif place == (1 if direction != WGRAD else 1 - problem.geometry.transposed):
                found = torch.where(expected.isnan(), expected, found)  # times the padding, which a solver may skip
            label = f"{plan.candidate.solver}, with {value} in input {place}"
            torch.testing.assert_close(
                found, expected, rtol=0.01, atol=0.03, equal_nan=True, msg=f"{label}: {{}}".format
            )


@pytest.mark.parametrize("direction", [FORWARD, DGRAD])
def test_a_repair_leaves_the_bits_of_other_samples(direction, device, monkeypatch):
    problem = problem_of(LEAKY["merged groups"][0], direction)
    source, *others = real_inputs(problem, device)
    spoilt = source.clone()
    spoilt[1] = math.nan
    plan = each_kernel(problem, device, monkeypatch)[0]
    clean, found = (run_poisoned(plan, [each, *others]) for each in (source, spoilt))
    assert torch.equal(found[0], clean[0]) and found[1].isnan().all()


@pytest.mark.parametrize("layer", ["merged groups", "ragged groups", "folded taps"])
def test_finite_data_raises_no_flag(layer, device, monkeypatch):
    """A false flag would cost only time, so no other test would see it. The workspace starts as NaNs."""
    problem = problem_of(LEAKY[layer][0], FORWARD)
    plan = each_kernel(problem, device, monkeypatch)[0]
    if plan.candidate.solver != "tma":
        pytest.skip("needs Hopper")
    workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8, device=device)
    plan.run(*real_inputs(problem, device), workspace=workspace)
    ((flags, offset),) = (each for each in plan.candidate.schedule.scratch_offsets() if each[0].buffer == "nan_flags")
    assert not workspace[offset : offset + flags.nbytes].any()


@pytest.mark.gpu
@pytest.mark.parametrize("direction", [FORWARD, DGRAD, WGRAD])
def test_a_captured_graph_repairs_what_each_replay_needs(direction):
    problem, device = problem_of("fp16 x=9x64x33x31:last w=64x4x3x3:last padding=1 groups=16", direction), "cuda"
    inputs, graph = real_inputs(problem, device), torch.cuda.CUDAGraph()
    plan = Plan(problem, runnable(problem)[0], torch.device(device, 0))
    clean = plan.run(*inputs)
    with torch.cuda.graph(graph):
        found = plan.run(*inputs)
    for value in (math.inf, inputs[0][-1, -1, -1, -1].item()):
        inputs[0][-1, -1, -1, -1] = value
        graph.replay()
        assert torch.equal(found.isfinite(), reference(problem, inputs)[0].isfinite())
    assert torch.equal(found, clean)


TF32_LAYERS = [
    "tf32 x=4x64x16x16 w=64x8x3x3 groups=8",
    "tf32 x=4x64x16x16:last w=64x64x3x3:last padding=1 stride=2",
    "tf32 x=4x128x16x16 w=128x128x1x1",
    "tf32 x=8x48x12x12:last w=80x48x1x1:last",
    "tf32 x=4x3x32x32 w=64x3x7x7 stride=2 padding=3",
]


def assert_unbiased(problem, plans, device):
    """Truncation makes sums of one sign too small by 7e-4. Rounding errors cancel, except for those of few weights."""
    inputs = [laid_out(torch.rand(spec.shape, device=device) + 1, spec) for spec in problem.inputs.values()]
    (expected,) = reference(problem, inputs)
    for plan in plans:
        bias = ((plan.run(*inputs) - expected).sum() / expected.sum()).item()
        assert abs(bias) < 2e-5, plan.candidate


@pytest.mark.gpu
@pytest.mark.parametrize("direction", [FORWARD, DGRAD, WGRAD])
@pytest.mark.parametrize("layer", TF32_LAYERS)
def test_tf32_is_unbiased_on_data_of_one_sign(layer, direction, monkeypatch):
    problem, device = problem_of(layer, direction), torch.device("cuda", 0)
    assert_unbiased(problem, each_kernel(problem, device, monkeypatch), device)


@pytest.mark.interpreter
@pytest.mark.parametrize("direction", [FORWARD, DGRAD, WGRAD])
@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_the_portable_kernels_round_their_tf32_operands(arch, direction):
    """The interpreter multiplies in fp32, so only the kernel's own rounding can turn these values into 1 and 2."""
    problem = problem_of("tf32 x=1x4x5 w=4x4x2", direction)
    first, second = (torch.ones(spec.shape) for spec in problem.inputs.values())
    (expected,) = reference(problem, [first, 2 * second])
    for candidate in {each.solver: each for each in runnable(problem, arch)}.values():
        found = Plan(problem, candidate, torch.device("cpu")).run(first + 2**-12, 2 * second - 2**-12)
        assert torch.equal(found.double(), expected), candidate
