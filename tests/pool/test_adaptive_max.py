"""Adaptive max pooling: each solver against float64, and the functions against PyTorch's."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import tridnn
from support.conformance import compile_each_solver, verify_each_solver
from support.parity import assert_matches, channels_last

LAYERS = [
    "bf16 max x=2x8x5x7:last size=3,9",
    "fp32 max x=2x3x13x15 size=1,2",
    "fp64 max x=1x2x2x4x4 size=2",
    "bf16 max x=2x5x3x4 size=1",
]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_solver(layer, direction, device):
    verify_each_solver(f"pool {direction} {layer} adaptive=yes", device)


def test_nans_and_infinities_in_a_large_window(device):
    x = torch.randn(1, 4, 1100)
    x[0, 0], x[0, 1, [3, 70, 1027]], x[0, 2, [9, 1030]] = -torch.inf, torch.nan, torch.inf
    found = tridnn.adaptive_max_pool1d(x.to(device), 1, return_indices=True)
    expected = functional.adaptive_max_pool1d(x, 1, return_indices=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def test_one_sample_and_a_kept_size(device):
    ours, theirs = (partial(of.adaptive_max_pool2d, output_size=(None, 2)) for of in (tridnn, functional))
    assert_matches(ours, theirs, torch.randn(3, 4, 5, device=device))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_values_and_strides_under_enable(rank, device, fresh_start):
    def step():
        y, indices = getattr(functional, f"adaptive_max_pool{rank}d")(x, 2, True)
        return y, indices, *torch.autograd.grad(y, x, y.detach())

    x = channels_last(torch.randn(2, 4, *(2, 3, 5)[-rank:], device=device)).requires_grad_()
    expected = step()
    with tridnn.enable(deterministic=True, strict=True):
        torch.testing.assert_close(step(), expected, check_stride=True)
    assert sum(row.calls for row in tridnn.report().served) == 2


@pytest.mark.offline
def test_the_kernels_compile():
    assert compile_each_solver(f"pool forward {LAYERS[1]} adaptive=yes", "sm_90")
    assert compile_each_solver(f"pool backward {LAYERS[3]} adaptive=yes", "sm_90")
