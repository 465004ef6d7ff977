"""The forward solvers."""

from __future__ import annotations

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Integer, Schedule
from tridnn.core.target import Target
from tridnn.kernels.merging import widest_vector
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.solvers.forward_kernels import pool_forward, pool_forward_wide, pool_forward_wide_max
from tridnn.ops.pool.solvers.geometry import as_global_average, max_taps, max_window_shape, uses_int64_index
from tridnn.ops.pool.solvers.launches import (
    MAX_UNROLL,
    PoolConfig,
    pool_launches,
    position_tiles,
    tap_loop,
    window_tiles,
)

_MIN_WIDE_TAPS = 36
_MIN_WIDE_TAPS_CHANNELS_LAST = 256  # There `Windows` loads vectors of channels, and stays ahead for longer.


class WideWindows:
    """Averages and adaptive maxima of large windows, each reduced by a whole program."""

    name = "wide_windows"
    version = 1

    def refusal(self, problem: PoolProblem, target: Target) -> str | None:
        if problem.window.mode == "max" and not problem.window.adaptive:
            return "it takes averages and adaptive maxima only"
        min_taps = _MIN_WIDE_TAPS_CHANNELS_LAST if problem.x.channels_last else _MIN_WIDE_TAPS
        return f"a window has fewer than {min_taps} taps" if max_taps(problem) < min_taps else None

    def configs(self, problem: PoolProblem, target: Target) -> list[PoolConfig]:
        return window_tiles(problem)

    def schedule(self, problem: PoolProblem, target: Target, config: PoolConfig) -> Schedule:
        is_max = problem.window.mode == "max"
        sums = {} if is_max else {"ACC_COLUMNS": config.block_p // (4 if problem.x.channels_last else 1)}
        problem = as_global_average(problem) or problem
        launches = pool_launches(
            pool_forward_wide_max if is_max else pool_forward_wide,
            problem,
            target,
            tile=PoolConfig(config.block_c, 1),
            grid_shape=problem.y.shape[2:],
            vector=widest_vector(problem.x.shape[-1]),
            iterations=Integer(cdiv(max_taps(problem), config.block_p), int64_index=uses_int64_index(problem)),
            BLOCK_TAPS=config.block_p,
            **sums,
        )
        return Schedule(launches, (self.name, config))


class Windows:
    """Any pooling, with each window reduced by one thread."""

    name = "windows"
    version = 1

    def refusal(self, problem: PoolProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: PoolProblem, target: Target) -> list[PoolConfig]:
        is_heavy = problem.window.mode == "max" or max_taps(problem) > MAX_UNROLL
        return position_tiles(problem, (512, 1024) if is_heavy else (1024, 512))

    def schedule(self, problem: PoolProblem, target: Target, config: PoolConfig) -> Schedule:
        taps = tap_loop(max_window_shape(problem))
        return Schedule(pool_launches(pool_forward, problem, target, config, problem.y.shape[2:], taps=taps), self.name)
