"""What the rounding to 8 bits is verified against."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tridnn.core.tensors import largest_value
from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.quantize.problem import QuantizeProblem


def samples() -> Sequence[QuantizeProblem]:
    return [QuantizeProblem.from_words(["forward", "bf16", "int8", "x=5000"])]


def reference(problem: QuantizeProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    x, scale = inputs
    return [x.double() / scale.double()]


def test_inputs(problem: QuantizeProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    """Some of the values saturate."""
    scale = torch.full((1,), 1.5 / largest_value(problem.result_dtype), device=generator.device)
    yield TestInputs("real data", [real_values(problem.x, generator), scale], 2**-20, scale=0)


def vendor_call(problem: QuantizeProblem, inputs: Sequence[Tensor]) -> None:
    """PyTorch has no one operator for it."""
