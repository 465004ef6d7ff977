"""SM90 wgrad: an implicit GEMM with M = filters, N = taps by channels and K = pixels, loaded by TMA, with split-K."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.kernels.hopper.stream_k import Tiles, streamed_tiles
from tridnn.kernels.hopper.tile import WgmmaTile
from tridnn.kernels.indexing import hinted, needs_int64_index, strided, vector_length
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import im2col, layouts
from tridnn.ops.conv.solvers.common.gemm_view import Axis, WgradView
from tridnn.ops.conv.solvers.common.split_k import splitk_reduce
from tridnn.ops.conv.solvers.sm90 import cost_model, rewrites
from tridnn.ops.conv.solvers.sm90.boxes import BoxAxis, Boxes, choose_boxes
from tridnn.ops.conv.solvers.sm90.fprop_schedule import last_tile_start
from tridnn.ops.conv.solvers.sm90.limits import sm90_refusal
from tridnn.ops.conv.solvers.sm90.pdl import with_pdl
from tridnn.ops.conv.solvers.sm90.repair import new_nan_flags, with_repair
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
    """A wgrad whose operands TMA can load. The kernel writes a matrix per group, with a row per filter."""

    gemm: WgradView  # its result keeps the groups and the taps that the operands have merged and folded
    boxes: Boxes
    strip: int  # the channels of x in one TMA box
    merged_groups: int
    block: int  # positions of dy that count as one pixel
    filters: int  # rows of a matrix
    folded_channels: int | None
    stride: int  # along the last axis, before it was blocked
    is_swapped: bool  # x and dy have exchanged roles
    is_sequence: bool
    launches: tuple[Launch, ...]
    scratch: tuple[View, ...]

    @property
    def may_leak(self) -> bool:
        """Whether the problem's x meets structural zeros: the fill of a box that overhangs dy.

        Once the operands are swapped, those zeros are the padding, which x always meets.
        """
        gemm = self.gemm
        dims = zip(gemm.dy.shape[3:], self.boxes.extents[1:], gemm.axes, gemm.x.shape[3:], strict=True)
        return self.is_swapped or any(
            positions % extent and positions * axis.stride - axis.pad < size for positions, extent, axis, size in dims
        )

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Groups, filters and columns."""
        columns = math.prod(axis.taps for axis in self.gemm.axes) * round_up(self.gemm.x.shape[2], self.strip)
        return self.gemm.dy.shape[1], self.filters, columns


class TmaWgrad:
    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := sm90_refusal(problem, target):
            return reason
        return "WGMMA cannot transpose TF32 operands" if problem.tf32 else None

    def configs(self, problem: ConvProblem, target: Target) -> list[WgradConfig]:
        by_block_m = {block_m: _prepare(problem, target, block_m) for block_m in (64, 128)}
        heights = [block_m for block_m, prepared in by_block_m.items() if block_m == 64 or prepared.filters > 64]
        tiles = [WgradConfig(height, width) for height in heights for width in _widths(by_block_m[height])]
        choices = [choice for tile in tiles for choice in _splits(by_block_m[tile.block_m], tile, target)]
        choices.sort(key=lambda choice: _microseconds(by_block_m[choice.block_m], choice, target))
        best = min(choices, key=lambda choice: not _is_preferred(by_block_m[64], choice))
        return list(dict.fromkeys([best, *choices[: cost_model.MAX_CONFIGS]]))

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
    result, splits = prepared.gemm.result, _tiles(prepared, config)[0]
    order = (TmaWgrad.name, prepared.boxes.extents, prepared.block, splits)
    is_reduced = _is_reduced(prepared, config, target)
    if not is_reduced and (matrices := _as_matrices(prepared)):
        scratch, reduce = [], []
    else:
        matrices, partials = _new_matrices(prepared, splits, torch.float32 if is_reduced else result.dtype)
        scratch, reduce = [matrices], splitk_reduce(partials, result, target)
    gemm = _launch(prepared, config, target, matrices, nan_flags)
    scratch += [*prepared.scratch, *gemm.arguments["tiles"].scratch, *filter(None, [nan_flags])]
    return Schedule([*prepared.launches, gemm, *reduce], order, scratch)


@functools.lru_cache(maxsize=16)
def _prepare(problem: ConvProblem, target: Target, block_m: int) -> _PreparedWgrad:
    """Rewrites the GEMM for tiles of `block_m` filters, and plans its layout transforms."""
    gemm, transforms = WgradView.of(problem, target), layouts.Transforms(target)
    merged_groups = rewrites.groups_to_merge(gemm.result.shape[1], max(gemm.result.shape[0], gemm.result.shape[2]))
    original, gemm = gemm, rewrites.swap_if_dy_is_thinner(gemm) if gemm.result.shape[1] == 1 else gemm
    is_swapped = gemm is not original
    x, dy = (rewrites.regrouped(view, merged_groups) for view in (gemm.x, gemm.dy))
    gemm, filters, stride = replace(gemm, x=x, dy=dy), dy.shape[2], gemm.axes[2].stride
    padded = round_up(filters, vector_length(dy))
    if (block := rewrites.dy_block(gemm, padded, block_m)) > 1:
        gemm, filters = rewrites.blocked_dy(gemm, transforms, padded, block), block * padded
    dy, axes = gemm.dy, gemm.axes
    if folded := rewrites.folded_channels(x, axes[2]):
        x, axes = transforms.folded(x, axes[2], dy.shape[5], folded), (*axes[:2], Axis())
    strip = layouts.strip_width(x.shape[2], x.dtype)
    x, dy = transforms.merged([x, dy], () if folded else layouts.mergeable_dims(axes, x, dy))
    dy_strip = power_of_two(filters, 16) if filters < 64 else 1  # past that, the last tile overlaps instead
    gemm = replace(gemm, x=transforms.image(x, strip), dy=transforms.image(dy, dy_strip), axes=axes)
    dims = tuple(map(BoxAxis, gemm.positions, (1, *(axis.stride for axis in axes))))
    boxes = choose_boxes(dims, _BLOCK_K, is_shared=True)
    rest = (is_swapped, len(problem.geometry.stride) == 1, tuple(transforms.launches), tuple(transforms.scratch))
    return _PreparedWgrad(gemm, boxes, strip, merged_groups, block, filters, folded, stride, *rest)


def _is_preferred(prepared: _PreparedWgrad, config: WgradConfig) -> bool:
    """Whether the heuristic may pick this config, within the compile budget of a layer whose sizes vary.

    Each tile is two binaries. Beside the layout transforms, varying batches afford two tiles, and varying lengths one.
    """
    if config.stream_k and (config.splits > 1 or config.block_m == 64 or prepared.is_sequence):
        return False
    if not prepared.launches:
        return True
    if prepared.is_sequence:
        return (config.block_m, config.block_n) == (power_of_two(prepared.filters, 64, 128), _widths(prepared)[0])
    if prepared.may_leak and (config.block_n, config.splits) == (256, 1):  # the repair kernel takes this binary's place
        return False
    return config.block_m == 128 or prepared.filters % 256 > 0


def _is_reduced(prepared: _PreparedWgrad, config: WgradConfig, target: Target) -> bool:
    """Whether the result goes through the split-K reduction.

    Beside its layout transforms, a layer that splits long sequences cannot afford other binaries for short ones.
    """
    splits, *tiles = _tiles(prepared, config)
    splits_when_long = prepared.is_sequence and 2 * math.prod(tiles) <= target.multiprocessors
    return splits * prepared.block > 1 or (splits_when_long and bool(prepared.launches))


def _new_matrices(prepared: _PreparedWgrad, splits: int, dtype: torch.dtype) -> tuple[View, View]:
    """Makes scratch, viewed as the kernel writes it, [splits, groups, filters, columns], and as partials of the result.

    Merged groups lie along a matrix's diagonal, and so do the places of a block. With a gap after each matrix, those of
    the next continue that line, so one stride steps through them all.
    """
    result, (groups, filters, columns), within_row = prepared.gemm.result, prepared.matrices, _within_row(prepared)
    block_shift = prepared.stride * within_row[3] if prepared.block > 1 else 0
    shift = result.shape[2] if prepared.merged_groups > 1 else block_shift
    pieces = prepared.merged_groups * prepared.block
    piece = filters // pieces * columns + shift
    matrices = View((splits, groups, filters, columns), (groups * pieces * piece, pieces * piece, columns, 1), dtype)
    strides = (groups * prepared.merged_groups * piece, columns, piece, *within_row)
    partials = View((splits * prepared.block, *result.shape), strides, dtype)
    return replace(matrices, buffer="partials"), replace(partials, buffer="partials")


def _within_row(prepared: _PreparedWgrad) -> tuple[int, ...]:
    """The strides of channels and taps within one row of the kernel's matrix."""
    tap = round_up(prepared.gemm.x.shape[2], prepared.strip)
    _, rows, width = (axis.taps for axis in prepared.gemm.axes)
    return 1, rows * width * tap, width * tap, prepared.folded_channels or tap


def _as_matrices(prepared: _PreparedWgrad) -> View | None:
    """Views the result as [1, groups, filters, columns], if it lies as the kernel would write it."""
    result, (groups, filters, columns) = prepared.gemm.result, prepared.matrices
    strides = (columns, filters * columns, *_within_row(prepared))
    alike = all(size == 1 or a == b for size, a, b in zip(result.shape, result.strides, strides, strict=True))
    if not alike or result.numel != groups * filters * columns:
        return None
    return replace(result, shape=(1, *prepared.matrices), strides=(result.numel, filters * columns, columns, 1))


def _widths(prepared: _PreparedWgrad) -> list[int]:
    """The values of BLOCK_N to try."""
    widest = power_of_two(prepared.matrices[2], prepared.strip, min(_MAX_STRIPS * prepared.strip, 256))
    return [*dict.fromkeys(max(widest // narrower, prepared.strip) for narrower in (1, 2))]


def _splits(prepared: _PreparedWgrad, tile: WgradConfig, target: Target) -> list[WgradConfig]:
    """Lists the splits of a tile that fill a few whole waves, with none empty."""
    (least, *tiles), boxes = _tiles(prepared, tile), math.prod(prepared.boxes.counts)

    def filling(count: int) -> WgradConfig:
        return replace(tile, splits=cdiv(boxes, cdiv(boxes, max(min(count, boxes // 2), least))))

    choices = [filling(waves * target.multiprocessors // math.prod(tiles)) for waves in range(4)]
    overfull = filling(cdiv(target.multiprocessors, math.prod(tiles)))
    if streamed_tiles(overfull.splits * math.prod(tiles), target.multiprocessors):
        choices.append(replace(overfull, stream_k=True))
    return list(dict.fromkeys(choices))


def _tiles(prepared: _PreparedWgrad, config: WgradConfig) -> tuple[int, ...]:
    """The grid of tiles: splits, groups, tiles of filters, tiles of columns."""
    groups, filters, columns = prepared.matrices
    splits = max(config.splits, cdiv(math.prod(prepared.boxes.counts) * _BLOCK_K, LONGEST_RUN))
    return splits, groups, cdiv(filters, config.block_m), cdiv(columns, config.block_n)


def _programs(prepared: _PreparedWgrad, config: WgradConfig, target: Target) -> int:
    return min(math.prod(_tiles(prepared, config)), target.multiprocessors)


def _microseconds(prepared: _PreparedWgrad, config: WgradConfig, target: Target) -> float:
    return cost_model.microseconds(_work(prepared, config, target), len(prepared.launches), target)


def _work(prepared: _PreparedWgrad, config: WgradConfig, target: Target) -> cost_model.GemmWork:
    gemm, tiles, (groups, filters, columns) = prepared.gemm, _tiles(prepared, config), prepared.matrices
    is_direct = tiles[0] * prepared.block == 1
    tile = WgmmaTile(config.block_m, config.block_n, gemm.result.dtype.itemsize if is_direct else 4)
    strips, height = config.block_n // prepared.strip, power_of_two(filters, 16, config.block_m)
    taps = math.prod(axis.taps for axis in gemm.axes)
    x = cost_model.TmaLoad.of_image(gemm.x, strips * _BLOCK_K, prepared.strip, reuse=tiles[2] * min(tiles[3], taps))
    overlaps = config.block_n > gemm.x.shape[2] and gemm.axes[2].taps > gemm.axes[2].stride == 1
    return cost_model.GemmWork(
        tile,
        tiles=math.prod(tiles),
        steps=cdiv(math.prod(prepared.boxes.counts), tiles[0]),
        block_k_bytes=2 * _BLOCK_K,
        loads=(
            x._replace(straddling=x.straddling or overlaps),
            cost_model.TmaLoad(cdiv(height, 64) * _BLOCK_K, 2 * min(height, 64), reuse=tiles[3]),
        ),
        stages=tile.stages(2 * _BLOCK_K, target, stores_from_registers=tile.result_itemsize > 2),
        least_traffic=gemm.x.nbytes + gemm.dy.nbytes,
        partial_bytes=0 if is_direct else 4 * tiles[0] * groups * filters * columns,
        stream_k=config.stream_k,
    )


def _launch(
    prepared: _PreparedWgrad, config: WgradConfig, target: Target, result: View, nan_flags: View | None
) -> Launch:
    (_, _, filters, columns), gemm, boxes = result.shape, prepared.gemm, prepared.boxes
    tiles = _tiles(prepared, config)
    by_tma = result.dtype.itemsize == 2 and result.aligned and result.strides[1] % 8 == 0
    x_steps = boxes.steps((1, *(axis.stride for axis in gemm.axes)))
    job = TmaWgradJob(
        x_map=image_map(gemm.x, (*boxes.extents, prepared.strip), x_steps),
        dy_map=image_map(gemm.dy, (*boxes.extents, power_of_two(filters, 16, config.block_m)), (1,) * 4),
        result_map=TensorMap(result, (1, 1, config.block_m, config.block_n), (1,) * 4) if by_tma else None,
        result=strided(result, needs_int64_index([result]), 2),
        nan_flags=nan_flags,
        axes=im2col.device_axes(gemm.axes, gemm.x, gemm.dy, is_dgrad=False, int64_index=False, dynamic_filter=True),
        tiles=tiles,
        boxes=boxes.counts,
        box_bits=boxes.bits,
        split_size=cdiv(math.prod(boxes.counts), tiles[0]),
        x_channels=gemm.x.shape[2],
        dy_channels=gemm.dy.shape[2],
        filters=filters,
        last_filter=last_tile_start(filters, config.block_m),
        columns=hinted(columns, 8),
        strips_per_tap=cdiv(gemm.x.shape[2], prepared.strip),
        STRIP_WIDTH=Constant(prepared.strip),
    )
    tile = WgmmaTile(config.block_m, config.block_n, result.dtype.itemsize)
    shape = tile.shape(_BLOCK_K, tile.stages(2 * _BLOCK_K, target, stores_from_registers=not by_tma), (True, False))
    programs = _programs(prepared, config, target)
    arguments = {
        "job": job,
        "tiles": Tiles.of(math.prod(tiles), programs, tile, torch.float32, config.stream_k),
        "shape": shape,
    }
    return Launch(tma_wgrad, (programs,), arguments, tile.warps, pdl=True)
