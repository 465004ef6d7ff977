"""Small models for the tests of `enable` and `convert`, and what a report says of them."""

import torch
from torch import nn

import tridnn

EVERY_CONVOLUTION = {"conv forward", "conv backward_data", "conv backward_weights", "conv backward_bias"}


class Model(nn.Module):
    """One layer and a nonlinearity, on inputs of `[samples, 4, length]`."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.layer = nn.Conv1d(4, 6, 3, padding=1) if kind == "conv" else nn.LSTM(4, 6, batch_first=True)

    def forward(self, x):
        return (self.layer(x) if self.kind == "conv" else self.layer(x.mT)[0]).tanh()


def sample(device, samples=2, length=5):
    return torch.randn(samples, 4, length, device=device, requires_grad=True)


def step(model, x):
    """The output, and the gradients of the input and of every parameter."""
    y = model(x)
    return y, torch.autograd.grad(y.float().square().sum(), [x, *model.parameters()])


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def served():
    """The primitives and directions that ran on our kernels, such as "conv forward"."""
    return {" ".join(row.layer.split()[:2]) for row in tridnn.report().served}


def calls():
    return sum(row.calls for row in tridnn.report().served)
