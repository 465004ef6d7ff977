"""SM90 wgrad: an implicit GEMM with M = filters, N = taps by channels and K = pixels, loaded by TMA, with split-K."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.kernels.division import divisors
from tridnn.kernels.hopper.stream_k import Tiles, streamed_tiles
from tridnn.kernels.hopper.tile import Staging, WgmmaTile
from tridnn.kernels.indexing import hinted, needs_int64_index, strided
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import im2col, layouts
from tridnn.ops.conv.solvers.common.gemm_view import WgradView
from tridnn.ops.conv.solvers.common.nan_flags import new_nan_flags
from tridnn.ops.conv.solvers.common.split_k import splitk_reduce
from tridnn.ops.conv.solvers.common.wgrad_rewrites import WideWgrad
from tridnn.ops.conv.solvers.igemm.repair import with_repair
from tridnn.ops.conv.solvers.sm90 import cost_model
from tridnn.ops.conv.solvers.sm90.boxes import BoxAxis, Boxes, choose_boxes
from tridnn.ops.conv.solvers.sm90.fprop_schedule import last_tile_start
from tridnn.ops.conv.solvers.sm90.limits import sm90_refusal
from tridnn.ops.conv.solvers.sm90.pdl import with_pdl
from tridnn.ops.conv.solvers.sm90.tensor_maps import image_map
from tridnn.ops.conv.solvers.sm90.wgrad_kernel import TmaWgradJob, tma_wgrad

_BLOCK_K = 64
_MAX_STRIPS = 8  # the producer warp keeps each strip's tap in its few registers


@dataclass(frozen=True)
class WgradConfig:
    block_m: int  # filters
    block_n: int  # columns: taps by channels
    splits: int = 1  # at least: there are more if one would be longer than LONGEST_RUN
    stream_k: bool = False


@dataclass(frozen=True)
class _PreparedWgrad:
    """A wgrad whose operands TMA can load. A strip is the channels of x in one box."""

    wide: WideWgrad
    boxes: Boxes
    is_sequence: bool
    launches: tuple[Launch, ...]
    scratch: tuple[View, ...]

    @property
    def may_leak(self) -> bool:
        """Whether the problem's x meets structural zeros, such as the fill of a box that overhangs dy."""
        gemm = self.wide.gemm
        dims = zip(gemm.dy.shape[3:], self.boxes.extents[1:], gemm.axes, gemm.x.shape[3:], strict=True)
        return self.wide.is_swapped or any(
            positions % extent and positions * axis.stride - axis.pad < size for positions, extent, axis, size in dims
        )


class TmaWgrad:
    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := sm90_refusal(problem, target):
            return reason
        return "WGMMA cannot transpose TF32 operands" if problem.tf32 else None

    def configs(self, problem: ConvProblem, target: Target) -> list[WgradConfig]:
        by_block_m = {block_m: _prepare(problem, target, block_m) for block_m in (64, 128)}
        heights = [block_m for block_m, prepared in by_block_m.items() if block_m == 64 or prepared.wide.filters > 64]
        tiles = [WgradConfig(height, width) for height in heights for width in _widths(by_block_m[height], height)]
        choices = [choice for tile in tiles for choice in _splits(by_block_m[tile.block_m], tile, target)]
        choices.sort(key=lambda choice: _microseconds(by_block_m[choice.block_m], choice, target))
        best = min(choices, key=lambda choice: not _is_preferred(by_block_m[64], choice))
        return cost_model.shortlist(best, choices, basic=[choice for choice in choices if choice.block_n != 192])

    def schedule(self, problem: ConvProblem, target: Target, config: WgradConfig) -> Schedule:
        prepared = _prepare(problem, target, config.block_m)
        # The boxes, and so the leaks, follow the batch. Beside layout transforms, one binary must serve either way.
        has_flags = prepared.may_leak or (
            prepared.launches and not prepared.is_sequence and max(problem.w.shape[2:]) > 1
        )
        nan_flags = new_nan_flags(_programs(prepared, config, target)) if has_flags else None
        schedule = with_pdl(_schedule(prepared, config, target, nan_flags), problem, len(prepared.launches))
        return with_repair(schedule, problem, target, nan_flags if prepared.may_leak else None)


def _schedule(prepared: _PreparedWgrad, config: WgradConfig, target: Target, nan_flags: View | None) -> Schedule:
    result, splits = prepared.wide.gemm.result, _tiles(prepared, config)[0]
    order = (TmaWgrad.name, prepared.boxes.extents, prepared.wide.block, splits)
    is_reduced = _is_reduced(prepared, config, target)
    if not is_reduced and (matrices := prepared.wide.result_as_matrices()):
        scratch, reduce = [], []
    else:
        matrices, partials = prepared.wide.new_matrices(splits, torch.float32 if is_reduced else result.dtype)
        scratch, reduce = [matrices], splitk_reduce(partials, result, target)
    gemm = _launch(prepared, config, target, matrices, nan_flags)
    scratch += [*prepared.scratch, *gemm.arguments["tiles"].scratch, *filter(None, [nan_flags])]
    return Schedule([*prepared.launches, gemm, *reduce], order, scratch)


@functools.lru_cache(maxsize=16)
def _prepare(problem: ConvProblem, target: Target, block_m: int) -> _PreparedWgrad:
    """Rewrites the GEMM for tiles of `block_m` filters, and plans its layout transforms."""
    transforms = layouts.Transforms(target)
    wide = WideWgrad.of(WgradView.of(problem, target), transforms, block_m)
    gemm, strip = wide.gemm, layouts.strip_width(wide.gemm.x.shape[2], problem.dtype)
    still = () if wide.folded_channels else layouts.mergeable_dims(gemm.axes, gemm.x, gemm.dy)
    x, dy = transforms.merged([gemm.x, gemm.dy], still)
    dy_strip = power_of_two(wide.filters, 16) if wide.filters < 64 else 1  # past that, the last tile overlaps instead
    gemm = replace(gemm, x=transforms.image(x, strip), dy=transforms.image(dy, dy_strip))
    dims = tuple(map(BoxAxis, gemm.positions, (1, *(axis.stride for axis in gemm.axes))))
    boxes = choose_boxes(dims, _BLOCK_K, is_shared=True)
    rest = (len(problem.geometry.stride) == 1, tuple(transforms.launches), tuple(transforms.scratch))
    return _PreparedWgrad(replace(wide, gemm=gemm, strip=strip), boxes, *rest)


def _is_preferred(prepared: _PreparedWgrad, config: WgradConfig) -> bool:
    """Whether the heuristic may pick this config, within the compile budget of a layer whose sizes vary.

    Each tile is two binaries. Beside the layout transforms, varying batches afford two tiles, and varying lengths one.
    """
    if config.stream_k and (config.splits > 1 or config.block_m == 64 or prepared.is_sequence):
        return False
    if config.block_n == 192 and config.splits > 1 and any(axis.taps > 1 for axis in prepared.wide.gemm.axes):
        return False
    if not prepared.launches:
        return True
    if prepared.is_sequence:
        return (config.block_m, config.block_n) == (
            power_of_two(prepared.wide.filters, 64, 128),
            _widths(prepared, 64)[0],
        )
    if prepared.may_leak and (config.block_n, config.splits) == (256, 1):  # the repair kernel takes this binary's place
        return False
    return config.block_m == 128 or prepared.wide.filters % 256 > 0


def _is_reduced(prepared: _PreparedWgrad, config: WgradConfig, target: Target) -> bool:
    """Whether the result goes through the split-K reduction.

    Beside its layout transforms, a layer that splits long sequences cannot afford other binaries for short ones.
    """
    splits, *tiles = _tiles(prepared, config)
    splits_when_long = prepared.is_sequence and 2 * math.prod(tiles) <= target.multiprocessors
    return splits * prepared.wide.block > 1 or (splits_when_long and bool(prepared.launches))


def _widths(prepared: _PreparedWgrad, block_m: int) -> list[int]:
    """The values of BLOCK_N to try."""
    widest = power_of_two(prepared.wide.matrices[2], prepared.wide.strip, min(_MAX_STRIPS * prepared.wide.strip, 256))
    widths = [widest, *[192] * ((block_m, widest) == (128, 256)), max(widest // 2, prepared.wide.strip)]
    return list(dict.fromkeys(widths))


def _splits(prepared: _PreparedWgrad, tile: WgradConfig, target: Target) -> list[WgradConfig]:
    """Lists the splits of a tile that fill a few whole waves, with none empty."""
    (least, *tiles), boxes = _tiles(prepared, tile), math.prod(prepared.boxes.counts)

    def filling(count: int) -> WgradConfig:
        return replace(tile, splits=cdiv(boxes, cdiv(boxes, max(min(count, boxes // 2), least))))

    choices = [filling(waves * target.multiprocessors // math.prod(tiles)) for waves in range(4)]
    overfull = filling(cdiv(target.multiprocessors, math.prod(tiles)))
    if tile.block_n != 192 and streamed_tiles(overfull.splits * math.prod(tiles), target.multiprocessors):
        choices.append(replace(overfull, stream_k=True))
    return list(dict.fromkeys(choices))


def _tiles(prepared: _PreparedWgrad, config: WgradConfig) -> tuple[int, ...]:
    """The grid of tiles: splits, groups, tiles of filters, tiles of columns."""
    groups, filters, columns = prepared.wide.matrices
    splits = max(config.splits, cdiv(math.prod(prepared.boxes.counts) * _BLOCK_K, LONGEST_RUN))
    return splits, groups, cdiv(filters, config.block_m), cdiv(columns, config.block_n)


def _tile(config: WgradConfig, itemsize: int, by_tma: bool) -> WgmmaTile:
    staging = Staging.CHUNK if by_tma else Staging.NONE
    return WgmmaTile(config.block_m, config.block_n, 2 * _BLOCK_K, itemsize, staging, may_ping_pong=itemsize == 2)


def _programs(prepared: _PreparedWgrad, config: WgradConfig, target: Target) -> int:
    return min(math.prod(_tiles(prepared, config)), target.multiprocessors)


def _microseconds(prepared: _PreparedWgrad, config: WgradConfig, target: Target) -> float:
    return cost_model.microseconds(_work(prepared, config), len(prepared.launches), target)


def _work(prepared: _PreparedWgrad, config: WgradConfig) -> cost_model.GemmWork:
    gemm, tiles, (groups, filters, columns) = prepared.wide.gemm, _tiles(prepared, config), prepared.wide.matrices
    is_direct = tiles[0] * prepared.wide.block == 1
    tile = _tile(config, gemm.result.dtype.itemsize if is_direct else 4, by_tma=is_direct)
    strips, height = config.block_n // prepared.wide.strip, power_of_two(filters, 16, config.block_m)
    taps = math.prod(axis.taps for axis in gemm.axes)
    x = cost_model.TmaLoad.of_image(
        gemm.x, strips * _BLOCK_K, prepared.wide.strip, reuse=tiles[2] * min(tiles[3], taps)
    )
    overlaps = config.block_n > gemm.x.shape[2] and gemm.axes[2].taps > gemm.axes[2].stride == 1
    return cost_model.GemmWork(
        tile,
        tiles=math.prod(tiles),
        steps=cdiv(math.prod(prepared.boxes.counts), tiles[0]),
        loads=(
            x._replace(straddling=x.straddling or overlaps),
            cost_model.TmaLoad.of_image(gemm.dy, cdiv(height, 64) * _BLOCK_K, min(height, 64), reuse=tiles[3])._replace(
                ragged=0
            ),
        ),
        boxes=strips + cdiv(height, 64),
        least_traffic=gemm.x.nbytes + gemm.dy.nbytes,
        partial_bytes=0 if is_direct else 4 * tiles[0] * groups * filters * columns,
        stream_k=config.stream_k,
        is_spread=prepared.boxes.is_spread,
    )


def _launch(
    prepared: _PreparedWgrad, config: WgradConfig, target: Target, result: View, nan_flags: View | None
) -> Launch:
    (_, _, filters, columns), gemm, boxes = result.shape, prepared.wide.gemm, prepared.boxes
    tiles = _tiles(prepared, config)
    by_tma = result.dtype.itemsize == 2 and result.aligned and result.strides[1] % 8 == columns % 8 == 0
    tile = _tile(config, result.dtype.itemsize, by_tma)
    x_steps = (1, *(axis.stride for axis in gemm.axes))
    job = TmaWgradJob(
        x_map=image_map(gemm.x, (*boxes.extents, prepared.wide.strip), x_steps),
        dy_map=image_map(gemm.dy, (*boxes.extents, power_of_two(filters, 16, config.block_m)), (1,) * 4),
        result_map=TensorMap(result, (1, 1, config.block_m, tile.chunk), (1,) * 4) if by_tma else None,
        result=strided(result, needs_int64_index([result]), 2),
        nan_flags=nan_flags,
        axes=im2col.device_axes(gemm.axes, gemm.x, gemm.dy, is_dgrad=False, int64_index=False, dynamic_filter=True),
        # With the shorter side inner, neighbouring programs make a block of tiles, and share the most loads.
        tiles=divisors((tiles[1], max(tiles[2:]), min(tiles[2:])), math.prod(tiles)),
        filters_are_inner=int(tiles[2] <= tiles[3]),
        boxes=boxes.counts,
        box_bits=boxes.bits,
        split_size=cdiv(math.prod(boxes.counts), tiles[0]),
        x_channels=gemm.x.shape[2],
        dy_channels=gemm.dy.shape[2],
        filters=filters,
        last_filter=last_tile_start(filters, config.block_m),
        columns=hinted(columns, 8),
        strips=divisors((gemm.axes[1].taps, gemm.axes[2].taps, cdiv(gemm.x.shape[2], prepared.wide.strip)), columns),
        STRIP_WIDTH=Constant(prepared.wide.strip),
    )
    shape = tile.shape(_BLOCK_K, (True, False))
    programs = _programs(prepared, config, target)
    arguments = {
        "job": job,
        "tiles": Tiles.of(math.prod(tiles), programs, tile, torch.float32, config.stream_k),
        "shape": shape,
    }
    return Launch(tma_wgrad, (programs,), arguments, tile.warps, pdl=True)
