"""The index arithmetic of implicit im2col: which taps and source positions an output position meets.

Fprop meets every tap. A strided dgrad is one dense problem per stride phase, each with a subset of the taps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.schedule import Constant, Integer, View
from tridnn.kernels.indexing import cdiv, unravel
from tridnn.ops.conv.solvers.common.gemm_view import Axis, FpropView


class DeviceAxis(NamedTuple):
    """One spatial axis as a kernel argument. Output position `p * PHASES + phase` sums over the steps j of a Window."""

    source_size: Any
    result_size: Any
    shift: Any
    TAPS: Any
    STRIDE: Any  # how far the source moves from one p to the next
    JUMP: Any  # how far it moves from one j to the next
    PHASES: Any
    TAP_STEP: Any  # how far the tap moves from one j to the next
    DILATION: Any
    INVERSE: Any  # solves `tap * DILATION = phase + shift`, modulo PHASES


class Window(NamedTuple):
    """Step j of `count` meets tap `first_tap + j * TAP_STEP` and source position `origin + p * STRIDE + j * JUMP`."""

    first_tap: Any
    count: Any
    origin: Any


class Block(NamedTuple):
    """Neighbouring results that count as one pixel. Its filters are places in the block, by the real channels."""

    D: Any
    H: Any
    W: Any
    CHANNELS: Any  # 0 where there is no block

    @staticmethod
    def of(gemm: FpropView) -> Block:
        return Block(*map(Constant, (*gemm.block, 0 if gemm.block == (1, 1, 1) else gemm.result.shape[2])))


def device_axes(
    axes: Sequence[Axis],
    source: View,
    result: View,
    is_dgrad: bool,
    int64_index: bool,
    dynamic_filter: bool = False,
    vector: int = 1,
) -> tuple[DeviceAxis, ...]:
    """Builds the three axes. With `dynamic_filter`, TAPS and STRIDE are run-time values, so more layers share a binary.

    `vector` positions of the last axis are loaded at once, which needs it to have one tap and no padding.
    """
    size_type = Integer if dynamic_filter else Constant

    def on_device(axis: Axis, source_size: int, result_size: int, multiple: int) -> DeviceAxis:
        shared = math.gcd(axis.stride, axis.dilation)
        tap_step = axis.stride // shared if is_dgrad else 1
        return DeviceAxis(
            source_size=Integer(source_size, multiple, int64_index),
            result_size=Integer(result_size, multiple, int64_index),
            shift=Constant(0)
            if multiple > 1
            else Integer(axis.pad if is_dgrad else -axis.pad, int64_index=int64_index),
            TAPS=size_type(axis.taps),
            STRIDE=Constant(1) if is_dgrad else size_type(axis.stride),
            JUMP=Constant(-axis.dilation // shared if is_dgrad else axis.dilation),
            PHASES=Constant(axis.stride if is_dgrad else 1),
            TAP_STEP=Constant(tap_step),
            DILATION=Constant(axis.dilation),
            INVERSE=Constant(pow(axis.dilation // shared, -1, tap_step)),
        )

    return tuple(map(on_device, axes, source.shape[3:], result.shape[3:], (1, 1, vector)))


@triton.jit
def window(axis: DeviceAxis, phase: tl.tensor) -> Any:
    """Finds the taps that one stride phase meets along one axis."""
    if axis.PHASES == 1:
        first_tap, count, origin = 0, axis.TAPS, axis.shift
    else:
        target = phase + axis.shift
        shared = axis.PHASES // axis.TAP_STEP
        first_tap = target // shared % axis.TAP_STEP * axis.INVERSE % axis.TAP_STEP
        count = tl.where(target % shared == 0, cdiv(axis.TAPS - first_tap, axis.TAP_STEP), 0)
        origin = (target - first_tap * axis.DILATION) // axis.PHASES
    return Window(first_tap, count, origin)


@triton.jit
def windows(axes: tl.tuple, phases: tl.tuple) -> Any:
    return window(axes[0], phases[0]), window(axes[1], phases[1]), window(axes[2], phases[2])


@triton.jit
def narrowed(axis: DeviceAxis, full: Window, first: tl.tensor, stop: tl.tensor) -> Any:
    """Restricts a window to its steps from `first` up to `stop`."""
    count = tl.maximum(tl.minimum(full.count, stop) - first, 0)
    return Window(full.first_tap + first * axis.TAP_STEP, count, full.origin + first * axis.JUMP)


@triton.jit
def clipped(axis: DeviceAxis, full: Window, first: tl.tensor, extent: tl.tensor) -> Any:
    """Drops the steps at either end of a window that read only padding for these `extent` output positions."""
    last = tl.minimum(first + extent, cdiv(axis.result_size, axis.PHASES)) - 1
    low, high = full.origin + first * axis.STRIDE, full.origin + last * axis.STRIDE
    if axis.JUMP > 0:
        to_enter, to_leave, jump = -high, axis.source_size - low, axis.JUMP
    else:
        to_enter, to_leave, jump = low - axis.source_size + 1, high + 1, -axis.JUMP
    return narrowed(axis, full, cdiv(tl.maximum(to_enter, 0), jump), cdiv(tl.maximum(to_leave, 0), jump))


@triton.jit
def padded_positions(axes: tl.tuple, windows: tl.tuple, positions: tl.tuple, steps: tl.tuple) -> Any:
    """The source position along each axis, which may lie in the padding."""
    index = ()  # type: Any
    for dim in tl.static_range(3):
        index = index + (windows[dim].origin + positions[dim] * axes[dim].STRIDE + steps[dim] * axes[dim].JUMP,)
    return index


@triton.jit
def _unsigned(value: tl.tensor) -> Any:
    return value.to(tl.uint64 if value.dtype == tl.int64 else tl.uint32)


@triton.jit
def source_positions(
    axes: tl.tuple, windows: tl.tuple, positions: tl.tuple, steps: tl.tuple, mask: tl.tensor, PADDING: tl.constexpr
) -> Any:
    """Where the source is read along each axis, and `mask` less the reads that fall in zero padding."""
    reached = padded_positions(axes, windows, positions, steps)
    index = ()  # type: Any
    for dim in tl.static_range(3):
        at, size = reached[dim], axes[dim].source_size
        if PADDING == "reflect":
            at = tl.maximum(at, -at)  # after tl.abs, the compiler would not see which neighbours are equal
            at = tl.minimum(at, 2 * (size - 1) - at)
        elif PADDING == "replicate":
            at = tl.minimum(tl.maximum(at, 0), size - 1)
        elif PADDING == "circular":
            at = tl.where(at < 0, at + size, tl.where(at >= size, at - size, at))
        else:
            mask = mask & (_unsigned(at) < _unsigned(size))  # one comparison for both ends
        index = index + (at,)
    return index, mask


@triton.jit
def taps(axes: tl.tuple, windows: tl.tuple, steps: tl.tuple) -> Any:
    """The filter tap along each axis at these steps."""
    index = ()  # type: Any
    for dim in tl.static_range(3):
        index = index + (windows[dim].first_tap + steps[dim] * axes[dim].TAP_STEP,)
    return index


@triton.jit
def in_block(block: Block, positions: tl.tuple, k: tl.tensor) -> Any:
    """The output positions and the channel that filter k stands for."""
    if block.CHANNELS:
        d, h, w, k = unravel(k, block)
        positions = (positions[0] * block.D + d, positions[1] * block.H + h, positions[2] * block.W + w)
    return positions, k


@triton.jit
def result_positions(axes: tl.tuple, phases: tl.tuple, positions: tl.tuple, mask: tl.tensor) -> Any:
    """Where the result is written along each axis, and `mask` less the positions past its end."""
    index = ()  # type: Any
    for dim in tl.static_range(3):
        at = positions[dim] * axes[dim].PHASES + phases[dim]
        mask = mask & (positions[dim] < cdiv(axes[dim].result_size - phases[dim], axes[dim].PHASES))
        index = index + (at,)
    return index, mask
