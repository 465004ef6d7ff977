"""Gradients and antialiasing, as a gather by tabulated weights: see bands.py."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.integers import cdiv, round_up
from tridnn.core.schedule import Constant, Integer, Schedule, View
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
from tridnn.ops.interpolate.problem import InterpolateProblem
from tridnn.ops.interpolate.solvers.bands import band_launches, band_widths, empty_bands
from tridnn.ops.interpolate.solvers.filters import is_antialiased

_MAX_UNROLL = 8
_MAX_TAPS = 128  # of one result, past which a pass for each axis costs less


class BandLoop(NamedTuple):
    """A loop over a band's taps: `iterations` times UNROLL of them."""

    band: Any
    rows: Any
    iterations: Any
    UNROLL: Any


_NO_LOOP = BandLoop(*[Constant(0)] * 4)


@triton.jit
def interpolate_gather(
    src: Strided, dst: Strided, grid: ImageGrid, loops: tl.tuple, first_program: tl.tensor, DOUBLE: tl.constexpr
) -> None:
    """A program owns a tile of the result. An axis whose loop has no taps is left as it is."""
    nc, row, mask = tile_index(first_program, grid)
    source, offset = images(src, nc), 0  # type: Any, Any
    pdl_wait(grid.PDL)
    for axis in tl.static_range(len(row)):
        start = row[axis] if loops[axis].UNROLL == 0 else tl.load(loops[axis].band.starts + row[axis])
        offset += start * source.strides[axis]
    store_pixels(dst, nc, row, _weighted_sum(source, offset, loops, row, mask, 0, DOUBLE), mask)


@triton.jit
def _weighted_sum(
    source: Strided,
    offset: tl.tensor,
    loops: tl.tuple,
    row: tl.tuple,
    mask: tl.tensor,
    AXIS: tl.constexpr,
    DOUBLE: tl.constexpr,
) -> Any:
    """Sums over the taps of the axes from AXIS on, the last one first. A tap of no weight is not read."""
    if len(loops) == AXIS:
        acc = widened(tl.load(source.base + offset, mask, 0.0), DOUBLE)
    elif loops[AXIS].UNROLL == 0:
        acc = _weighted_sum(source, offset, loops, row, mask, AXIS + 1, DOUBLE)
    else:
        acc = tl.full(source.base.shape, 0, tl.float64 if DOUBLE else tl.float32)
        for iteration in range(loops[AXIS].iterations):
            for i in tl.static_range(loops[AXIS].UNROLL):
                tap = iteration * loops[AXIS].UNROLL + i
                weight = tl.load(loops[AXIS].band.weights + tap * loops[AXIS].rows + row[AXIS])
                moved = offset + tap * source.strides[AXIS]
                value = _weighted_sum(source, moved, loops, row, mask & (weight != 0), AXIS + 1, DOUBLE)
                acc = tl.fma(value, weight, acc)
    return acc


class Banded:
    """All axes in one pass."""

    name = "banded"
    version = 1

    def refusal(self, problem: InterpolateProblem, target: Target) -> str | None:
        if reason := _direct_only(problem):
            return reason
        widths = band_widths(problem)
        is_large = len(widths) > 1 and math.prod(widths) > _MAX_TAPS
        return f"a result has more than {_MAX_TAPS} taps" if is_large else None

    def configs(self, problem: InterpolateProblem, target: Target) -> list[ImageTile]:
        return _tiles(problem)

    def schedule(self, problem: InterpolateProblem, target: Target, config: ImageTile) -> Schedule:
        return _schedule(problem, target, config, [range(len(problem.scales))], self.name)


class Separable:
    """A pass for each axis, through scratch in the precision of the sums. It splits a large footprint among threads."""

    name = "separable"
    version = 1

    def refusal(self, problem: InterpolateProblem, target: Target) -> str | None:
        return _direct_only(problem) or ("there is only one axis" if len(problem.scales) == 1 else None)

    def configs(self, problem: InterpolateProblem, target: Target) -> list[ImageTile]:
        return _tiles(problem)

    def schedule(self, problem: InterpolateProblem, target: Target, config: ImageTile) -> Schedule:
        (source,), (result,) = problem.inputs.values(), problem.outputs.values()
        # Axes that shrink go first, so scratch is never larger than both operands. Outer ones read whole rows.
        order = sorted(range(len(problem.scales)), key=lambda axis: result.shape[axis + 2] >= source.shape[axis + 2])
        return _schedule(problem, target, config, [[axis] for axis in order], self.name)


def _direct_only(problem: InterpolateProblem) -> str | None:
    is_direct = problem.direction == "forward" and not is_antialiased(problem)
    return "it takes gradients and antialiasing only" if is_direct else None


def _tiles(problem: InterpolateProblem) -> list[ImageTile]:
    (source,) = problem.inputs.values()
    channels = source.shape[1]
    is_vectorised = channels >= 4 and (channels % 4 == 0 or not is_channels_last(source))
    return image_tiles(channels, is_channels_last(source), (1024, 512) if is_vectorised else (512, 256))


def _schedule(
    problem: InterpolateProblem, target: Target, tile: ImageTile, passes: Sequence[Collection[int]], order: str
) -> Schedule:
    """`passes` lists the axes that each launch sums over. The last axis of each is unrolled."""
    source, result = map(problem.view, (*problem.inputs, *problem.outputs))
    innermost, widths = {max(axes) for axes in passes}, band_widths(problem)
    unrolls = [cdiv(width, cdiv(width, _MAX_UNROLL)) if axis in innermost else 1 for axis, width in enumerate(widths)]
    widths = [*map(round_up, widths, unrolls)]
    entries = [width * rows for width, rows in zip(widths, result.shape[2:], strict=True)]
    int64_index = needs_int64_index([source, result], *entries)
    bands = empty_bands(problem, widths, int64_index)
    launches, scratch = band_launches(problem, bands, target, int64_index), [view for band in bands for view in band]

    def loop(axis: int) -> BandLoop:
        count, rows = widths[axis] // unrolls[axis], Integer(result.shape[axis + 2], int64_index=int64_index)
        is_whole = count == 1 and axis in innermost
        return BandLoop(
            bands[axis],
            rows,
            Constant(1) if is_whole else Integer(count, int64_index=int64_index),
            Constant(unrolls[axis]),
        )

    for number, axes in enumerate(passes, start=1):
        partial = result
        if number < len(passes):
            shape = [(result if dim - 2 in axes else source).shape[dim] for dim in range(len(source.shape))]
            dtype = torch.float64 if problem.is_double else torch.float32
            scratch.append(partial := View.scratch(f"pass{number}", shape, dtype, is_channels_last(source)))
        loops = tuple(loop(axis) if axis in axes else _NO_LOOP for axis in range(len(bands)))
        arguments = {"loops": loops, "DOUBLE": problem.is_double}
        launches += image_launches(interpolate_gather, source, partial, tile, target, int64_index, arguments)
        source = partial
    return Schedule(launches, order, scratch)
