"""Schedules the grid sampler over blocks of points, with the launches that its fixed-point scatter needs around it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.clearing import clear
from tridnn.kernels.indexing import hinted, needs_int64_index, strided
from tridnn.kernels.merging import merged, widest_vector
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.grid_sample.problem import MODES, GridSampleProblem
from tridnn.ops.grid_sample.solvers.fixed_point import FixedPoint, find_ranges, fixed_one, to_floating_point
from tridnn.ops.grid_sample.solvers.kernels import grid_sample_backward, grid_sample_forward, scatter_non_finite
from tridnn.ops.grid_sample.solvers.taps import Geometry

_TILE = 2048  # of the kernels that only stream
_NON_FINITE_BLOCK_P = 128
_NON_FINITE_PROGRAMS = 512  # They nearly always end at once, so there are few.


@dataclass(frozen=True)
class GridSampleConfig:
    block_c: int
    block_p: int
    warps: int = 4


class Points:
    """Any grid sampler."""

    name = "points"
    version = 1

    def refusal(self, problem: GridSampleProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: GridSampleProblem, target: Target) -> list[GridSampleConfig]:
        """A thread has few points, whose taps fill its registers. With many channels, the warps share the points."""
        channels = problem.x.shape[1]
        if channels > 1 and problem.x.channels_last:
            block_c = 4 if channels <= 8 else 16
            first = (512 if problem.direction == "forward" and block_c > 4 else 128) // block_c
            tiles = [(block_c, first), (block_c, 2 * first), (2 * block_c, first)]
        elif channels >= 32:
            tiles = [(16, 32), (4, 128), (4, 32)]
        else:
            tiles = [(1, 128), (1, 256)] if channels < 3 else [(4, 128), (1, 128), (2, 128)]
        if problem.dy and problem.mode == "bicubic":  # 16 taps leave room for one element a thread
            tiles.sort(key=math.prod)
        return [GridSampleConfig(*tile) for tile in tiles]

    def schedule(self, problem: GridSampleProblem, target: Target, config: GridSampleConfig) -> Schedule:
        (samples, channels, *sizes), is_forward = problem.x.shape, problem.direction == "forward"
        rank, pdl = len(sizes), supports_pdl(target)
        grids = [problem.view(name) for name in (("grid",) if is_forward else ("grid", "dgrid"))]
        by_coordinate = [view.permute(0, rank + 1, *range(1, rank + 1)) for view in grids]
        y, grid, *dgrid = merged([problem.view("y" if is_forward else "dy"), *by_coordinate], first=2)
        x, points, words = problem.view("x"), math.prod(y.shape[2:]), _words(problem)
        int64_index = needs_int64_index([x, y, grid, words])
        # Only a forward pass over channels-last pixels has neighbours to load as vectors.
        vector = widest_vector(channels) if is_forward and x.strides[1] == 1 else 1
        geometry = Geometry(
            grid=strided(grid, int64_index, 1),
            grid_shape=tuple(_count(size) for size in y.shape[2:]),
            points=_count(points),
            channels=hinted(channels, vector, needs_int64_index([], channels)),
            sizes=tuple(_count(size) for size in sizes),
            align_corners=int(problem.align_corners),
            TAPS=Constant(MODES[problem.mode]),
            PADDING=Constant(problem.padding),
            BLOCK_C=Constant(config.block_c),
            BLOCK_P=Constant(config.block_p),
            DOUBLE=Constant(x.dtype == torch.float64),
            PDL=Constant(pdl),
        )
        programs, y_argument = (samples * cdiv(points, config.block_p),), strided(y, int64_index, 1)
        arguments: dict[str, object] = {"x": strided(x, int64_index, vector), "geometry": geometry}
        if is_forward:
            launch = Launch(grid_sample_forward, programs, arguments | {"y": y_argument}, config.warps, pdl=pdl)
            return Schedule(chunked(launch, target), order=None)
        arguments |= {"dy": y_argument, "dgrid": strided(dgrid[0], int64_index, 1), "fixed": None}
        launch = Launch(grid_sample_backward, programs, arguments, config.warps, pdl=pdl)
        if problem.direction == "backward_grid":
            return Schedule(chunked(launch, target), order=config.block_c)
        return Schedule(
            _scattering(problem, target, launch, points, int64_index, config.block_c >= 4), config.block_c, [words]
        )


def _count(value: int) -> Integer:
    """A size has 64 bits only if it needs them itself, since it may be a divisor."""
    return Integer(value, int64_index=needs_int64_index([], value))


def _words(problem: GridSampleProblem) -> View:
    """All that starts at zero: the sums, their second words in fp64, and then the ranges."""
    sums = problem.x.numel * (2 if problem.x.dtype == torch.float64 else 1)
    return View.scratch("words", (round_up(sums + 2 * problem.x.shape[0], 2),), torch.int64)


def _scattering(
    problem: GridSampleProblem, target: Target, backward: Launch, points: int, int64_index: bool, sums_last: bool
) -> list[Launch]:
    """The launches that give dx. The sums are channels-last where a tile has several, so that additions coalesce."""
    x, words, pdl = problem.x, _words(problem), supports_pdl(target)
    samples, sums = x.shape[0], View.scratch(words.buffer, x.shape, words.dtype, x.channels_last or sums_last)
    low_words, is_double = Integer(x.numel, int64_index=int64_index), Constant(x.dtype == torch.float64)
    ranges = replace(words.narrow(0, words.numel - 2 * samples, 2 * samples), aligned=False)
    fixed = FixedPoint(strided(sums, int64_index, 1), low_words, ranges, fixed_one(points), is_double)
    return [
        *clear(words, target),
        *chunked(_finding_ranges(problem.view("dy"), fixed, int64_index, pdl), target),
        *chunked(replace(backward, arguments={**backward.arguments, "fixed": fixed}), target),
        *chunked(_placing_non_finite(backward, fixed, samples, points), target),
        *chunked(_rounding(sums, problem.view("dx"), fixed, int64_index, pdl), target),
    ]


def _finding_ranges(dy: View, fixed: FixedPoint, int64_index: bool, pdl: bool) -> Launch:
    in_memory_order = sorted(range(1, len(dy.shape)), key=lambda dim: -dy.strides[dim])
    (dy,) = merged([dy.permute(0, *in_memory_order)], first=1)
    samples, *outer, inner = dy.shape
    count, vector = dy.numel // samples, widest_vector(inner)
    is_long = needs_int64_index([], count)
    arguments = {
        "dy": strided(dy, int64_index, vector),
        "shape": (*map(_count, outer), hinted(inner, vector, is_long)),
        "count": hinted(count, vector, is_long),
        "ranges": fixed.ranges,
        "BLOCK": 2 * _TILE,
        "PDL": pdl,
    }
    return Launch(find_ranges, (samples * cdiv(count, 2 * _TILE),), arguments, pdl=pdl)


def _placing_non_finite(backward: Launch, fixed: FixedPoint, samples: int, points: int) -> Launch:
    splits = min(cdiv(_NON_FINITE_PROGRAMS, samples), cdiv(points, _NON_FINITE_BLOCK_P))
    geometry = backward.arguments["geometry"]._replace(BLOCK_C=Constant(1), BLOCK_P=Constant(_NON_FINITE_BLOCK_P))
    arguments = {"dy": backward.arguments["dy"], "geometry": geometry, "fixed": fixed, "splits": splits}
    return Launch(scatter_non_finite, (samples * splits,), arguments, pdl=backward.pdl)


def _rounding(sums: View, dx: View, fixed: FixedPoint, int64_index: bool, pdl: bool) -> Launch:
    """A sample is one row if both have one layout. Otherwise it is channels by pixels, and is transposed."""
    sums, dx = (view.unsqueeze(1, 3 - len(view.shape)) for view in merged([sums, dx], first=1))
    samples, rows, columns = dx.shape
    block_m, vector = 1 if rows == 1 else power_of_two(rows, 4, 16), widest_vector(columns)
    block_n = _TILE // 2 // block_m
    arguments = {
        "fixed": fixed._replace(sums=strided(sums, int64_index, vector if rows == 1 else 1)),
        "dx": strided(dx, int64_index, vector),
        "rows": _count(rows),
        "columns": hinted(columns, vector, needs_int64_index([], columns)),
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "PDL": pdl,
    }
    programs = samples * cdiv(rows, block_m) * cdiv(columns, block_n)
    return Launch(to_floating_point, (programs,), arguments, pdl=pdl)
