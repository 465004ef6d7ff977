"""One direction of one interpolation."""

from __future__ import annotations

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
from tridnn.ops.interpolate.sampling import MAX_FP32_SIZE, Sampling

_READERS: dict[str, Callable[[str], Any]] = {
    "size": integers,
    "scale_factor": lambda text: tuple(map(float, text.split(","))),
    "align_corners": switch,
    "antialias": switch,
}


@dataclass(frozen=True, repr=False)
class InterpolateProblem(Problem):
    """`x` and `y` describe the input and the output, or their gradients. Each has its own layout and dtype."""

    primitive: ClassVar[str] = "interpolate"

    direction: str
    sampling: Sampling
    x: TensorSpec
    y: TensorSpec

    def __post_init__(self) -> None:
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        if self.y.shape != self.sampling.resized(self.x.shape, self.y.shape[2:]) or not self.x.numel:
            raise InvalidArgumentError(f"an input of shape {self.x.shape} cannot be resized to {self.y.shape}")
        for name, spec in {**self.inputs, **self.outputs}.items():
            if spec.dtype not in DTYPE_NAMES:
                raise UnsupportedError(f"{name} has dtype {spec.dtype}; interpolation takes {', '.join(DTYPES)}")
            if name in self.outputs and spec.overlaps_itself:
                raise InvalidArgumentError(f"{name} is written, and its strides {spec.strides} make elements overlap")
        self.sampling.scales(self.x.shape[2:], self.y.shape[2:])

    @staticmethod
    def from_tensors(
        x: Tensor, size: Sequence[int], mode: str = "nearest", direction: str = "forward", **settings: Any
    ) -> InterpolateProblem:
        """Keywords are `align_corners`, `antialias` and `scale_factors`. Meta tensors are enough."""
        spec, sampling = TensorSpec.of(x), Sampling(mode, **settings)
        y = spec.densified(sampling.resized(spec.shape, size))
        return InterpolateProblem(direction, sampling, spec if direction == "forward" else spec.densified(), y)

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {"x": self.x} if self.direction == "forward" else {"dy": self.y}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"y": self.y} if self.direction == "forward" else {"dx": self.x}

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {"x": self.x.shape, "y": self.y.shape}

    @property
    def scales(self) -> list[float]:
        return self.sampling.scales(self.x.shape[2:], self.y.shape[2:])

    @property
    def is_double(self) -> bool:
        return torch.float64 in (self.x.dtype, self.y.dtype)

    @property
    def coordinate_dtype(self) -> torch.dtype:
        """PyTorch's: the nearest pixel is the same in every dtype."""
        is_long = max(*self.x.shape[2:], *self.y.shape[2:]) > MAX_FP32_SIZE
        return torch.float64 if is_long or (self.is_double and not self.sampling.is_nearest) else torch.float32

    @property
    def flops(self) -> int:
        taps = 1 if self.sampling.is_nearest else 4 if self.sampling.mode == "bicubic" else 2
        pixels = max(self.x.numel, self.y.numel) if self.sampling.antialias else self.y.numel
        return 2 * pixels * int(taps ** (len(self.x.shape) - 2))

    @property
    def record_key(self) -> str:
        x, y = (spec.densified((nearby(spec.shape[0]), *spec.shape[1:])) for spec in (self.x, self.y))
        return str(replace(self, x=x, y=y))

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        return [replace(self, direction="backward", x=self.x.densified())] if self.direction == "forward" else ()

    def canonical(self, any_batch: bool = False) -> InterpolateProblem:
        return replace(self, x=self.x.densified(), y=self.y.densified())  # the batch decides no sum

    @classmethod
    def from_words(cls, words: Sequence[str]) -> InterpolateProblem:
        """Reads the likes of `forward bf16 bilinear x=8x21x64x64:last size=512 align_corners=yes`."""
        direction, mode, tensors, settings = ProblemString.read(words, ("x", "y"), _READERS)
        x = tensors["x"]
        given = [settings.get(name, ()) for name in ("size", "scale_factor")]
        size, factors = (each * (len(x.shape) - 2) if len(each) == 1 else each for each in given)
        sampling = Sampling(mode, settings.get("align_corners", False), settings.get("antialias", False), factors)
        y = tensors.get("y") or x.densified(sampling.resized(x.shape, size))
        if size and size != y.shape[2:]:
            raise InvalidArgumentError(f"size {size} is not that of y, {y.shape[2:]}")
        return cls(direction, sampling, x, y)

    def __str__(self) -> str:
        mode, align_corners, antialias, factors = self.sampling
        is_usual = self.y == self.x.densified(self.y.shape)
        tensors = {"x": self.x} if is_usual else {"x": self.x, "y": self.y}
        values = (is_usual and self.y.shape[2:], factors, align_corners, antialias)
        settings = {name: value for name, value in zip(_READERS, values, strict=True) if value}
        return f"{self.primitive} {ProblemString(self.direction, mode, tensors, settings)}"
