"""The portable fprop and dgrad kernel: an implicit GEMM with M = pixels, N = filters and K = taps by channels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv
from tridnn.core.schedule import Constant, View
from tridnn.kernels import indexing
from tridnn.kernels.epilogue import apply_epilogue, device_epilogue, load_residual
from tridnn.kernels.indexing import address, hinted, is_below, needs_int64_index, unravel
from tridnn.kernels.precision import round_to
from tridnn.kernels.sums import LONGEST_INT32_SUM, accumulator_type, round_and_mma
from tridnn.ops.conv.solvers.common import im2col
from tridnn.ops.conv.solvers.common.gemm_view import FpropView
from tridnn.ops.conv.solvers.common.nan_flags import flag_nans
from tridnn.ops.conv.solvers.igemm.pixels import (
    Pixels,
    channel_count,
    flattened,
    pixel_index,
    strided_channels,
    strided_image,
)
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile

_MAX_UNROLLED = 256  # channels: the compiler unrolls so short a mainloop, or does not pipeline it, if it knows them


class FpropJob(NamedTuple):
    source: Any
    weights: Any
    result: Any
    nan_flags: Any  # one, or None: see repair.py
    split_stride: Any  # of the result, or None if K is not split
    epilogue: Any
    axes: Any
    pixels: Pixels  # of one phase of the result
    block: im2col.Block
    tiles: Any  # splits, tiles of pixels, phases along three axes, groups, tiles of filters
    C: Any
    K: Any
    EVEN_C: Any  # whole blocks cover it, so it needs no mask
    EVEN_K: Any
    BLOCK_M: Any
    BLOCK_N: Any
    BLOCK_K: Any
    PACK_TAPS: Any  # one K block spans several taps
    PADDING: Any
    TF32: Any
    INT64_SUM: Any  # a sum of int8 could overflow 32 bits


@triton.jit
def _locate(job: FpropJob, tile: tl.tensor) -> Any:
    """A tile's split and phases, a column of its pixels, its group, and its filters."""
    split, pixel_tile, phase_d, phase_h, phase_w, g, filter_tile = unravel(tile, job.tiles)
    pixel = pixel_index(job.pixels, pixel_tile * job.BLOCK_M + tl.arange(0, job.BLOCK_M)[:, None])
    return split, (phase_d, phase_h, phase_w), pixel, g, filter_tile * job.BLOCK_N + tl.arange(0, job.BLOCK_N)


@triton.jit
def result_tile(job: FpropJob, tile: tl.tensor) -> Any:
    """The index of each element of a tile in the result, and whether it is in bounds."""
    _split, phases, pixel, g, k = _locate(job, tile)
    positions, channel = im2col.in_block(job.block, pixel[1:], k[None, :])
    at, is_pixel = im2col.result_positions(job.axes, phases, positions, pixel[0] < job.pixels.counts[0])
    return (pixel[0], g, channel) + at, is_pixel & is_below(k, job.K, job.EVEN_K)[None, :]


@triton.jit
def compute_tile(job: FpropJob, tile: tl.tensor) -> Any:
    """The mainloop and the epilogue of one tile, rounded to the result's dtype."""
    split, phases, pixel, g, k = _locate(job, tile)
    is_pixel = im2col.result_positions(job.axes, phases, pixel[1:], pixel[0] < job.pixels.counts[0])[1]
    windows = im2col.windows(job.axes, phases)
    tap_count = windows[0].count * windows[1].count * windows[2].count
    count_h, count_w = tl.maximum(windows[1].count, 1), tl.maximum(windows[2].count, 1)
    c_blocks = indexing.cdiv(job.C, job.BLOCK_K)
    lane, is_filter = tl.arange(0, job.BLOCK_K)[None, :], is_below(k, job.K, job.EVEN_K)
    ACC: tl.constexpr = tl.int64 if job.INT64_SUM else accumulator_type(job.source.base.dtype.element_ty)
    acc = tl.zeros((job.BLOCK_M, job.BLOCK_N), ACC)
    first, stop = 0, indexing.cdiv(tap_count * job.C, job.BLOCK_K) if job.PACK_TAPS else tap_count * c_blocks
    if job.split_stride is not None:
        split_size = indexing.cdiv(stop, job.tiles[0])
        first, stop = split * split_size, tl.minimum(split * split_size + split_size, stop)
    for step in range(first, stop):
        if job.axes[0].TAPS * job.axes[1].TAPS * job.axes[2].TAPS == 1:  # C may be a run-time value, so no division
            step_d, step_h, step_w, c = 0, 0, 0, step * job.BLOCK_K + lane
            is_term = is_below(c, job.C, job.EVEN_C)
        elif job.PACK_TAPS:
            step_d, step_h, step_w, c = unravel(step * job.BLOCK_K + lane, (1, count_h, count_w, job.C))
            is_term = step * job.BLOCK_K + lane < tap_count * job.C
        else:
            step_d, step_h, step_w, c_block = unravel(step, (1, count_h, count_w, c_blocks))
            c = c_block * job.BLOCK_K + lane
            is_term = is_below(c, job.C, job.EVEN_C)
        steps = (step_d, step_h, step_w)
        read, is_read = im2col.source_positions(job.axes, windows, pixel[1:], steps, is_pixel, job.PADDING)
        a = tl.load(address(job.source, (pixel[0], g, c) + read), is_read & is_term, 0.0)
        taps = im2col.taps(job.axes, windows, steps)
        b = tl.load(address(job.weights, (k[:, None], g, c) + taps), is_filter[:, None] & is_term, 0.0)
        acc = round_and_mma(a, b.T, acc, job.TF32)

    index, mask = result_tile(job, tile)
    flag_nans(job.nan_flags, 0, acc, is_pixel)
    if job.split_stride is None:
        channel = g * (job.block.CHANNELS if job.block.CHANNELS else job.K) + index[2]
        acc = apply_epilogue(acc, job.epilogue, channel, is_filter[None, :], load_residual(job.epilogue, index, mask))
        acc = round_to(acc, job.result.base.dtype.element_ty)
    return acc


@triton.jit
def igemm_fprop(job: FpropJob, first_program: tl.tensor) -> None:
    """One program owns BLOCK_M result positions of one phase and one split, for BLOCK_N filters of one group."""
    tile = first_program + tl.program_id(0)
    values = compute_tile(job, tile)
    index, mask = result_tile(job, tile)
    pointers = address(job.result, index)
    if job.split_stride is not None:
        pointers += _locate(job, tile)[0] * job.split_stride
    tl.store(pointers, values, mask)


def fprop_job(
    gemm: FpropView,
    tile: IgemmTile,
    rank: int,
    pack_taps: bool,
    partials: View | None = None,
    nan_flags: View | None = None,
) -> FpropJob:
    """With `partials`, K is split, and the epilogue is left to their reduction."""
    int64_index = gemm.int64_index or needs_int64_index([partials or gemm.result])
    if partials:
        gemm = replace(gemm, result=partials.permute(1, 2, 3, 4, 5, 6), epilogue={}, activation=Activation())
    has_blocks = gemm.block != (1, 1, 1)
    images, rank, vector = (gemm.images, rank, 1) if has_blocks else flattened(gemm.axes, gemm.images, rank)
    gemm = gemm.with_images(images)
    filters, _, channels = gemm.weights.shape[:3]
    pixel_tiles, *other_tiles, filter_tiles = tile_counts(gemm, tile)
    splits = partials.shape[0] if partials else Constant(1)
    is_1x1, is_even = gemm.weights.shape[3:] == (1, 1, 1), (channels % tile.block_k == 0, filters % tile.block_n == 0)
    int64_sum = gemm.source.dtype == torch.int8 and math.prod(gemm.weights.shape[2:]) > LONGEST_INT32_SUM
    return FpropJob(
        strided_image(gemm.source, int64_index, vector),
        strided_channels(gemm.weights, int64_index),
        strided_image(gemm.result, int64_index, vector),
        nan_flags,
        partials and hinted(partials.strides[0], 4, int64_index),
        device_epilogue(gemm.epilogue, gemm.activation, int64_index),
        im2col.device_axes(gemm.axes, gemm.source, gemm.result, gemm.is_dgrad, int64_index, vector=vector),
        Pixels.of(gemm.positions, rank, int64_index, vector),
        im2col.Block.of(gemm),
        (splits, pixel_tiles, *map(Constant, other_tiles), filter_tiles if is_1x1 else Constant(filter_tiles)),
        channel_count(channels, gemm.weights, is_run_time=is_1x1 and channels > _MAX_UNROLLED),
        channel_count(filters, gemm.weights, is_run_time=is_1x1),
        *map(Constant, (*is_even, tile.block_m, tile.block_n, tile.block_k)),
        *map(Constant, (pack_taps, gemm.padding_mode, gemm.tf32, int64_sum)),
    )


def tile_counts(gemm: FpropView, tile: IgemmTile) -> tuple[int, ...]:
    """The grid of one split's tiles."""
    filters, groups = gemm.weights.shape[:2]
    return (cdiv(math.prod(gemm.positions), tile.block_m), *gemm.phases, groups, cdiv(filters, tile.block_n))
