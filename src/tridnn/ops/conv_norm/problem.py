"""Forward, a convolution and the norm that follows it. Backward, a dgrad and the gradient of the norm before it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from tridnn.core.epilogue import IDENTITY
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.problem import Problem
from tridnn.core.tensors import TensorSpec
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.norm.problem import NormProblem

CONV_PREFIX = "conv_"  # of the convolution's inputs. The other operands have the norm's names
_NORM_DIRECTIONS = {"forward": "forward", "backward_data": "backward"}


@dataclass(frozen=True, repr=False)
class ConvNormProblem(Problem):
    """The convolution's result is the norm's x, or its dy. That dy is an output only if the norm has no activation."""

    primitive: ClassVar[str] = "conv_norm"

    conv: ConvProblem
    norm: NormProblem

    def __post_init__(self) -> None:
        if _NORM_DIRECTIONS.get(self.conv.direction) != self.norm.direction:
            raise InvalidArgumentError(f"a {self.norm.direction} norm cannot follow {self.conv.direction}")
        if self.conv.is_scaled:
            raise InvalidArgumentError("a norm cannot be fused with an 8-bit convolution")
        if self.conv.result != self.norm.inputs[self.between]:
            raise InvalidArgumentError(f"the convolution's result must be the norm's {self.between}")

    @property
    def direction(self) -> str:  # type: ignore[override]
        return self.norm.direction

    @property
    def between(self) -> str:
        return "x" if self.direction == "forward" else "dy"

    @property
    def conv_names(self) -> dict[str, str]:
        return {name: CONV_PREFIX + name for name in self.conv.inputs} | dict.fromkeys(self.conv.outputs, self.between)

    @property
    def parts(self) -> Sequence[tuple[Problem, Mapping[str, str]]]:
        return (self.conv, self.conv_names), (self.norm, {})

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        of_conv = {CONV_PREFIX + name: spec for name, spec in self.conv.inputs.items()}
        return of_conv | {name: spec for name, spec in self.norm.operands if name != self.between}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        is_kept = self.direction == "forward" or self.norm.activation == IDENTITY
        return {**self.norm.outputs, **({self.between: self.conv.result} if is_kept else {})}

    @property
    def flops(self) -> int:
        return self.conv.flops + self.norm.flops

    @property
    def precision(self) -> str:
        return self.conv.precision

    @property
    def record_key(self) -> str:
        return f"{self.primitive} {self.conv.record_key} {self.norm.record_key}"

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        of_conv = [name.removeprefix(CONV_PREFIX) for name in needs_grad if CONV_PREFIX in name]
        return [*self.norm.gradients(needs_grad), *self.conv.gradients(of_conv)]

    def canonical(self, any_batch: bool = False) -> ConvNormProblem:
        """The batch stays: under `batch_invariant` the parts run unfused, and each has its own order."""
        return replace(self, conv=self.conv.canonical(), norm=self.norm.canonical())

    @classmethod
    def from_words(cls, words: Sequence[str]) -> ConvNormProblem:
        """Reads a convolution's words, and then a norm's whole problem string."""
        if NormProblem.primitive not in words:
            raise InvalidArgumentError("conv_norm must be followed by a convolution's words, then `norm` and a norm's")
        middle = words.index(NormProblem.primitive)
        return cls(ConvProblem.from_words(words[:middle]), NormProblem.from_words(words[middle + 1 :]))

    def __str__(self) -> str:
        return f"{self.primitive}{str(self.conv).removeprefix(ConvProblem.primitive)} {self.norm}"
