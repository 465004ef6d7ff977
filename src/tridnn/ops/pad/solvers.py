"""Padding and its gradient, both as gathers. `pixel` is a coordinate of x, and `out` one of y."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.schedule import Integer, Schedule
from tridnn.core.target import Target
from tridnn.kernels.access import widened
from tridnn.kernels.image_tiles import (
    ImageGrid,
    ImageTile,
    image_launches,
    image_tiles,
    images,
    is_channels_last,
    store_pixels,
    tile_index,
)
from tridnn.kernels.indexing import Strided, needs_int64_index
from tridnn.kernels.pdl import pdl_wait
from tridnn.ops.pad.problem import PadProblem, margins


class Axis(NamedTuple):
    x_size: Any
    y_size: Any
    before: Any  # the padding


@triton.jit
def pad_forward(
    src: Strided, dst: Strided, grid: ImageGrid, axes: tl.tuple, first_program: tl.tensor, REFLECT: tl.constexpr
) -> None:
    """A program owns a tile of y."""
    nc, out, mask = tile_index(first_program, grid)
    x, offset = images(src, nc), 0  # type: Any, Any
    for axis in tl.static_range(len(out)):
        pixel, last = out[axis] - axes[axis].before, axes[axis].x_size - 1
        pixel = last - tl.abs(last - tl.abs(pixel)) if REFLECT else tl.minimum(tl.maximum(pixel, 0), last)
        offset += pixel * x.strides[axis]
    pdl_wait(grid.PDL)
    store_pixels(dst, nc, out, tl.load(x.base + offset, mask), mask)


@triton.jit
def pad_backward(
    src: Strided, dst: Strided, grid: ImageGrid, axes: tl.tuple, first_program: tl.tensor, REFLECT: tl.constexpr
) -> None:
    """A program owns a tile of dx. It loops over as many copies of a pixel as any in the tile has: mostly one."""
    nc, pixel, mask = tile_index(first_program, grid)
    counts = ()  # type: Any
    for axis in tl.static_range(len(pixel)):
        counts = counts + (tl.max(_copy_of(pixel[axis], 0, axes[axis], REFLECT)[1]),)
    pdl_wait(grid.PDL)
    store_pixels(dst, nc, pixel, _sum_copies(images(src, nc), 0, pixel, counts, axes, mask, 0, REFLECT), mask)


@triton.jit
def _sum_copies(
    dy: Strided,
    offset: tl.tensor,
    pixel: tl.tuple,
    counts: tl.tuple,
    axes: tl.tuple,
    mask: tl.tensor,
    AXIS: tl.constexpr,
    REFLECT: tl.constexpr,
) -> Any:
    """Sums over the copies along the axes from AXIS on, the last one first. `offset` locates one on those before."""
    DOUBLE: tl.constexpr = dy.base.dtype.element_ty == tl.float64
    if len(axes) == AXIS:
        acc = widened(tl.load(dy.base + offset, mask, 0.0), DOUBLE)
    else:
        acc = tl.full(dy.base.shape, 0, tl.float64 if DOUBLE else tl.float32)
        for copy in range(counts[AXIS]):
            out, count = _copy_of(pixel[AXIS], copy, axes[AXIS], REFLECT)
            exists = mask & (copy < count) & (out >= 0) & (out < axes[AXIS].y_size)
            acc += _sum_copies(dy, offset + out * dy.strides[AXIS], pixel, counts, axes, exists, AXIS + 1, REFLECT)
    return acc


@triton.jit
def _copy_of(pixel: tl.tensor, copy: tl.tensor, axis: Axis, REFLECT: tl.constexpr) -> Any:
    """Where one of a pixel's copies lies, and how many it has. Cropping may have put some outside y."""
    own, last = pixel + axis.before, axis.x_size - 1
    if REFLECT:
        left, right = own - 2 * pixel, own + 2 * (last - pixel)
        has_left, has_right = (pixel > 0) & (left >= 0), (pixel < last) & (right < axis.y_size)
        out = tl.where(copy == 0, own, tl.where(has_left & (copy == 1), left, right))
        count = 1 + has_left.to(pixel.dtype) + has_right.to(pixel.dtype)
    else:
        first = tl.where(pixel == 0, 0, own)
        out, count = first + copy, tl.where(pixel == last, axis.y_size, own + 1) - first
    return out, count


class Gather:
    """Any padding. One thread sums each element of dx, in an order that the padding alone decides."""

    name = "gather_copies"
    version = 1

    def refusal(self, problem: PadProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: PadProblem, target: Target) -> list[ImageTile]:
        channels = problem.x.shape[1]
        has_vectors = (is_channels_last(problem.x) or is_channels_last(problem.y)) and channels % 4 == 0
        if channels < 8:
            return image_tiles(channels, has_vectors, (512, 1024))
        return image_tiles(channels, has_vectors, (2048, 1024) if problem.direction == "forward" else (1024, 2048))

    def schedule(self, problem: PadProblem, target: Target, config: ImageTile) -> Schedule:
        source, result = map(problem.view, (*problem.inputs, *problem.outputs))
        reach = 2 * max(problem.x.shape[2:]) + max(map(abs, problem.padding))  # of a mirrored coordinate
        int64_index = needs_int64_index([source, result], reach)
        axes = tuple(
            Axis(*(Integer(each, int64_index=int64_index) for each in (size, before + size + after, before)))
            for size, (before, after) in zip(problem.x.shape[2:], margins(problem.padding), strict=True)
        )
        kernel = pad_forward if problem.direction == "forward" else pad_backward
        arguments = {"axes": axes, "REFLECT": problem.mode == "reflect"}
        return Schedule(image_launches(kernel, source, result, config, target, int64_index, arguments), self.name)


SOLVERS = dict.fromkeys(("forward", "backward"), (Gather(),))
