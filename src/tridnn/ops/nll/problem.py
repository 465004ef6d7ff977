"""One direction of a negative log-likelihood loss."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem
from tridnn.core.problem_string import ProblemString
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec

REDUCTIONS = ("none", "mean", "sum")  # in the order of aten's numbers


@dataclass(frozen=True, repr=False)
class NllProblem(Problem):
    """`x` describes the log-probabilities, or their gradient: samples x classes, and any further dimensions."""

    primitive: ClassVar[str] = "nll"

    direction: str
    reduction: str
    x: TensorSpec
    target: TensorSpec
    weight: TensorSpec | None = None
    dy: TensorSpec | None = None
    ignore_index: int = -100

    def __post_init__(self) -> None:
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        if self.reduction not in REDUCTIONS:
            raise InvalidArgumentError(f"reduction must be none, mean or sum, not {self.reduction!r}")
        if (self.dy is None) != (self.direction == "forward"):
            raise InvalidArgumentError("dy is an input of the backward direction, and of no other")
        if len(self.x.shape) < 2 or not self.x.numel:
            raise InvalidArgumentError(f"x must have samples and classes and not be empty, not {self.x.shape}")
        if self.x.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"x has dtype {self.x.dtype}; the NLL loss takes {', '.join(DTYPES)}")
        if not -(2**63) <= self.ignore_index < 2**63:
            raise InvalidArgumentError(f"ignore_index must fit 64 bits, not {self.ignore_index}")
        wanted = {"target": _target_of(self.x), "weight": TensorSpec.dense(self.x.shape[1:2], self.x.dtype)}
        for name, usual in (wanted | {"dy": _loss_of(self.x, self.reduction)}).items():
            if (spec := getattr(self, name)) and (spec.shape, spec.dtype) != (usual.shape, usual.dtype):
                raise InvalidArgumentError(
                    f"{name} must be {usual.dtype} of shape {usual.shape}, not {spec.dtype} of shape {spec.shape}"
                )
        if self.dy and self.x.overlaps_itself:
            raise InvalidArgumentError(f"dx is written, and its strides {self.x.strides} make elements overlap")

    @staticmethod
    def from_tensors(
        x: Tensor, weight: Tensor | None = None, direction: str = "forward", reduction: str = "mean"
    ) -> NllProblem:
        """Meta tensors are enough. The target is contiguous."""
        spec, weights = TensorSpec.of(x), None if weight is None else TensorSpec.of(weight)
        dy = _loss_of(spec, reduction) if direction == "backward" else None
        return NllProblem(direction, reduction, spec.densified() if dy else spec, _target_of(spec), weights, dy)

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        labels = {"target": self.target} | ({"weight": self.weight} if self.weight else {})
        if self.dy is None:
            return {"x": self.x} | labels
        total = {"total_weight": TensorSpec((), (), self.x.dtype, aligned=False)} if self.reduction == "mean" else {}
        return {"dy": self.dy} | labels | total

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        if self.dy:
            return {"dx": self.x}
        return {"y": _loss_of(self.x, self.reduction), "total_weight": TensorSpec((), (), self.x.dtype)}

    @property
    def flops(self) -> int:
        return 2 * self.target.numel

    @property
    def least_traffic(self) -> int:
        unread = 0 if self.dy else max(min(self.x.numel, self.x.span) - self.target.numel, 0)
        return super().least_traffic - unread * self.x.dtype.itemsize

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        return () if self.dy else [replace(self, direction="backward", x=self.x.densified(), dy=self.outputs["y"])]

    def canonical(self, any_batch: bool = False) -> NllProblem:
        return self  # the number of pixels alone decides the sums

    @classmethod
    def from_words(cls, words: Sequence[str]) -> NllProblem:
        """Reads the likes of `forward fp32 mean x=8x21x512x512 weight=21 ignore_index=255`."""
        names = ("x", "target", "weight", "dy")
        direction, reduction, tensors, settings = ProblemString.read(words, names, {"ignore_index": int})
        x, dy = tensors["x"], _loss_of(tensors["x"], reduction) if direction == "backward" else None
        target = replace(tensors.get("target", _target_of(x)), dtype=torch.int64)
        return cls(direction, reduction, x, target, tensors.get("weight"), tensors.get("dy", dy), **settings)

    def __str__(self) -> str:
        tensors = {"x": self.x} | ({"weight": self.weight} if self.weight else {})
        if self.target != _target_of(self.x):
            tensors["target"] = replace(self.target, dtype=self.x.dtype)  # its own goes without saying
        if self.dy and self.dy != _loss_of(self.x, self.reduction):
            tensors["dy"] = self.dy
        settings = {"ignore_index": self.ignore_index} if self.ignore_index != -100 else {}
        return f"{self.primitive} {ProblemString(self.direction, self.reduction, tensors, settings)}"


def _target_of(x: TensorSpec) -> TensorSpec:
    return TensorSpec.dense(x.shape[:1] + x.shape[2:], torch.int64)


def _loss_of(x: TensorSpec, reduction: str) -> TensorSpec:
    """A reduced loss, or its gradient, is one number at any address."""
    return replace(_target_of(x), dtype=x.dtype) if reduction == "none" else TensorSpec((), (), x.dtype, aligned=False)
