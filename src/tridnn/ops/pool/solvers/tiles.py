"""Device code that the forward and backward kernels share: tile indexing, window bounds and the average's divisor.

A tile is BLOCK_C channels by BLOCK_P positions. A position is a sample and a point of the grid that the kernel is
parallel over. `nc` is a tile's (sample, channel) index, `pixel` a coordinate in the input, and `out` one in the output.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import divide
from tridnn.kernels.division import coordinates, quotient
from tridnn.kernels.indexing import Strided


class PoolParams(NamedTuple):
    """The layer. The fields from `in_shape` to `dilation` have an entry for each spatial axis."""

    samples: Any
    channels: Any  # None if no tile overhangs them
    in_shape: Any
    out_shape: Any  # as Divisors
    size: Any
    stride: Any
    padding: Any
    dilation: Any
    divisor: Any  # of an average, if every window has the same
    MODE: Any
    ADAPTIVE: Any
    COUNT_INCLUDE_PAD: Any
    ZERO_PADDING: Any
    DOUBLE: Any
    PDL: Any


class PoolGrid(NamedTuple):
    """How programs map to tiles."""

    channel_tiles: Any  # a Divisor
    shape: Any  # one sample's positions, as Divisors
    BLOCK_C: Any
    BLOCK_P: Any
    POSITION_AXIS: Any  # of the tile


class TapLoop(NamedTuple):
    """A loop over the taps of a box of `shape`: `iterations` times UNROLL of them."""

    shape: Any
    iterations: Any
    UNROLL: Any


@triton.jit
def tile_index(first_program: tl.tensor, grid: PoolGrid, params: PoolParams) -> Any:
    """This program's (sample, channel), its positions' coordinates within their sample, and the mask."""
    position_tile, channel_tile = coordinates(first_program + tl.program_id(0), (grid.channel_tiles,))
    channel = channel_tile * grid.BLOCK_C + tl.expand_dims(tl.arange(0, grid.BLOCK_C), grid.POSITION_AXIS)
    within = tl.expand_dims(tl.arange(0, grid.BLOCK_P), 1 - grid.POSITION_AXIS)
    position = coordinates(position_tile * grid.BLOCK_P + within, grid.shape)
    mask = position[0] < params.samples
    if params.channels is not None:
        mask = mask & (channel < params.channels)
    return (position[0], channel), position[1:], mask


@triton.jit
def full_tile(nc: tl.tuple, VALUE: tl.constexpr, params: PoolParams) -> Any:
    return tl.full((nc[0] + nc[1]).shape, VALUE, tl.float64 if params.DOUBLE else tl.float32)


@triton.jit
def image_at(tensor: Strided, nc: tl.tuple, origin: tl.tuple) -> Any:
    """Views of the tile's images from `origin` on. The channel is added last, so the rest is computed per position."""
    offset = nc[0] * tensor.strides[0]
    for axis in tl.static_range(len(origin)):
        offset += origin[axis] * tensor.strides[axis + 2]
    return Strided(tensor.base + offset + nc[1] * tensor.strides[1], tensor.strides[2:])


@triton.jit
def store_tile(tensor: Strided, nc: tl.tuple, point: tl.tuple, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(image_at(tensor, nc, point).base, value.to(tensor.base.dtype.element_ty), mask)


@triton.jit
def window_bounds(out: tl.tuple, params: PoolParams) -> Any:
    """Where the window of an output starts and stops on each axis, its padding included."""
    starts, stops = (), ()  # type: Any, Any
    for axis in tl.static_range(len(out)):
        if params.ADAPTIVE:
            start = quotient(out[axis] * params.in_shape[axis], params.out_shape[axis])
            stop = quotient((out[axis] + 1) * params.in_shape[axis] - 1, params.out_shape[axis]) + 1
        else:
            start = out[axis] * params.stride[axis] - params.padding[axis]
            stop = start + params.size[axis] * params.dilation[axis] - (params.dilation[axis] - 1)
        starts, stops = starts + (start,), stops + (stop,)
    return starts, stops


@triton.jit
def flat_index(pixel: tl.tuple, params: PoolParams) -> Any:
    """A pixel's row-major index in its image, which is what PyTorch's max pooling returns."""
    index = pixel[0]
    for axis in tl.static_range(1, len(pixel)):
        index = index * params.in_shape[axis] + pixel[axis]
    return index


@triton.jit
def divide_by_count(value: tl.tensor, out: tl.tuple, params: PoolParams, RESULT_DTYPE: tl.constexpr) -> Any:
    """Divides by the element count of the window of `out`. For a 16-bit result, the reciprocal is exact enough."""
    if params.divisor is not None:
        count = params.divisor
    else:
        starts, stops = window_bounds(out, params)
        count = 1
        for axis in tl.static_range(len(out)):
            if params.COUNT_INCLUDE_PAD:
                count *= tl.minimum(stops[axis], params.in_shape[axis] + params.padding[axis]) - starts[axis]
            else:
                count *= tl.minimum(stops[axis], params.in_shape[axis]) - tl.maximum(starts[axis], 0)
        count = tl.maximum(count, 1)  # Masked positions must not divide by zero.
    return value * (1 / count.to(value.dtype)) if RESULT_DTYPE.primitive_bitwidth == 16 else divide(value, count)
