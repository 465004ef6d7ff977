"""The solvers of the portable fprop and dgrad kernel."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

import torch

from tridnn.core.integers import fitting_tile, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import TensorSpec
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, FpropView, is_channels_last
from tridnn.ops.conv.solvers.common.layouts import Transforms
from tridnn.ops.conv.solvers.common.split_k import new_partials, splitk_reduce
from tridnn.ops.conv.solvers.igemm.fprop_kernel import fprop_job, igemm_fprop, tile_counts
from tridnn.ops.conv.solvers.igemm.tiles import (
    IgemmTile,
    SplitKConfig,
    largest_tile,
    least_block_k,
    tile_order,
    transposing_tiles,
)

THIN_CHANNELS = 32  # with fewer, one K block spans several taps
_SHORTEST_SPLIT = 256  # terms
# This names the order of Hopper's 16-bit MMAs: tap by tap, and 16 channels at a time, whatever the tile.
TAP_BY_TAP = "tap by tap"
EXACT = "exact"  # integers sum alike in any order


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
        tiles = fprop_tiles(FpropView.of(problem, target), target)
        if problem.tf32 and target.is_hopper and not is_channels_last(next(iter(problem.inputs.values()))):
            large = min(tiles, key=lambda tile: (-tile.block_m, tile.block_n))
            return [*transposing_tiles(large), *tiles]
        return tiles

    def transformed(self, gemm: FpropView, transforms: Transforms) -> FpropView:
        return gemm

    def schedule(self, problem: ConvProblem, target: Target, config: IgemmTile) -> Schedule:
        transforms = Transforms(target)
        gemm = self.transformed(FpropView.of(problem, target), transforms)
        launches = [*transforms.launches, *fprop_launches(problem, gemm, target, config)]
        return Schedule(launches, fprop_order(gemm, target, config), transforms.scratch)


class ImplicitGemmNhwc(ImplicitGemm):
    """Transforms the operands that would load slowly: a channels-first source, and the filter of plain FMAs."""

    name = "implicit_gemm_nhwc"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        source = next(iter(problem.inputs.values()))
        if source.numel == 0 or not (suits_nhwc(source, problem) or _has_conflicts(FpropView.of(problem, target))):
            return f"it is for fp32, and for channels-first tensors with {THIN_CHANNELS} channels or more to a group"
        return dtype_refusal(problem, target)

    def transformed(self, gemm: FpropView, transforms: Transforms) -> FpropView:
        return as_nhwc(gemm, transforms)


class SplitKFprop:
    """Splits a long sum that has too few tiles to fill the GPU."""

    name = "split_k"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if problem.x.numel == 0 or not 2 * _SHORTEST_SPLIT <= FpropView.of(problem, target).terms <= LONGEST_RUN:
            return f"it is for sums of {2 * _SHORTEST_SPLIT} to {LONGEST_RUN} terms"
        return dtype_refusal(problem, target)

    def comes_last(self, problem: ConvProblem, target: Target) -> bool:
        gemm = FpropView.of(problem, target)
        return _splits(gemm, fprop_tiles(gemm, target)[0], target) < 4

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        gemm = FpropView.of(problem, target)
        return [SplitKConfig(tile, max(_splits(gemm, tile, target), 2)) for tile in fprop_tiles(gemm, target)]

    def schedule(self, problem: ConvProblem, target: Target, config: SplitKConfig) -> Schedule:
        transforms = Transforms(target)
        gemm = as_nhwc(FpropView.of(problem, target), transforms)
        partials = new_partials(gemm.result, config.splits, problem.dtype)
        launches = [
            *transforms.launches,
            *fprop_launches(problem, gemm, target, config.tile, partials),
            *splitk_reduce(partials, gemm.result, target, gemm.epilogue, gemm.activation),
        ]
        order = EXACT if problem.dtype == torch.int8 else (self.name, config)
        return Schedule(launches, order, [*transforms.scratch, partials])


def as_nhwc(gemm: FpropView, transforms: Transforms, least_channels: int = THIN_CHANNELS) -> FpropView:
    channels = gemm.source.shape[2]
    if channels >= least_channels:
        gemm = replace(gemm, source=transforms.image(gemm.source).narrow(2, 0, channels))
    if _runs_on_fma(gemm):
        return with_filters_innermost(gemm, transforms)
    if gemm.weights.strides[0] == 1 and gemm.source.dtype.itemsize == 2:  # a 16-bit MMA transposes it for free
        return gemm
    return replace(gemm, weights=transforms.filter(gemm.weights).narrow(2, 0, channels))


def fprop_tiles(gemm: FpropView, target: Target) -> list[IgemmTile]:
    """A large tile and a small one, which comes first where the large would not fill the GPU."""
    (filters, _, channels), dtype = gemm.weights.shape[:3], gemm.source.dtype
    largest = largest_tile(dtype, gemm.tf32)
    if channels < THIN_CHANNELS:
        block_k = power_of_two(math.prod(gemm.weights.shape[2:]), least_block_k(dtype), min(largest.block_k, 32))
    elif dtype.itemsize == 1:
        block_k = max(math.gcd(channels, largest.block_k), 32)
    else:
        block_k = largest.block_k if -channels % largest.block_k < 32 else 32
    block_n = max(fitting_tile(filters, largest.block_n), power_of_two(filters, 16, 64))
    large = IgemmTile(largest.block_m, block_n, block_k, largest.warps if block_n == largest.block_n else 4)
    small = IgemmTile(64, min(block_n, 64), block_k)
    fills = math.prod(tile_counts(gemm, large)) >= target.multiprocessors
    tiles = [large, small] if fills else [small, large]
    wide = replace(large, block_n=2 * block_n)
    return list(dict.fromkeys([wide] * (large == largest and _repays(wide, gemm, target)) + tiles))


def _repays(wide: IgemmTile, gemm: FpropView, target: Target) -> bool:
    """A tile of twice the filters leaves no room for a second program, so it needs long sums and several waves."""
    itemsize = gemm.source.dtype.itemsize
    fits = wide.stages * (wide.block_m + wide.block_n) * wide.block_k * itemsize <= target.shared_memory
    is_long = gemm.terms >= 1024 and math.prod(tile_counts(gemm, wide)) >= 3 * target.multiprocessors
    return (
        target.is_nvidia
        and (itemsize == 2 or gemm.tf32)
        and fits
        and is_long
        and gemm.weights.shape[0] % wide.block_n == 0
    )


def _splits(gemm: FpropView, tile: IgemmTile, target: Target) -> int:
    tiles = max(math.prod(tile_counts(gemm, tile)), 1)
    return min(2 * target.multiprocessors // tiles, gemm.terms // _SHORTEST_SPLIT)


def fprop_launches(
    problem: ConvProblem,
    gemm: FpropView,
    target: Target,
    tile: IgemmTile,
    partials: View | None = None,
    nan_flags: View | None = None,
) -> list[Launch]:
    pack_taps = gemm.weights.shape[2] < THIN_CHANNELS
    job = fprop_job(gemm, tile, len(problem.geometry.stride), pack_taps, partials, nan_flags)
    programs = math.prod(tile_counts(gemm, tile)) * (partials.shape[0] if partials else 1) if gemm.result.numel else 0
    launch = Launch(igemm_fprop, (programs,), {"job": job}, tile.warps, tile.stages)
    return chunked(launch, target, job.pixels.counts[0].int64_index)


def fprop_order(gemm: FpropView, target: Target, tile: IgemmTile) -> Hashable:
    if gemm.source.dtype == torch.int8:
        return EXACT
    channels = gemm.weights.shape[2]
    straddles_taps = channels < THIN_CHANNELS and channels % 16 != 0
    return tile_order(target, gemm.source.dtype, tile) or ("thin" if straddles_taps else TAP_BY_TAP)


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
