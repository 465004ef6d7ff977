"""One direction of a grid sampler."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem
from tridnn.core.problem_string import ProblemString, switch
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec

DIRECTIONS = ("forward", "backward", "backward_grid")
# Both are in the order of aten's numbers. Each mode has its taps along one axis.
MODES = {"bilinear": 2, "nearest": 1, "bicubic": 4}
PADDINGS = ("zeros", "border", "reflection")
_SETTINGS: dict[str, Callable[[str], object]] = {"padding": str, "align_corners": switch}


def output_shape(x_shape: Sequence[int], grid_shape: Sequence[int]) -> tuple[int, ...]:
    return (*x_shape[:2], *grid_shape[1:-1])


@dataclass(frozen=True, repr=False)
class GridSampleProblem(Problem):
    """`backward` gives the gradients of `x` and `grid`, and `backward_grid` the second. All results are contiguous."""

    primitive: ClassVar[str] = "grid_sample"

    direction: str
    mode: str
    x: TensorSpec
    grid: TensorSpec
    dy: TensorSpec | None = None
    padding: str = "zeros"
    align_corners: bool = False

    def __post_init__(self) -> None:
        for name, choices in {"direction": DIRECTIONS, "mode": MODES, "padding": PADDINGS}.items():
            if getattr(self, name) not in choices:
                raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if (self.dy is None) != (self.direction == "forward"):
            raise InvalidArgumentError("dy is an input of the backward directions, and of no other")
        x, grid, rank = self.x.shape, self.grid.shape, len(self.x.shape) - 2
        if rank not in (2, 3) or not self.x.numel:
            raise InvalidArgumentError(f"x must have 4 or 5 dimensions and not be empty, not {x}")
        if len(grid) != len(x) or (grid[0], grid[-1]) != (x[0], rank):
            raise InvalidArgumentError(f"for x of shape {x}, grid must be {x[0]} x {rank} sizes x {rank}, not {grid}")
        if (self.mode, rank) == ("bicubic", 3):
            raise InvalidArgumentError("bicubic is for images, and x is a batch of volumes")
        if self.dy and self.dy.shape != output_shape(x, grid):
            raise InvalidArgumentError(f"dy must have shape {output_shape(x, grid)}, not {self.dy.shape}")
        for name, spec in self.inputs.items():
            if spec.dtype != self.x.dtype:
                raise InvalidArgumentError(f"{name} must have the dtype of x, {self.x.dtype}, not {spec.dtype}")
        if self.x.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"x has dtype {self.x.dtype}; the grid sampler takes {', '.join(DTYPES)}")
        if not self.grid.numel:
            raise UnsupportedError("the grid is empty")

    @staticmethod
    def from_tensors(
        x: Tensor,
        grid: Tensor,
        direction: str = "forward",
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
    ) -> GridSampleProblem:
        """Meta tensors are enough."""
        image, points = TensorSpec.of(x), TensorSpec.of(grid)
        dy = None if direction == "forward" else _output(image, points)
        return GridSampleProblem(direction, mode, image, points, dy, padding_mode, align_corners)

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return ({"dy": self.dy} if self.dy else {}) | {"x": self.x, "grid": self.grid}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        if self.dy is None:
            return {"y": _output(self.x, self.grid)}
        dx, dgrid = (TensorSpec.dense(spec.shape, spec.dtype) for spec in (self.x, self.grid))
        return ({"dx": dx} if self.direction == "backward" else {}) | {"dgrid": dgrid}

    @property
    def flops(self) -> int:
        taps = MODES[self.mode] ** self.grid.shape[-1]
        return (6 if self.dy else 2) * taps * _output(self.x, self.grid).numel

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        direction = "backward" if "x" in needs_grad else "backward_grid"
        return () if self.dy else [replace(self, direction=direction, dy=self.outputs["y"])]

    def canonical(self, any_batch: bool = False) -> GridSampleProblem:
        return self  # the channels and their memory format alone decide the sums in floating point

    @classmethod
    def from_words(cls, words: Sequence[str]) -> GridSampleProblem:
        """Reads the likes of `forward fp32 bilinear x=8x3x64x64 grid=8x32x32x2 padding=border align_corners=yes`."""
        direction, mode, tensors, settings = ProblemString.read(words, ("x", "grid", "dy"), _SETTINGS)
        if "grid" not in tensors:
            raise InvalidArgumentError("grid is missing, such as grid=8x56x56x2")
        x, grid = tensors["x"], tensors["grid"]
        dy = tensors.get("dy", None if direction == "forward" else _output(x, grid))
        return cls(direction, mode, x, grid, dy, **settings)

    def __str__(self) -> str:
        tensors = {"x": self.x, "grid": self.grid}
        if self.dy and self.dy != _output(self.x, self.grid):
            tensors["dy"] = self.dy
        usual = {"padding": "zeros", "align_corners": False}
        settings = {name: value for name in usual if (value := getattr(self, name)) != usual[name]}
        return f"{self.primitive} {ProblemString(self.direction, self.mode, tensors, settings)}"


def _output(x: TensorSpec, grid: TensorSpec) -> TensorSpec:
    return TensorSpec.dense(output_shape(x.shape, grid.shape), x.dtype)
