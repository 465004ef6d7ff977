"""The backward kernels. Each element of dx gathers from the windows that cover it, so there are no atomics.

tiles.py explains the terms.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import pointers, widened, write
from tridnn.kernels.division import quotient
from tridnn.kernels.indexing import Strided, unravel
from tridnn.kernels.pdl import pdl_wait
from tridnn.ops.pool.solvers.tiles import (
    PoolGrid,
    PoolParams,
    TapLoop,
    divide_by_count,
    flat_index,
    full_tile,
    image_at,
    store_tile,
    tile_index,
    window_bounds,
)


class Cell(NamedTuple):
    """A box of dx that is one stride long on each axis. Windows cover every cell alike, so all this is constexpr."""

    WINDOWS: Any  # of each window that may cover the cell: its output coordinate less the cell's coordinate
    PIXELS: Any  # of each pixel: its offset in the cell
    COVERED_BY: Any  # of each pixel: a bit for each of WINDOWS
    PAIRED: Any  # whether two neighbouring pixels are stored as one vector


@triton.jit
def pool_backward_cells(
    dy: Strided, indices: Strided, dx: Strided, params: PoolParams, grid: PoolGrid, cell: Cell, first_program: tl.tensor
) -> None:
    """The gradient of small windows, unrolled. A program owns a tile of cells, and loads dy once for a whole cell."""
    nc, position, mask = tile_index(first_program, grid, params)
    corner = ()  # type: Any
    for axis in tl.static_range(len(position)):
        corner = corner + (position[axis] * params.stride[axis],)
    grads, argmaxes = (), ()  # type: Any, Any
    pdl_wait(params.PDL)
    for i in tl.static_range(len(cell.WINDOWS)):
        out = _add(position, cell.WINDOWS[i])
        exists = mask & _is_output(out, params)
        grad = widened(tl.load(pointers(image_at(dy, nc, position), cell.WINDOWS[i]), exists, 0.0), params.DOUBLE)
        if params.MODE == "max":
            argmax = tl.load(pointers(image_at(indices, nc, position), cell.WINDOWS[i]), exists, 0)
            argmaxes = argmaxes + (argmax.to(corner[0].dtype),)
        else:
            grad = divide_by_count(grad, out, params, dx.base.dtype.element_ty)
        grads = grads + (grad,)
    for i in tl.static_range(0, len(cell.PIXELS), 2 if cell.PAIRED else 1):
        pixel = _add(corner, cell.PIXELS[i])
        value = _pixel_gradient(grads, argmaxes, pixel, cell.COVERED_BY[i], params).to(dx.base.dtype.element_ty)
        targets, exists = pointers(image_at(dx, nc, corner), cell.PIXELS[i]), mask
        for axis in tl.static_range(len(pixel)):
            exists = exists & (pixel[axis] < params.in_shape[axis])
        if cell.PAIRED:
            other = _pixel_gradient(grads, argmaxes, _add(corner, cell.PIXELS[i + 1]), cell.COVERED_BY[i + 1], params)
            pair = tl.arange(0, 2)[None, None, :]
            tl.store(targets[:, :, None] + pair, tl.join(value, other.to(value.dtype)), exists[:, :, None])
        else:
            tl.store(targets, value, exists)


@triton.jit
def pool_backward(
    dy: Strided,
    indices: Strided,
    dx: Strided,
    params: PoolParams,
    grid: PoolGrid,
    taps: TapLoop,
    spacing: tl.tuple,
    first_program: tl.tensor,
    MAXIMA_ONLY: tl.constexpr,
) -> None:
    """The gradient of any pooling. A program owns a tile of dx, and loops over the windows that may cover a pixel.

    `spacing` holds Divisors: the strides, or for adaptive pooling the input's sizes.
    With MAXIMA_ONLY it owns a tile of windows, and computes the pixel that each chose. Two that agree store one value.
    """
    nc, pixel, mask = tile_index(first_program, grid, params)
    pdl_wait(params.PDL)
    if MAXIMA_ONLY:
        chosen = tl.load(image_at(indices, nc, pixel).base, mask, 0).to(pixel[0].dtype)
        pixel = unravel(chosen, params.in_shape)
        mask = mask & (chosen >= 0) & (pixel[0] < params.in_shape[0])
    first_out = ()  # type: Any
    for axis in tl.static_range(len(pixel)):
        if params.ADAPTIVE:
            last_out = quotient((pixel[axis] + 1) * params.out_shape[axis].value - 1, spacing[axis])
        else:
            last_out = quotient(pixel[axis] + params.padding[axis], spacing[axis])
        first_out = first_out + (last_out - taps.shape[axis] + 1,)
    acc = full_tile(nc, 0, params)
    for iteration in range(taps.iterations):
        for i in tl.static_range(taps.UNROLL):
            out = _add(first_out, unravel(iteration * taps.UNROLL + i, taps.shape))
            covers, stops = mask & _is_output(out, params), window_bounds(out, params)[1]
            for axis in tl.static_range(len(pixel)):
                covers = covers & (pixel[axis] < stops[axis])
            grad = widened(tl.load(image_at(dy, nc, out).base, covers, 0.0), params.DOUBLE)
            if params.MODE == "max":
                argmax = tl.load(image_at(indices, nc, out).base, covers, 0)
                acc += tl.where(argmax == flat_index(pixel, params), grad, 0.0)
            else:
                acc += divide_by_count(grad, out, params, dx.base.dtype.element_ty)
    store_tile(dx, nc, pixel, acc, mask)


@triton.jit
def pool_backward_global(
    dy: Strided, dx: Strided, params: PoolParams, grid: PoolGrid, first_program: tl.tensor, BLOCK_PIXELS: tl.constexpr
) -> None:
    """The gradient of a global average, on flattened images. A program owns BLOCK_PIXELS pixels of some channels."""
    nc, position, mask = tile_index(first_program, grid, params)
    out, pixel = (position[0] * 0,), position[0] * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[None, :]
    pdl_wait(params.PDL)
    grad = widened(tl.load(image_at(dy, nc, out).base, mask, 0.0), params.DOUBLE)
    grad = divide_by_count(grad, out, params, dx.base.dtype.element_ty)
    write(dx, nc + (pixel,), grad, mask & (pixel < params.in_shape[0]))


@triton.jit
def _pixel_gradient(
    grads: tl.tuple, argmaxes: tl.tuple, pixel: tl.tuple, COVERED_BY: tl.constexpr, params: PoolParams
) -> Any:
    """Sums the gradients of the windows that cover a pixel, or for max pooling of those that chose it."""
    acc = tl.full(grads[0].shape, 0, grads[0].dtype)
    for i in tl.static_range(len(grads)):
        if COVERED_BY >> i & 1:
            if params.MODE == "max":
                acc = tl.where(argmaxes[i] == flat_index(pixel, params), acc + grads[i], acc)
            else:
                acc += grads[i]
    return acc


@triton.jit
def _add(point: tl.tuple, offset: tl.tuple) -> Any:
    moved = ()  # type: Any
    for axis in tl.static_range(len(point)):
        moved = moved + (point[axis] + offset[axis],)
    return moved


@triton.jit
def _is_output(out: tl.tuple, params: PoolParams) -> Any:
    exists = out[0] >= 0
    for axis in tl.static_range(len(out)):
        exists = exists & (out[axis] >= 0) & (out[axis] < params.out_shape[axis].value)
    return exists
