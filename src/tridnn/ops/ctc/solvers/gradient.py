"""CTC's gradient: exp(x), less the posterior probability of each class.

A class's posterior is a sum over its places in the target. With the labels sorted, that is a difference of prefix sums.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tridnn.kernels.access import pointers, read, write
from tridnn.kernels.indexing import Strided, cdiv
from tridnn.kernels.pdl import pdl_wait
from tridnn.ops.ctc.solvers.recursion import INF, Batch, emission, read_lengths


@triton.jit
def ctc_sort_labels(batch: Batch, order: Strided, first_program: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Ranks labels by counting. A program owns BLOCK labels of one target.

    By rank, `order` gets each label's place in the target, and for the last of its class the rank of the first, or -1.
    """
    program, blocks = first_program + tl.program_id(0), cdiv(batch.room, BLOCK)
    sample, place = program // blocks, (program % blocks).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(batch.PDL)
    _, length, target, _ = read_lengths(batch, sample)
    label = tl.load(target + place, place < length)[:, None]
    smaller = tl.full((BLOCK, BLOCK), 0, tl.int32)
    earlier, later = smaller, smaller  # among equal labels
    for start in range(0, length, BLOCK):
        other_place = start + tl.arange(0, BLOCK)[None, :]
        is_label = other_place < length
        other = tl.load(target + other_place, is_label)
        smaller += (is_label & (other < label)).to(tl.int32)
        earlier += (is_label & (other == label) & (other_place < place[:, None])).to(tl.int32)
        later += (is_label & (other == label) & (other_place > place[:, None])).to(tl.int32)
    first = tl.sum(smaller, 1)
    rank = first + tl.sum(earlier, 1)
    write(order, (sample, 0, rank), place, place < length)
    write(order, (sample, 1, rank), tl.where(tl.sum(later, 1) == 0, first, -1), place < length)


@triton.jit
def ctc_gradient(
    batch: Batch,
    factors: tl.tensor,
    paths: Strided,
    order: Strided,
    dx: Strided,
    first_program: tl.tensor,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A program owns one step of one sample."""
    program = first_program + tl.program_id(0)
    step, sample = program // batch.samples, program % batch.samples
    pdl_wait(batch.PDL)
    steps, length, target, is_valid = read_lengths(batch, sample)
    factor = tl.load(factors + sample)
    is_live = (step < steps) & (factor == 1)
    otherwise = tl.where((step < steps) | ~is_valid, factor, 0.0)
    for start in range(0, batch.classes, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        index, is_class = (step, sample, column), column < batch.classes
        probability = tl.exp(read(batch.x, index, is_live & is_class, batch.DOUBLE))
        write(dx, index, tl.where(is_live, probability, otherwise), is_class)

    if is_live:
        rank = tl.arange(0, BLOCK_S)
        has_label = rank < length
        place = tl.load(pointers(order, (sample, 0, rank)), has_label, 0)
        first = tl.load(pointers(order, (sample, 1, rank)), has_label, -1)
        label = tl.load(target + place, has_label, 0)
        blank_x = read(batch.x, (step, sample, batch.blank), is_live, batch.DOUBLE)
        label_x = read(batch.x, (step, sample, label), has_label, batch.DOUBLE)
        blanks = _through(paths, (0, sample, step, 0, rank), rank <= length, blank_x, batch.DOUBLE)
        labels = _through(paths, (0, sample, step, 1, place), has_label, label_x, batch.DOUBLE)
        peak = tl.max(tl.maximum(blanks, labels), 0)
        blank_terms, terms = _fixed_point(blanks - peak), _fixed_point(labels - peak)
        # The paths through a step's states are all paths, so each step is normalised by itself.
        total = tl.sum(blank_terms + terms, 0).to(peak.dtype)
        blank_sum = tl.sum(blank_terms + tl.where(label == batch.blank, terms, 0), 0)
        prefix_sums = tl.cumsum(terms, 0)
        class_sums = prefix_sums - tl.gather(prefix_sums - terms, tl.maximum(first, 0), 0)
        tl.debug_barrier()  # These stores replace some of those above.
        is_last = (first >= 0) & (label != batch.blank)
        write(dx, (step, sample, label), tl.exp(label_x) - class_sums.to(peak.dtype) / total, is_last)
        write(dx, (step, sample, batch.blank), tl.exp(blank_x) - blank_sum.to(peak.dtype) / total, is_live)


@triton.jit
def _through(paths: Strided, index: tl.tuple, mask: tl.tensor, x: tl.tensor, DOUBLE: tl.constexpr) -> Any:
    """The logarithm of the probability of the paths through each state, up to an offset. `index` is alpha's."""
    alpha = pointers(paths, index)
    found = tl.load(alpha, mask, -INF) + tl.load(alpha + paths.strides[0], mask, 0.0) + emission(x, DOUBLE)
    return tl.where(found > -INF, found, -INF)  # Where the loss is finite, no path passes through a NaN.


@triton.jit
def _fixed_point(logarithm: tl.tensor) -> Any:
    """A probability as an integer, so that sums are exact in any order. The sum of 2^14 states still fits."""
    return (tl.exp2(logarithm) * 2.0**48).to(tl.int64)
