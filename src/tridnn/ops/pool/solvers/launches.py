"""Tile sizes, and the launch of a pooling kernel with the arguments that they all take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from triton import JITFunction

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch
from tridnn.core.target import Target
from tridnn.kernels.division import divisor
from tridnn.kernels.image_tiles import WARP_AXIS
from tridnn.kernels.indexing import hinted, strided
from tridnn.kernels.merging import widest_vector
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.solvers.geometry import max_taps, max_window_shape, simplified_window, uses_int64_index
from tridnn.ops.pool.solvers.tiles import PoolGrid, PoolParams, TapLoop
from tridnn.ops.pool.window import Window

MAX_UNROLL = 27  # taps


@dataclass(frozen=True)
class PoolConfig:
    block_c: int  # channels
    block_p: int  # positions, or pixels of one window where a program owns a single window


def position_tiles(problem: PoolProblem, areas: Sequence[int]) -> list[PoolConfig]:
    """A tile of channels by positions for each of `areas`."""
    channels = problem.x.shape[1]
    if problem.x.channels_last:
        max_c = min(max(channels & -channels, 16), 128) if channels > 64 else 64  # Prefer a divisor of `channels`.
        return [PoolConfig(block_c := power_of_two(channels, 1, max_c), area // block_c) for area in areas]
    return [PoolConfig(block_c := power_of_two(channels, 1, min(area // 128, 16)), area // block_c) for area in areas]


def window_tiles(problem: PoolProblem) -> list[PoolConfig]:
    """Tiles of channels by pixels of one large window."""
    if problem.x.channels_last:
        return [PoolConfig(64, 64), PoolConfig(256, 16)][: 1 + (problem.x.shape[1] >= 256)]
    pixels = power_of_two(max_taps(problem), 64, 1024)
    return [PoolConfig(area // pixels, pixels) for area in (2048, 4096)]


def tap_loop(shape: Sequence[int]) -> TapLoop:
    """Unrolls a small box whole, and a larger one a row at a time if its rows are short."""
    count = math.prod(shape)
    if count <= MAX_UNROLL:
        return TapLoop(tuple(map(Constant, shape)), Constant(1), Constant(count))
    if shape[-1] <= 8:
        return TapLoop((*shape[:-1], Constant(shape[-1])), count // shape[-1], Constant(shape[-1]))
    return TapLoop(tuple(shape), count, Constant(1))


def pool_launches(
    kernel: JITFunction,
    problem: PoolProblem,
    target: Target,
    tile: PoolConfig,
    grid_shape: Sequence[int],
    vector: int = 1,
    **arguments: object,
) -> list[Launch]:
    """Launches `kernel` on tiles that cover every channel, and `grid_shape` positions of every sample.

    `vector` is how many pixels of a row the kernel accesses at once. `arguments` are those that only this kernel takes.
    """
    window, (samples, channels, *image) = simplified_window(problem), problem.x.shape
    channels_last, int64_index, pdl = problem.x.channels_last, uses_int64_index(problem), supports_pdl(target)
    channel_vector, pixel_vector = (widest_vector(channels), 1) if channels_last else (1, vector)
    is_small = max_taps(problem) <= MAX_UNROLL and not window.is_adaptive

    def run_time(values: Sequence[int]) -> tuple[Integer, ...]:
        return tuple(hinted(value, pixel_vector, int64_index) for value in values)

    def constant_if_small(values: Sequence[int]) -> tuple[Constant | Integer, ...]:
        return tuple(map(Constant, values)) if is_small else run_time(values)

    arguments["params"] = PoolParams(
        samples=Integer(samples, int64_index=int64_index),
        channels=hinted(channels, channel_vector, int64_index) if channels % tile.block_c else None,
        in_shape=run_time(image),
        out_shape=tuple(divisor(size, int64_index) for size in problem.y.shape[2:]),
        size=constant_if_small(max_window_shape(problem)),
        stride=constant_if_small(window.stride),
        padding=constant_if_small(window.padding),
        dilation=tuple(map(Constant, window.dilation)),
        divisor=_uniform_divisor(window),
        MODE=Constant(window.mode),
        ADAPTIVE=Constant(window.is_adaptive),
        COUNT_INCLUDE_PAD=Constant(window.count_include_pad),
        ZERO_PADDING=Constant(window.zero_padding),
        DOUBLE=Constant(problem.x.dtype == torch.float64),
        PDL=Constant(pdl),
    )
    channel_tiles = cdiv(channels, tile.block_c)
    arguments["grid"] = PoolGrid(
        channel_tiles=divisor(channel_tiles, int64_index),
        shape=tuple(divisor(size, int64_index) for size in grid_shape),
        BLOCK_C=Constant(tile.block_c),
        BLOCK_P=Constant(tile.block_p),
        POSITION_AXIS=Constant(1 if tile.block_p == 1 else WARP_AXIS),
    )
    if "indices" in kernel.arg_names:
        arguments["indices"] = None
    for name in (*problem.inputs, *problem.outputs):
        arguments[name] = strided(problem.view(name), int64_index, channel_vector if channels_last else pixel_vector)
    programs = cdiv(samples * math.prod(grid_shape), tile.block_p) * channel_tiles
    return chunked(Launch(kernel, (programs,), arguments, pdl=pdl), target, int64_index)


def _uniform_divisor(window: Window) -> int | None:
    """An average's divisor, if every window has the same."""
    counts_every_tap = (
        window.mode == "average" and not window.ceil_mode and (window.count_include_pad or not window.is_padded)
    )
    return window.divisor or (math.prod(window.size) if counts_every_tap else None)
