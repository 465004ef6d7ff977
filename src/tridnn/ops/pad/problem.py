"""One direction of one padding layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem, nearby
from tridnn.core.problem_string import ProblemString, integers
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec

MODES = ("reflect", "replicate")


def margins(padding: Sequence[int]) -> list[tuple[int, int]]:
    """The amounts before and after each axis, from PyTorch's list, which starts at the last axis."""
    return [(padding[place], padding[place + 1]) for place in range(len(padding) - 2, -1, -2)]


def padded_shape(shape: Sequence[int], mode: str, padding: Sequence[int]) -> tuple[int, ...]:
    """Checks a call. An input of one sample may lack that dimension."""
    if mode not in MODES:
        raise InvalidArgumentError(f"the mode must be {' or '.join(MODES)}, not {mode!r}")
    if len(padding) not in (2, 4, 6):
        raise InvalidArgumentError(f"the padding must be 2, 4 or 6 integers, not {tuple(padding)}")
    if len(shape) - (rank := len(padding) // 2) not in (1, 2):
        raise InvalidArgumentError(f"{rank}-D padding takes {rank + 1} or {rank + 2} dimensions, not {len(shape)}")
    sizes = tuple(shape[-rank:])
    axes = list(zip(sizes, margins(padding), strict=True))
    if mode == "reflect" and any(amount >= size for size, amounts in axes for amount in amounts):
        raise InvalidArgumentError(f"a reflection by {tuple(padding)} must be shorter than the image {sizes}")
    image = [before + size + after for size, (before, after) in axes]
    if any(size < 1 for size in image):
        raise InvalidArgumentError(f"a padding of {tuple(padding)} leaves nothing of the image {sizes}")
    return (*shape[:-rank], *image)


@dataclass(frozen=True, repr=False)
class PadProblem(Problem):
    """`x` and `y` describe the input and the output, or their gradients. Each has its own layout.

    `padding` is PyTorch's: before and after the last axis, then the one before it. A negative amount crops.
    """

    primitive: ClassVar[str] = "pad"

    direction: str
    mode: str
    padding: tuple[int, ...]
    x: TensorSpec
    y: TensorSpec

    def __post_init__(self) -> None:
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        if self.y.shape != (shape := padded_shape(self.x.shape, self.mode, self.padding)):
            raise InvalidArgumentError(f"the output, or its gradient, must have shape {shape}, not {self.y.shape}")
        if len(shape) != len(self.padding) // 2 + 2 or not self.x.numel:
            raise InvalidArgumentError(f"x must have samples, channels and the padded axes, none empty: {self.x.shape}")
        if self.x.dtype not in DTYPE_NAMES or self.y.dtype != self.x.dtype:
            raise UnsupportedError(f"padding takes one of {', '.join(DTYPES)}, not {self.x.dtype} to {self.y.dtype}")
        for name, spec in self.outputs.items():
            if spec.overlaps_itself:
                raise InvalidArgumentError(f"{name} is written, and its strides {spec.strides} make elements overlap")

    @staticmethod
    def of(direction: str, mode: str, padding: Sequence[int], x: TensorSpec, y: TensorSpec | None = None) -> PadProblem:
        return PadProblem(direction, mode, tuple(padding), x, y or x.densified(padded_shape(x.shape, mode, padding)))

    @staticmethod
    def from_tensors(x: Tensor, padding: Sequence[int], mode: str, direction: str = "forward") -> PadProblem:
        """Meta tensors are enough."""
        spec = TensorSpec.of(x)
        return PadProblem.of(direction, mode, padding, spec if direction == "forward" else spec.densified())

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
    def flops(self) -> int:
        return self.y.numel

    @property
    def record_key(self) -> str:
        x, y = (spec.densified((nearby(spec.shape[0]), *spec.shape[1:])) for spec in (self.x, self.y))
        return str(replace(self, x=x, y=y))

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        x = self.y.densified(self.x.shape)
        return [replace(self, direction="backward", x=x)] if self.direction == "forward" else ()

    def canonical(self, any_batch: bool = False) -> PadProblem:
        return self  # the padding alone decides the sums

    @classmethod
    def from_words(cls, words: Sequence[str]) -> PadProblem:
        """Reads the likes of `forward bf16 reflect x=8x64x56x56 padding=1`, or `padding=2,0,1,1`."""
        direction, mode, tensors, settings = ProblemString.read(words, ("x", "y"), {"padding": integers})
        padding, rank = settings.get("padding", ()), len(tensors["x"].shape) - 2
        return cls.of(direction, mode, padding * 2 * rank if len(padding) == 1 else padding, **tensors)

    def __str__(self) -> str:
        tensors = {"x": self.x} if self.y == self.x.densified(self.y.shape) else {"x": self.x, "y": self.y}
        return f"{self.primitive} {ProblemString(self.direction, self.mode, tensors, {'padding': self.padding})}"
