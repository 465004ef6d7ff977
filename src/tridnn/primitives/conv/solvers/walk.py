"""Which taps and source positions a result position meets. Every convolution kernel finds them here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.schedule import Constant, Integer, View
from tridnn.primitives.conv.solvers.forms import Axis
from tridnn.tiles.indexing import cdiv


class Walk(NamedTuple):
    """One axis, as a kernel walks it. Result position `p * PHASES + phase` sums over the steps j of a Window."""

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


def walks(
    axes: Sequence[Axis], source: View, result: View, backwards: bool, wide: bool, any_filter: bool = False
) -> tuple[Walk, ...]:
    """With `any_filter`, TAPS and STRIDE are given at run time, so that more layers share a binary."""
    loose = Integer if any_filter else Constant

    def walk(axis: Axis, source_size: int, result_size: int) -> Walk:
        sizes = (Integer(value, wide=wide) for value in (source_size, result_size, axis.pad * (1 if backwards else -1)))
        if not backwards:
            constants = (axis.dilation, 1, 1, axis.dilation, 0)
            return Walk(*sizes, loose(axis.taps), loose(axis.stride), *map(Constant, constants))
        shared = math.gcd(axis.stride, axis.dilation)
        tap_step, jump = axis.stride // shared, axis.dilation // shared
        constants = (-jump, axis.stride, tap_step, axis.dilation, pow(jump, -1, tap_step))
        return Walk(*sizes, loose(axis.taps), Constant(1), *map(Constant, constants))

    return tuple(map(walk, axes, source.shape[3:], result.shape[3:]))


def position_counts(positions: Sequence[int], rank: int, wide: bool) -> tuple[Integer | Constant, ...]:
    """Samples and positions per axis, for `unravel`. Axes that a convolution of this rank lacks cost no division."""
    return tuple(Constant(1) if 0 < dim <= 3 - rank else Integer(n, wide=wide) for dim, n in enumerate(positions))


@triton.jit
def window(walk: Walk, phase: tl.tensor) -> Any:
    if walk.PHASES == 1:
        first_tap, count, origin = 0, walk.TAPS, walk.shift
    else:
        target = phase + walk.shift
        shared = walk.PHASES // walk.TAP_STEP
        first_tap = target // shared % walk.TAP_STEP * walk.INVERSE % walk.TAP_STEP
        count = tl.where(target % shared == 0, cdiv(walk.TAPS - first_tap, walk.TAP_STEP), 0)
        origin = (target - first_tap * walk.DILATION) // walk.PHASES
    return Window(first_tap, count, origin)


@triton.jit
def windows(walks: tl.tuple, phases: tl.tuple) -> Any:
    return window(walks[0], phases[0]), window(walks[1], phases[1]), window(walks[2], phases[2])


@triton.jit
def clipped_window(walk: Walk, phase: tl.tensor, first: tl.tensor, extent: tl.tensor) -> Any:
    """The window, less the steps at either end that read only padding from these `extent` positions."""
    whole = window(walk, phase)
    last = tl.minimum(first + extent, cdiv(walk.result_size, walk.PHASES)) - 1
    low, high = whole.origin + first * walk.STRIDE, whole.origin + last * walk.STRIDE
    if walk.JUMP > 0:
        to_enter, to_leave, jump = -high, walk.source_size - low, walk.JUMP
    else:
        to_enter, to_leave, jump = low - walk.source_size + 1, high + 1, -walk.JUMP
    skipped = cdiv(tl.maximum(to_enter, 0), jump)
    count = tl.maximum(tl.minimum(whole.count, cdiv(tl.maximum(to_leave, 0), jump)) - skipped, 0)
    return Window(whole.first_tap + skipped * walk.TAP_STEP, count, whole.origin + skipped * walk.JUMP)


@triton.jit
def reach(walks: tl.tuple, windows: tl.tuple, positions: tl.tuple, steps: tl.tuple) -> Any:
    """The source position along each axis, which may lie in the padding."""
    found = ()  # type: Any
    for axis in tl.static_range(3):
        found = found + (windows[axis].origin + positions[axis] * walks[axis].STRIDE + steps[axis] * walks[axis].JUMP,)
    return found


@triton.jit
def source_positions(
    walks: tl.tuple, windows: tl.tuple, positions: tl.tuple, steps: tl.tuple, mask: tl.tensor, PADDING: tl.constexpr
) -> Any:
    """Where the source is read along each axis, and `mask` less the reads that fall in zero padding."""
    reached = reach(walks, windows, positions, steps)
    found = ()  # type: Any
    for axis in tl.static_range(3):
        at, size = reached[axis], walks[axis].source_size
        if PADDING == "reflect":
            at = size - 1 - tl.abs(size - 1 - tl.abs(at))
        elif PADDING == "replicate":
            at = tl.minimum(tl.maximum(at, 0), size - 1)
        elif PADDING == "circular":
            at = tl.where(at < 0, at + size, tl.where(at >= size, at - size, at))
        else:
            mask = mask & (at >= 0) & (at < size)
        found = found + (at,)
    return found, mask


@triton.jit
def taps(walks: tl.tuple, windows: tl.tuple, steps: tl.tuple) -> Any:
    found = ()  # type: Any
    for axis in tl.static_range(3):
        found = found + (windows[axis].first_tap + steps[axis] * walks[axis].TAP_STEP,)
    return found


@triton.jit
def result_positions(walks: tl.tuple, phases: tl.tuple, positions: tl.tuple, mask: tl.tensor) -> Any:
    """Where the result is written along each axis, and `mask` less the positions past its end."""
    found = ()  # type: Any
    for axis in tl.static_range(3):
        at = positions[axis] * walks[axis].PHASES + phases[axis]
        mask = mask & (positions[axis] < cdiv(walks[axis].result_size - phases[axis], walks[axis].PHASES))
        found = found + (at,)
    return found, mask
