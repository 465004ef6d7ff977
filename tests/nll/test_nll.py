"""The NLL loss: its solver against float64, and its function against PyTorch's."""

from math import inf

import pytest
import torch
from torch.nn import functional

import tridnn
from support.conformance import compile_each_solver, verify_each_solver
from support.parity import assert_matches, results_and_gradients

LAYERS = [
    "fp32 mean x=2x5x20x16 weight=5 ignore_index=2",
    "bf16 none x=2x11x3x4x5:last ignore_index=255",
    "fp64 sum x=2x3x4x5:70,21,5,1:misaligned weight=3:2 target=2x4x5:1,10,2",
    "fp16 none x=3x260",
]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_solver(layer, direction, device):
    verify_each_solver(f"nll {direction} {layer}", device)


@pytest.mark.parametrize(("shape", "reduction"), [((2, 3, 4, 5), "mean"), ((2, 3, 4), "none"), ((3,), "sum")])
def test_against_pytorch(shape, reduction, device):
    x, weight = torch.randn(shape, device=device), torch.tensor([0.5, 2, 3])
    target = torch.randint(3, shape[:1] + shape[2:]) if len(shape) > 1 else torch.tensor(2)

    def loss(of):
        return lambda x: of.nll_loss(x, target.to(x.device), weight.to(x), ignore_index=1, reduction=reduction)

    assert_matches(loss(tridnn), loss(functional), x)


def test_a_target_out_of_range_gives_a_nan_at_its_pixel_and_an_ignored_one_reads_nothing(device):
    x, target = torch.randn(1, 3, 5, device=device), torch.tensor([[3, -1, 2**32 + 1, -100, 1]], device=device)
    x[..., 3] = -inf
    y, dx = results_and_gradients(lambda x: tridnn.nll_loss(x, target, reduction="none"), [x])
    assert y[0, :3].isnan().all() and y[0, 3:].tolist() == [0, -x[0, 1, 4].item()]
    assert dx[..., :3].isnan().all() and dx[..., 3:].isfinite().all()
    assert tridnn.nll_loss(x, target).isnan()


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("settings", [{"reduce": 0}, {"size_average": 0}, {"size_average": False, "reduce": 1}])
def test_the_older_spelling_of_the_reduction(settings):
    x, target = torch.randn(2, 3), torch.tensor([0, 2])
    assert torch.equal(tridnn.nll_loss(x, target, **settings), functional.nll_loss(x, target, **settings))


def test_a_mean_of_nothing_is_a_nan_with_no_gradient(device):
    target = torch.full((1, 2, 2), -100, device=device)
    y, dx = results_and_gradients(lambda x: tridnn.nll_loss(x, target), [torch.randn(1, 3, 2, 2, device=device)])
    assert y.isnan() and not dx.any()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target": torch.zeros(2, 5).long()}, r"target must be torch.int64 of shape \(2, 4\)"),
        ({"target": torch.zeros(2, 4)}, "not torch.float32"),
        ({"weight": torch.ones(4)}, r"weight must be torch.float32 of shape \(3,\)"),
        ({"reduction": "max"}, "reduction must be"),
    ],
)
def test_bad_input(changes, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.nll_loss(torch.randn(2, 3, 4), **{"target": torch.zeros(2, 4).long()} | changes)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 2, 2, 5)])
def test_enable_routes_cross_entropy_in_deterministic_mode(shape, device, fresh_start):
    x, target = torch.randn(shape, device=device), torch.randint(3, shape[:1] + shape[2:], device=device)
    expected = results_and_gradients(lambda x: functional.cross_entropy(x, target), [x])
    with tridnn.enable(deterministic=True, strict=True):
        torch.testing.assert_close(results_and_gradients(lambda x: functional.cross_entropy(x, target), [x]), expected)
    assert "nll forward" in str(tridnn.report()) and "nll backward" in str(tridnn.report())


def test_a_mean_keeps_its_gradient_when_the_total_weight_is_past_float16(device, fresh_start):
    x, target = torch.randn(1, 2, 2, 2, device=device).half(), torch.tensor([[[0, 1], [1, 1]]])
    weight = torch.tensor([20_000, 30_000])

    def loss(x):
        return functional.nll_loss(x, target.to(x.device), weight.to(x))

    expected = results_and_gradients(loss, [x.float()])
    with tridnn.enable(strict=True):
        torch.testing.assert_close(results_and_gradients(loss, [x]), [each.half() for each in expected])


@pytest.mark.interpreter
def test_second_derivatives():
    x, target = torch.randn(1, 3, 2, dtype=torch.float64, requires_grad=True), torch.tensor([[2, -100]])
    assert torch.autograd.gradgradcheck(lambda x: tridnn.nll_loss(x, target) ** 2, [x], fast_mode=True)


@pytest.mark.offline
@pytest.mark.parametrize(("direction", "arch"), [("forward", "sm_90"), ("backward", "gfx942")])
def test_the_solver_compiles(direction, arch):
    assert compile_each_solver(f"nll {direction} {LAYERS[0]}", arch)


@pytest.mark.gpu
def test_past_2_31_elements():
    x = torch.empty(65, 128, 512, 512, dtype=torch.bfloat16, device="cuda").uniform_(-4, 0).requires_grad_()
    target = torch.randint(128, (65, 512, 512), device="cuda")
    y = tridnn.nll_loss(x, target, reduction="none")
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(y[-1], -x[-1].gather(0, target[-1:])[0])
    assert torch.equal(dx[-1], torch.zeros_like(dx[-1]).scatter_(0, target[-1:], -1))
    torch.testing.assert_close(tridnn.nll_loss(x, target), y.double().mean().bfloat16())
