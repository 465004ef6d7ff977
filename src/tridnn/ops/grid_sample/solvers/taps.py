"""Which pixels a grid's point reads, and with what weights. Points that are not finite follow PyTorch on a GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import divide, read
from tridnn.kernels.indexing import unravel

_CUBIC_A = tl.constexpr(-0.75)
_OUTSIDE = tl.constexpr(8.0)  # No tap reaches the image from this far.


class Geometry(NamedTuple):
    grid: Any  # sample, coordinate, and the axes of `grid_shape`
    grid_shape: Any
    points: Any  # of one sample
    channels: Any
    sizes: Any  # of the image
    align_corners: Any  # 0 or 1
    TAPS: Any  # along one axis
    PADDING: Any
    BLOCK_C: Any
    BLOCK_P: Any
    DOUBLE: Any
    PDL: Any


@triton.jit
def locate(program: tl.tensor, geometry: Geometry) -> Any:
    """A program's sample, and the index and the mask of its column of BLOCK_P points."""
    blocks = tl.cdiv(geometry.points, geometry.BLOCK_P)
    point, is_point = block_of_points(program % blocks, geometry)
    return program // blocks, point, is_point


@triton.jit
def block_of_points(block: tl.tensor, geometry: Geometry) -> Any:
    flat = tl.cast(block, geometry.points.dtype) * geometry.BLOCK_P + tl.arange(0, geometry.BLOCK_P)[:, None]
    return unravel(flat, geometry.grid_shape), flat < geometry.points


@triton.jit
def find_taps(geometry: Geometry, sample: tl.tensor, point: tl.tuple, is_point: tl.tensor) -> Any:
    """For each tap: its index, whether it is in the image, its weight, and that weight's derivative along each axis."""
    RANK: tl.constexpr = len(geometry.sizes)
    taps = ()  # type: Any
    for axis in tl.static_range(RANK):
        coordinate = read(geometry.grid, (sample, RANK - 1 - axis) + point, is_point, geometry.DOUBLE)
        along = _axis_taps(coordinate, is_point, geometry.sizes[axis], geometry)
        taps = along if axis == 0 else _outer_product(taps, along)
    return taps


@triton.jit
def _outer_product(outer: tl.tuple, inner: tl.tuple) -> Any:
    taps = ()  # type: Any
    for i in tl.static_range(len(outer)):
        for j in tl.static_range(len(inner)):
            index, mask, weight, slopes = outer[i]
            own_index, own_mask, own_weight, own_slopes = inner[j]
            products = ()  # type: Any
            for axis in tl.static_range(len(slopes)):
                products = products + (slopes[axis] * own_weight,)
            products = products + (weight * own_slopes[0],)
            taps = taps + ((index + own_index, mask & own_mask, weight * own_weight, products),)
    return taps


@triton.jit
def _axis_taps(coordinate: tl.tensor, is_point: tl.tensor, size: tl.tensor, geometry: Geometry) -> Any:
    extent = (size - geometry.align_corners).to(coordinate.dtype)  # the pixels from -1 to 1
    position = tl.fma(coordinate + 1, extent, (geometry.align_corners - 1).to(coordinate.dtype)) * 0.5
    scale = extent * 0.5
    if geometry.TAPS == 4:  # Each tap is padded by itself.
        floor = tl.floor(position)
        taps = ()  # type: Any
        for tap in tl.static_range(4):
            weight, slope = _cubic(position - floor, tap)
            pixel, _ = _padded(floor + (tap - 1), size, geometry)
            taps = taps + (_tap(pixel.to(size.dtype), is_point, size, weight, slope * scale),)
    else:
        position, slope = _padded(position, size, geometry)
        floor = tl.floor(position)
        below, fraction = floor.to(size.dtype), position - floor
        if geometry.TAPS == 2:
            lower = _tap(below, is_point, size, 1 - fraction, -slope * scale)
            taps = lower, _tap(below + 1, is_point, size, fraction, slope * scale)
        else:
            is_above = (fraction > 0.5) | ((fraction == 0.5) & (below & 1 == 1))  # Ties go to the even pixel.
            zero = tl.full(fraction.shape, 0, fraction.dtype)
            taps = (_tap(below + is_above.to(size.dtype), is_point, size, zero + 1, zero),)
    return taps


@triton.jit
def _tap(pixel: tl.tensor, is_point: tl.tensor, size: tl.tensor, weight: tl.tensor, slope: tl.tensor) -> Any:
    return (pixel,), is_point & (pixel >= 0) & (pixel < size), weight, (slope,)


@triton.jit
def _padded(position: tl.tensor, size: tl.tensor, geometry: Geometry) -> Any:
    """The position that padding maps this one to, which is finite and fits an index, and the map's derivative."""
    slope, last = tl.full(position.shape, 1, position.dtype), (size - 1).to(position.dtype)
    if geometry.PADDING == "zeros":
        position = tl.where((position > -_OUTSIDE) & (position < last + _OUTSIDE), position, -_OUTSIDE)
    else:
        if geometry.PADDING == "reflection":
            edge = (geometry.align_corners - 1).to(position.dtype) * 0.5
            period = 2 * (size - geometry.align_corners).to(position.dtype)
            phase = position - edge
            phase = tl.fma(-tl.floor(divide(phase, period) + 0.5), period, phase)  # within half a period of zero
            position, slope = tl.abs(phase) + edge, tl.where(phase < 0, -slope, slope)
        slope = tl.where((position > 0) & (position < last), slope, 0.0)
        position = tl.where(position > 0, tl.minimum(position, last), 0.0)
    return position, slope


@triton.jit
def _cubic(fraction: tl.tensor, TAP: tl.constexpr) -> Any:
    """Keys' kernel for one of four taps, and its derivative by `fraction`."""
    near = fraction if TAP < 2 else 1 - fraction  # the distance to the inner tap on this side
    if TAP == 1 or TAP == 2:
        weight = ((_CUBIC_A + 2) * near - (_CUBIC_A + 3)) * near * near + 1
        slope = (3 * (_CUBIC_A + 2) * near - 2 * (_CUBIC_A + 3)) * near
    else:
        weight = _CUBIC_A * near * (near - 1) * (near - 1)
        slope = _CUBIC_A * (3 * near - 1) * (near - 1)
    return weight, slope if TAP < 2 else -slope
