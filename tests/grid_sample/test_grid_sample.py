"""The grid sampler: its solver against float64, and its function against PyTorch's."""

from math import inf, nan

import pytest
import torch
from torch.nn import functional

import tridnn
from support.conformance import compile_each_solver, verify_each_solver
from support.parity import assert_matches, channels_last, results_and_gradients

PROBLEMS = [
    "forward bf16 bilinear x=1x24x5x6:last grid=1x3x5x2 padding=reflection",
    "forward fp64 nearest x=2x1x3x1x4 grid=2x2x3x2x3:36,6,2,1,12 padding=reflection align_corners=yes",
    "backward fp64 bilinear x=2x2x3x4x2:60,30,10,2,1:misaligned grid=2x2x3x2x3 padding=border",
    "backward fp16 bilinear x=1x18x4x5:last grid=1x3x3x2 dy=1x18x3x3:last align_corners=yes",
    "backward_grid fp32 bilinear x=1x33x4x5 grid=1x6x6x2 dy=1x33x6x6:0,0,0,0",
]


def gradient(of, x, grid, dy, **settings):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(of.grid_sample(x, grid, align_corners=False, **settings), x, dy)[0]


@pytest.mark.parametrize("text", PROBLEMS)
def test_the_solver(text, device):
    verify_each_solver(f"grid_sample {text}", device)


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners"),
    [
        ("bilinear", "border", True),
        ("bilinear", "reflection", False),
        ("nearest", "zeros", False),
        ("bicubic", "reflection", True),
    ],
)
def test_every_mode_on_points_that_hit_ties_and_edges(mode, padding, align_corners, device):
    x, grid = torch.randn(1, 2, 4, 5, device=device), torch.randint(-28, 29, (1, 8, 16, 2), device=device) / 8
    settings = (mode, padding, align_corners)
    assert_matches(*(lambda *t, of=of: of.grid_sample(*t, *settings) for of in (tridnn, functional)), x, grid)


def test_nans_and_infinities_keep_their_places_and_each_sample_its_own_scale(device):
    x, grid = torch.zeros(2, 2, 6, 6), torch.rand(2, 4, 4, 2) * 2 - 1
    dy, scales = torch.randn(2, 2, 4, 4), torch.tensor([1e30, 1e-30]).view(2, 1, 1, 1)
    grid[0, 0, 1] = grid[0, 0, 0]
    dy[0, 0, 0, :3], dy[0, 1, 1, :2] = torch.tensor([inf, -inf, inf]), torch.tensor([nan, -inf])
    expected = gradient(functional, x, grid, dy * scales) / scales
    found = gradient(tridnn, x.to(device), grid.to(device), (dy * scales).to(device)).cpu() / scales
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert found.isnan().any() and found.isposinf().any() and found.isneginf().any() and found[1].isfinite().all()


def test_the_largest_sum_does_not_overflow(device):
    x, dy = torch.zeros(1, 2, 3, 3, device=device), torch.full((1, 2, 8, 16), 2 - 2**-23, device=device)
    dx = gradient(tridnn, x, torch.zeros(1, 8, 16, 2, device=device), dy * 2.0**120)
    assert dx[0, 0, 1, 1].item() == torch.finfo().max and dx.count_nonzero() == 2


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0, 0]), ("border", [1, 2, 1, 2])])
def test_points_that_are_not_finite_stay_in_bounds(padding, expected, device):
    x = torch.tensor([1.0, 2], device=device).expand(1, 2, 2, 2).contiguous()
    grid = torch.tensor([[[[nan, 0], [inf, 0], [-inf, 0], [1e30, 0]]]], device=device)
    assert tridnn.grid_sample(x, grid, padding_mode=padding)[0, 0, 0].tolist() == expected


def test_a_bicubic_point_that_is_a_nan_reaches_the_gradient(device):
    x, grid = torch.ones(1, 2, 5, 5, device=device), torch.tensor([[[[nan, nan], [0, 0]]]], device=device)
    dx = gradient(tridnn, x, grid, torch.ones(1, 2, 1, 2, device=device), mode="bicubic", padding_mode="border")
    assert dx[0, :, 0, 0].isnan().all() and dx[0, :, 2, 2].tolist() == [1, 1] and dx.isnan().sum() == 2


@pytest.mark.parametrize(
    ("x", "grid", "settings", "cause"),
    [
        ((1, 2, 3), (1, 3, 1), {}, "4 or 5 dimensions"),
        ((1, 2, 3, 3), (2, 3, 3, 2), {}, "grid must be 1 x"),
        ((1, 2, 3, 3, 3), (1, 3, 3, 3, 3), {"mode": "bicubic"}, "bicubic is for images"),
        ((1, 2, 3, 3), (1, 3, 3, 2), {"padding_mode": "wrap"}, "padding must be one of"),
    ],
)
def test_bad_input(x, grid, settings, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.grid_sample(torch.zeros(x), torch.zeros(grid), **settings)


@pytest.mark.parametrize("sizes", [(3, 4), (2, 3, 2)])
def test_enable_routes_it_in_deterministic_mode(sizes, device, fresh_start):
    def sample(x, grid):
        return functional.grid_sample(x, grid, align_corners=True)  # in 2-D, cuDNN's case

    x, grid = channels_last(torch.randn(1, 2, *sizes)), torch.rand(1, *sizes, len(sizes)) * 2 - 1
    tensors = [x.to(device), grid.to(device)]
    expected = results_and_gradients(sample, tensors)
    with tridnn.enable(deterministic=True, strict=True):
        torch.testing.assert_close(results_and_gradients(sample, tensors), expected)
    assert "grid_sample forward" in str(tridnn.report()) and "grid_sample backward" in str(tridnn.report())


@pytest.mark.offline
@pytest.mark.parametrize(("direction", "arch"), [("forward", "sm_90"), ("backward", "gfx942")])
def test_the_solver_compiles(direction, arch):
    assert compile_each_solver(f"grid_sample {direction} bf16 bilinear x=8x2x64x64 grid=8x32x32x2", arch)


@pytest.mark.gpu
def test_bits_repeat_where_many_points_meet():
    verify_each_solver("grid_sample backward fp32 bilinear x=4x3x9x9 grid=4x200x200x2", torch.device("cuda", 0))


@pytest.mark.gpu
def test_past_2_31_elements():
    x = torch.empty(33, 64, 1024, 1024, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)
    grid = torch.rand(33, 40, 40, 2, dtype=torch.bfloat16, device="cuda") * 2 - 1

    def last_sample(*tensors):
        leaves = [each.detach().requires_grad_() for each in tensors]
        y = tridnn.grid_sample(*leaves)
        return [each[-1].clone() for each in (y.detach(), *torch.autograd.grad(y, leaves, y.detach()))]

    torch.testing.assert_close(last_sample(x, grid), last_sample(x[-1:], grid[-1:]), rtol=0, atol=0)
