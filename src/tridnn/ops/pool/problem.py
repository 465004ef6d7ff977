"""One direction of one pooling layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem, nearby
from tridnn.core.problem_string import ProblemString, integers, switch
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec
from tridnn.ops.pool.window import Sizes, Window

_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("size", "stride", "padding", "dilation", "post_padding"), integers),
    **dict.fromkeys(("ceil_mode", "count_include_pad", "adaptive", "indices", "zero_padding"), switch),
    "divisor": int,
}


@dataclass(frozen=True, repr=False)
class PoolProblem(Problem):
    """`x` and `y` describe the layer's input and output, or their gradients.

    `indices` give each maximum's place in its image, counted row by row. The forward direction may do without them.
    """

    primitive: ClassVar[str] = "pool"

    direction: str
    window: Window
    x: TensorSpec
    y: TensorSpec
    indices: TensorSpec | None = None

    def __post_init__(self) -> None:
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        if self.y.shape != (shape := self.window.output_shape(self.x.shape)):
            raise InvalidArgumentError(f"the output, or its gradient, must have shape {shape}, not {self.y.shape}")
        if self.x.dtype not in DTYPE_NAMES or self.y.dtype != self.x.dtype:
            raise UnsupportedError(f"pooling takes one of {', '.join(DTYPES)}, not {self.x.dtype} to {self.y.dtype}")
        if self.indices and (self.window.mode, self.indices.shape) != ("max", shape):
            raise InvalidArgumentError(f"indices belong to max pooling, and must have shape {shape}")
        index_dtypes = (torch.int64, torch.int32) if math.prod(self.x.shape[2:]) <= 2**31 else (torch.int64,)
        if self.indices and self.indices.dtype not in index_dtypes:
            raise InvalidArgumentError("indices must be int64, or int32 for an image of at most 2^31 pixels")
        if self.direction == "backward" and self.window.mode == "max" and not self.indices:
            raise InvalidArgumentError("the gradient of max pooling needs the indices")
        for name, spec in self.outputs.items():
            if spec.overlaps_itself:
                raise InvalidArgumentError(f"{name} is written, and its strides {spec.strides} make elements overlap")

    @staticmethod
    def of(
        direction: str, window: Window, x: TensorSpec, y: TensorSpec | None = None, indices: bool = True
    ) -> PoolProblem:
        y = y or x.densified(window.output_shape(x.shape))
        places = replace(y.densified(), dtype=torch.int64) if indices and window.mode == "max" else None
        return PoolProblem(direction, window, x, y, places)

    @staticmethod
    def from_tensors(x: Tensor, mode: str, size: Sizes, direction: str = "forward", **settings: Any) -> PoolProblem:
        """Keywords are `stride`, `padding`, `dilation`, `ceil_mode`, `count_include_pad`, `divisor` and `adaptive`."""
        spec, window = TensorSpec.of(x), Window.of(mode, x.dim() - 2, size, **settings)
        return PoolProblem.of(direction, window, spec if direction == "forward" else spec.densified())

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {"x": self.x} if self.direction == "forward" else {"dy": self.y, **self._indices}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"y": self.y, **self._indices} if self.direction == "forward" else {"dx": self.x}

    @property
    def _indices(self) -> dict[str, TensorSpec]:
        return {"indices": self.indices} if self.indices else {}

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {"x": self.x.shape, "y": self.y.shape}

    @property
    def flops(self) -> int:
        return self.x.numel if self.window.is_adaptive else self.y.numel * math.prod(self.window.size)

    @property
    def record_key(self) -> str:
        x = self.x.densified((nearby(self.x.shape[0]), *self.x.shape[1:]))
        return str(PoolProblem.of(self.direction, self.window, x, indices=bool(self.indices)))

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        has_gradient = self.direction == "forward" and (self.indices or self.window.mode != "max")
        return [replace(self, direction="backward", x=self.x.densified())] if has_gradient else ()

    def canonical(self, any_batch: bool = False) -> PoolProblem:
        return replace(self, x=self.x.densified(), y=self.y.densified())  # the batch decides no sum

    @classmethod
    def from_words(cls, words: Sequence[str]) -> PoolProblem:
        """Reads the likes of `forward bf16 max x=8x64x112x112:last size=3 stride=2 padding=1`."""
        direction, mode, tensors, given = ProblemString.read(words, ("x", "y", "argmax"), _READERS)
        settings: dict[str, Any] = {"size": (), **given}
        x, indices = tensors["x"], settings.pop("indices", True)
        found = cls.of(direction, Window.of(mode, len(x.shape) - 2, **settings), x, tensors.get("y"), indices)
        return replace(found, indices=tensors.get("argmax", found.indices))

    def __str__(self) -> str:
        window = self.window
        usual = Window.of(window.mode, len(window.size), window.size)._asdict() | {"size": None}
        settings = {name: value for name, value in window._asdict().items() if value != usual[name]}
        if window.mode == "max" and not self.indices:
            settings["indices"] = False
        tensors = {"x": self.x} if self.y == self.x.densified(self.y.shape) else {"x": self.x, "y": self.y}
        if self.indices and self.indices.dtype != torch.int64:
            tensors["argmax"] = self.indices
        return f"{self.primitive} {ProblemString(self.direction, window.mode, tensors, settings)}"
