"""Depthwise convolution in all three directions, with any channel multiplier, read in the layout that it comes in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.conv.solvers import walk
from tridnn.primitives.conv.solvers.depthwise_kernels import Shape, depthwise_correlation, depthwise_filter_gradient
from tridnn.primitives.conv.solvers.forms import SPACE, Axis, Correlation, FilterGradient
from tridnn.primitives.conv.solvers.parts import parts_of, second_pass
from tridnn.primitives.conv.solvers.staging import Staging
from tridnn.tiles.epilogue import device_epilogue
from tridnn.tiles.indexing import Strided, needs_wide_indices, strided
from tridnn.tiles.overlap import can_start_early

_THREADS = 128
_MAX_STRIP_TAPS = 32  # they are unrolled
_MAX_SUMS = 49  # of a weight gradient, that a thread keeps per channel


@dataclass(frozen=True)
class Config:
    strip: int
    vector: int  # the strips that one thread has
    split: int = 1  # for a weight gradient


@dataclass(frozen=True)
class _Layout:
    """The kernels' view of a problem: channels-first tensors have their last two axes exchanged."""

    channels_last: bool
    rank: int

    @staticmethod
    def of(problem: ConvProblem) -> _Layout:
        return _Layout(problem.x.channels_last and problem.x.shape[1] > 1, len(problem.geometry.stride))

    def view(self, view: View) -> View:
        return view if self.channels_last else view.permute(0, 1, 2, 3, 5, 4)

    def axes(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return axes if self.channels_last else (axes[0], axes[2], axes[1])

    def strided(self, view: View, wide: bool, vector: int) -> Strided:
        """Shifted rows are seldom aligned, and hints about them would cost a binary for each kind of length."""
        if self.channels_last:
            return strided(view, wide, vector)
        return strided(replace(view, aligned=False), wide, 1)

    def lanes(self, channels: int, width: int, vector: int) -> int:
        if self.channels_last:
            fitting = [lanes for lanes in (64, 32, 16) if round_up(channels, lanes) <= 1.1 * channels]
            return max(fitting[0] if fitting else power_of_two(channels, 2, 16), vector)
        return power_of_two(width, 8, 64) if self.rank > 1 else 32 if width <= 96 else 256

    def shape(self, config: Config, lanes: int, filters: View, target: Target) -> Shape:
        outputs, groups, inputs = filters.shape[:3]
        rows = max(_THREADS * config.vector // lanes, 1)
        constants = (rows, lanes, config.strip, self.channels_last, groups, inputs, outputs, can_start_early(target))
        return Shape(*map(Constant, constants))


def _refusal(problem: ConvProblem) -> str | None:
    geometry, layout = problem.geometry, _Layout.of(problem)
    if problem.w.shape[1] != 1 or (geometry.groups == 1 and problem.w.shape[0] > 1) or problem.x.numel == 0:
        return "it is for groups of one channel"
    if geometry.padding_mode != "zeros":
        return "it pads with zeros only"
    if (1, *problem.w.shape[2:])[-1 if layout.channels_last else -2] > _MAX_STRIP_TAPS:
        return f"it unrolls at most {_MAX_STRIP_TAPS} taps along an axis"
    return None


def _strips(axis: Axis, positions: int, layout: _Layout, longest: int) -> list[int]:
    """Lengths of strip, the one that overhangs least first. Neighbours share no loads under a dilation."""
    if axis.dilation > 1 or axis.stride > 2 or (layout.rank == 1 and not layout.channels_last):
        return [1]
    lengths = (longest, longest // 2) if layout.rank == 1 else (longest, 7, 4)
    return sorted(dict.fromkeys(lengths), key=lambda n: cdiv(positions, n) * (n + axis.taps / 2))


class Depthwise:
    name = "depthwise"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem)

    def configs(self, problem: ConvProblem, target: Target) -> list[Config]:
        layout, form = _Layout.of(problem), Correlation.of(problem, target)
        axis, positions = layout.axes(form.axes)[2], form.positions[3 if layout.channels_last else 2]
        strips = _strips(axis, positions, layout, 8)[:2]
        vectors = (4, 8, 2) if layout.channels_last else (8, 4) if strips == [1] else (2, 1, 4)
        return [Config(strip, vector) for strip in strips for vector in vectors]

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        layout, form, stage = _Layout.of(problem), Correlation.of(problem, target), Staging(target)
        source, weights = form.source, form.weights
        if layout.channels_last:
            # The lanes read one weight each, so those must lie side by side.
            weights = stage.dense(weights.permute(2, 1, 0, *SPACE), channels_last=True).permute(2, 1, 0, *SPACE)
        if next(iter(problem.inputs.values())).channels_last != layout.channels_last:
            source = stage.dense(source, layout.channels_last)
        form = replace(
            form,
            source=layout.view(source),
            weights=layout.view(weights),
            result=layout.view(form.result),
            axes=layout.axes(form.axes),
            epilogue={name: layout.view(view) if name == "residual" else view for name, view in form.epilogue.items()},
        )
        samples, depth, height, width = form.positions
        channels, strips, wide = math.prod(form.result.shape[1:3]), cdiv(width, config.strip), form.wide
        rows = (samples, depth, height, strips) if layout.channels_last else (samples, channels, depth, strips)
        lanes = layout.lanes(channels, height, config.vector)
        shape, vector = layout.shape(config, lanes, form.weights, target), math.gcd(config.vector, channels)
        lane_tiles = cdiv(channels if layout.channels_last else height, lanes)
        tiles = (cdiv(math.prod(rows), shape.ROWS.value), *form.phases, lane_tiles)
        steps = form.axes[0].taps * form.axes[1].taps
        arguments = {
            "source": layout.strided(form.source, wide, vector),
            "weights": layout.strided(form.weights, wide, vector),
            "result": layout.strided(form.result, wide, vector),
            "epilogue": device_epilogue(form.epilogue, form.activation, wide),
            "walks": walk.walks(form.axes, form.source, form.result, form.backwards, wide),
            "rows": tuple(Integer(size, wide=wide) for size in rows),
            "tiles": (tiles[0], *map(Constant, form.phases), lane_tiles),
            "SHAPE": shape,
            "UNROLL": steps if steps * form.axes[2].taps <= 9 and max(form.phases) == 1 else 1,
        }
        launch = Launch(depthwise_correlation, (math.prod(tiles),), arguments, early_start=can_start_early(target))
        return Schedule([*stage.launches, *chunked(launch, target, wide)], (self.name, layout), stage.scratch)


class DepthwiseWeights:
    name = "depthwise"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem)

    def configs(self, problem: ConvProblem, target: Target) -> list[Config]:
        layout, form = _Layout.of(problem), FilterGradient.of(problem, target)
        axes = layout.axes(form.axes)
        sums = _tap_rows(axes) * axes[2].taps
        vectors = ((2,) if sums > 16 else (4, 2)) if layout.channels_last else (1,) if sums > 16 else (2, 4)
        choices = []
        for strip in _strips(axes[2], layout.view(form.feature).shape[5], layout, 8)[:2]:
            for vector in vectors:
                rows, shape, tiles = _weight_tiles(form, layout, Config(strip, vector), target)
                for programs in (4 * target.multiprocessors, 8 * target.multiprocessors):
                    split = min(programs // math.prod(tiles), math.prod(rows) // (4 * shape.ROWS.value))
                    choices.append(Config(strip, vector, max(split, 1)))
        return list(dict.fromkeys(choices))

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        layout, form, stage = _Layout.of(problem), FilterGradient.of(problem, target), Staging(target)
        # The kernel's last sum follows the layout that Triton derives from strides and alignment, so both are fixed.
        image, feature = (layout.view(stage.dense(view, layout.channels_last)) for view in (form.image, form.feature))
        rows, shape, tiles = _weight_tiles(form, layout, config, target)
        share = round_up(cdiv(math.prod(rows), config.split), shape.ROWS.value)
        parts, axes = parts_of(form.result, config.split, problem.dtype), layout.axes(form.axes)
        wide, vector = form.wide or needs_wide_indices([parts]), math.gcd(config.vector, problem.w.shape[0])
        arguments = {
            "image": layout.strided(image, wide, vector),
            "feature": layout.strided(feature, wide, vector),
            "parts": strided(layout.view(parts), wide, 1),
            "walks": walk.walks(axes, image, feature, False, wide),
            "rows": tuple(Integer(size, wide=wide) for size in rows),
            "share": Integer(share, wide=wide),
            "tiles": (config.split, *map(Constant, tiles)),
            "SHAPE": shape,
            "TAP_ROWS": _tap_rows(axes),
        }
        grid = (config.split * math.prod(tiles),)
        launch = Launch(depthwise_filter_gradient, grid, arguments, early_start=can_start_early(target))
        launches = [*stage.launches, *chunked(launch, target, wide), *second_pass(parts, form.result, target)]
        return Schedule(launches, (self.name, layout, config), [*stage.scratch, parts])


def _tap_rows(axes: tuple[Axis, ...]) -> int:
    return axes[1].taps if axes[1].taps * axes[2].taps <= _MAX_SUMS else 1


def _weight_tiles(
    form: FilterGradient, layout: _Layout, config: Config, target: Target
) -> tuple[tuple[int, ...], Shape, tuple[int, ...]]:
    """The grid of rows that is summed, the kernel's shape, and the programs that each share of the rows takes."""
    samples, groups, multiplier, depth, height, width = layout.view(form.feature).shape
    channels, strips, axes = groups * multiplier, cdiv(width, config.strip), layout.axes(form.axes)
    lanes = layout.lanes(channels, height, config.vector)
    rows = (samples, depth, height, strips) if layout.channels_last else (samples, depth, strips, cdiv(height, lanes))
    tiles = (cdiv(channels, lanes) if layout.channels_last else channels, axes[0].taps, axes[1].taps // _tap_rows(axes))
    return rows, layout.shape(config, lanes, form.result, target), tiles
