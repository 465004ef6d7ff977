"""One reduction of one tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.numbers import as_integers
from tridnn.core.problem import Problem
from tridnn.core.problem_string import ProblemString
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec

MODES = ("add", "mul", "min", "max", "amax", "avg", "norm1", "norm2", "mul_no_zeros")


def reduced_shape(shape: Sequence[int], axes: int | Sequence[int]) -> tuple[int, ...]:
    given, rank = as_integers("axes", axes), len(shape)
    if not all(-rank <= axis < rank for axis in given):
        raise InvalidArgumentError(f"dims {tuple(shape)} do not have the axes {given}")
    return tuple(1 if dim in given or dim - rank in given else size for dim, size in enumerate(shape))


@dataclass(frozen=True, repr=False)
class ReductionProblem(Problem):
    """`y` has the dimensions of `x`, with a size of 1 on each that is reduced. `amax` is the largest magnitude.

    Each has a dtype of its own. The arithmetic is fp64 if `x` is, and otherwise fp32.
    """

    primitive: ClassVar[str] = "reduction"
    direction = "forward"

    mode: str
    x: TensorSpec
    y: TensorSpec

    def __post_init__(self) -> None:
        x, y = self.x.shape, self.y.shape
        if self.mode not in MODES:
            raise InvalidArgumentError(f"the mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        if not x or 0 in x:
            raise InvalidArgumentError(f"x must have dimensions, none empty: not {x}")
        if len(x) != len(y) or any(kept not in (1, size) for size, kept in zip(x, y, strict=True)):
            raise InvalidArgumentError(f"the result's dims {y} must be the input's {x}, with 1 where they are reduced")
        if self.x.dtype not in DTYPE_NAMES or self.y.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"a reduction takes {', '.join(DTYPES)}, not {self.x.dtype} to {self.y.dtype}")
        if self.y.overlaps_itself:
            raise InvalidArgumentError(f"y is written, and its strides {self.y.strides} make elements overlap")

    @staticmethod
    def from_tensors(x: Tensor, mode: str, axes: int | Sequence[int]) -> ReductionProblem:
        """Meta tensors are enough."""
        spec = TensorSpec.of(x)
        return ReductionProblem(mode, spec, spec.densified(reduced_shape(spec.shape, axes)))

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {"x": self.x}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"y": self.y}

    @property
    def axes(self) -> list[int]:
        return [dim for dim, size in enumerate(self.x.shape) if size != self.y.shape[dim]]

    @property
    def flops(self) -> int:
        return self.x.numel

    @property
    def precision(self) -> str:
        return "fp64" if self.x.dtype == torch.float64 else "fp32"

    def canonical(self, any_batch: bool = False) -> ReductionProblem:
        return self  # the reduced sizes and the order of the strides alone decide the sums

    @classmethod
    def from_words(cls, words: Sequence[str]) -> ReductionProblem:
        """Reads the likes of `forward bf16 add x=8x64x56x56:last y=1x64x1x1:fp32`."""
        direction, mode, tensors, _ = ProblemString.read(words, ("x", "y"), {})
        if direction != cls.direction or "y" not in tensors:
            raise InvalidArgumentError("a reduction is forward, and needs x and y, such as x=8x64x56x56 y=1x64x1x1")
        return cls(mode, **tensors)

    def __str__(self) -> str:
        return f"{self.primitive} {ProblemString(self.direction, self.mode, {'x': self.x, 'y': self.y}, {})}"
