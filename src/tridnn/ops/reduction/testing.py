"""What the reduction solver is verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs, real_values, small_integers
from tridnn.ops.reduction.problem import ReductionProblem

_FACTORS = 12  # about so many of a product's factors differ from 1, which keeps it in range


def samples() -> Sequence[ReductionProblem]:
    return [ReductionProblem.from_words(["forward", "fp16", "add", "x=3x24x5x7:last", "y=1x24x1x1:fp32"])]


def reference(problem: ReductionProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return [_reduced(problem, inputs[0].double())]


def test_inputs(problem: ReductionProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    x, count = real_values(problem.x, generator), problem.x.numel // problem.y.numel
    if problem.mode.startswith("mul"):
        is_factor = small_integers(problem.x, generator, min(_FACTORS / count, 0.75)) != 0
        x = torch.where(is_factor, x + x.sign() / 4, float(problem.mode == "mul"))
    else:
        x += 0.5  # so that no sum is small by chance
    yield TestInputs("real data", [x], 2**-46 if problem.precision == "fp64" else 2**-18)


def vendor_call(problem: ReductionProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    return functools.partial(_reduced, problem, inputs[0])


def _reduced(problem: ReductionProblem, x: Tensor) -> Tensor:
    x, axes = x[..., None], [*problem.axes, -1]  # to PyTorch, no axes would mean all
    match problem.mode:
        case "mul" | "mul_no_zeros":
            x = x if problem.mode == "mul" else x.masked_fill(x == 0, 1)
            y = functools.reduce(lambda product, axis: product.prod(axis, keepdim=True), axes, x)
        case "norm1" | "norm2" | "amax":
            y = torch.linalg.vector_norm(x, {"norm1": 1, "norm2": 2, "amax": torch.inf}[problem.mode], axes, True)
        case _:
            y = getattr(x, {"add": "sum", "avg": "mean", "min": "amin", "max": "amax"}[problem.mode])(axes, True)
    return y[..., 0]
