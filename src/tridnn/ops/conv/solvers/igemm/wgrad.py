"""The solvers of the portable wgrad kernel."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.clearing import clear
from tridnn.kernels.indexing import needs_int64_index
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common.gemm_view import WgradView, is_channels_last
from tridnn.ops.conv.solvers.common.layouts import Transforms
from tridnn.ops.conv.solvers.common.split_k import new_partials, splitk_reduce
from tridnn.ops.conv.solvers.igemm.fprop import THIN_CHANNELS, suits_nhwc
from tridnn.ops.conv.solvers.igemm.tiles import (
    IgemmTile,
    SplitKConfig,
    largest_tile,
    tile_order,
    transposing_tiles,
)
from tridnn.ops.conv.solvers.igemm.wgrad_kernel import igemm_wgrad, tile_counts, wgrad_job

_SPLIT_MULTIPLE = 64  # pixels: a multiple of every BLOCK_K
_SHORTEST_SPLIT = 256
_SPLIT_COST = {2: 640, 4: 160, 8: 160}  # by itemsize: the pixels whose MMAs take as long as a partial does


class SplitKWgrad:
    """Writes each split's partial to scratch, and reduces them in order."""

    name = "split_k"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        return wgrad_configs(WgradView.of(problem, target), target, is_channels_last(problem.x))

    def transformed(self, gemm: WgradView, transforms: Transforms) -> WgradView:
        return gemm

    def schedule(self, problem: ConvProblem, target: Target, config: SplitKConfig) -> Schedule:
        transforms = Transforms(target)
        gemm = self.transformed(WgradView.of(problem, target), transforms)
        order, launches = wgrad_order(self.name, gemm, target, config), transforms.launches
        if config.splits == 1:
            launches += wgrad_launches(problem, gemm, target, config, gemm.result.unsqueeze(0))
            return Schedule(launches, order, transforms.scratch)
        partials = new_partials(gemm.result, config.splits, problem.dtype)
        launches += wgrad_launches(problem, gemm, target, config, partials) + splitk_reduce(
            partials, gemm.result, target
        )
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
        return as_nhwc(gemm, transforms)


class ImplicitGemmWgrad(SplitKWgrad):
    """Split-K at one split, which needs no workspace."""

    name = "implicit_gemm"

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        tiles = _tile_choices(WgradView.of(problem, target), target, is_channels_last(problem.x))
        return [SplitKConfig(tile, 1) for tile in reversed(tiles)]


class AtomicWgrad:
    """Adds each split to one zeroed buffer with atomics: less scratch, but past two splits no fixed order."""

    name = "atomic"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        best, *_ = SplitKWgrad().configs(problem, target)
        return [SplitKConfig(best.tile, splits) for splits in dict.fromkeys((max(best.splits, 2), 4, 2))]

    def schedule(self, problem: ConvProblem, target: Target, config: SplitKConfig) -> Schedule:
        gemm = WgradView.of(problem, target)
        acc = new_partials(gemm.result, 1, problem.dtype)
        launches = [
            *clear(acc, target),
            *wgrad_launches(problem, gemm, target, config, acc, atomic=True),
            *splitk_reduce(acc, gemm.result, target),
        ]
        return Schedule(launches, wgrad_order(self.name, gemm, target, config), [acc], atomic_addends=config.splits)


def as_nhwc(gemm: WgradView, transforms: Transforms) -> WgradView:
    x, dy = (transforms.image(view).narrow(2, 0, view.shape[2]) for view in (gemm.x, gemm.dy))
    return replace(gemm, x=x, dy=dy)


def _tile_choices(gemm: WgradView, target: Target, channels_last: bool) -> list[IgemmTile]:
    largest = largest_tile(gemm.x.dtype, gemm.tf32)
    block_m = power_of_two(gemm.result.shape[0], 16, largest.block_m)
    block_n = power_of_two(math.prod(gemm.result.shape[2:]), 16, largest.block_n)
    large = IgemmTile(
        block_m,
        block_n,
        largest.block_k,
        largest.warps if (block_m, block_n) == (largest.block_m, largest.block_n) else 4,
    )
    transposing = transposing_tiles(large)[1:] if gemm.tf32 and target.is_hopper and channels_last else []
    small = IgemmTile(min(block_m, 64), min(block_n, 64), largest.block_k)
    # Thin channels are gathered one by one, and the addresses of a deeper tile would spill.
    is_gathered = gemm.x.shape[2] < 8 and gemm.x.dtype.itemsize == 2 and min(block_m, block_n) >= 64
    return list(dict.fromkeys([*transposing, *[replace(small, block_k=32)] * is_gathered, large, small]))


def wgrad_configs(gemm: WgradView, target: Target, channels_last: bool) -> list[SplitKConfig]:
    """For each tile: the evenest splits, those that fill the GPU with resident programs, and twice those."""
    choices = []
    for tile in _tile_choices(gemm, target, channels_last):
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


def wgrad_order(solver: str, gemm: WgradView, target: Target, config: SplitKConfig) -> Hashable:
    tile = config.tile
    # With BLOCK_M under 64, Hopper takes mma.sync in place of WGMMA.
    return (
        solver if config.splits > 1 else None,
        config.splits,
        tile_order(target, gemm.x.dtype, tile),
        tile.block_m < 64,
    )


def wgrad_launches(
    problem: ConvProblem,
    gemm: WgradView,
    target: Target,
    config: SplitKConfig,
    result: View,
    atomic: bool = False,
    nan_flags: View | None = None,
) -> list[Launch]:
    tile = config.tile
    split_size = round_up(cdiv(gemm.pixels, config.splits), _SPLIT_MULTIPLE)
    int64_index = gemm.int64_index or needs_int64_index([result], split_size * config.splits)
    arguments = {
        "job": wgrad_job(gemm, tile, len(problem.geometry.stride), result, config.splits, int64_index, nan_flags),
        "split_size": Integer(split_size, _SPLIT_MULTIPLE, int64_index),
        "RUN": LONGEST_RUN if split_size > LONGEST_RUN else None,
        "ATOMIC": atomic,
    }
    programs = config.splits * math.prod(tile_counts(gemm, tile))
    return chunked(Launch(igemm_wgrad, (programs,), arguments, tile.warps, tile.stages), target, int64_index)
