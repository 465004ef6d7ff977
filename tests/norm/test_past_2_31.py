"""Tensors of more than 2^31 elements. They repeat one sample, so PyTorch's answer for that one holds for all."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import tridnn
from support.parity import assert_matches, channels_last
from tridnn.kernels import indexing

SAMPLES = 2**11 + 2  # of 2^20 elements each
LAYERS = {
    "batch_norm": lambda of, x: of.batch_norm(x, None, None, training=True),
    "group_norm": lambda of, x: of.group_norm(x, 32),
    "max_pool2d": lambda of, x: of.max_pool2d(x, 3, 2, 1),
    "adaptive_avg_pool2d": lambda of, x: of.adaptive_avg_pool2d(x, 5),
    "interpolate": lambda of, x: of.interpolate(x, scale_factor=(1.25, 0.875), mode="bilinear"),
    "softmax": lambda of, x: of.softmax(x, 1),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("name", LAYERS)
def test_wide_indices_on_a_small_tensor(name, monkeypatch):
    monkeypatch.setattr(indexing, "INT32_INDEX_LIMIT", 0)
    assert_matches(partial(LAYERS[name], tridnn), partial(LAYERS[name], functional), torch.randn(2, 64, 3, 6))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_both_directions(name):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free memory")
    layout = channels_last if name in ("batch_norm", "max_pool2d") else torch.Tensor.contiguous
    one = torch.randn(1, 64, 128, 128, device="cuda").half().float().requires_grad_()
    y_of_one = LAYERS[name](functional, one)
    dy = torch.randn_like(y_of_one).half()
    expected = y_of_one.detach(), *torch.autograd.grad(y_of_one, one, dy.float())

    x = layout(one.detach().half().expand(SAMPLES, -1, -1, -1)).requires_grad_()
    with tridnn.options(strict=True):
        y = LAYERS[name](tridnn, x)
        (dx,) = torch.autograd.grad(y, x, dy.expand_as(y))
    for found, wanted in zip((y.detach(), dx), expected, strict=True):
        for bound in (found.amin(0, keepdim=True), found.amax(0, keepdim=True)):
            torch.testing.assert_close(bound.float(), wanted, rtol=2e-3, atol=2e-3 * wanted.abs().max().item())
    del x, y, dx, found
    torch.cuda.empty_cache()
