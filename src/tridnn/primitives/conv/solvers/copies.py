"""Copies between layouts at memory speed, for solvers that want an operand in another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import triton
import triton.language as tl

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, View
from tridnn.core.target import Target
from tridnn.tiles.indexing import Strided, address, hinted, needs_wide_indices, strided, unravel, vector_length
from tridnn.tiles.overlap import await_predecessor, can_start_early

_TILE_ELEMENTS = 4096
_TILE_CHANNELS = 64  # at most


@triton.jit
def copy_padded(
    source: Strided,
    result: Strided,
    source_sizes: tl.tuple,
    result_sizes: tl.tuple,
    shift: tl.tensor,
    tiles: tl.tuple,
    first_program: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    EARLY_START: tl.constexpr,
) -> None:
    """One program owns PIXELS positions and CHANNELS channels of the result. Where the source ends, it writes zeros."""
    pixel_tile, g, channel_tile = unravel(first_program + tl.program_id(0), tiles)
    pixel = pixel_tile * PIXELS + tl.arange(0, PIXELS)[:, None]
    n, d, h, w = unravel(pixel, (result_sizes[0], result_sizes[1], result_sizes[2], result_sizes[3]))
    c = channel_tile * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_result = (n < result_sizes[0]) & (c < result_sizes[4])
    is_source = is_result & (w >= shift) & (w - shift < source_sizes[0]) & (c < source_sizes[1])
    await_predecessor(EARLY_START)
    values = tl.load(address(source, (n, g, c, d, h, w - shift)), is_source, 0.0)
    tl.store(address(result, (n, g, c, d, h, w)), values.to(result.base.dtype.element_ty), is_result)


@triton.jit
def fill_zeros(buffer: tl.tensor, count: tl.tensor, first_program: tl.tensor, ELEMENTS: tl.constexpr) -> None:
    element = (first_program + tl.program_id(0)) * ELEMENTS + tl.arange(0, ELEMENTS)
    tl.store(buffer + element, 0.0, element < count)


def copy(source: View, result: View, target: Target, shift: int = 0, any_channels: bool = False) -> list[Launch]:
    """`result` may have more channels and a longer last axis, along which the source starts at `shift`.

    With `any_channels`, the tile does not follow their number, so one binary serves them all.
    """
    is_sequence = source.shape[3:5] == (1, 1)
    if shift == 0 and source.shape[3:] == result.shape[3:]:
        if source.strides[0] == 1 and source.shape[0] > 1:  # a tile's pixels must run along what is contiguous
            source, result = (view.permute(3, 1, 2, 4, 5, 0) for view in (source, result))
        source, result = merge_into_last_axis([source, result], dims=(4, 3))
    if source.shape[1:3] == result.shape[1:3]:
        source, result = _merge([source, result], 1, into=2) or (source, result)
    samples, groups, channels, depth, height, width = result.shape
    # Dividing in 64 bits is slow, and a large tensor seldom has that many pixels.
    far, wide = needs_wide_indices([source, result]), needs_wide_indices([], samples * depth * height * width, channels)
    early_start = can_start_early(target)
    vector = vector_length(source)
    channel_tile = _TILE_CHANNELS if any_channels else power_of_two(channels, 2, _TILE_CHANNELS)
    pixel_tile = min(_TILE_ELEMENTS // channel_tile, 512)
    tiles = (cdiv(samples * depth * height * width, pixel_tile), groups, cdiv(channels, channel_tile))
    # Only an axis that is contiguous gains from a hint, and each hint may cost another binary.
    reads_rows = source.strides[5] == 1 and not (shift and is_sequence)
    row_vector = math.gcd(width, vector) if reads_rows or result.strides[5] == 1 else 1
    if row_vector < (vector if is_sequence else 4):
        row_vector = 1
    channel_vector = math.gcd(channels, vector)
    outer = (Integer(size, wide=wide) for size in (samples, depth, height))
    arguments = {
        "source": strided(source, far, row_vector if source.strides[5] == 1 else channel_vector),
        "result": strided(result, far, row_vector if result.strides[5] == 1 else channel_vector),
        "source_sizes": (
            hinted(source.shape[5], row_vector, wide),
            hinted(source.shape[2], vector if source.strides[2] == 1 else 1, wide),
        ),
        "result_sizes": (*outer, hinted(width, row_vector, wide), hinted(channels, channel_vector, wide)),
        "shift": shift or Constant(0),
        "tiles": tiles,
        "PIXELS": pixel_tile,
        "CHANNELS": channel_tile,
        "EARLY_START": early_start,
    }
    return chunked(Launch(copy_padded, (math.prod(tiles),), arguments, early_start=early_start), target, wide)


def clear(buffer: View, target: Target) -> list[Launch]:
    """Zeroes a dense buffer."""
    arguments = {"buffer": buffer, "count": buffer.numel, "ELEMENTS": 1024}
    return chunked(Launch(fill_zeros, (cdiv(buffer.numel, 1024),), arguments), target, needs_wide_indices([buffer]))


def merge_into_last_axis(views: Sequence[View], dims: Sequence[int]) -> list[View]:
    """Folds each of `dims` in turn into the last axis, for as long as every view continues it evenly."""
    for dim in dims:
        if (merged := _merge(views, dim, into=5)) is None:
            break
        views = merged
    return list(views)


def _merge(views: Sequence[View], dim: int, into: int) -> list[View] | None:
    merged = []
    for view in views:
        shape, strides = list(view.shape), list(view.strides)
        if shape[into] == 1:
            strides[into] = strides[dim]
        elif shape[dim] > 1 and strides[dim] != shape[into] * strides[into]:
            return None
        shape[dim], shape[into] = 1, shape[dim] * shape[into]
        merged.append(replace(view, shape=tuple(shape), strides=tuple(strides)))
    return merged
