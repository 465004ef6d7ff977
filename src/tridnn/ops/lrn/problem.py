"""One direction of a local response norm: `x / (k + alpha * mean(x^2)) ^ beta`, with the mean over nearby channels."""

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

CONSTANTS = {"alpha": 1e-4, "beta": 0.75, "k": 1.0}  # unless a call sets others
MAX_SIZE = 2**30


@dataclass(frozen=True, repr=False)
class LrnProblem(Problem):
    """`result` describes y, or backward dx. A window starts `size // 2` channels back, and is zero-padded."""

    primitive: ClassVar[str] = "lrn"

    direction: str
    size: int
    x: TensorSpec
    result: TensorSpec
    dy: TensorSpec | None = None

    def __post_init__(self) -> None:
        shape = self.x.shape
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        if (self.dy is None) != (self.direction == "forward"):
            raise InvalidArgumentError("dy is an input of the backward direction, and of no other")
        if len(shape) < 3 or 0 in shape:
            raise InvalidArgumentError(f"the input must have samples, channels and elements, and has shape {shape}")
        if not 1 <= self.size <= MAX_SIZE:
            raise InvalidArgumentError(f"size must be from 1 to 2^30, not {self.size}")
        for name, spec in {**self.inputs, **self.outputs}.items():
            if spec.dtype not in DTYPE_NAMES:
                raise UnsupportedError(f"{name} has dtype {spec.dtype}; local response norm takes {', '.join(DTYPES)}")
            if spec.shape != shape:
                raise InvalidArgumentError(f"{name} must have shape {shape}, not {spec.shape}")
        if self.result.overlaps_itself:
            raise InvalidArgumentError(f"the result's strides {self.result.strides} make elements overlap")

    @staticmethod
    def of(
        direction: str, size: int, x: TensorSpec, result: TensorSpec | None = None, dy: TensorSpec | None = None
    ) -> LrnProblem:
        """By default, the other tensors are dense, in x's memory format."""
        usual = x.densified()
        return LrnProblem(direction, size, x, result or usual, dy or (usual if direction == "backward" else None))

    @staticmethod
    def from_tensors(x: Tensor, size: int, direction: str = "forward") -> LrnProblem:
        """Meta tensors are enough."""
        return LrnProblem.of(direction, size, TensorSpec.of(x))

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {"x": self.x} if self.dy is None else {"x": self.x, "dy": self.dy}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"y" if self.dy is None else "dx": self.result}

    @property
    def flops(self) -> int:
        return self.x.numel * (2 * min(self.size, self.x.shape[1]) + 5) * len(self.inputs)

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        dx = replace(self.result, dtype=self.x.dtype)
        return [replace(self, direction="backward", result=dx, dy=self.result)] if self.dy is None else ()

    def canonical(self, any_batch: bool = False) -> LrnProblem:
        return self  # a window is summed channel by channel

    @classmethod
    def from_words(cls, words: Sequence[str]) -> LrnProblem:
        """Reads the likes of `forward fp16 cross_channel x=128x96x55x55 size=5`."""
        direction, kind, tensors, settings = ProblemString.read(words, ("x", "result", "dy"), {"size": int})
        if kind != "cross_channel":
            raise InvalidArgumentError(f"a local response norm is cross_channel, not {kind!r}")
        return cls.of(direction, settings.get("size", 5), **tensors)

    def __str__(self) -> str:
        others = {
            name: spec for name in ("result", "dy") if (spec := getattr(self, name)) not in (None, self.x.densified())
        }
        text = ProblemString(self.direction, "cross_channel", {"x": self.x} | others, {"size": self.size})
        return f"{self.primitive} {text}"
