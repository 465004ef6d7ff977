"""The backward solvers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Constant, Launch, Schedule
from tridnn.core.target import Target
from tridnn.kernels.clearing import clear
from tridnn.kernels.division import divisor
from tridnn.kernels.merging import widest_vector
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.solvers.backward_kernels import Cell, pool_backward, pool_backward_cells, pool_backward_global
from tridnn.ops.pool.solvers.geometry import as_global_average, max_adaptive_taps, simplified_window, uses_int64_index
from tridnn.ops.pool.solvers.launches import (
    MAX_UNROLL,
    PoolConfig,
    pool_launches,
    position_tiles,
    tap_loop,
    window_tiles,
)
from tridnn.ops.pool.window import Window

_SPARSE = 8  # pixels to a window: from there on, clearing dx and placing the maxima is the quicker


class GlobalAverage:
    """The gradient of an average over whole images, which is a broadcast."""

    name = "global_average"
    version = 1

    def refusal(self, problem: PoolProblem, target: Target) -> str | None:
        return None if as_global_average(problem) else "it takes the average of whole images only"

    def configs(self, problem: PoolProblem, target: Target) -> list[PoolConfig]:
        tiles = window_tiles(problem)
        # The kernel only stores, so a program needs the larger tile to repay its start.
        return tiles if problem.x.channels_last else tiles[::-1]

    def schedule(self, problem: PoolProblem, target: Target, config: PoolConfig) -> Schedule:
        problem = as_global_average(problem) or problem
        pixels = problem.x.shape[2]
        launches = pool_launches(
            pool_backward_global,
            problem,
            target,
            tile=PoolConfig(config.block_c, 1),
            grid_shape=[cdiv(pixels, config.block_p)],
            vector=widest_vector(pixels),
            BLOCK_PIXELS=config.block_p,
        )
        return Schedule(launches, self.name)


class GatherCells:
    """The gradient of small, evenly spaced windows. A thread computes a cell: one stride of dx on each axis."""

    name = "gather_cells"
    version = 1

    def refusal(self, problem: PoolProblem, target: Target) -> str | None:
        window = simplified_window(problem)
        if window.is_adaptive:
            return "the windows are not evenly spaced"
        if max(map(math.prod, (window.size, window.stride, map(len, _cell_windows(window))))) > MAX_UNROLL:
            return "the window or its stride is too large to unroll"
        return None

    def configs(self, problem: PoolProblem, target: Target) -> list[PoolConfig]:
        return position_tiles(problem, (512, 1024) if problem.window.mode == "max" else (1024, 512))

    def schedule(self, problem: PoolProblem, target: Target, config: PoolConfig) -> Schedule:
        window, dx = simplified_window(problem), problem.x
        outs = list(itertools.product(*_cell_windows(window)))
        pixels = list(itertools.product(*map(range, window.stride)))
        covered_by = [sum(_covers(window, out, pixel) << bit for bit, out in enumerate(outs)) for pixel in pixels]
        is_paired = dx.strides[-1] == 1 and window.stride[-1] % 2 == dx.shape[-1] % 2 == 0
        cell = Cell(
            WINDOWS=tuple(tuple(map(Constant, out)) for out in outs),
            PIXELS=tuple(tuple(map(Constant, pixel)) for pixel in pixels),
            COVERED_BY=tuple(map(Constant, covered_by)),
            PAIRED=Constant(is_paired),
        )
        cells, vector = [*map(cdiv, dx.shape[2:], window.stride)], 2 if is_paired else 1
        launches = pool_launches(pool_backward_cells, problem, target, config, cells, vector, cell=cell)
        return Schedule(launches, self.name)


class GatherWindows:
    """The gradient of any pooling. A thread computes one element of dx."""

    name = "gather_windows"
    version = 1

    def refusal(self, problem: PoolProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: PoolProblem, target: Target) -> list[PoolConfig]:
        return position_tiles(problem, (2048, 1024))

    def schedule(self, problem: PoolProblem, target: Target, config: PoolConfig) -> Schedule:
        return Schedule(_gather(problem, target, config, maxima_only=False), self.name)


class GatherMaxima:
    """The gradient of a maximum over large windows, which is nearly all zeros. A thread computes one of the rest."""

    name = "gather_maxima"
    version = 1

    def refusal(self, problem: PoolProblem, target: Target) -> str | None:
        if problem.window.mode != "max" or problem.x.numel < _SPARSE * problem.y.numel:
            return f"it is for max pooling that keeps one pixel in {_SPARSE}, or fewer"
        return "dx has gaps" if problem.x.span > problem.x.numel else None

    def configs(self, problem: PoolProblem, target: Target) -> list[PoolConfig]:
        return position_tiles(problem, (128, 256))

    def schedule(self, problem: PoolProblem, target: Target, config: PoolConfig) -> Schedule:
        launches = _gather(problem, target, config, maxima_only=True)
        return Schedule([*clear(problem.view("dx"), target), *launches], GatherWindows.name)


def _gather(problem: PoolProblem, target: Target, config: PoolConfig, maxima_only: bool) -> list[Launch]:
    window, image = simplified_window(problem), problem.x.shape[2:]
    if window.is_adaptive:
        windows_per_pixel, spacing = [*map(max_adaptive_taps, window.size, image)], image
    else:
        windows_per_pixel, spacing = [*map(cdiv, window.extents, window.stride)], window.stride
    taps, divisors = tap_loop(windows_per_pixel), tuple(divisor(n, uses_int64_index(problem)) for n in spacing)
    positions = problem.y.shape[2:] if maxima_only else image
    return pool_launches(
        pool_backward, problem, target, config, positions, taps=taps, spacing=divisors, MAXIMA_ONLY=maxima_only
    )


def _cell_windows(window: Window) -> list[range]:
    """On each axis, the outputs whose windows may cover the first cell, were the image endless."""
    axes = zip(window.extents, window.stride, window.padding, strict=True)
    return [range(cdiv(pad + 1 - extent, stride), (pad + stride - 1) // stride + 1) for extent, stride, pad in axes]


def _covers(window: Window, out: Sequence[int], pixel: Sequence[int]) -> bool:
    """Whether the window of the output `out` has a tap on `pixel`."""
    axes = zip(out, pixel, window.stride, window.padding, window.extents, window.dilation, strict=True)
    return all(p + pad - o * stride in range(0, extent, dilation) for o, p, stride, pad, extent, dilation in axes)
