"""One function, or an expression of several, applied to each element of tensors that broadcast."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from tridnn.core.epilogue import Activation
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem
from tridnn.core.problem_string import named_values
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, EXACT_DTYPES, TensorSpec
from tridnn.ops.pointwise.expression import ARITY, Expression, Term

Function = Activation | str | Expression  # a string names arithmetic

_EXACT_IN_FP32 = 2**24


def operand_names(direction: str, function: Function) -> tuple[str, ...]:
    if direction == "backward":
        return ("dy", "x")
    if isinstance(function, Expression):
        return function.operand_names
    count = ARITY.get(function, 1) if isinstance(function, str) else 1
    return ("x",) if count == 1 else ("a", "b", "mask")[:count]


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """By PyTorch's rule: the last dimensions line up, and a size of 1 repeats."""
    rank = max(map(len, shapes))
    columns = [{shape[dim] for shape in shapes if -dim <= len(shape)} - {1} for dim in range(-rank, 0)]
    if any(len(sizes) > 1 for sizes in columns):
        raise InvalidArgumentError(f"dims {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in columns)


def expanded(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """`spec` broadcast to `shape`, with a stride of zero wherever it repeats."""
    spec = spec.unsqueeze(0, len(shape) - len(spec.shape))
    strides = (stride if own == size else 0 for own, size, stride in zip(spec.shape, shape, spec.strides, strict=True))
    return replace(spec, shape=shape, strides=tuple(strides))


def usual_result(operands: Sequence[TensorSpec]) -> TensorSpec:
    """Dense, with the dtype and the memory format of the first of the largest operands."""
    return max(operands, key=lambda spec: spec.numel).densified(broadcast_shape([spec.shape for spec in operands]))


@dataclass(frozen=True, repr=False)
class PointwiseProblem(Problem):
    """Forward it is `function(*operands)`. Backward it is an activation's gradient, from `dy` and its input `x`.

    Each tensor has a dtype of its own. The arithmetic is fp64 if an operand is, or if a tensor holds integers, and
    otherwise fp32. A result of integers is rounded towards zero.
    """

    primitive: ClassVar[str] = "pointwise"

    direction: str
    function: Function
    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    double: bool = False  # fp64 arithmetic, whatever the dtypes

    def __post_init__(self) -> None:
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        is_unknown = isinstance(self.function, str) and self.function not in ARITY
        if is_unknown or (self.direction == "backward" and not isinstance(self.function, Activation)):
            raise InvalidArgumentError(f"there is no {self.direction} pointwise function {str(self.function)!r}")
        if len(self.operands) != len(names := operand_names(self.direction, self.function)):
            raise InvalidArgumentError(
                f"{self.function} takes {' and '.join(names)}; got {len(self.operands)} operands"
            )
        for name, spec in {**self.inputs, **self.outputs}.items():
            if spec.dtype not in DTYPE_NAMES and spec.dtype not in EXACT_DTYPES.values():
                raise UnsupportedError(
                    f"{name} has dtype {spec.dtype}; pointwise takes {', '.join(DTYPES | EXACT_DTYPES)}"
                )
            if not spec.shape:
                raise InvalidArgumentError(f"{name} must have at least one dimension")
        if self.result.shape != (shape := broadcast_shape([spec.shape for spec in self.operands])):
            raise InvalidArgumentError(f"the result must have dims {shape}, not {self.result.shape}")
        if self.result.overlaps_itself:
            raise InvalidArgumentError(f"the result's strides {self.result.strides} make its elements overlap")
        for place, shape in self.indexed_shapes.items():
            if -(term := self.expression.terms[place]).axis > len(shape):
                raise InvalidArgumentError(f"dims {shape} have no axis {term.axis}")

    @staticmethod
    def from_tensors(function: Function, *operands: Tensor, direction: str = "forward") -> PointwiseProblem:
        """`function` is a name such as "add" or "relu,upper:6". Meta tensors are enough."""
        if not operands:
            raise InvalidArgumentError(f"{function} needs an operand")
        specs = tuple(map(TensorSpec.of, operands))
        return PointwiseProblem(direction, _parsed(function), specs, usual_result(specs))

    @functools.cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return dict(zip(operand_names(self.direction, self.function), self.operands, strict=True))

    @functools.cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"y" if self.direction == "forward" else "dx": self.result}

    @property
    def expression(self) -> Expression:
        if isinstance(self.function, Expression):
            return self.function
        return Expression(len(self.operands), (Term(self.function, tuple(range(len(self.operands)))),))

    @property
    def indexed_shapes(self) -> dict[int, tuple[int, ...]]:
        """The shape that each `index` term counts along, by the term's place."""
        shapes = [spec.shape for spec in self.operands]
        for term in self.expression.terms:
            shapes.append(broadcast_shape([shapes[each] for each in term.arguments]))
        terms = enumerate(zip(self.expression.terms, shapes[len(self.operands) :], strict=True))
        return {place: shape for place, (term, shape) in terms if term.function == "index"}

    @property
    def flops(self) -> int:
        return self.result.numel * len(self.expression.terms)

    @property
    def precision(self) -> str:
        has_integers = any(spec.dtype in (torch.int32, torch.int64) for spec in (*self.operands, self.result))
        counts_far = any(max(shape) > _EXACT_IN_FP32 for shape in self.indexed_shapes.values())
        is_double = self.double or any(spec.dtype == torch.float64 for spec in self.operands)
        return "fp64" if is_double or has_integers or counts_far else "fp32"

    def canonical(self, any_batch: bool = False) -> PointwiseProblem:
        return self  # nothing is summed, so every schedule gives the same bits

    @classmethod
    def from_words(cls, words: Sequence[str]) -> PointwiseProblem:
        """Reads the likes of `forward bf16 add a=8x64x56x56:last b=64x1x1`."""
        if len(words) < 3 or words[1] not in DTYPES:
            raise InvalidArgumentError(
                f"pointwise must be followed by a direction, one of {', '.join(DTYPES)}, and a function"
            )
        direction, type_name, function_text, *rest = words
        function, given = _parsed(function_text), named_values(rest)
        names = operand_names(direction, function)
        if (precision := given.pop("precision", None)) not in (None, "fp64"):
            raise InvalidArgumentError(f"precision may only be fp64, not {precision!r}")
        if given.keys() - {"result"} != set(names):
            raise InvalidArgumentError(f"{direction} {function} takes {', '.join(names)} and optionally result")
        specs = {name: TensorSpec.parse(text, DTYPES[type_name]) for name, text in given.items()}
        operands = tuple(specs[name] for name in names)
        return cls(direction, function, operands, specs.get("result") or usual_result(operands), bool(precision))

    def __str__(self) -> str:
        dtype = next((spec.dtype for spec in self.operands if spec.dtype in DTYPE_NAMES), torch.float32)
        specs = self.inputs if self.result == usual_result(self.operands) else {**self.inputs, "result": self.result}
        tensors = " ".join(f"{name}={spec.text(dtype)}" for name, spec in specs.items())
        precision = " precision=fp64" * self.double
        return f"{self.primitive} {self.direction} {DTYPE_NAMES[dtype]} {self.function} {tensors}{precision}"


def _parsed(function: Function) -> Function:
    if not isinstance(function, str) or function in ARITY:
        return function
    return Expression.parse(function) if "(" in function else Activation.parse(function)
