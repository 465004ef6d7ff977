"""One rank's step of a batch norm whose batch lies on several.

statistics: the mean and invstd of its own samples. forward: y, from those of the whole batch.
backward_sums: its own sums of dy and of dy * (x - mean), with dweight and dbias. backward: dx, from the whole batch's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.problem import Problem
from tridnn.core.problem_string import ProblemString
from tridnn.core.tensors import TensorSpec, accumulator_dtype
from tridnn.ops.norm.problem import Normalization, NormProblem

_GIVEN = {
    "statistics": ("x",),
    "forward": ("x", "weight", "bias"),
    "backward_sums": ("x", "weight", "dy"),
    "backward": ("x", "weight", "dy"),
}


@dataclass(frozen=True, repr=False)
class SyncNormProblem(Problem):
    """`local` is the batch norm on one rank that has these tensors, and whose kernels do the work."""

    primitive: ClassVar[str] = "sync_norm"

    direction: str
    local: NormProblem
    ranks: int

    @staticmethod
    def of(
        direction: str, given: Mapping[str, TensorSpec], result: TensorSpec | None = None, ranks: int = 1
    ) -> SyncNormProblem:
        """`result` describes y or dx. Only the backward direction depends on the number of ranks."""
        if direction not in _GIVEN:
            raise InvalidArgumentError(f"direction must be one of {', '.join(_GIVEN)}, not {direction!r}")
        if unknown := given.keys() - _GIVEN[direction]:
            raise InvalidArgumentError(f"the {direction} direction has no {min(unknown)}")
        if ranks < 1:
            raise InvalidArgumentError(f"ranks must be at least 1, not {ranks}")
        saved = {} if direction == "statistics" else dict.fromkeys(("mean", "invstd"), _per_channel(given["x"]))
        layer = Normalization("running" if direction == "forward" else "batch")
        local = NormProblem.of(
            "backward" if "dy" in _GIVEN[direction] else "forward", layer, {**given, **saved}, result
        )
        return SyncNormProblem(direction, local, ranks if direction == "backward" else 1)

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        if self.direction != "backward":
            return self.local.inputs
        counts = TensorSpec((self.ranks,), (1,), torch.int32, aligned=False)
        return {
            **self.local.inputs,
            **dict.fromkeys(("sum_dy", "sum_dy_xmu"), _per_channel(self.local.x)),
            "counts": counts,
        }

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        sums = dict.fromkeys(("sum_dy", "sum_dy_xmu"), _per_channel(self.local.x).densified())
        names = {
            "statistics": ("mean", "invstd"),
            "forward": ("y",),
            "backward_sums": (*sums, "dweight", "dbias"),
            "backward": ("dx",),
        }
        return {name: {**self.local.outputs, **sums}[name] for name in names[self.direction]}

    @property
    def flops(self) -> int:
        return self.local.flops // 2

    @property
    def record_key(self) -> str:
        return f"{self.primitive} {self.direction} {self.local.record_key.split(maxsplit=2)[2]}"

    def canonical(self, any_batch: bool = False) -> SyncNormProblem:
        return replace(self, local=self.local.canonical())

    @classmethod
    def from_words(cls, words: Sequence[str]) -> SyncNormProblem:
        """Reads the likes of `backward bf16 batch x=8x64x56x56:last weight=64:fp32 ranks=8`."""
        direction, kind, tensors, settings = ProblemString.read(
            words, ("x", "weight", "bias", "dy", "result"), {"ranks": int}
        )
        if kind != "batch":
            raise InvalidArgumentError(f"only a batch norm is synchronised, not {kind!r}")
        given = {name: spec for name, spec in tensors.items() if name != "result"}
        return cls.of(direction, given, tensors.get("result"), **settings)

    def __str__(self) -> str:
        named, usual = {**self.local.inputs, "result": self.local.result}, self.local.x.densified()
        names = (name for name in (*_GIVEN[self.direction], "result") if name in named)
        tensors = {name: named[name] for name in names if name == "x" or named[name] != usual}
        settings = {"ranks": self.ranks} if self.ranks > 1 else {}
        return f"{self.primitive} {ProblemString(self.direction, 'batch', tensors, settings)}"


def _per_channel(x: TensorSpec) -> TensorSpec:
    """It may lie anywhere: SyncBatchNorm cuts these from the buffer that it exchanged."""
    if len(x.shape) < 2:
        raise InvalidArgumentError(f"the input must have samples and channels, and has shape {x.shape}")
    return TensorSpec(x.shape[1:2], (1,), accumulator_dtype(x.dtype), aligned=False)
