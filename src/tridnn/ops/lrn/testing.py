"""What the solver is verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.fallback import pullback
from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.lrn.eager import normalize
from tridnn.ops.lrn.problem import CONSTANTS, LrnProblem

_SAMPLES = ("forward fp16 cross_channel x=2x9x10 size=5", "backward fp32 cross_channel x=2x9x3x3:last size=4")


def samples() -> Sequence[LrnProblem]:
    return [LrnProblem.from_words(line.split()) for line in _SAMPLES]


def reference(problem: LrnProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    x, *dy = (each.double() for each in inputs)

    def forward(x: Tensor) -> list[Tensor]:
        return [normalize(x, problem.size, **CONSTANTS)]

    return pullback(forward, [x], dy) if dy else forward(x)


def test_inputs(problem: LrnProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    """x is large, so that the windows count for as much as k."""
    x = real_values(problem.x, generator, deviation=100)
    dy = [real_values(problem.dy, generator)] if problem.dy else []
    yield TestInputs("real data", [x, *dy], 2**-42 if problem.x.dtype == torch.float64 else 2**-17)


def vendor_call(problem: LrnProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    """PyTorch has no operator for the gradient, and autograd cannot be captured alone. These are the ones it runs."""
    x, size, (alpha, beta, k) = inputs[0], problem.size, CONSTANTS.values()
    if problem.dy is None:
        return lambda: functional.local_response_norm(x, size)
    if x.is_cpu and x.itemsize == 2:  # it has no such pooling
        return None
    window, volume = (size, 1, 1), (x.shape[0], 1, *x.shape[1:3], -1)
    padded = functional.pad(x.square().reshape(volume), (0, 0, 0, 0, size // 2, (size - 1) // 2))
    base = functional.avg_pool3d(padded, window, stride=1).view(x.shape) * alpha + k
    divisor, dy = base**beta, inputs[1]

    def backward() -> Tensor:
        dmean = (-dy * (x / divisor / divisor) * (beta * base ** (beta - 1)) * alpha).reshape(volume)
        dpadded = torch.ops.aten.avg_pool3d_backward(dmean, padded, window, (1, 1, 1), (0, 0, 0), False, True, None)
        dsquare = dpadded.narrow(2, size // 2, x.shape[1]).clone().view(x.shape)
        return dy / divisor + dsquare * x + dsquare * x

    return backward
