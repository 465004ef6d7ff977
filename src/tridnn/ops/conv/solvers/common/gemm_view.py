"""The GEMM view of a convolution: every problem is an fprop, a dgrad or a wgrad over six-dimensional tensors.

Fprop and dgrad reduce over taps and channels, and share `FpropView` and its kernels. Wgrad reduces over pixels. A
transposed convolution only exchanges the roles of x and y, so its forward direction is a dgrad.

Images (activations and their gradients) are [N, G, C, D, H, W], and filters [K, G, C, T, R, S]. G counts the groups,
and C and K the channels read and written within one. Missing spatial axes come first, and have size 1.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv
from tridnn.core.schedule import View
from tridnn.core.target import Target
from tridnn.core.tensors import TensorSpec
from tridnn.kernels.indexing import needs_int64_index
from tridnn.ops.conv.problem import ConvProblem

SPACE = (3, 4, 5)


@dataclass(frozen=True)
class Axis:
    """One spatial axis: position p of y and tap t meet position `p * stride + t * dilation - pad` of x."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @property
    def reach(self) -> int:
        """The extent of the dilated filter."""
        return (self.taps - 1) * self.dilation + 1

    def flipped(self) -> Axis:
        """At a stride of 1, the axis on which x and y exchange roles, with the taps in reverse."""
        return replace(self, pad=self.reach - 1 - self.pad)


@dataclass(frozen=True)
class FpropView:
    """result = epilogue(source * weights). In fprop the source is x; in dgrad it is dy, and K and C are exchanged."""

    source: View
    weights: View
    result: View
    axes: tuple[Axis, ...]
    is_dgrad: bool = False
    tf32: bool = False
    padding_mode: str = "zeros"
    epilogue: Mapping[str, View] = field(default_factory=dict)
    activation: Activation = Activation()  # noqa: RUF009 - frozen
    block: tuple[int, ...] = (1, 1, 1)  # output positions that one GEMM pixel stands for, each with its own filters
    has_structural_zeros: bool = False  # the weights hold zeros for terms that the sum does not have

    @staticmethod
    def of(problem: ConvProblem, target: Target) -> FpropView:
        source, _, *epilogue = problem.inputs
        (result,) = problem.outputs
        is_dgrad = problem.geometry.transposed == (problem.direction == "forward")
        weights = _filter(problem, "w")
        return FpropView(
            grouped(problem, source),
            weights.permute(2, 1, 0, *SPACE) if is_dgrad else weights,
            grouped(problem, result),
            _axes(problem),
            is_dgrad,
            problem.tf32 and target.has_tf32,
            problem.geometry.padding_mode,
            {name: grouped(problem, name) if name == "residual" else problem.view(name) for name in epilogue},
            problem.epilogue.activation,
        )

    def as_fprop(self) -> FpropView:
        """Rewrites a dgrad of stride 1 as an fprop with the filter flipped."""
        if not self.is_dgrad:
            return self
        axes = tuple(axis.flipped() for axis in self.axes)
        return replace(self, weights=self.weights.flip(3).flip(4).flip(5), axes=axes, is_dgrad=False)

    @property
    def images(self) -> list[View]:
        """The source, the result, and the residual if there is one."""
        return [self.source, self.result, *(view for name, view in self.epilogue.items() if name == "residual")]

    def with_images(self, images: Sequence[View]) -> FpropView:
        source, result, *residual = images
        epilogue = {**self.epilogue, **dict(zip(["residual"], residual, strict=False))}
        return replace(self, source=source, result=result, epilogue=epilogue)

    @property
    def phases(self) -> tuple[int, ...]:
        """The stride phases per axis: a dgrad's outputs fall into `stride` classes, each with its own taps."""
        return tuple(axis.stride if self.is_dgrad else 1 for axis in self.axes)

    @property
    def terms(self) -> int:
        """Of an average sum."""
        return math.prod(self.weights.shape[2:]) // math.prod(self.phases)

    @property
    def positions(self) -> tuple[int, ...]:
        """The samples, then the result positions of one phase along each axis."""
        return (self.result.shape[0], *map(cdiv, self.result.shape[3:], map(max, self.phases, self.block)))

    @property
    def int64_index(self) -> bool:
        views = (self.source, self.weights, self.result, *self.epilogue.values())
        return needs_int64_index(views, *_coordinate_bounds(self.axes, self.source, self.result))


@dataclass(frozen=True)
class WgradView:
    """result[k, g, c, tap] = the sum over pixels of dy[k] * x[c], with x shifted by the tap."""

    x: View
    dy: View
    result: View
    axes: tuple[Axis, ...]
    tf32: bool = False
    padding_mode: str = "zeros"

    @staticmethod
    def of(problem: ConvProblem, target: Target) -> WgradView:
        x, dy = ("dy", "x") if problem.geometry.transposed else ("x", "dy")
        return WgradView(
            grouped(problem, x),
            grouped(problem, dy),
            _filter(problem, "dw"),
            _axes(problem),
            problem.tf32 and target.has_tf32,
            problem.geometry.padding_mode,
        )

    @property
    def positions(self) -> tuple[int, ...]:
        return (self.dy.shape[0], *self.dy.shape[3:])

    @property
    def pixels(self) -> int:
        return math.prod(self.positions)

    @property
    def int64_index(self) -> bool:
        views = (self.x, self.dy, self.result)
        return needs_int64_index(views, *_coordinate_bounds(self.axes, self.x, self.dy))


def is_channels_last(image: TensorSpec) -> bool:
    """Whether an image is channels-last. A single channel fits either format, and counts as channels-first."""
    return image.channels_last and image.shape[1] > 1


def grouped(problem: ConvProblem, operand: str) -> View:
    """Views an image operand as [N, G, C, D, H, W]."""
    view = problem.view(operand)
    return view.unsqueeze(2, 5 - len(view.shape)).unflatten(1, problem.geometry.groups)


def _filter(problem: ConvProblem, operand: str) -> View:
    view = problem.view(operand)
    view = view.unsqueeze(2, 5 - len(view.shape)).unflatten(0, problem.geometry.groups).permute(1, 0, 2, *SPACE)
    for dim in SPACE if problem.geometry.flip else ():
        view = view.flip(dim)
    return view


def _axes(problem: ConvProblem) -> tuple[Axis, ...]:
    geometry = problem.geometry
    image = problem.y if geometry.transposed else problem.x
    given = zip(problem.w.shape[2:], geometry.stride, geometry.dilation, geometry.pad_before, strict=True)
    padded = map(sum, zip(image.shape[2:], geometry.pad_before, geometry.pad_after, strict=True))
    # A stride past the padded image is never taken, and would only add phases that own no position.
    axes = tuple(
        Axis(taps, min(stride, max(size, 1)), dilation if taps > 1 else 1, pad)
        for (taps, stride, dilation, pad), size in zip(given, padded, strict=True)
    )
    return (Axis(),) * (3 - len(axes)) + axes


def _coordinate_bounds(axes: tuple[Axis, ...], one: View, other: View) -> list[int]:
    """Bounds the coordinates: padding and dilation take them past the tensors, and finding a phase squares a stride."""
    sizes = map(min, one.shape[3:], other.shape[3:])
    return [(size + axis.stride) * axis.stride + axis.reach + axis.pad for size, axis in zip(sizes, axes, strict=True)]
