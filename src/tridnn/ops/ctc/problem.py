"""The CTC loss of each sample of a batch, alone or with its gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem, nearby
from tridnn.core.problem_string import ProblemString
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec, accumulator_dtype

MAX_LABELS = 8191  # one program holds all states of a sample


@dataclass(frozen=True, repr=False)
class CtcProblem(Problem):
    """`x` holds log-probabilities: steps x samples x classes. No target is longer than `labels`.

    The rows of the operand `lengths` are the input lengths, the target lengths, and where each target starts in the
    flattened `targets`. As in cuDNN and MIOpen, one call gives the losses and their gradient: that is `training`.
    """

    primitive: ClassVar[str] = "ctc"

    direction: str
    x: TensorSpec
    labels: int
    blank: int = 0
    zero_infinity: bool = False

    def __post_init__(self) -> None:
        if self.direction not in ("inference", "training"):
            raise InvalidArgumentError(f"direction must be inference or training, not {self.direction!r}")
        if len(self.x.shape) != 3 or not self.x.numel:
            raise InvalidArgumentError(f"x must be steps x samples x classes and not empty, not {self.x.shape}")
        if not 0 <= self.blank < self.x.shape[2]:
            raise InvalidArgumentError(f"blank must be one of the {self.x.shape[2]} classes, not {self.blank}")
        if self.labels < 1:
            raise InvalidArgumentError(f"labels, the room for each target, must be positive, not {self.labels}")
        if self.x.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"x has dtype {self.x.dtype}; CTC takes {', '.join(DTYPES)}")
        if self.labels > MAX_LABELS:
            raise UnsupportedError(f"a target may have {self.labels} labels; CTC takes up to {MAX_LABELS}")

    @staticmethod
    def from_tensors(
        x: Tensor, labels: int, direction: str = "training", blank: int = 0, zero_infinity: bool = False
    ) -> CtcProblem:
        """A meta tensor is enough."""
        return CtcProblem(direction, TensorSpec.of(x), labels, blank, zero_infinity)

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        shapes = {"targets": (self.x.shape[1], self.labels), "lengths": (3, self.x.shape[1])}
        integers = {name: TensorSpec.dense(shape, torch.int64) for name, shape in shapes.items()}
        return {"x": self.x} | {name: replace(spec, aligned=False) for name, spec in integers.items()}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        loss = {"loss": TensorSpec.dense(self.x.shape[1:2], accumulator_dtype(self.x.dtype))}
        return loss | {"dx": TensorSpec.dense(self.x.shape, self.x.dtype)} if self.direction == "training" else loss

    @property
    def flops(self) -> int:
        steps, samples, _ = self.x.shape
        return steps * samples * (2 * self.labels + 1) * (24 if self.direction == "training" else 8)

    @property
    def record_key(self) -> str:
        steps, samples, classes = self.x.shape
        x = TensorSpec.dense((nearby(steps), nearby(samples), classes), self.x.dtype)
        return str(CtcProblem(self.direction, x, nearby(self.labels + 1) - 1))

    def canonical(self, any_batch: bool = False) -> CtcProblem:
        return self  # a sample's own lengths alone decide its sums

    @classmethod
    def from_words(cls, words: Sequence[str]) -> CtcProblem:
        """Reads the likes of `training fp32 plain x=500x32x29 labels=100 blank=28`."""
        direction, kind, tensors, settings = ProblemString.read(words, ("x",), {"labels": int, "blank": int})
        if kind not in ("plain", "zero_infinity"):
            raise InvalidArgumentError(f"a CTC loss is plain or zero_infinity, not {kind!r}")
        if "labels" not in settings:
            raise InvalidArgumentError("labels is missing: the length of the longest target, such as labels=100")
        return cls(direction, tensors["x"], zero_infinity=kind == "zero_infinity", **settings)

    def __str__(self) -> str:
        settings = {"labels": self.labels} | ({"blank": self.blank} if self.blank else {})
        kind = "zero_infinity" if self.zero_infinity else "plain"
        return f"{self.primitive} {ProblemString(self.direction, kind, {'x': self.x}, settings)}"
