"""Local response norm: the solver against float64, and the function against PyTorch's."""

from math import nan
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import tridnn
from support.conformance import check_non_finite_values_stay_put, compile_each_solver, sample_inputs, verify_each_solver
from support.parity import assert_matches, channels_last
from tridnn.core import registry
from tridnn.core.problem import Problem
from tridnn.formats.miopen import problems_in

pytestmark = pytest.mark.usefixtures("fresh_start")

LAYERS = [
    "bf16 cross_channel x=2x9x7x9:last result=2x9x7x9:fp32 size=5",
    "fp64 cross_channel x=2x3x4:40,9,2:misaligned size=8",
    "fp16 cross_channel x=1x1x1 size=1",
]
PYTORCH = functional.local_response_norm


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_solver(layer, direction, device):
    verify_each_solver(f"lrn {direction} {layer}", device)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_nan_stays_in_its_windows(direction, device):
    check_non_finite_values_stay_put(
        f"lrn {direction} fp32 cross_channel x=2x12x3 size=4", {("x", (0, 11, 2)): nan}, device
    )


@pytest.mark.offline
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_solver_compiles(arch):
    assert compile_each_solver(f"lrn backward {LAYERS[0]}", arch)


def test_the_benchmark_plans_and_times_the_same_work():
    lines = Path(__file__).parents[2].joinpath("benchmarks/lrn.txt").read_text().splitlines()[2:]
    assert all(tridnn.explain(Problem.parse(line), "sm_90")[0].deterministic for line in lines)
    problem = Problem.parse("lrn backward fp64 cross_channel x=2x6x3x2:last size=4")
    inputs = [*map(channels_last, sample_inputs(problem, "cpu").values())]
    torch.testing.assert_close(registry.vendor_call(problem, inputs)(), registry.reference(problem, inputs)[0])


@pytest.mark.parametrize(("shape", "size"), [((2, 7, 5), 2), ((2, 7, 3, 2), 5), ((1, 3, 2, 2, 2), 4)])
def test_the_function(shape, size, device):
    x, settings = channels_last(torch.randn(shape, device=device)), (size, 0.7, 0.6, 1.5)
    y = assert_matches(lambda x: tridnn.local_response_norm(x, *settings), lambda x: PYTORCH(x, *settings), x)
    assert y.stride() == PYTORCH(x, *settings).stride()


def test_enable_takes_it(device):
    layer, x = torch.nn.LocalResponseNorm(3, alpha=1), torch.randn(2, 5, 4, device=device)
    expected = layer(x)
    with tridnn.enable():
        torch.testing.assert_close(layer(x), expected)
        assert [row.solver for row in tridnn.report().served] == ["windows"]
        with pytest.raises(ValueError, match="Expected 3D or higher"):
            layer(x[0])
        imported = functional.local_response_norm
    assert functional.local_response_norm is PYTORCH
    assert torch.equal(imported(x, 3, alpha=1), expected)
    assert [row.calls for row in tridnn.report().served] == [1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "tool",
    [torch.jit.script, torch.fx.symbolic_trace, lambda layer: torch.compile(layer, backend="eager", fullgraph=True)],
)
def test_tracers_see_pytorchs_function(tool):
    layer, x = torch.nn.LocalResponseNorm(3), torch.randn(2, 5, 4)
    with tridnn.enable(deterministic=True):
        found = tool(layer)(x)
    assert torch.equal(found, layer(x))


@pytest.mark.interpreter
def test_second_derivatives():
    x = torch.randn(1, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: tridnn.local_response_norm(x, 2, 0.5), [x], fast_mode=True)


@pytest.mark.gpu
def test_autocast():
    x = torch.randn(2, 8, 4, 4, device="cuda", dtype=torch.float16)
    with torch.autocast("cuda"):
        torch.testing.assert_close(tridnn.local_response_norm(x, 5), PYTORCH(x, 5), rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
def test_past_2_31_elements():
    def step(x):
        y = tridnn.local_response_norm(x := x.detach().requires_grad_(), 5, 1.0)
        return torch.stack([y[-1], torch.autograd.grad(y, x, x.detach())[0][-1]])

    x = torch.randn(2**11 + 1, 16, 2**16, device="cuda", dtype=torch.float16)
    assert torch.equal(step(x), step(x[-1:]))


def test_bad_input_is_named_and_odd_constants_fall_back():
    x = torch.rand(1, 3, 2)
    for arguments, cause in (((x[0], 2), "at least 3 dimensions"), ((x, 0), "size must be at least 1")):
        with pytest.raises(tridnn.TridnnError, match=cause):
            tridnn.local_response_norm(*arguments)
    assert torch.equal(tridnn.local_response_norm(x, 2, beta=1, k=-2), PYTORCH(x, 2, beta=1, k=-2))
    assert "negative" in tridnn.report().fallbacks[0].reason


def test_a_learned_constant_gets_its_gradient(device):
    x, alpha = torch.randn(1, 3, 2, device=device), torch.ones((), device=device, requires_grad=True)
    expected = torch.autograd.grad(PYTORCH(x, 2, alpha).sum(), alpha)
    with tridnn.enable():
        torch.testing.assert_close(
            torch.autograd.grad(functional.local_response_norm(x, 2, alpha).sum(), alpha), expected
        )
    assert "is a tensor" in tridnn.report().fallbacks[0].reason


def test_driver_lines():
    (problem,) = problems_in("MIOpenDriver lrnfp16 -n 2 -c 9 -N 3 -m cross -A 0.01 -F 2")
    assert str(problem) == "lrn backward fp16 cross_channel x=2x9x32x32 size=3"
    with pytest.raises(tridnn.TridnnError, match="--mode cross"):
        problems_in("MIOpenDriver lrn -n 2")


def test_a_problem_from_tensors():
    problem = tridnn.LrnProblem.from_tensors(channels_last(torch.empty(2, 6, 3, 2, device="meta")), 4, "backward")
    assert str(problem) == "lrn backward fp32 cross_channel x=2x6x3x2:last size=4"
