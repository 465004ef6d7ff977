"""The portable wgrad kernel: an implicit GEMM with M = filters, N = taps by channels and K = pixels, with split-K."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Constant, View
from tridnn.kernels.indexing import address, is_below, strided, unravel
from tridnn.kernels.sums import accumulator_type, round_and_mma
from tridnn.ops.conv.solvers.common import im2col
from tridnn.ops.conv.solvers.common.gemm_view import WgradView
from tridnn.ops.conv.solvers.common.nan_flags import flag_nans
from tridnn.ops.conv.solvers.igemm.pixels import (
    Pixels,
    as_samples,
    channel_count,
    flattened,
    pixel_count,
    pixel_index,
    strided_image,
)
from tridnn.ops.conv.solvers.igemm.tiles import (
    IgemmTile,
)


class WgradJob(NamedTuple):
    x: Any
    dy: Any
    result: Any  # [splits, K, G, C, T, R, S]
    nan_flags: Any  # one, or None: see repair.py
    axes: Any
    pixels: Pixels  # of dy
    tiles: Any  # splits, groups, tiles of filters, tiles of columns
    C: Any
    K: Any
    FLAT_DY: Any  # it has a sample for each pixel
    EVEN_N: Any  # whole tiles cover the columns, so they need no mask
    BLOCK_M: Any
    BLOCK_N: Any
    BLOCK_K: Any
    PADDING: Any
    TF32: Any


@triton.jit
def _locate(job: WgradJob, tile: tl.tensor) -> Any:
    """A tile's group and filters, and a row of its columns: the channel and the taps of each, and their mask."""
    _split, g, filter_tile, column_tile = unravel(tile, job.tiles)
    column = column_tile * job.BLOCK_N + tl.arange(0, job.BLOCK_N)[None, :]
    TAPS: tl.constexpr = job.axes[0].TAPS * job.axes[1].TAPS * job.axes[2].TAPS
    if TAPS == 1:  # C is a run-time value, so no division
        t, r, s, c = 0, 0, 0, column
    else:
        t, r, s, c = unravel(column, (job.axes[0].TAPS, job.axes[1].TAPS, job.axes[2].TAPS, job.C))
    is_column = is_below(column, TAPS * job.C, job.EVEN_N)
    return g, filter_tile * job.BLOCK_M + tl.arange(0, job.BLOCK_M), c, (t, r, s), is_column


@triton.jit
def result_tile(job: WgradJob, tile: tl.tensor, split: tl.tensor) -> Any:
    """The pointers to a tile in one split of the result, and whether each is in bounds."""
    g, k, c, taps, is_column = _locate(job, tile)
    return address(job.result, (split, k[:, None], g, c) + taps), (k < job.K)[:, None] & is_column


@triton.jit
def sum_pixels(job: WgradJob, tile: tl.tensor, start: tl.tensor, stop: tl.tensor) -> Any:
    """The mainloop of one tile, over the pixels from `start` up to `stop`."""
    g, k, c, taps, is_column = _locate(job, tile)
    windows = im2col.windows(job.axes, (0, 0, 0))
    acc = tl.zeros((job.BLOCK_M, job.BLOCK_N), accumulator_type(job.x.base.dtype.element_ty))
    for first in range(start, stop, job.BLOCK_K):
        pixel = first + tl.arange(0, job.BLOCK_K).to(stop.dtype)[:, None]
        n, d, h, w = pixel_index(job.pixels, pixel)
        dy_index = (pixel, g, k[None, :]) if job.FLAT_DY else (n, g, k[None, :], d, h, w)
        a = tl.load(address(job.dy, dy_index), (pixel < stop) & (k < job.K)[None, :], 0.0)
        read, is_read = im2col.source_positions(job.axes, windows, (d, h, w), taps, pixel < stop, job.PADDING)
        b = tl.load(address(job.x, (n, g, c) + read), is_read & is_column, 0.0)
        acc = round_and_mma(a.T, b, acc, job.TF32)
    return acc


@triton.jit
def igemm_wgrad(
    job: WgradJob, split_size: tl.tensor, first_program: tl.tensor, RUN: tl.constexpr, ATOMIC: tl.constexpr
) -> None:
    """One program owns one split of a BLOCK_M by BLOCK_N tile of one group.

    A split longer than RUN pixels is summed in runs of that length: see `LONGEST_RUN`.
    """
    tile = first_program + tl.program_id(0)
    split = unravel(tile, job.tiles)[0]
    start = split * split_size
    stop = tl.minimum(start + split_size, pixel_count(job.pixels))
    if RUN is None:
        acc = sum_pixels(job, tile, start, stop)
    else:
        acc = tl.zeros((job.BLOCK_M, job.BLOCK_N), accumulator_type(job.x.base.dtype.element_ty))
        for run in range(start, stop, RUN):
            acc += sum_pixels(job, tile, run, tl.minimum(stop, run + RUN))

    flag_nans(job.nan_flags, 0, acc, (_locate(job, tile)[1] < job.K)[:, None])
    pointers, mask = result_tile(job, tile, 0 if ATOMIC else split)
    if ATOMIC:
        tl.atomic_add(pointers, acc, mask, sem="relaxed")
    else:
        tl.store(pointers, acc.to(job.result.base.dtype.element_ty), mask)


def tile_counts(gemm: WgradView, tile: IgemmTile) -> tuple[int, ...]:
    filters, groups, *block_n = gemm.result.shape
    return groups, cdiv(filters, tile.block_m), cdiv(math.prod(block_n), tile.block_n)


def wgrad_job(
    gemm: WgradView,
    tile: IgemmTile,
    rank: int,
    result: View,
    splits: int,
    int64_index: bool,
    nan_flags: View | None = None,
) -> WgradJob:
    (x, dy), rank, vector = flattened(gemm.axes, [gemm.x, gemm.dy], rank)
    flat_dy = as_samples([dy]) if vector == 1 else None
    gemm = replace(gemm, x=x, dy=dy)
    filters, _, channels = gemm.result.shape[:3]
    *other_tiles, column_tiles = tile_counts(gemm, tile)
    is_1x1, is_even = gemm.result.shape[3:] == (1, 1, 1), math.prod(gemm.result.shape[2:]) % tile.block_n == 0
    return WgradJob(
        strided_image(x, int64_index, vector),
        strided_image(flat_dy[0] if flat_dy else dy, int64_index, vector),
        strided(result, int64_index),
        nan_flags,
        im2col.device_axes(gemm.axes, x, dy, False, int64_index, vector=vector),
        Pixels.of(gemm.positions, rank, int64_index, vector),
        (splits, *map(Constant, other_tiles), column_tiles if is_1x1 else Constant(column_tiles)),
        channel_count(channels, gemm.result, is_run_time=is_1x1),
        *map(
            Constant,
            (filters, bool(flat_dy), is_even, tile.block_m, tile.block_n, tile.block_k, gemm.padding_mode, gemm.tf32),
        ),
    )
