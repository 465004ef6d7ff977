"""What pooling solvers are verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.fallback import pullback, pytorch_operators
from tridnn.core.test_inputs import TestInputs, real_values, small_integers
from tridnn.ops.pool import eager
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.window import Window

_SAMPLES = (
    "bf16 max x=2x24x9x9:last size=3 stride=2 padding=1",
    "fp16 adaptive x=2x5x9x9 size=1",
    "fp32 max x=2x5x9 size=1 adaptive=yes",
)


def samples() -> Sequence[PoolProblem]:
    return [PoolProblem.from_words([way, *layer.split()]) for layer in _SAMPLES for way in ("forward", "backward")]


def reference(problem: PoolProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if problem.direction == "forward":
        return _forward(problem.window, inputs[0].double())[: len(problem.outputs)]
    return [_backward(problem.window, problem.x.shape, inputs[0].double(), *inputs[1:])]


def test_inputs(problem: PoolProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    tolerance = 2**-44 if problem.x.dtype == torch.float64 else 2**-17
    ties = small_integers(problem.x, generator)
    if problem.direction == "backward":
        indices = [_forward(problem.window, ties.float())[1].to(problem.indices.dtype)] if problem.indices else []
        yield TestInputs("real data", [real_values(problem.y, generator), *indices], tolerance)
        return
    if problem.window.mode == "max":
        yield TestInputs("ties", [ties], tolerance := 0)
    yield TestInputs("real data", [real_values(problem.x, generator) + 1], tolerance)


def vendor_call(problem: PoolProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    if problem.window.post_padding or (problem.indices and problem.indices.dtype != torch.int64):
        return None
    if problem.direction == "forward":
        return lambda: eager.forward(problem.window, inputs[0])
    return functools.partial(eager.backward, problem.window, problem.x.empty(inputs[0].device), *inputs)


def _forward(window: Window, x: Tensor) -> tuple[Tensor, ...]:
    """On the CPU, whose rules for ties and NaNs are the definition, and whose gradients repeat."""
    with pytorch_operators():
        evaluate = _on_padded_copy if window.post_padding else eager.forward
        return tuple(each.to(x.device) for each in evaluate(window, x.cpu().contiguous()))


def _on_padded_copy(window: Window, x: Tensor) -> tuple[Tensor, ...]:
    """For padding that PyTorch's pooling does not take."""
    sides = zip(window.padding[::-1], (window.post_padding or ())[::-1], strict=True)
    pad = functools.partial(functional.pad, pad=[amount for pair in sides for amount in pair])
    plain = window._replace(padding=(0,) * len(window.size), post_padding=None)
    if window.mode == "max":
        y, places = eager.forward(plain, pad(x, value=0 if window.zero_padding else -math.inf))
        pixels = pad(torch.arange(x[0, 0].numel()).view(x.shape[2:]), value=-1)
        return y, pixels.flatten()[places]
    (y,), (share,) = (eager.forward(plain, pad(each)) for each in (x, torch.ones_like(x)))
    return (y if window.count_include_pad or window.divisor else y / share,)


def _backward(window: Window, shape: Sequence[int], dy: Tensor, indices: Tensor | None = None) -> Tensor:
    if indices is not None:
        dx, places = dy.new_zeros(shape).flatten(2), indices.flatten(2)
        is_inside = (places >= 0) & (places < dx.shape[2])  # the maximum may lie in the padding
        return dx.scatter_add(2, places.long() * is_inside, dy.flatten(2).where(is_inside, 0)).reshape(shape)
    if window.post_padding:
        return pullback(lambda x: _forward(window, x), [dy.new_zeros(shape)], [dy])[0]
    with pytorch_operators():
        return eager.backward(window, torch.empty(shape, dtype=dy.dtype), dy.cpu().contiguous()).to(dy)
