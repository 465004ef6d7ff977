"""The grid sampler and its gradients. A tile is BLOCK_P points, whose taps are found once, by BLOCK_C channels.

Points come first, because Triton lays threads along the first axis where it knows of no contiguous one.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tridnn.kernels.access import read, write
from tridnn.kernels.indexing import Strided
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.reductions import fold_columns
from tridnn.ops.grid_sample.solvers.fixed_point import (
    FixedPoint,
    add_finite,
    add_non_finite,
    finite_part,
    has_non_finite,
    mark_non_finite,
    sample_scale,
)
from tridnn.ops.grid_sample.solvers.taps import Geometry, block_of_points, find_taps, locate


@triton.jit
def grid_sample_forward(x: Strided, geometry: Geometry, y: Strided, first_program: tl.tensor) -> None:
    """A program owns all channels of BLOCK_P points."""
    sample, point, is_point = locate(first_program + tl.program_id(0), geometry)
    pdl_wait(geometry.PDL)
    taps = find_taps(geometry, sample, point, is_point)
    for start in range(0, geometry.channels, geometry.BLOCK_C):
        channel, is_channel = _channels(start, geometry)
        acc = _zeros(geometry)
        for tap in tl.static_range(len(taps)):
            pixel, is_inside, weight, _ = taps[tap]
            acc = _fma(read(x, (sample, channel) + pixel, is_channel & is_inside, geometry.DOUBLE), weight, acc)
        write(y, (sample, channel) + point, acc, is_channel & is_point)


@triton.jit
def grid_sample_backward(
    dy: Strided, x: Strided, geometry: Geometry, fixed: FixedPoint, dgrid: Strided, first_program: tl.tensor
) -> None:
    """Computes dgrid, and scatters dx to `fixed` unless that is None. A program owns all channels of BLOCK_P points."""
    RANK: tl.constexpr = len(geometry.sizes)
    sample, point, is_point = locate(first_program + tl.program_id(0), geometry)
    pdl_wait(geometry.PDL)
    taps = find_taps(geometry, sample, point, is_point)
    if fixed is not None:
        inverse_scale = sample_scale(fixed, sample, True)
        if geometry.TAPS == 4:  # Only a bicubic weight can be a NaN, and then all of its point's are.
            mark_non_finite(fixed.ranges, sample, taps[0][2])
    accs = ()  # type: Any
    for _ in tl.static_range(RANK):
        accs = accs + (_zeros(geometry),)
    for start in range(0, geometry.channels, geometry.BLOCK_C):
        channel, is_channel = _channels(start, geometry)
        grad = read(dy, (sample, channel) + point, is_channel & is_point, geometry.DOUBLE)
        if geometry.TAPS > 1:  # The nearest pixel is constant in the grid.
            accs = _add_slopes(accs, grad, x, (sample, channel), is_channel, taps, geometry)
        if fixed is not None:
            units = finite_part(grad) * inverse_scale * fixed.one
            for tap in tl.static_range(len(taps)):
                pixel, is_inside, weight, _slopes = taps[tap]
                term = units * (finite_part(weight) if geometry.TAPS == 4 else weight)
                add_finite(fixed, (sample, channel) + pixel, term, is_channel & is_inside)
    for axis in tl.static_range(RANK):
        write(dgrid, (sample, RANK - 1 - axis) + point, fold_columns(accs[axis], 1), is_point)


@triton.jit
def scatter_non_finite(
    dy: Strided, geometry: Geometry, fixed: FixedPoint, splits: tl.tensor, first_program: tl.tensor
) -> None:
    """Places the NaNs and infinities of dx, in the rare sample that has any. `splits` programs share a sample."""
    program = first_program + tl.program_id(0)
    sample = program // splits
    pdl_wait(geometry.PDL)
    if has_non_finite(fixed.ranges, sample):
        for block in range(program % splits, tl.cdiv(geometry.points, geometry.BLOCK_P), splits):
            point, is_point = block_of_points(block, geometry)
            taps = find_taps(geometry, sample, point, is_point)
            for channel in range(geometry.channels):
                grad = read(dy, (sample, channel) + point, is_point, geometry.DOUBLE)
                for tap in tl.static_range(len(taps)):
                    pixel, is_inside, weight, _ = taps[tap]
                    add_non_finite(fixed, (sample, channel) + pixel, grad * weight, is_inside)


@triton.jit
def _add_slopes(
    accs: tl.tuple,
    grad: tl.tensor,
    x: Strided,
    plane: tl.tuple,
    is_channel: tl.tensor,
    taps: tl.tuple,
    geometry: Geometry,
) -> Any:
    """Adds this tile's share of the grid's gradient to the accumulator of each axis."""
    for tap in tl.static_range(len(taps)):
        pixel, is_inside, _, slopes = taps[tap]
        product = tl.where(is_inside, grad, 0.0) * read(x, plane + pixel, is_channel & is_inside, geometry.DOUBLE)
        sums = ()  # type: Any
        for axis in tl.static_range(len(accs)):
            sums = sums + (_fma(product, slopes[axis], accs[axis]),)
        accs = sums
    return accs


@triton.jit
def _channels(start: tl.tensor, geometry: Geometry) -> Any:
    channel = start + tl.arange(0, geometry.BLOCK_C)[None, :]
    return channel, channel < geometry.channels


@triton.jit
def _zeros(geometry: Geometry) -> Any:
    return tl.full((geometry.BLOCK_P, geometry.BLOCK_C), 0, tl.float64 if geometry.DOUBLE else tl.float32)


@triton.jit
def _fma(tile: tl.tensor, column: tl.tensor, acc: tl.tensor) -> Any:
    return tl.fma(tile, tl.broadcast_to(column, tile.shape), acc)
