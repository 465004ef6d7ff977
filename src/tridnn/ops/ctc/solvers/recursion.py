"""CTC's alpha and beta recursions. Beta is alpha on the reversed input and the reversed target.

A target of L labels has L + 1 pairs of states: a blank, and the label that follows it. A step needs only one value from
the pair before, so it costs one exchange between threads. Its latency is all that counts: the states stay in registers,
and the log-probabilities are loaded CHUNK steps ahead. Logarithms have base 2, which is the hardware's.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import pointers, widened
from tridnn.kernels.indexing import Strided
from tridnn.kernels.pdl import pdl_wait

LOG2_E = tl.constexpr(math.log2(math.e))
LOG_ZERO = tl.constexpr(-1e30)  # Finite, so that the difference of two is no NaN.
INF = tl.constexpr(math.inf)
_CHUNK = tl.constexpr(8)


class Batch(NamedTuple):
    x: Any
    targets: Any
    lengths: Any
    steps: Any
    samples: Any
    classes: Any
    room: Any  # for each target
    blank: Any
    zero_infinity: Any
    DOUBLE: Any
    PDL: Any


@triton.jit
def ctc_recursion(
    batch: Batch,
    loss: tl.tensor,
    factors: tl.tensor,
    paths: Strided,
    first_program: tl.tensor,
    BLOCK_S: tl.constexpr,
    TRAINING: tl.constexpr,
    APPROXIMATE: tl.constexpr,
) -> None:
    """A program owns one sample in one direction. For TRAINING it leaves each step's states in `paths`.

    Those lack the step's own emission, and have an offset that is the same for all states of the step.
    A sample's entry in `factors` is 1, or else what its whole gradient is to be: zero or a NaN.
    """
    program = first_program + tl.program_id(0)
    sample, is_beta = program % batch.samples, program >= batch.samples
    pdl_wait(batch.PDL)
    steps, length, target, is_valid = read_lengths(batch, sample)
    pair = tl.arange(0, BLOCK_S)
    sign, has_label = tl.where(is_beta, -1, 1), pair < length
    label_place, blank_place = tl.where(is_beta, length - 1 - pair, pair), tl.where(is_beta, length - pair, pair)
    label = tl.load(target + label_place, has_label, 0)
    may_skip = label != tl.load(target + label_place - sign, has_label & (pair > 0), 0)
    is_class = (label >= 0) & (label < batch.classes)
    is_valid &= tl.min(is_class.to(tl.int32), 0) == 1

    first = tl.where(is_beta, steps - 1, 0)
    columns = pointers(batch.x, (first, sample, batch.blank)), pointers(batch.x, (first, sample, label))
    stride, is_read = sign * batch.x.strides[0], has_label & is_class
    ahead = _load_chunk(columns, stride, 0, steps, is_read)
    blanks = widened(tl.where(pair == 0, 0.0, LOG_ZERO), batch.DOUBLE)
    labels = tl.full((BLOCK_S,), LOG_ZERO, blanks.dtype)
    offset = tl.full((), 0, tl.float64)
    # Past the input's end only blanks are emitted, with certainty. One such step gathers all paths in the last state.
    for start in range(0, steps + 1, _CHUNK):
        chunk, ahead = ahead, _load_chunk(columns, stride, start + _CHUNK, steps, is_read)
        for step in tl.static_range(_CHUNK):
            before = tl.where(pair == 0, LOG_ZERO, tl.gather(labels, tl.maximum(pair - 1, 0), 0))
            to_blank = _log_add(blanks, before, APPROXIMATE)
            to_label = _log_add(labels, tl.where(may_skip, to_blank, blanks), APPROXIMATE)
            if TRAINING:
                row = pointers(paths, (is_beta.to(tl.int32), sample, first + sign * (start + step)))
                tl.store(row + blank_place, to_blank, (pair <= length) & (start + step < steps))
                tl.store(row + paths.strides[3] + label_place, to_label, has_label & (start + step < steps))
            blanks = to_blank + emission(chunk[step][0], batch.DOUBLE)
            labels = to_label + emission(chunk[step][1], batch.DOUBLE)
        peak = tl.max(tl.maximum(blanks, labels), 0)  # Small logarithms keep more of their bits.
        blanks, labels, offset = blanks - peak, labels - peak, offset + peak.to(tl.float64)

    log_likelihood = offset + tl.sum(tl.where(pair == length, blanks, 0.0), 0).to(tl.float64)
    log_likelihood = tl.where(is_valid, log_likelihood, float("nan"))
    is_impossible = log_likelihood < LOG_ZERO / 2
    is_zeroed = is_impossible & (batch.zero_infinity != 0)
    found = tl.where(is_zeroed, 0.0, tl.where(is_impossible, INF, (0.0 - log_likelihood) / LOG2_E))
    tl.store(loss + sample, found.to(loss.dtype.element_ty), program < batch.samples)
    if TRAINING:
        factor = tl.where(is_zeroed, 0.0, tl.where(found < INF, 1.0, float("nan")))
        tl.store(factors + sample, factor, program < batch.samples)


@triton.jit
def read_lengths(batch: Batch, sample: tl.tensor) -> Any:
    """A sample's steps, its target's length and address, and whether they are in range. If not, it is empty."""
    steps = tl.load(pointers(batch.lengths, (0, sample)))
    length = tl.load(pointers(batch.lengths, (1, sample)))
    start = tl.load(pointers(batch.lengths, (2, sample)))
    is_valid = (steps >= 0) & (steps <= batch.steps) & (length >= 0) & (length <= batch.room)
    is_valid &= (start >= 0) & (start <= batch.samples.to(tl.int64) * batch.room - length)
    steps, length = tl.where(is_valid, steps, 0).to(batch.steps.dtype), tl.where(is_valid, length, 0).to(tl.int32)
    return steps, length, batch.targets + start, is_valid


@triton.jit
def emission(log_probability: tl.tensor, DOUBLE: tl.constexpr) -> Any:
    scaled = widened(log_probability, DOUBLE) * LOG2_E
    return tl.where(scaled < LOG_ZERO, LOG_ZERO, scaled)


@triton.jit
def _load_chunk(columns: tl.tuple, stride: tl.tensor, start: tl.tensor, steps: tl.tensor, is_read: tl.tensor) -> Any:
    """For CHUNK steps, the log-probabilities of the blank and of the labels. To convert them would wait for them."""
    chunk = ()  # type: Any
    for step in tl.static_range(_CHUNK):
        offset, is_inside = (start + step) * stride, start + step < steps
        blank, labels = (
            tl.load(columns[0] + offset, is_inside, 0.0),
            tl.load(columns[1] + offset, is_read & is_inside, -INF),
        )
        chunk = chunk + ((blank, labels),)
    return chunk


@triton.jit
def _log_add(a: tl.tensor, b: tl.tensor, APPROXIMATE: tl.constexpr) -> Any:
    """log2(2^a + 2^b). NVIDIA's instruction is within 2^-22 between 1 and 2, and `tl.log2` is a long polynomial."""
    total = 1.0 + tl.exp2(-tl.abs(a - b))
    if APPROXIMATE:
        excess = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    else:
        excess = tl.log2(total)
    return tl.maximum(a, b) + excess
