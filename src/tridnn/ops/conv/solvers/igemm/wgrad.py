"""Portable wgrad: an implicit GEMM with M = filters, N = taps by channels and K = pixels, with split-K."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.clearing import clear
from tridnn.kernels.division import coordinates, divisor
from tridnn.kernels.indexing import address, is_below, needs_int64_index, strided, unravel
from tridnn.kernels.sums import LONGEST_RUN, accumulator_type, round_and_mma
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import im2col
from tridnn.ops.conv.solvers.common.gemm_view import WgradView, is_channels_last
from tridnn.ops.conv.solvers.common.layouts import Transforms, mergeable_dims
from tridnn.ops.conv.solvers.common.split_k import new_partials, splitk_reduce
from tridnn.ops.conv.solvers.common.transform_kernel import merge_into_last_axis
from tridnn.ops.conv.solvers.igemm.fprop import THIN_CHANNELS, suits_nhwc
from tridnn.ops.conv.solvers.igemm.tiles import (
    IgemmTile,
    as_rows,
    channel_count,
    largest_tile,
    strided_image,
    tile_order,
    transposing_tiles,
)

_SPLIT_MULTIPLE = 64  # pixels: a multiple of every BLOCK_K
_SHORTEST_SPLIT = 256
_SPLIT_COST = {2: 640, 4: 160, 8: 160}  # by itemsize: the pixels whose MMAs take as long as a partial does


class WgradJob(NamedTuple):
    x: Any
    dy: Any
    result: Any  # [splits, K, G, C, T, R, S]
    axes: Any
    positions: Any  # of dy: samples, and three axes
    divisors: Any  # of the layer's own axes. None where rows are vectors, which only `%` shows to the compiler
    tiles: Any  # splits, groups, tiles of filters, tiles of columns
    C: Any
    K: Any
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
def pixel_count(job: WgradJob) -> Any:
    return job.positions[0] * job.positions[1] * job.positions[2] * job.positions[3]


@triton.jit
def _pixel_index(job: WgradJob, pixel: tl.tensor) -> Any:
    """The mainloop is bound by its instructions, of which plain divisions would be half."""
    if job.divisors is None:
        index = unravel(pixel, job.positions)
    else:
        index = coordinates(pixel, job.divisors)
        for _ in tl.static_range(3 - len(job.divisors)):
            index = index[:1] + (0,) + index[1:]
    return index


@triton.jit
def sum_pixels(job: WgradJob, tile: tl.tensor, start: tl.tensor, stop: tl.tensor) -> Any:
    """The mainloop of one tile, over the pixels from `start` up to `stop`."""
    g, k, c, taps, is_column = _locate(job, tile)
    windows = im2col.windows(job.axes, (0, 0, 0))
    acc = tl.zeros((job.BLOCK_M, job.BLOCK_N), accumulator_type(job.x.base.dtype.element_ty))
    for first in range(start, stop, job.BLOCK_K):
        pixel = first + tl.arange(0, job.BLOCK_K).to(stop.dtype)[:, None]
        n, d, h, w = _pixel_index(job, pixel)
        a = tl.load(address(job.dy, (n, g, k[None, :], d, h, w)), (pixel < stop) & (k < job.K)[None, :], 0.0)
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
    stop = tl.minimum(start + split_size, pixel_count(job))
    if RUN is None:
        acc = sum_pixels(job, tile, start, stop)
    else:
        acc = tl.zeros((job.BLOCK_M, job.BLOCK_N), accumulator_type(job.x.base.dtype.element_ty))
        for run in range(start, stop, RUN):
            acc += sum_pixels(job, tile, run, tl.minimum(stop, run + RUN))

    pointers, mask = result_tile(job, tile, 0 if ATOMIC else split)
    if ATOMIC:
        tl.atomic_add(pointers, acc, mask, sem="relaxed")
    else:
        tl.store(pointers, acc.to(job.result.base.dtype.element_ty), mask)


@dataclass(frozen=True)
class SplitKConfig:
    tile: IgemmTile
    splits: int


class SplitKWgrad:
    """Writes each split's partial to scratch, and reduces them in order."""

    name = "split_k"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        return _split_choices(problem, target)

    def transformed(self, gemm: WgradView, transforms: Transforms) -> WgradView:
        return gemm

    def schedule(self, problem: ConvProblem, target: Target, config: SplitKConfig) -> Schedule:
        transforms = Transforms(target)
        gemm = self.transformed(WgradView.of(problem, target), transforms)
        order, launches = _order(self.name, gemm, target, config), transforms.launches
        if config.splits == 1:
            launches += _launches(problem, gemm, target, config, gemm.result.unsqueeze(0))
            return Schedule(launches, order, transforms.scratch)
        partials = new_partials(gemm.result, config.splits, problem.dtype)
        launches += _launches(problem, gemm, target, config, partials) + splitk_reduce(partials, gemm.result, target)
        return Schedule(launches, order, [*transforms.scratch, partials])


class SplitKWgradNhwc(SplitKWgrad):
    """Transforms channels-first operands to NHWC first."""

    name = "split_k_nhwc"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if not (suits_nhwc(problem.x, problem) and suits_nhwc(problem.y, problem) and problem.x.numel):
            return f"it is for channels-first tensors with {THIN_CHANNELS} channels or more to a group"
        if problem.dtype.itemsize == 8 or (problem.tf32 and target.is_hopper):
            return "its MMA is quicker on operands whose pixels are contiguous"
        return None

    def transformed(self, gemm: WgradView, transforms: Transforms) -> WgradView:
        x, dy = (transforms.image(view).narrow(2, 0, view.shape[2]) for view in (gemm.x, gemm.dy))
        return replace(gemm, x=x, dy=dy)


class ImplicitGemmWgrad(SplitKWgrad):
    """Split-K at one split, which needs no workspace."""

    name = "implicit_gemm"

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        return [SplitKConfig(tile, 1) for tile in reversed(_tile_choices(problem, target))]


class AtomicWgrad:
    """Adds each split to one zeroed buffer with atomics: less scratch, but past two splits no fixed order."""

    name = "atomic"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        best, *_ = _split_choices(problem, target)
        return [SplitKConfig(best.tile, splits) for splits in dict.fromkeys((max(best.splits, 2), 4, 2))]

    def schedule(self, problem: ConvProblem, target: Target, config: SplitKConfig) -> Schedule:
        gemm = WgradView.of(problem, target)
        acc = new_partials(gemm.result, 1, problem.dtype)
        launches = [
            *clear(acc, target),
            *_launches(problem, gemm, target, config, acc, atomic=True),
            *splitk_reduce(acc, gemm.result, target),
        ]
        return Schedule(launches, _order(self.name, gemm, target, config), [acc], atomic_addends=config.splits)


def _tile_choices(problem: ConvProblem, target: Target) -> list[IgemmTile]:
    gemm = WgradView.of(problem, target)
    largest = largest_tile(gemm.x.dtype, gemm.tf32)
    block_m = power_of_two(gemm.result.shape[0], 16, largest.block_m)
    block_n = power_of_two(math.prod(gemm.result.shape[2:]), 16, largest.block_n)
    large = IgemmTile(
        block_m,
        block_n,
        largest.block_k,
        largest.warps if (block_m, block_n) == (largest.block_m, largest.block_n) else 4,
    )
    transposing = transposing_tiles(large)[1:] if gemm.tf32 and target.is_hopper and is_channels_last(problem.x) else []
    small = IgemmTile(min(block_m, 64), min(block_n, 64), largest.block_k)
    # Thin channels are gathered one by one, and the addresses of a deeper tile would spill.
    is_gathered = gemm.x.shape[2] < 8 and gemm.x.dtype.itemsize == 2 and min(block_m, block_n) >= 64
    return list(dict.fromkeys([*transposing, *[replace(small, block_k=32)] * is_gathered, large, small]))


def _split_choices(problem: ConvProblem, target: Target) -> list[SplitKConfig]:
    """For each tile: the evenest splits, those that fill the GPU with resident programs, and twice those."""
    gemm, choices = WgradView.of(problem, target), []
    for tile in _tile_choices(problem, target):
        resident = target.multiprocessors * (4 if tile.warps == 2 else 2)
        tiles, most = max(math.prod(tile_counts(gemm, tile)), 1), gemm.pixels // _SHORTEST_SPLIT
        filling, doubled = (max(min(programs // tiles, most), 1) for programs in (resident, 2 * resident))
        evenest = _evenest_splits(gemm, tiles, filling, resident, target.multiprocessors)
        choices += [SplitKConfig(tile, splits) for splits in (evenest, filling, doubled)]
    return list(dict.fromkeys([*choices, SplitKConfig(choices[0].tile, 2)]))


def _evenest_splits(gemm: WgradView, tiles: int, least: int, resident: int, multiprocessors: int) -> int:
    """Where the splits are few, some more may share the work out better."""

    def pixels_per_multiprocessor(splits: int) -> float:
        busiest = cdiv(max(tiles * splits, resident), multiprocessors) * gemm.pixels / splits
        return busiest + (splits > 1) * splits * tiles / multiprocessors * _SPLIT_COST[gemm.x.dtype.itemsize]

    return min(range(least, least + 4 if least < 4 else least + 1), key=pixels_per_multiprocessor)


def tile_counts(gemm: WgradView, tile: IgemmTile) -> tuple[int, ...]:
    filters, groups, *block_n = gemm.result.shape
    return groups, cdiv(filters, tile.block_m), cdiv(math.prod(block_n), tile.block_n)


def _order(solver: str, gemm: WgradView, target: Target, config: SplitKConfig) -> Hashable:
    tile = config.tile
    # With BLOCK_M under 64, Hopper takes mma.sync in place of WGMMA.
    return (
        solver if config.splits > 1 else None,
        config.splits,
        tile_order(target, gemm.x.dtype, tile),
        tile.block_m < 64,
    )


def _launches(
    problem: ConvProblem,
    gemm: WgradView,
    target: Target,
    config: SplitKConfig,
    result: View,
    atomic: bool = False,
) -> list[Launch]:
    tile = config.tile
    split_size = round_up(cdiv(gemm.pixels, config.splits), _SPLIT_MULTIPLE)
    int64_index = gemm.int64_index or needs_int64_index([result], split_size * config.splits)
    arguments = {
        "job": wgrad_job(gemm, tile, len(problem.geometry.stride), result, config.splits, int64_index),
        "split_size": Integer(split_size, _SPLIT_MULTIPLE, int64_index),
        "RUN": LONGEST_RUN if split_size > LONGEST_RUN else None,
        "ATOMIC": atomic,
    }
    programs = config.splits * math.prod(tile_counts(gemm, tile))
    return chunked(Launch(igemm_wgrad, (programs,), arguments, tile.warps, tile.stages), target, int64_index)


def _as_samples(gemm: WgradView) -> list[View] | None:
    """Views each pixel of x and dy as a sample, if the filter is 1x1 and one stride steps through them all."""
    dims = mergeable_dims(gemm.axes, gemm.x, gemm.dy)
    if 0 not in dims or gemm.x.strides[2] != 1:
        return None
    merged = merge_into_last_axis([gemm.x, gemm.dy], dims)
    return [view.permute(5, 1, 2, 3, 4, 0) for view in merged] if merged[0].shape[5] == gemm.pixels else None


def wgrad_job(gemm: WgradView, tile: IgemmTile, rank: int, result: View, splits: int, int64_index: bool) -> WgradJob:
    vector, (x, dy) = as_rows(gemm.axes, [gemm.x, gemm.dy])
    if vector == 1 and (flat := _as_samples(gemm)):
        (x, dy), rank = flat, 0
    gemm = replace(gemm, x=x, dy=dy)
    filters, _, channels = gemm.result.shape[:3]
    *other_tiles, column_tiles = tile_counts(gemm, tile)
    is_1x1, is_even = gemm.result.shape[3:] == (1, 1, 1), math.prod(gemm.result.shape[2:]) % tile.block_n == 0
    return WgradJob(
        strided_image(x, int64_index, vector),
        strided_image(dy, int64_index, vector),
        strided(result, int64_index),
        im2col.device_axes(gemm.axes, x, dy, False, int64_index, vector=vector),
        im2col.position_counts(gemm.positions, rank, int64_index, vector),
        tuple(divisor(max(count, 1), int64_index) for count in gemm.positions[4 - rank :]) if vector == 1 else None,
        (splits, *map(Constant, other_tiles), column_tiles if is_1x1 else Constant(column_tiles)),
        channel_count(channels, gemm.result, is_run_time=is_1x1),
        *map(Constant, (filters, is_even, tile.block_m, tile.block_n, tile.block_k, gemm.padding_mode, gemm.tf32)),
    )
