"""Merges the moments of a convolution's tiles into a norm's statistics."""

from __future__ import annotations

import triton
import triton.language as tl

from tridnn.kernels.indexing import address
from tridnn.kernels.pdl import pdl_wait
from tridnn.ops.norm.solvers.forward import RunningStatistics, finalize_statistics
from tridnn.ops.norm.solvers.tiles import Partials, Statistics, group_tile, partial_terms


@triton.jit
def merge_moments(
    counts: tl.tensor,
    partials: Partials,
    statistics: Statistics,
    running: RunningStatistics,
    first_program: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """A program owns some groups. The partials are means and squared deviations, so Chan's update cancels nothing."""
    group, group_mask = group_tile(first_program + tl.program_id(0), partials)
    count = tl.zeros((partials.BLOCK_GROUPS, partials.BLOCK_TERMS), tl.float32)
    mean, deviations = count, count
    pdl_wait(PDL)
    for start in range(0, partials.sizes[2] * partials.sizes[3], partials.BLOCK_TERMS):
        index, mask = partial_terms(partials, group, group_mask, start)
        added = tl.load(counts + index[1], index[1] < partials.sizes[2], 0.0)  # every instance has the same boxes
        delta = tl.where(added > 0, tl.load(address(partials.sum1, index), mask, 0.0) - mean, 0.0)
        step = delta * (added / tl.maximum(count + added, 1.0))
        deviations += tl.load(address(partials.sum2, index), mask, 0.0) + delta * step * count
        mean += step
        count += added
    # The layout, and so the order of these sums, follows from scratch alone.
    shift = tl.sum(mean * count, 1, True) / statistics.count.to(tl.float32)
    mean -= shift
    sum1, sum2 = tl.sum(mean * count, 1, True), tl.sum(deviations + mean * mean * count, 1, True)
    finalize_statistics(shift, sum1, sum2, statistics, running, group, group_mask)
