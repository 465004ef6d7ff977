"""What padding is verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.pad import eager
from tridnn.ops.pad.problem import PadProblem, margins

_SAMPLES = ("forward bf16 reflect x=2x8x5x5:last padding=2", "backward fp32 replicate x=2x3x5x5 padding=2")


def samples() -> Sequence[PadProblem]:
    return [PadProblem.from_words(line.split()) for line in _SAMPLES]


def reference(problem: PadProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    values = inputs[0].double()
    for dim, (before, after) in enumerate(margins(problem.padding), start=2):
        last = problem.x.shape[dim] - 1
        pixels = torch.arange(-before, last + 1 + after, device=values.device)
        pixels = last - (last - pixels.abs()).abs() if problem.mode == "reflect" else pixels.clamp(0, last)
        if problem.direction == "forward":
            values = values.index_select(dim, pixels)
        else:
            shape = (*values.shape[:dim], last + 1, *values.shape[dim + 1 :])
            values = values.new_zeros(shape).index_add_(dim, pixels, values)
    return [values]


def test_inputs(problem: PadProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    (spec,) = problem.inputs.values()
    tolerance = 0 if problem.direction == "forward" else 2**-44 if spec.dtype == torch.float64 else 2**-17
    yield TestInputs("real data", [real_values(spec, generator) + 1], tolerance)


def vendor_call(problem: PadProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    if problem.direction == "forward":
        return partial(eager.forward, problem.mode, problem.padding, inputs[0])
    return partial(eager.backward, problem.mode, problem.padding, inputs[0], problem.x.empty(inputs[0].device))
