"""One direction of a softmax or a log-softmax."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem
from tridnn.core.problem_string import ProblemString
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec


@dataclass(frozen=True, repr=False)
class SoftmaxProblem(Problem):
    """`x` and `y` describe the input and the output, or their gradients. Each may have a dtype of its own."""

    primitive: ClassVar[str] = "softmax"

    direction: str
    log: bool
    dim: int
    x: TensorSpec
    y: TensorSpec
    dy: TensorSpec | None = None

    def __post_init__(self) -> None:
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        if (self.dy is None) != (self.direction == "forward"):
            raise InvalidArgumentError("dy is an input of the backward direction, and of no other")
        if not 0 <= self.dim < len(self.x.shape) or not self.x.numel:
            raise InvalidArgumentError(f"a tensor of shape {self.x.shape} has no elements along a dimension {self.dim}")
        for name, spec in {**self.inputs, **self.outputs}.items():
            if spec.dtype not in DTYPE_NAMES:
                raise UnsupportedError(f"{name} has dtype {spec.dtype}; softmax takes {', '.join(DTYPES)}")
            if spec.shape != self.x.shape:
                raise InvalidArgumentError(f"{name} must have shape {self.x.shape}, not {spec.shape}")
            if name in self.outputs and spec.overlaps_itself:
                raise InvalidArgumentError(f"{name} is written, and its strides {spec.strides} make elements overlap")

    @staticmethod
    def of(
        direction: str, log: bool, dim: int, x: TensorSpec, y: TensorSpec | None = None, dy: TensorSpec | None = None
    ) -> SoftmaxProblem:
        """As in PyTorch, the output is contiguous, and a negative `dim` counts from the last."""
        y = y or TensorSpec.dense(x.shape, x.dtype)
        dim = dim + len(x.shape) if -len(x.shape) <= dim < 0 else dim
        return SoftmaxProblem(direction, log, dim, x, y, dy or (y if direction == "backward" else None))

    @staticmethod
    def from_tensors(x: Tensor, dim: int, direction: str = "forward", log: bool = False) -> SoftmaxProblem:
        """Meta tensors are enough."""
        spec = TensorSpec.of(x) if direction == "forward" else TensorSpec.dense(x.shape, x.dtype)
        return SoftmaxProblem.of(direction, log, dim, spec)

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {"x": self.x} if self.dy is None else {"dy": self.dy, "y": self.y}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"y": self.y} if self.dy is None else {"dx": self.x}

    @property
    def flops(self) -> int:
        return 5 * self.x.numel

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        is_forward = self.direction == "forward"
        return (
            [replace(self, direction="backward", x=replace(self.y, dtype=self.x.dtype), dy=self.y)]
            if is_forward
            else ()
        )

    def canonical(self, any_batch: bool = False) -> SoftmaxProblem:
        return self  # a row's length alone decides its sum

    @classmethod
    def from_words(cls, words: Sequence[str]) -> SoftmaxProblem:
        """Reads the likes of `forward bf16 log x=128x1000 dim=1`."""
        direction, kind, tensors, settings = ProblemString.read(words, ("x", "y", "dy"), {"dim": int})
        if kind not in ("plain", "log"):
            raise InvalidArgumentError(f"a softmax is plain or log, not {kind!r}")
        return cls.of(direction, kind == "log", settings.get("dim", -1), **tensors)

    def __str__(self) -> str:
        usual = {"x": None, "y": TensorSpec.dense(self.x.shape, self.x.dtype), "dy": self.y}
        tensors = {name: spec for name in usual if (spec := getattr(self, name)) and spec != usual[name]}
        kind = "log" if self.log else "plain"
        return f"{self.primitive} {ProblemString(self.direction, kind, tensors, {'dim': self.dim})}"
