"""Hopper's weight gradient: boxes of pixels are the depth of the product, and shares of them are summed apart."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.conv.solvers import staging, walk
from tridnn.primitives.conv.solvers.boxes import Boxes, Line, cut
from tridnn.primitives.conv.solvers.copies import merge_into_last_axis
from tridnn.primitives.conv.solvers.forms import Axis, FilterGradient
from tridnn.primitives.conv.solvers.parts import parts_of, second_pass
from tridnn.primitives.conv.solvers.tma import common_refusal, strip_width
from tridnn.primitives.conv.solvers.tma_kernels import FilterGradientJob, tma_filter_gradient
from tridnn.tiles.hopper import Tile
from tridnn.tiles.indexing import hinted, needs_wide_indices, strided, vector_length
from tridnn.tiles.sums import LONGEST_RUN

_BOX_PIXELS = 64
_MAX_STRIPS = 4  # the fetching warp keeps each strip's tap in its few registers


@dataclass(frozen=True)
class Config:
    filters: int
    columns: int
    split: int = 1  # the boxes are dealt into this many shares, or into more if a share would be too long


@dataclass(frozen=True)
class _Staged:
    """A filter gradient whose operands TMA can fetch. The kernel gives it as a matrix, with a row per filter."""

    form: FilterGradient
    boxes: Boxes
    strip: int
    folded_channels: int | None
    launches: tuple[Launch, ...]
    scratch: tuple[View, ...]

    @property
    def columns(self) -> int:
        return math.prod(axis.taps for axis in self.form.axes) * round_up(self.form.image.shape[2], self.strip)


class TmaWeights:
    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := common_refusal(problem, target):
            return reason
        return "Hopper's matrix instruction cannot transpose TF32 operands" if problem.tf32 else None

    def configs(self, problem: ConvProblem, target: Target) -> list[Config]:
        staged = _stage(problem, target)
        widest = power_of_two(staged.columns, staged.strip, _MAX_STRIPS * staged.strip)
        heights = (64, 128) if staged.form.result.shape[0] > 64 else (64,)
        widths = dict.fromkeys(max(widest // narrower, staged.strip) for narrower in (1, 2, 4))
        choices = []
        for config in (Config(height, width) for height in heights for width in widths):
            tiles, boxes = math.prod(_tiles(staged, config)[1:]), math.prod(staged.boxes.counts)
            for waves in (0, 1, 2, 3):
                split = max(min(waves * target.multiprocessors // tiles, boxes // 2), 1)
                choices.append(replace(config, split=cdiv(boxes, cdiv(boxes, split))))
        return sorted(dict.fromkeys(choices), key=lambda choice: _microseconds(staged, choice, target))[:8]

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        staged = _stage(problem, target)
        result, split = staged.form.result, _tiles(staged, config)[0]
        order = (self.name, staged.boxes.extents, split)
        if split == 1 and (matrix := _as_matrix(staged)):
            return Schedule([*staged.launches, _launch(staged, config, target, matrix)], order, staged.scratch)
        filters, groups = result.shape[:2]
        matrices = parts_of(
            View.scratch("", (filters, groups, staged.columns, 1, 1, 1), result.dtype), split, problem.dtype
        )
        row, group = matrices.strides[:2]
        shape, strides = (split, groups, filters, staged.columns), (filters * row, group, row, 1)
        first_pass = _launch(staged, config, target, replace(matrices, shape=shape, strides=strides))
        parts = replace(
            matrices, shape=(split * filters, *result.shape[1:]), strides=(row, group, *_within_row(staged))
        )
        launches = [*staged.launches, first_pass, *second_pass(parts, result, target)]
        return Schedule(launches, order, [*staged.scratch, matrices])


@functools.lru_cache(maxsize=16)
def _stage(problem: ConvProblem, target: Target) -> _Staged:
    form, stage = FilterGradient.of(problem, target), staging.Staging(target)
    image, axes, vector = form.image, form.axes, vector_length(form.image)
    if padded := staging.folded_channels(image, axes[2]):
        image, axes = stage.folded(image, axes[2], form.feature.shape[5], padded), (*axes[:2], Axis())
    strip = strip_width(image)
    # The boxes decide the order of the sum, so axes merge by their shape alone, at the price of a copy if need be.
    dims = () if padded else staging.pointwise_dims(axes, image, form.feature)
    fetchable = [stage.image(view, vector, force=not _merges(view, dims)) for view in (image, form.feature)]
    image, feature = merge_into_last_axis(fetchable, dims)
    form = replace(form, image=image, feature=feature, axes=axes)
    lines = tuple(map(Line, form.positions, (1, *(axis.stride for axis in axes))))
    return _Staged(form, cut(lines, _BOX_PIXELS), strip, padded, tuple(stage.launches), tuple(stage.scratch))


def _merges(view: View, dims: tuple[int, ...]) -> bool:
    (merged,) = merge_into_last_axis([view], dims)
    return all(merged.shape[dim] == 1 for dim in dims)


def _within_row(staged: _Staged) -> tuple[int, ...]:
    """The strides of channels and taps within one row of the kernel's matrix."""
    tap = round_up(staged.form.image.shape[2], staged.strip)
    _, rows, width = (axis.taps for axis in staged.form.axes)
    return 1, rows * width * tap, width * tap, staged.folded_channels or tap


def _as_matrix(staged: _Staged) -> View | None:
    """The result as [1, groups, filters, columns], where it lies as the kernel would write it."""
    result = staged.form.result
    (filters, groups, *row), (row_stride, group_stride, *row_strides) = result.shape, result.strides
    alike = all(size == 1 or a == b for size, a, b in zip(row, row_strides, _within_row(staged), strict=True))
    if not (alike and math.prod(row) == staged.columns == row_stride and group_stride in (0, filters * row_stride)):
        return None
    strides = (groups * filters * row_stride, filters * row_stride, row_stride, 1)
    return replace(result, shape=(1, groups, filters, staged.columns), strides=strides)


def _tiles(staged: _Staged, config: Config) -> tuple[int, ...]:
    filters, groups = staged.form.result.shape[:2]
    split = max(config.split, cdiv(math.prod(staged.boxes.counts) * _BOX_PIXELS, LONGEST_RUN))
    return split, groups, cdiv(filters, config.filters), cdiv(staged.columns, config.columns)


def _microseconds(staged: _Staged, config: Config, target: Target) -> float:
    tiles = _tiles(staged, config)
    steps = cdiv(math.prod(staged.boxes.counts), tiles[0])
    step = max(config.filters * config.columns / 46e3, (config.filters + config.columns) / 600, 0.12)
    store = config.filters * config.columns / (16e3 if tiles[0] == 1 else 8e3)
    per_tile = (
        max(steps * step, store)
        if Tile(config.filters, config.columns, 2 if tiles[0] == 1 else 4).teams == 2
        else steps * step + store
    )
    second = 2 + tiles[0] * staged.form.result.numel / 600e3 if tiles[0] > 1 else 0
    return cdiv(math.prod(tiles), target.multiprocessors) * per_tile + store + second


def _launch(staged: _Staged, config: Config, target: Target, result: View) -> Launch:
    form, boxes, tiles = staged.form, staged.boxes, _tiles(staged, config)
    by_tma = result.dtype.itemsize == 2 and result.aligned
    job = FilterGradientJob(
        image_map=staging.image_map(
            form.image, (*boxes.extents, staged.strip), boxes.steps((1, *(axis.stride for axis in form.axes)))
        ),
        feature_map=staging.image_map(form.feature, (*boxes.extents, config.filters), (1,) * 4),
        result_map=TensorMap(result, (1, 1, config.filters, config.columns), (1,) * 4) if by_tma else None,
        result=strided(result, needs_wide_indices([result])),
        walks=walk.walks(form.axes, form.image, form.feature, backwards=False, wide=False, any_filter=True),
        tiles=tiles,
        boxes=boxes.counts,
        box_bits=tuple(extent.bit_length() - 1 for extent in boxes.extents),
        share=cdiv(math.prod(boxes.counts), tiles[0]),
        image_channels=form.image.shape[2],
        feature_channels=form.feature.shape[2],
        filters=form.result.shape[0],
        columns=hinted(staged.columns, 8),
        strips_per_tap=cdiv(form.image.shape[2], staged.strip),
    )
    tile = Tile(config.filters, config.columns, result.dtype.itemsize)
    shape = tile.shape(_BOX_PIXELS, 2, target, (True, False), tile.result_bytes if by_tma else 0)
    arguments = {"job": job, "tiles": math.prod(tiles), "shape": shape}
    programs = min(math.prod(tiles), target.multiprocessors)
    return Launch(tma_filter_gradient, (programs,), arguments, tile.warps, early_start=True)
