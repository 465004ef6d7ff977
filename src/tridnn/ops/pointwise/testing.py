"""What pointwise solvers are verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tridnn.core.tensors import TensorSpec
from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.pointwise.expression import ARITY, COMPARISONS, Term
from tridnn.ops.pointwise.problem import PointwiseProblem

_RENAMED: Mapping[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "add_square": lambda a, b: a + b * b,
    "binary_select": lambda a, b, mask: torch.where(mask != 0, a, b),
    **dict(zip(COMPARISONS, (torch.eq, torch.ne, torch.gt, torch.ge, torch.lt, torch.le), strict=True)),
}
ARITHMETIC: Mapping[str, Callable[..., Tensor]] = {name: _RENAMED.get(name) or getattr(torch, name) for name in ARITY}

_SAMPLES = ("forward fp16 add a=2x24x5x7:last b=24x1x1", "backward fp32 gelu dy=300 x=300")


def samples() -> Sequence[PointwiseProblem]:
    return [PointwiseProblem.from_words(line.split()) for line in _SAMPLES]


def reference(problem: PointwiseProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return [_evaluate(problem, *(tensor.detach().double() for tensor in inputs))]


def test_inputs(problem: PointwiseProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    tolerance, terms = 2**-44 if problem.precision == "fp64" else 2**-19, len(problem.expression.terms)
    if terms == 1 and all(spec.dtype.is_floating_point for spec in problem.operands):
        inputs = [real_values(spec, generator, deviation=2) for spec in problem.operands]
        if problem.function == "div":
            inputs[1] += torch.ones_like(inputs[1]).copysign(inputs[1])  # no quotient dwarfs the rest
        if problem.function == "rsqrt":
            inputs[0] = inputs[0].abs() + 0.125
        yield TestInputs("real data", inputs, tolerance, scale=1)
        return
    # An expression may magnify its roundings. PyTorch's own error in fp32 tells by how much.
    inputs = [_few_values(spec, generator) for spec in problem.operands]
    (exact,), rounded = reference(problem, inputs), _evaluate(problem, *(each.float() for each in inputs))
    errors = ((rounded - exact).abs() / (exact.abs() + 1)).nan_to_num(0, 0) * 2**22
    magnified = max(float(errors.max()), 1) if errors.numel() else 1
    yield TestInputs("real data", inputs, tolerance * terms * magnified, scale=1)


def vendor_call(problem: PointwiseProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    has_gradient = any(not isinstance(each.function, str) and each.arguments[1:] for each in problem.expression.terms)
    is_floating = all(tensor.is_floating_point() for tensor in inputs)
    return functools.partial(_evaluate, problem, *inputs) if is_floating and not has_gradient else None


def _few_values(spec: TensorSpec, generator: torch.Generator) -> Tensor:
    """Odd eighths, so that no rare element lies within a rounding of a step or a pole."""
    whole = torch.randint(-8, 8, spec.shape, generator=generator, device=generator.device)
    if spec.dtype == torch.bool:
        return whole < 0
    return ((2 * whole + 1) / 8 if spec.dtype.is_floating_point else whole).to(spec.dtype)


def _evaluate(problem: PointwiseProblem, *operands: Tensor) -> Tensor:
    values = list(operands)
    for term in problem.expression.terms:
        arguments = [values[each] for each in term.arguments]
        value = _apply(term, *arguments)
        values.append(value if value.is_floating_point() else value.to(arguments[0].dtype))
    return values[-1]


def _apply(term: Term, *arguments: Tensor) -> Tensor:
    if term.function == "index":
        (like,) = arguments
        counts = torch.arange(like.shape[term.axis], device=like.device)
        return counts.view(-1, *[1] * (-1 - term.axis)).expand(like.shape)
    if isinstance(term.function, str):
        return ARITHMETIC[term.function](*arguments)
    if len(arguments) == 1:
        return term.function(*arguments)
    dy, x = torch.broadcast_tensors(*arguments)
    with torch.inference_mode(False), torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(term.function(x), x, dy.clone())[0]
