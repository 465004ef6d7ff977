"""Portable fprop and dgrad: an implicit GEMM with M = pixels, N = filters and K = taps by channels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.integers import cdiv, fitting_tile, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Launch, Schedule
from tridnn.core.target import Target
from tridnn.core.tensors import TensorSpec
from tridnn.kernels import indexing
from tridnn.kernels.epilogue import apply_epilogue, device_epilogue, load_residual
from tridnn.kernels.indexing import address, is_below, strided, unravel
from tridnn.kernels.precision import round_to
from tridnn.kernels.sums import LONGEST_INT32_SUM, accumulator_type, round_and_mma
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import im2col
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, FpropView, is_channels_last
from tridnn.ops.conv.solvers.common.layouts import Transforms
from tridnn.ops.conv.solvers.igemm.tiles import (
    IgemmTile,
    as_rows,
    channel_count,
    largest_tile,
    least_block_k,
    strided_image,
    tile_order,
    transposing_tiles,
)

THIN_CHANNELS = 32  # with fewer, one K block spans several taps
_MAX_UNROLLED = 256  # channels: the compiler unrolls so short a mainloop, or does not pipeline it, if it knows them
# This names the order of Hopper's 16-bit MMAs: tap by tap, and 16 channels at a time, whatever the tile.
TAP_BY_TAP = "tap by tap"
EXACT = "exact"  # integers sum alike in any order


class FpropJob(NamedTuple):
    source: Any
    weights: Any
    result: Any
    epilogue: Any
    axes: Any
    positions: Any  # samples, and result positions of one phase along each axis
    tiles: Any  # tiles of pixels, phases along three axes, groups, tiles of filters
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
    """A tile's phases, a column of its pixels before and after the phase is applied, its group, and its filters."""
    pixel_tile, phase_d, phase_h, phase_w, g, filter_tile = unravel(tile, job.tiles)
    phases = (phase_d, phase_h, phase_w)
    n, d, h, w = unravel(pixel_tile * job.BLOCK_M + tl.arange(0, job.BLOCK_M)[:, None], job.positions)
    at, is_pixel = im2col.result_positions(job.axes, phases, (d, h, w), n < job.positions[0])
    return phases, (n, d, h, w), at, is_pixel, g, filter_tile * job.BLOCK_N + tl.arange(0, job.BLOCK_N)


@triton.jit
def result_tile(job: FpropJob, tile: tl.tensor) -> Any:
    """The index of each element of a tile in the result, and whether it is in bounds."""
    _phases, pixel, at, is_pixel, g, k = _locate(job, tile)
    return (pixel[0], g, k[None, :]) + at, is_pixel & is_below(k, job.K, job.EVEN_K)[None, :]


@triton.jit
def compute_tile(job: FpropJob, tile: tl.tensor) -> Any:
    """The mainloop and the epilogue of one tile, rounded to the result's dtype."""
    phases, pixel, _at, is_pixel, g, k = _locate(job, tile)
    windows = im2col.windows(job.axes, phases)
    tap_count = windows[0].count * windows[1].count * windows[2].count
    count_h, count_w = tl.maximum(windows[1].count, 1), tl.maximum(windows[2].count, 1)
    c_blocks = indexing.cdiv(job.C, job.BLOCK_K)
    lane, is_filter = tl.arange(0, job.BLOCK_K)[None, :], is_below(k, job.K, job.EVEN_K)
    ACC: tl.constexpr = tl.int64 if job.INT64_SUM else accumulator_type(job.source.base.dtype.element_ty)
    acc = tl.zeros((job.BLOCK_M, job.BLOCK_N), ACC)
    for step in range(indexing.cdiv(tap_count * job.C, job.BLOCK_K) if job.PACK_TAPS else tap_count * c_blocks):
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
    residual = load_residual(job.epilogue, index, mask)
    acc = apply_epilogue(acc, job.epilogue, g * job.K + k[None, :], is_filter[None, :], residual)
    return round_to(acc, job.result.base.dtype.element_ty)


@triton.jit
def igemm_fprop(job: FpropJob, first_program: tl.tensor) -> None:
    """One program owns BLOCK_M result positions of one phase, for BLOCK_N filters of one group."""
    tile = first_program + tl.program_id(0)
    values = compute_tile(job, tile)
    index, mask = result_tile(job, tile)
    tl.store(address(job.result, index), values, mask)


def fprop_job(gemm: FpropView, tile: IgemmTile, rank: int, pack_taps: bool) -> FpropJob:
    vector, images = as_rows(gemm.axes, gemm.images)
    gemm = gemm.with_images(images)
    filters, _, channels = gemm.weights.shape[:3]
    int64_index, (pixel_tiles, *other_tiles, filter_tiles) = gemm.int64_index, tile_counts(gemm, tile)
    is_1x1, is_even = gemm.weights.shape[3:] == (1, 1, 1), (channels % tile.block_k == 0, filters % tile.block_n == 0)
    int64_sum = gemm.source.dtype == torch.int8 and math.prod(gemm.weights.shape[2:]) > LONGEST_INT32_SUM
    return FpropJob(
        strided_image(gemm.source, int64_index, vector),
        strided(gemm.weights, int64_index),
        strided_image(gemm.result, int64_index, vector),
        device_epilogue(gemm.epilogue, gemm.activation, int64_index),
        im2col.device_axes(gemm.axes, gemm.source, gemm.result, gemm.is_dgrad, int64_index, vector=vector),
        im2col.position_counts(gemm.positions, rank, int64_index, vector),
        (pixel_tiles, *map(Constant, other_tiles), filter_tiles if is_1x1 else Constant(filter_tiles)),
        channel_count(channels, gemm.weights, is_run_time=is_1x1 and channels > _MAX_UNROLLED),
        channel_count(filters, gemm.weights, is_run_time=is_1x1),
        *map(Constant, (*is_even, tile.block_m, tile.block_n, tile.block_k)),
        *map(Constant, (pack_taps, gemm.padding_mode, gemm.tf32, int64_sum)),
    )


def dtype_refusal(problem: ConvProblem, target: Target) -> str | None:
    refusals = (target.dtype_refusal(spec.dtype) for spec in (*problem.inputs.values(), problem.result))
    return next(filter(None, refusals), None)


class ImplicitGemm:
    """Serves every problem on every target that has its dtypes, with no workspace."""

    name = "implicit_gemm"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return dtype_refusal(problem, target)

    def configs(self, problem: ConvProblem, target: Target) -> list[IgemmTile]:
        gemm = FpropView.of(problem, target)
        filters, _, channels = gemm.weights.shape[:3]
        largest = largest_tile(problem.dtype, gemm.tf32)
        if channels < THIN_CHANNELS:
            block_k = power_of_two(
                math.prod(gemm.weights.shape[2:]), least_block_k(problem.dtype), min(largest.block_k, 32)
            )
        elif problem.is_scaled:
            block_k = max(math.gcd(channels, largest.block_k), 32)
        else:
            block_k = largest.block_k if channels % largest.block_k == 0 else min(largest.block_k, 32)
        block_n = max(fitting_tile(filters, largest.block_n), power_of_two(filters, 16, 64))
        large = IgemmTile(largest.block_m, block_n, block_k, largest.warps if block_n == largest.block_n else 4)
        small = IgemmTile(64, min(block_n, 64), block_k)
        tiles = [large, small] if math.prod(tile_counts(gemm, large)) >= target.multiprocessors else [small, large]
        if gemm.tf32 and target.is_hopper and not is_channels_last(next(iter(problem.inputs.values()))):
            tiles = [*transposing_tiles(large), *tiles]
        return list(dict.fromkeys(tiles))

    def transformed(self, gemm: FpropView, transforms: Transforms) -> FpropView:
        return gemm

    def schedule(self, problem: ConvProblem, target: Target, config: IgemmTile) -> Schedule:
        transforms = Transforms(target)
        gemm = self.transformed(FpropView.of(problem, target), transforms)
        channels = gemm.weights.shape[2]
        job = fprop_job(gemm, config, len(problem.geometry.stride), pack_taps=channels < THIN_CHANNELS)
        programs = math.prod(tile_counts(gemm, config)) if gemm.result.numel else 0
        launch = Launch(igemm_fprop, (programs,), {"job": job}, config.warps, config.stages)
        straddles_taps = channels < THIN_CHANNELS and channels % 16 != 0
        order = tile_order(target, problem.dtype, config) or ("thin" if straddles_taps else TAP_BY_TAP)
        order = EXACT if problem.dtype == torch.int8 else order
        return Schedule([*transforms.launches, *chunked(launch, target, gemm.int64_index)], order, transforms.scratch)


class ImplicitGemmNhwc(ImplicitGemm):
    """Transforms the operands that would load slowly: a channels-first source, and the filter of plain FMAs."""

    name = "implicit_gemm_nhwc"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        source = next(iter(problem.inputs.values()))
        if source.numel == 0 or not (suits_nhwc(source, problem) or _has_conflicts(FpropView.of(problem, target))):
            return f"it is for fp32, and for channels-first tensors with {THIN_CHANNELS} channels or more to a group"
        return dtype_refusal(problem, target)

    def transformed(self, gemm: FpropView, transforms: Transforms) -> FpropView:
        channels = gemm.source.shape[2]
        if channels >= THIN_CHANNELS:
            gemm = replace(gemm, source=transforms.image(gemm.source).narrow(2, 0, channels))
        if _runs_on_fma(gemm):
            return with_filters_innermost(gemm, transforms)
        return replace(gemm, weights=transforms.filter(gemm.weights).narrow(2, 0, channels))


def suits_nhwc(image: TensorSpec, problem: ConvProblem) -> bool:
    """Whether a copy pays: the shifted rows of a channels-first image would be loaded element by element."""
    return not is_channels_last(image) and image.shape[1] >= THIN_CHANNELS * problem.geometry.groups


def _runs_on_fma(gemm: FpropView) -> bool:
    return gemm.source.dtype == torch.float32 and not gemm.tf32


def _has_conflicts(gemm: FpropView) -> bool:
    """FMAs read a filter from shared memory as it was loaded. Along K, bank conflicts make that 3 times as slow."""
    return _runs_on_fma(gemm) and gemm.weights.strides[0] != 1 < gemm.weights.shape[0] and gemm.weights.numel > 0


def with_filters_innermost(gemm: FpropView, transforms: Transforms) -> FpropView:
    if not _has_conflicts(gemm):
        return gemm
    exchanged = transforms.filter(gemm.weights.permute(2, 1, 0, *SPACE))
    return replace(gemm, weights=exchanged.permute(2, 1, 0, *SPACE).narrow(0, 0, gemm.weights.shape[0]))


def tile_counts(gemm: FpropView, tile: IgemmTile) -> tuple[int, ...]:
    """The grid of tiles, as `FpropJob.tiles` lists it."""
    filters, groups = gemm.weights.shape[:2]
    return (cdiv(math.prod(gemm.positions), tile.block_m), *gemm.phases, groups, cdiv(filters, tile.block_n))
