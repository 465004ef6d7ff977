"""Reflection and replication padding: the solver against float64, and the functions against PyTorch's."""

from functools import partial
from math import inf, nan

import pytest
import torch
from torch.nn import functional

import tridnn
from support.conformance import check_non_finite_values_stay_put, compile_each_solver, verify_each_solver
from support.parity import assert_matches, channels_last, results_and_gradients
from tridnn.core import compat

LAYERS = [
    "bf16 reflect x=2x8x4x3:last padding=2,2,3,1",
    "fp32 replicate x=2x3x1x5:misaligned padding=-2,4,2,1",
    "fp64 reflect x=1x2x2x3x4:60,30,15,5,1 padding=3,-1,0,2,1,1",
    "fp16 replicate x=2x5x9:last y=2x5x2 padding=4,-11",
]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_solver(layer, direction, device):
    verify_each_solver(f"pad {direction} {layer}", device)


def test_a_non_finite_value_reaches_one_pixel(device):
    planted = {("dy", (0, 0, 0)): inf, ("dy", (1, 2, 4)): nan}
    check_non_finite_values_stay_put("pad backward fp32 reflect x=2x3x5 padding=2", planted, device)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("padding", [(2, -1), (-2, 3, 1, 1), (1, 0, 0, 2, 1, 1)])
@pytest.mark.parametrize("deterministic", [False, True])  # which changes the way that PyTorch takes
def test_values_and_strides_under_enable(mode, padding, deterministic, device, fresh_start):
    def step():
        y = functional.pad(x, padding, mode)
        return y, *torch.autograd.grad(y, x, channels_last(y.detach()))

    x = channels_last(torch.randn(2, 4, *(2, 3, 5)[-len(padding) // 2 :], device=device)).requires_grad_()
    expected = step()
    with tridnn.enable(deterministic=deterministic, strict=True):
        torch.testing.assert_close(step(), expected, check_stride=True)
    assert sum(row.calls for row in tridnn.report().served) == 2


def test_one_sample_and_second_derivatives(device):
    x = torch.randn(2, 3, 3, device=device, dtype=torch.float64)
    ours, theirs = (partial(of.pad, pad=[1, 2, 0, 1], mode="reflect") for of in (tridnn, functional))
    assert_matches(ours, theirs, x)
    assert torch.autograd.gradgradcheck(ours, [x.requires_grad_()], fast_mode=True)


def test_a_compiled_padding_may_follow_the_size(device, fresh_start):
    def pad(of, x):
        return of.pad(x, (1, -x.shape[-1] % 4), "reflect")

    compiled = torch.compile(partial(pad, tridnn), backend="eager", fullgraph=True, dynamic=True)
    for length in (5, 6):
        assert_matches(compiled, partial(pad, functional), torch.randn(2, 3, length, device=device))


def test_the_decomposition_of_deterministic_mode_comes_here(device, fresh_start):
    def pad(x):  # PyTorch's function calls the decomposition on the GPU only
        return (
            functional.pad(x, (1, 2), "replicate") if x.is_cuda else compat.decompositions()._replication_pad(x, (1, 2))
        )

    with tridnn.enable():
        torch.use_deterministic_algorithms(True)
        try:
            results_and_gradients(pad, [torch.randn(1, 2, 3, device=device)])
        finally:
            torch.use_deterministic_algorithms(False)
    assert sum(row.calls for row in tridnn.report().served) == 2


def test_other_modes_are_counted_fallbacks(fresh_start):
    assert tridnn.pad(torch.ones(1), (1, 0), value=2).tolist() == [2, 1]
    assert "constant" in tridnn.report().fallbacks[0].reason


@pytest.mark.parametrize(
    ("padding", "cause"),
    [((1,), "2, 4 or 6"), ((3, 0), "shorter than"), ((-2, -1), "leaves nothing"), ((0,) * 6, "4 or 5 dimensions")],
)
def test_a_bad_padding_is_named(padding, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.pad(torch.randn(1, 2, 3), padding, "reflect")


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=pytest.mark.smoke), "gfx942"])
def test_the_kernels_compile(arch):
    assert compile_each_solver(f"pad forward {LAYERS[0]}", arch)
    assert compile_each_solver(f"pad backward {LAYERS[1]}", arch)
