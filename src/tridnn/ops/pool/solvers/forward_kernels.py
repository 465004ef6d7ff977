"""The forward kernels. tiles.py explains the terms."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tridnn.kernels.access import pointers, read, widened
from tridnn.kernels.indexing import Strided, cdiv, unravel
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.reductions import fold_columns, sum_columns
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

_INF = tl.constexpr(float("inf"))
_NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def pool_forward(
    x: Strided,
    y: Strided,
    indices: Strided,
    params: PoolParams,
    grid: PoolGrid,
    taps: TapLoop,
    first_program: tl.tensor,
) -> None:
    """Max or average pooling. A program owns a tile of the output, and loops over the window's taps."""
    nc, out, mask = tile_index(first_program, grid, params)
    starts, stops = window_bounds(out, params)
    window = image_at(x, nc, starts)
    IDENTITY: tl.constexpr = _NEG_INF if params.MODE == "max" else 0.0
    PADDING: tl.constexpr = 0.0 if params.ZERO_PADDING else IDENTITY
    acc = full_tile(nc, IDENTITY, params)
    argmax = tl.broadcast_to(flat_index(_first_pixel(starts, params), params), acc.shape)
    pdl_wait(params.PDL)
    for iteration in range(taps.iterations):
        for i in tl.static_range(taps.UNROLL):
            offset, pixel, inside = _locate_tap(unravel(iteration * taps.UNROLL + i, taps.shape), starts, stops, params)
            value = widened(tl.load(pointers(window, offset), mask & inside, PADDING), params.DOUBLE)
            if params.MODE != "max":
                acc += value
            elif indices is None:
                acc = tl.maximum(acc, value, tl.PropagateNan.ALL)
            else:
                wins = (value > acc) | (value != value)  # As in PyTorch, the first maximum or the last NaN wins.
                acc, argmax = tl.where(wins, value, acc), tl.where(wins, flat_index(pixel, params), argmax)
                if params.ZERO_PADDING:
                    argmax = tl.where(wins & ~inside, -1, argmax)
    if params.MODE != "max":
        acc = divide_by_count(acc, out, params, y.base.dtype.element_ty)
    store_tile(y, nc, out, acc, mask)
    if indices is not None:
        store_tile(indices, nc, out, argmax, mask)


@triton.jit
def pool_forward_wide(
    x: Strided,
    y: Strided,
    params: PoolParams,
    grid: PoolGrid,
    iterations: tl.tensor,
    first_program: tl.tensor,
    BLOCK_TAPS: tl.constexpr,
    ACC_COLUMNS: tl.constexpr,
) -> None:
    """Average pooling as a reduction. A program owns one output position, and loads BLOCK_TAPS taps at a time."""
    nc, out, mask = tile_index(first_program, grid, params)
    starts, stops = window_bounds(out, params)
    acc = tl.full((grid.BLOCK_C, ACC_COLUMNS), 0, tl.float64 if params.DOUBLE else tl.float32)
    window = image_at(x, nc, starts)
    compensation = acc
    pdl_wait(params.PDL)
    for iteration in range(iterations):
        tap = unravel(iteration * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)[None, :], params.size)
        offset, _, inside = _locate_tap(tap, starts, stops, params)
        term = fold_columns(read(window, offset, mask & inside, params.DOUBLE), ACC_COLUMNS)
        if x.base.dtype.element_ty.primitive_bitwidth > 16:  # Kahan summation: a window may be a whole volume.
            term += compensation
            compensation = term - ((acc + term) - acc)
            compensation = tl.where(tl.abs(compensation) < _INF, compensation, 0.0)  # An infinite sum stays infinite.
        acc += term
    store_tile(y, nc, out, divide_by_count(sum_columns(acc), out, params, y.base.dtype.element_ty), mask)


@triton.jit
def pool_forward_wide_max(
    x: Strided,
    y: Strided,
    indices: Strided,
    params: PoolParams,
    grid: PoolGrid,
    iterations: tl.tensor,
    first_program: tl.tensor,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    """Max pooling with no padding, likewise. Each column keeps its own winner, and those meet at the end."""
    nc, out, mask = tile_index(first_program, grid, params)
    starts, stops = window_bounds(out, params)
    acc = tl.full((grid.BLOCK_C, BLOCK_TAPS), _NEG_INF, tl.float64 if params.DOUBLE else tl.float32)
    argmax, window = tl.broadcast_to(flat_index(starts, params), acc.shape), image_at(x, nc, starts)
    pdl_wait(params.PDL)
    for iteration in range(iterations):
        tap = unravel(iteration * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS)[None, :], params.size)
        offset, pixel, inside = _locate_tap(tap, starts, stops, params)
        value = read(window, offset, mask & inside, params.DOUBLE, _NEG_INF)
        wins = (value > acc) | (value != value)
        acc, argmax = tl.where(wins, value, acc), tl.where(wins, flat_index(pixel, params), argmax)
    last_nan = tl.max(tl.where(acc != acc, argmax, -1), 1, keep_dims=True)
    greatest = tl.max(tl.where(acc != acc, _NEG_INF, acc), 1, keep_dims=True)
    store_tile(y, nc, out, tl.where(last_nan < 0, greatest, float("nan")), mask)
    if indices is not None:
        last_pixel = ()  # type: Any
        for axis in tl.static_range(len(stops)):
            last_pixel = last_pixel + (stops[axis] - 1,)
        first = tl.min(tl.where(acc == greatest, argmax, flat_index(last_pixel, params)), 1, keep_dims=True)
        store_tile(indices, nc, out, tl.where(last_nan < 0, first, last_nan), mask)


@triton.jit
def _locate_tap(tap: tl.tuple, starts: tl.tuple, stops: tl.tuple, params: PoolParams) -> Any:
    """A tap's offset from the window's start, its pixel, and whether that lies in both the window and the image."""
    offset, pixel, inside = (), (), starts[0] < stops[0]  # type: Any, Any, Any
    for axis in tl.static_range(len(starts)):
        offset = offset + (tap[axis] * params.dilation[axis],)
        pixel = pixel + (starts[axis] + offset[axis],)
        inside = inside & (pixel[axis] >= 0) & (pixel[axis] < tl.minimum(stops[axis], params.in_shape[axis]))
    return offset, pixel, inside


@triton.jit
def _first_pixel(starts: tl.tuple, params: PoolParams) -> Any:
    """The window's first tap that is past the padding. It is the argmax of a window that holds only -inf."""
    pixel = ()  # type: Any
    for axis in tl.static_range(len(starts)):
        skipped = cdiv(tl.maximum(-starts[axis], 0), params.dilation[axis])
        pixel = pixel + (starts[axis] + skipped * params.dilation[axis],)
    return pixel
