"""Depthwise convolution on plain multiply-adds, since one channel has no matrix product to offer.

A tile is ROWS by LANES threads' worth of strips. Lanes run along whatever is contiguous: the channels, or else the
middle axis of the walk. A strip is STRIP positions along its last axis, which stay in registers and share their loads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.primitives.conv.solvers import walk
from tridnn.tiles.epilogue import DeviceEpilogue, apply_epilogue, load_residual
from tridnn.tiles.indexing import Strided, address, unravel
from tridnn.tiles.overlap import await_predecessor
from tridnn.tiles.sums import accumulator_type


class Shape(NamedTuple):
    ROWS: Any
    LANES: Any
    STRIP: Any
    CHANNELS_LAST: Any
    G: Any
    C: Any
    K: Any
    EARLY_START: Any


@triton.jit
def _load_strip(
    tensor: Strided, index: tl.tuple, size: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, PITCH: tl.constexpr
) -> Any:
    """COUNT values along the last axis from `index` on, PITCH apart, with zeros outside the axis."""
    first, values = address(tensor, index), ()  # type: Any, Any
    for offset in tl.static_range(0, COUNT * PITCH, PITCH):
        is_inside = mask & (index[5] >= -offset) & (index[5] < size - offset)
        value = tl.load(first + offset * tensor.strides[5], is_inside, 0.0)
        values = values + (value.to(accumulator_type(value.dtype)),)
    return values


@triton.jit
def _is_inside(walks: tl.tuple, at: tl.tuple) -> Any:
    return (at[0] >= 0) & (at[0] < walks[0].source_size) & (at[1] >= 0) & (at[1] < walks[1].source_size)


@triton.jit
def depthwise_correlation(
    source: Strided,
    weights: Strided,
    result: Strided,
    epilogue: DeviceEpilogue,
    walks: tl.tuple,
    rows: tl.tuple,
    tiles: tl.tuple,
    first_program: tl.tensor,
    SHAPE: Shape,
    UNROLL: tl.constexpr,
) -> None:
    """One program owns a tile of result strips of one phase."""
    row_tile, phase_d, phase_h, phase_w, lane_tile = unravel(first_program + tl.program_id(0), tiles)
    row = row_tile * SHAPE.ROWS + tl.arange(0, SHAPE.ROWS)[:, None]
    lane = lane_tile * SHAPE.LANES + tl.arange(0, SHAPE.LANES)[None, :]
    if SHAPE.CHANNELS_LAST:
        n, d, h, strip = unravel(row, rows)
        channel = lane
    else:
        n, channel, d, strip = unravel(row, rows)
        h = lane
    g, k, is_channel = channel // SHAPE.K, channel % SHAPE.K, channel < SHAPE.G * SHAPE.K
    is_owned, phases = (n < rows[0]) & is_channel, (phase_d, phase_h, phase_w)

    windows = walk.windows(walks, phases)
    TAPS: tl.constexpr = (walks[2].TAPS + walks[2].TAP_STEP - 1) // walks[2].TAP_STEP
    LOWEST: tl.constexpr = 0 if walks[2].JUMP > 0 else TAPS - 1  # the step that reads furthest back
    PITCH: tl.constexpr = walks[2].JUMP if walks[2].JUMP > 0 else -walks[2].JUMP
    SPAN: tl.constexpr = (SHAPE.STRIP - 1) * walks[2].STRIDE + TAPS
    zero = tl.zeros((SHAPE.ROWS, SHAPE.LANES), accumulator_type(source.base.dtype.element_ty))
    totals = (zero,) * SHAPE.STRIP
    await_predecessor(SHAPE.EARLY_START)
    for step in tl.range(windows[0].count * windows[1].count * SHAPE.C, loop_unroll_factor=UNROLL):
        step_d, step_h, c = unravel(step, (1, tl.maximum(windows[1].count, 1), SHAPE.C))
        at = walk.reach(walks, windows, (d, h, strip * SHAPE.STRIP), (step_d, step_h, LOWEST))
        values = _load_strip(
            source, (n, g, c) + at, walks[2].source_size, is_owned & _is_inside(walks, at), SPAN, PITCH
        )
        for j in tl.static_range(TAPS):
            tap = walk.taps(walks, windows, (step_d, step_h, j))
            weight = tl.load(address(weights, (k, g, c) + tap), is_channel & (j < windows[2].count), 0.0)
            weight = weight.to(zero.dtype)
            updated = ()  # type: Any
            for i in tl.static_range(SHAPE.STRIP):
                value = values[i * walks[2].STRIDE + (j if LOWEST == 0 else LOWEST - j)]
                updated = updated + (tl.fma(value, weight, totals[i]),)
            totals = updated

    for i in tl.static_range(SHAPE.STRIP):
        written, is_written = walk.result_positions(walks, phases, (d, h, strip * SHAPE.STRIP + i), is_owned)
        residual = load_residual(epilogue, (n, g, k) + written, is_written)
        total = apply_epilogue(totals[i], epilogue, channel, is_channel, residual)
        tl.store(address(result, (n, g, k) + written), total.to(result.base.dtype.element_ty), is_written)


@triton.jit
def depthwise_filter_gradient(
    image: Strided,
    feature: Strided,
    parts: Strided,
    walks: tl.tuple,
    rows: tl.tuple,
    share: tl.tensor,
    tiles: tl.tuple,
    first_program: tl.tensor,
    SHAPE: Shape,
    TAP_ROWS: tl.constexpr,
) -> None:
    """One program sums `share` rows of strips for TAP_ROWS rows of the filter: of LANES channels, or else of one."""
    part, channel, t, tap_tile = unravel(first_program + tl.program_id(0), tiles)
    lane = tl.arange(0, SHAPE.LANES)[None, :]
    if SHAPE.CHANNELS_LAST:
        channel = channel * SHAPE.LANES + lane
    g, k, is_channel = channel // SHAPE.K, channel % SHAPE.K, channel < SHAPE.G * SHAPE.K

    windows = walk.windows(walks, (0, 0, 0))
    TAPS: tl.constexpr = walks[2].TAPS
    SPAN: tl.constexpr = (SHAPE.STRIP - 1) * walks[2].STRIDE + TAPS
    zero = tl.zeros((SHAPE.ROWS, SHAPE.LANES), parts.base.dtype.element_ty)
    totals = (zero,) * (TAP_ROWS * TAPS)
    await_predecessor(SHAPE.EARLY_START)
    for first in range(0, share, SHAPE.ROWS):
        row = part * share + first + tl.arange(0, SHAPE.ROWS)[:, None]
        if SHAPE.CHANNELS_LAST:
            n, d, h, strip = unravel(row, rows)
        else:
            n, d, strip, lane_tile = unravel(row, rows)
            h = lane_tile * SHAPE.LANES + lane
        is_owned, w = (n < rows[0]) & (h < walks[1].result_size) & is_channel, strip * SHAPE.STRIP
        gradients = _load_strip(feature, (n, g, k, d, h, w), walks[2].result_size, is_owned, SHAPE.STRIP, 1)
        updated = ()  # type: Any
        for r in tl.static_range(TAP_ROWS):
            at = walk.reach(walks, windows, (d, h, w), (t, tap_tile * TAP_ROWS + r, 0))
            is_read = is_owned & _is_inside(walks, at)
            values = _load_strip(
                image, (n, g, 0, at[0], at[1], at[2]), walks[2].source_size, is_read, SPAN, walks[2].JUMP
            )
            for s in tl.static_range(TAPS):
                total = totals[r * TAPS + s]
                for i in tl.static_range(SHAPE.STRIP):
                    total = tl.fma(gradients[i], values[i * walks[2].STRIDE + s], total)
                updated = updated + (total,)
        totals = updated

    for tap in tl.static_range(TAP_ROWS * TAPS):
        total = tl.sum(totals[tap], 0, keep_dims=True) if SHAPE.CHANNELS_LAST else tl.sum(totals[tap])
        index = (part * SHAPE.K + k, g, 0, t, tap_tile * TAP_ROWS + tap // TAPS, tap % TAPS)
        tl.store(address(parts, index), total, is_channel)
