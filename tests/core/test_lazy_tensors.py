"""Some tensors' values are not those in their memory, and some have no memory. No kernel may be handed one."""

import pytest
import torch

import tridnn


def filters(x):
    return torch.ones(4, 4, 1, device=x.device)


LAYERS = {
    "convolution": lambda x: tridnn.conv1d(x, filters(x)),
    "fused": lambda x: tridnn.conv_bias_activation(x, filters(x)),
    "norm": lambda x: tridnn.group_norm(x, 2),
    "pool": lambda x: tridnn.avg_pool1d(x, 2),
    "softmax": lambda x: tridnn.softmax(x, 1),
    "activation": tridnn.gelu,
    "recurrent": lambda x: tridnn.nn.GRU(4, 4, device=x.device)(x)[0],
}


@pytest.fixture
def x(device):
    with tridnn.options(strict=True):
        yield torch.randn(2, 4, 4, device=device, requires_grad=True)


@pytest.mark.parametrize("layer", LAYERS)
def test_the_gradient_of_a_sign_is_zeros_that_have_no_memory(x, layer):
    (dx,) = torch.autograd.grad(LAYERS[layer](x).sgn().sum(), x)
    assert torch.equal(dx, torch.zeros_like(x))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_lazily_negated_gradient_is_negated(x, layer):
    y = LAYERS[layer](x)
    dy = torch.randn_like(y)
    lazily, plainly = (torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in (torch._neg_view(dy), -dy))
    assert torch.equal(lazily, plainly) and plainly.any()


def test_a_freed_weight_is_named(x):
    w = filters(x)
    tridnn.conv1d(x, w)
    w.untyped_storage().resize_(0)
    with pytest.raises(tridnn.TridnnError, match=r"w has shape \(4, 4, 1\) and no memory"):
        tridnn.conv1d(x, w)
