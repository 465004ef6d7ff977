"""Hopper's weight gradient: boxes of pixels are the depth of the product, and shares of them are summed apart."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.conv.solvers import costs, rewrites, staging, walk
from tridnn.primitives.conv.solvers.boxes import Boxes, Line, cut
from tridnn.primitives.conv.solvers.forms import Axis, FilterGradient
from tridnn.primitives.conv.solvers.parts import second_pass
from tridnn.primitives.conv.solvers.tma import common_refusal
from tridnn.primitives.conv.solvers.tma_kernels import FilterGradientJob, tma_filter_gradient
from tridnn.primitives.conv.solvers.tma_schedule import last_tile_start, strip_width
from tridnn.tiles.hopper import Tile
from tridnn.tiles.indexing import hinted, needs_wide_indices, strided
from tridnn.tiles.sums import LONGEST_RUN

_BOX_PIXELS = 64
_MAX_CONFIGS = 6
_MAX_STRIPS = 4  # the fetching warp keeps each strip's tap in its few registers


@dataclass(frozen=True)
class Config:
    filters: int
    columns: int
    split: int = 1  # the boxes are dealt into this many shares, or into more if a share would be too long


@dataclass(frozen=True)
class _Staged:
    """A filter gradient whose operands TMA can fetch. The kernel gives a matrix per group, with a row per filter."""

    form: FilterGradient  # its result keeps the narrow groups and the taps that the operands have merged and folded
    boxes: Boxes
    strip: int
    members: int
    folded_channels: int | None
    launches: tuple[Launch, ...]
    scratch: tuple[View, ...]

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Groups, filters and columns."""
        columns = math.prod(axis.taps for axis in self.form.axes) * round_up(self.form.image.shape[2], self.strip)
        return self.form.feature.shape[1], self.members * self.form.result.shape[0], columns


class TmaWeights:
    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := common_refusal(problem, target):
            return reason
        return "Hopper's matrix instruction cannot transpose TF32 operands" if problem.tf32 else None

    def configs(self, problem: ConvProblem, target: Target) -> list[Config]:
        staged = _stage(problem, target)
        _, filters, columns = staged.matrices
        widest = power_of_two(columns, staged.strip, _MAX_STRIPS * staged.strip)
        widths = dict.fromkeys(max(widest // narrower, staged.strip) for narrower in (1, 2))
        tiles = [Config(height, width) for height in (64, 128)[: 1 + (filters > 64)] for width in widths]
        choices = [choice for tile in tiles for choice in _splits(staged, tile, target)]
        choices.sort(key=lambda choice: costs.microseconds(work(staged, choice, target), target))
        # Each tile is two binaries. Beside the copies, a run of new lengths has room for one.
        is_scarce = len(problem.geometry.stride) == 1 and staged.launches
        usual = (
            [(min(tiles[-1].filters, 128), min(widest, 128))] if is_scarce else [(t.filters, t.columns) for t in tiles]
        )
        best = next(choice for choice in choices if (choice.filters, choice.columns) in usual)
        return list(dict.fromkeys([best, *choices]))[:_MAX_CONFIGS]

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        staged = _stage(problem, target)
        result, split = staged.form.result, _tiles(staged, config)[0]
        order = (self.name, staged.boxes.extents, split)
        if split == 1 and (matrices := _as_matrices(staged)):
            return Schedule([*staged.launches, _launch(staged, config, target, matrices)], order, staged.scratch)
        groups, _, columns = staged.matrices
        # A merged group's members lie along its diagonal. With this gap after it, the next group's continue that line.
        member = result.shape[0] * columns + (result.shape[2] if staged.members > 1 else 0)
        group = staged.members * member
        matrices = View((split, *staged.matrices), (groups * group, group, columns, 1), torch.float32, buffer="parts")
        parts = replace(
            matrices, shape=(split, *result.shape), strides=(groups * group, columns, member, *_within_row(staged))
        )
        launches = [*staged.launches, _launch(staged, config, target, matrices), *second_pass(parts, result, target)]
        return Schedule(launches, order, [*staged.scratch, matrices])


@functools.lru_cache(maxsize=16)
def _stage(problem: ConvProblem, target: Target) -> _Staged:
    form, stage = FilterGradient.of(problem, target), staging.Staging(target)
    filters, groups, channels = form.result.shape[:3]
    members = rewrites.members_per_group(groups, max(filters, channels))
    form = rewrites.shift_the_thinner(form) if groups == 1 else form
    image, feature, axes = rewrites.regrouped(form.image, members), rewrites.regrouped(form.feature, members), form.axes
    if folded := rewrites.folded_channels(image, axes[2]):
        image, axes = stage.folded(image, axes[2], feature.shape[5], folded), (*axes[:2], Axis())
    strip = strip_width(image)
    image, feature = stage.merged([image, feature], () if folded else staging.pointwise_dims(axes, image, feature))
    image, feature = stage.image(image), stage.image(feature)
    form = replace(form, image=image, feature=feature, axes=axes)
    boxes = cut(tuple(map(Line, form.positions, (1, *(axis.stride for axis in axes)))), _BOX_PIXELS)
    return _Staged(form, boxes, strip, members, folded, tuple(stage.launches), tuple(stage.scratch))


def _within_row(staged: _Staged) -> tuple[int, ...]:
    """The strides of channels and taps within one row of the kernel's matrix."""
    tap = round_up(staged.form.image.shape[2], staged.strip)
    _, rows, width = (axis.taps for axis in staged.form.axes)
    return 1, rows * width * tap, width * tap, staged.folded_channels or tap


def _as_matrices(staged: _Staged) -> View | None:
    """The result as [1, groups, filters, columns], where it lies as the kernel would write it."""
    result, (groups, filters, columns) = staged.form.result, staged.matrices
    strides = (columns, filters * columns, *_within_row(staged))
    alike = all(size == 1 or a == b for size, a, b in zip(result.shape, result.strides, strides, strict=True))
    if not alike or result.numel != groups * filters * columns:
        return None
    return replace(result, shape=(1, *staged.matrices), strides=(result.numel, filters * columns, columns, 1))


def _splits(staged: _Staged, tile: Config, target: Target) -> list[Config]:
    """Those that fill a few whole waves, with no share empty."""
    least, *tiles = _tiles(staged, tile)
    boxes = math.prod(staged.boxes.counts)
    splits = {max(min(waves * target.multiprocessors // math.prod(tiles), boxes // 2), least) for waves in range(4)}
    return [replace(tile, split=split) for split in sorted({cdiv(boxes, cdiv(boxes, split)) for split in splits})]


def _tiles(staged: _Staged, config: Config) -> tuple[int, ...]:
    groups, filters, columns = staged.matrices
    split = max(config.split, cdiv(math.prod(staged.boxes.counts) * _BOX_PIXELS, LONGEST_RUN))
    return split, groups, cdiv(filters, config.filters), cdiv(columns, config.columns)


def work(staged: _Staged, config: Config, target: Target) -> costs.Work:
    form, tiles, (groups, filters, columns) = staged.form, _tiles(staged, config), staged.matrices
    is_direct = tiles[0] == 1 and _as_matrices(staged) is not None
    tile = Tile(config.filters, config.columns, form.result.dtype.itemsize if is_direct else 4)
    strips = config.columns // staged.strip + cdiv(min(filters, config.filters), 64)
    return costs.Work(
        tile,
        tiles=math.prod(tiles),
        steps=cdiv(math.prod(staged.boxes.counts), tiles[0]),
        depth_bytes=2 * _BOX_PIXELS,
        rows_fetched=strips * _BOX_PIXELS,
        stages=tile.stages(2 * _BOX_PIXELS, target, exits_directly=tile.result_itemsize > 2),
        least_traffic=form.image.nbytes + form.feature.nbytes,
        part_bytes=0 if is_direct else 4 * tiles[0] * groups * filters * columns,
    )


def _launch(staged: _Staged, config: Config, target: Target, result: View) -> Launch:
    form, boxes, tiles = staged.form, staged.boxes, _tiles(staged, config)
    _, filters, columns = staged.matrices
    by_tma = result.dtype.itemsize == 2 and result.aligned
    image_steps = boxes.steps((1, *(axis.stride for axis in form.axes)))
    job = FilterGradientJob(
        image_map=staging.image_map(form.image, (*boxes.extents, staged.strip), image_steps),
        feature_map=staging.image_map(
            form.feature, (*boxes.extents, power_of_two(filters, 16, config.filters)), (1,) * 4
        ),
        result_map=TensorMap(result, (1, 1, config.filters, config.columns), (1,) * 4) if by_tma else None,
        result=strided(result, needs_wide_indices([result]), 2),
        walks=walk.walks(form.axes, form.image, form.feature, backwards=False, wide=False, any_filter=True),
        tiles=tiles,
        boxes=boxes.counts,
        box_bits=boxes.bits,
        share=cdiv(math.prod(boxes.counts), tiles[0]),
        image_channels=form.image.shape[2],
        feature_channels=form.feature.shape[2],
        filters=filters,
        last_filter=last_tile_start(filters, config.filters),
        columns=hinted(columns, 8),
        strips_per_tap=cdiv(form.image.shape[2], staged.strip),
        WIDTH=Constant(staged.strip),
    )
    tile = Tile(config.filters, config.columns, result.dtype.itemsize)
    shape = tile.shape(_BOX_PIXELS, tile.stages(2 * _BOX_PIXELS, target, exits_directly=not by_tma), (True, False))
    arguments = {"job": job, "tiles": math.prod(tiles), "shape": shape}
    programs = min(math.prod(tiles), target.multiprocessors)
    return Launch(tma_filter_gradient, (programs,), arguments, tile.warps, early_start=True)
