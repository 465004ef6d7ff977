"""What matmul solvers are verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs, real_values, small_integers
from tridnn.ops.matmul.problem import MatmulProblem

_SAMPLES = ("forward fp16 a=20x24 b=24x40 bias=40", "forward fp16 a=2x20x24 b=2x24x40")
_TERMS = 32  # about so many terms of an exact sum are not zero
_TOLERANCES = {"fp64": 2**-40, "tf32": 2**-8}


def samples() -> Sequence[MatmulProblem]:
    return [MatmulProblem.from_words(line.split()) for line in _SAMPLES]


def reference(problem: MatmulProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return [_evaluate(problem, *(each.double() for each in inputs))]


def test_inputs(problem: MatmulProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    depth, (a, *others) = problem.a.shape[-1], problem.inputs.values()
    if not problem.epilogue.activation.parameters and problem.epilogue.activation.is_piecewise_linear:
        thinned = small_integers(a, generator, min(_TERMS / depth, 1))
        yield TestInputs("integers", [thinned, *(small_integers(spec, generator) for spec in others)], 0)
    inputs = [real_values(a, generator, depth**-0.5), *(real_values(spec, generator) for spec in others)]
    yield TestInputs("real data", inputs, _TOLERANCES.get(problem.precision, 2**-13), scale=1)


def vendor_call(problem: MatmulProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    return functools.partial(_evaluate, problem, *inputs)


def _evaluate(problem: MatmulProblem, *inputs: Tensor) -> Tensor:
    given = dict(zip(problem.inputs, inputs, strict=True))
    c = _repeated(given["a"], problem.c.shape) @ _repeated(given["b"], problem.c.shape)
    c = c * given["scale"] if "scale" in given else c
    return problem.epilogue.activation(sum((given[name] for name in ("bias", "residual") if name in given), c))


def _repeated(matrices: Tensor, shape: Sequence[int]) -> Tensor:
    """PyTorch itself broadcasts only a size of 1."""
    for dim in range(-matrices.dim(), -2):
        if 1 < matrices.shape[dim] < shape[dim]:
            matrices = matrices.repeat_interleave(shape[dim] // matrices.shape[dim], dim)
    return matrices
