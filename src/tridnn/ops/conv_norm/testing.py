"""What fused solvers are verified and timed against: the parts' own references and calls, one after the other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs
from tridnn.ops.conv import testing as conv_testing
from tridnn.ops.conv_norm.problem import ConvNormProblem
from tridnn.ops.norm import testing as norm_testing

_NORM = "bf16 batch x=2x64x8x8:last weight=64:fp32 bias=64:fp32 activation=relu"
_CONV = "bf16 x=2x64x8x8:last w=64x64x1x1:last"


def samples() -> Sequence[ConvNormProblem]:
    directions = (("forward", "forward"), ("backward_data", "backward"))
    return [ConvNormProblem.from_words(f"{conv} {_CONV} norm {norm} {_NORM}".split()) for conv, norm in directions]


def _norm_inputs(problem: ConvNormProblem, inputs: Sequence[Tensor], between: Tensor) -> list[Tensor]:
    operands = dict(zip(problem.inputs, inputs, strict=True)) | {problem.between: between}
    return [operands[name] for name in problem.norm.inputs]


def _convolved(problem: ConvNormProblem, inputs: Sequence[Tensor]) -> Tensor:
    (result,) = conv_testing.reference(problem.conv, inputs[: len(problem.conv.inputs)])
    return result.to(problem.conv.result.dtype)


def reference(problem: ConvNormProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    between = _convolved(problem, inputs)
    outputs = norm_testing.reference(problem.norm, _norm_inputs(problem, inputs, between))
    return [*outputs, between.double()][: len(problem.outputs)]


def test_inputs(problem: ConvNormProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    """The convolution takes integers, so that no rounding of its result decides what the norm is given."""
    norm, of_conv = problem.norm, conv_testing.integers(problem.conv, generator).inputs
    operands = norm_testing.real_operands(norm, generator) | {problem.between: _convolved(problem, of_conv)}
    of_norm = [each for name, each in norm_testing.clear_of_kinks(norm, operands).items() if name != problem.between]
    # Between the two kernels dz is rounded, as it is between PyTorch's activation and its norm.
    is_exact = norm.direction == "forward" or (norm.activation.is_piecewise_linear and not norm.activation.slope)
    rounding = 0 if is_exact else 4 * torch.finfo(norm.x.dtype).eps
    yield TestInputs("real data", [*of_conv, *of_norm], 4 * norm_testing.tolerance(norm) + rounding)


def vendor_call(problem: ConvNormProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    convolve = conv_testing.vendor_call(problem.conv, inputs[: len(problem.conv.inputs)])
    if convolve is None:
        return None
    normalize = norm_testing.vendor_call(problem.norm, _norm_inputs(problem, inputs, cast(Tensor, convolve())))
    return normalize and (lambda: (convolve(), normalize())[1])
