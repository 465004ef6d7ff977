"""`tridnn.interpolate`, and PyTorch's own under `enable()`."""

import weakref
from functools import partial

import pytest
import torch
from torch.nn import functional

import tridnn
from support.parity import assert_matches, channels_last, results_and_gradients
from tridnn.core import compat

CALLS = [
    ((5,), {"mode": "nearest", "scale_factor": 2.5}),
    ((3, 4), {"mode": "nearest", "size": (7, 2)}),
    ((2, 2, 3), {"mode": "nearest-exact", "scale_factor": 2}),
    ((7,), {"mode": "linear", "scale_factor": 0.6, "recompute_scale_factor": True}),
    ((3, 4), {"mode": "bilinear", "scale_factor": (1.7, 2.2)}),
    ((3, 4), {"mode": "bicubic", "size": (1, 6), "align_corners": True}),
    ((2, 2, 3), {"mode": "trilinear", "size": 3}),
    ((9, 3), {"mode": "bilinear", "size": 4, "antialias": True, "align_corners": True}),
    ((7, 3), {"mode": "bicubic", "scale_factor": (0.6, 1.5), "antialias": True}),
]
each_call = pytest.mark.parametrize(("image", "settings"), CALLS, ids=str)


@each_call
@pytest.mark.parametrize("deterministic", [False, True])  # which changes the way that PyTorch takes
def test_values_and_strides_under_enable(image, settings, deterministic, device, fresh_start):
    def step():
        y = functional.interpolate(x, **settings)
        return y, *torch.autograd.grad(y, x, y.detach())

    x = channels_last(torch.randn(2, 4, *image, device=device)).requires_grad_()
    expected = step()
    with tridnn.enable(deterministic=deterministic, strict=True):
        found = step()
        assert torch.equal(tridnn.interpolate(x, **settings), found[0])
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5, check_stride=True)
    assert sum(row.calls for row in tridnn.report().served) == 3


def test_area_and_an_image_that_keeps_its_size(device):
    x = torch.randn(1, 2, 4, 5, device=device)
    assert_matches(*(partial(of.interpolate, scale_factor=0.5, mode="area") for of in (tridnn, functional)), x)
    x[0, 0, 1, 1] = torch.inf
    assert torch.equal(tridnn.interpolate(x, scale_factor=1.1, mode="bicubic"), x)


@pytest.mark.parametrize(
    ("image", "factors", "settings"),
    [
        ((4,), [1.2], {"mode": "nearest"}),
        ((4, 1, 2), [1.2, 2, 2], {"mode": "nearest-exact"}),
        ((4, 4), [1.2, 1.2], {"mode": "bilinear", "antialias": True}),
    ],
)
def test_a_factor_that_rounds_to_the_same_size_still_counts(image, factors, settings, device):
    def enlarged(x):
        """PyTorch's shortcuts for an axis that keeps its size differ between devices and directions. This has none."""
        wider = functional.pad(x, (0, 6) * len(image), mode="replicate")
        y = functional.interpolate(wider, scale_factor=factors, **settings)
        return y[..., *(slice(int(n * factor)) for n, factor in zip(image, factors, strict=True))]

    x = torch.randn(1, 2, *image, device=device)
    assert_matches(partial(tridnn.interpolate, scale_factor=factors, **settings), enlarged, x)


def test_the_gradient_does_not_keep_the_input(device):
    leaf = torch.randn(1, 2, 3, device=device, requires_grad=True)
    x = leaf + 1
    y, memory = tridnn.interpolate(x, 6, mode="linear"), weakref.ref(x.untyped_storage())
    del x
    assert memory() is None
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaf)[0], torch.full_like(leaf, 2))


@pytest.mark.interpreter
def test_second_derivatives_and_vmap(strictly):
    x = torch.randn(1, 2, 3, dtype=torch.float64, requires_grad=True)
    ours, theirs = (partial(of.interpolate, scale_factor=1.5, mode="linear") for of in (tridnn, functional))
    assert torch.autograd.gradgradcheck(ours, [x], fast_mode=True)
    torch.testing.assert_close(*(torch.vmap(each)(torch.stack([x, -x])) for each in (ours, theirs)))


def test_one_graph_serves_every_size(device, fresh_start):
    def resize(of, x):
        return of.interpolate(of.interpolate(x, scale_factor=1.5), x.shape[2:], mode="linear")

    compiled = torch.compile(partial(resize, tridnn), backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((6, "default"), (10, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_matches(compiled, partial(resize, functional), torch.randn(2, 3, length, device=device))


def test_the_decomposition_of_deterministic_mode_comes_here(device, fresh_start):
    x, original = torch.randn(1, 2, 3, 3, device=device), compat.decompositions()._upsample_linear_vec
    torch.use_deterministic_algorithms(True)
    try:
        with tridnn.enable():
            if x.is_cuda:
                results_and_gradients(partial(functional.interpolate, size=5, mode="bilinear"), [x])
            else:  # PyTorch's function calls it on the GPU only
                results_and_gradients(
                    lambda x: compat.decompositions()._upsample_linear_vec(x, [5, 5], False, None), [x]
                )
    finally:
        torch.use_deterministic_algorithms(False)
    assert sum(row.calls for row in tridnn.report().served) == 2
    assert compat.decompositions()._upsample_linear_vec is original


def test_integers_stay_with_pytorch(device, fresh_start):
    with tridnn.enable(deterministic=True):
        y = functional.interpolate(torch.tensor([[[1, 2]]], dtype=torch.uint8, device=device), 4)
    assert y.tolist() == [[[1, 1, 2, 2]]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "one of size and scale_factor"),
        ({"size": (2, 3, 4)}, "size must be one number or 2"),
        ({"size": 2.5}, "size must be an integer"),
        ({"scale_factor": 0.1}, "positive integers"),
        ({"scale_factor": float("nan")}, "positive number"),
        ({"size": 2, "mode": "linear"}, "3 dimensions"),
        ({"size": 2, "mode": "cubic"}, "mode must be"),
        ({"size": 2, "align_corners": False}, "align_corners"),
        ({"size": 2, "antialias": True}, "antialias"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.interpolate(torch.randn(1, 2, 3, 3), **settings)


@pytest.mark.gpu
def test_autocast_gives_fp32_with_no_copy(fresh_start):
    x = torch.randn(2, 8, 5, 5, device="cuda", dtype=torch.bfloat16)
    resize = torch.autocast("cuda")(partial(functional.interpolate, size=9, mode="bilinear"))
    expected = results_and_gradients(resize, [x])
    with tridnn.enable(strict=True):
        for _ in range(2):  # the second call may be a replay
            torch.testing.assert_close(results_and_gradients(resize, [x]), expected)
            torch.testing.assert_close(resize(x), expected[0])
    assert all(" bf16 " in row.layer for row in tridnn.report().served)
