"""Thin channels-last 1x1 layers on Hopper, where plain loads beat TMA."""

from __future__ import annotations

from dataclasses import replace

from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile


def is_slow_by_tma(problem: ConvProblem) -> bool:
    counts = problem.w.shape[:2]
    if any(count % 8 for count in counts) and not any(count % 2 for count in counts) and max(counts) <= 256:
        return True  # TMA would need a padded copy
    if problem.direction == "backward_weights":
        return False
    read, written = _channels(problem)
    has_ragged_filter = _is_ragged(written) and problem.direction == "backward_data" and read <= 160
    return _is_ragged(read) or has_ragged_filter or (written <= 32 and read <= 96)


def thin_tile(problem: ConvProblem, usual: IgemmTile) -> IgemmTile:
    read, written = _channels(problem)
    if _is_ragged(written) and written < read:  # each program loads the whole filter, so fewer are better
        return replace(usual, block_m=2 * usual.block_m, warps=8, stages=2)
    if read < 32:  # one step hides no latency, so more programs must share a multiprocessor
        return replace(usual, block_n=min(usual.block_n, 32), warps=4)
    return usual


def _channels(problem: ConvProblem) -> tuple[int, int]:
    return next(iter(problem.inputs.values())).shape[1], problem.result.shape[1]


def _is_ragged(channels: int) -> bool:
    """TMA is slow over short rows that end before their box does."""
    return channels < 64 and channels % 16 > 0
