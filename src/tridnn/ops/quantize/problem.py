"""`x / scale`, rounded to 8 bits and saturated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem
from tridnn.core.problem_string import ProblemString
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, EIGHT_BIT_DTYPES, EIGHT_BIT_NAMES, TensorSpec


@dataclass(frozen=True, repr=False)
class QuantizeProblem(Problem):
    """`x` is a vector with no gaps: the memory of any dense tensor."""

    primitive: ClassVar[str] = "quantize"

    x: TensorSpec
    result_dtype: torch.dtype
    direction: str = "forward"

    def __post_init__(self) -> None:
        if self.x.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"x has dtype {self.x.dtype}; quantize takes {', '.join(DTYPES)}")
        if self.direction != "forward" or self.x.strides != (1,) or self.result_dtype not in EIGHT_BIT_NAMES:
            raise InvalidArgumentError("quantize takes a vector with no gaps forward, to 8 bits")

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {"x": self.x, "scale": TensorSpec((1,), (1,), torch.float32, aligned=False)}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"y": TensorSpec.dense(self.x.shape, self.result_dtype)}

    @property
    def flops(self) -> int:
        return self.x.numel

    def canonical(self, any_batch: bool = False) -> QuantizeProblem:
        return self  # nothing is summed, so every schedule gives the same bits

    @classmethod
    def from_words(cls, words: Sequence[str]) -> QuantizeProblem:
        """Reads the likes of `forward bf16 int8 x=4096`."""
        text = ProblemString.read(words, ["x"], {})
        if text.kind not in EIGHT_BIT_DTYPES:
            raise InvalidArgumentError(f"quantize gives one of {', '.join(EIGHT_BIT_DTYPES)}, not {text.kind!r}")
        return cls(text.tensors["x"], EIGHT_BIT_DTYPES[text.kind], text.direction)

    def __str__(self) -> str:
        return (
            f"{self.primitive} {ProblemString(self.direction, EIGHT_BIT_NAMES[self.result_dtype], {'x': self.x}, {})}"
        )
