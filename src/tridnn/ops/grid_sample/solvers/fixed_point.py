"""A scatter that repeats its bits: terms are added as 64-bit integers, whose sum is the same in any order.

Each sample has its own unit, from the greatest finite magnitude in its dy and the number of terms that can meet.
A term keeps 58 - log2(points) bits below that magnitude, and in fp64 as many again in a second word.
The lowest two bits of a sum take no part in it. They record a term of +inf and one of -inf, and a NaN sets both.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import pointers, read, write
from tridnn.kernels.indexing import Strided, unravel
from tridnn.kernels.pdl import pdl_wait

_INF = tl.constexpr(math.inf)


class FixedPoint(NamedTuple):
    sums: Any  # shaped as x
    low_words: Any  # how far each second word lies from its sum
    ranges: Any  # for each sample: the greatest biased exponent, and whether a term may not be finite
    one: Any  # the integer that stands for 1, as a float
    DOUBLE: Any


def fixed_one(points: int) -> float:
    """Of 63 bits, two are flags. Scaled terms are below 4, and one point's weights add up to less than 2."""
    return 2.0 ** (58 - (points - 1).bit_length())


@triton.jit
def find_ranges(
    dy: Strided,
    shape: tl.tuple,
    count: tl.tensor,
    ranges: tl.tensor,
    first_program: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program owns BLOCK of the `count` elements of one sample, which has this shape."""
    DOUBLE: tl.constexpr = dy.base.dtype.element_ty == tl.float64
    program, blocks = first_program + tl.program_id(0), tl.cdiv(count, BLOCK)
    sample, place = program // blocks, (program % blocks).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    magnitude = tl.abs(read(dy, (sample,) + unravel(place, shape), place < count, DOUBLE))
    peak = tl.max(tl.where(magnitude < _INF, magnitude, 0.0), 0)
    exponent = peak.to(tl.int64 if DOUBLE else tl.int32, bitcast=True) >> (52 if DOUBLE else 23)
    tl.atomic_max(ranges + 2 * sample, exponent.to(tl.int64), sem="relaxed")
    mark_non_finite(ranges, sample, magnitude)


@triton.jit
def mark_non_finite(ranges: tl.tensor, sample: tl.tensor, values: tl.tensor) -> None:
    tl.store(ranges + 2 * sample + 1, 1, tl.max(tl.where(tl.abs(values) < _INF, 0, 1)) != 0)


@triton.jit
def has_non_finite(ranges: tl.tensor, sample: tl.tensor) -> Any:
    return tl.load(ranges + 2 * sample + 1) != 0


@triton.jit
def sample_scale(fixed: FixedPoint, sample: tl.tensor, INVERSE: tl.constexpr) -> Any:
    """The power of two that a sample's dy is less than four times, or its inverse. Both are normal numbers."""
    DOUBLE: tl.constexpr = fixed.DOUBLE
    BIAS: tl.constexpr = 1023 if DOUBLE else 127
    exponent = tl.minimum(tl.maximum(tl.load(fixed.ranges + 2 * sample), 1), 2 * BIAS - 1)
    if INVERSE:
        exponent = 2 * BIAS - exponent
    if DOUBLE:
        scale = (exponent << 52).to(tl.float64, bitcast=True)
    else:
        scale = (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def finite_part(values: tl.tensor) -> Any:
    return tl.where(tl.abs(values) < _INF, values, 0.0)


@triton.jit
def add_finite(fixed: FixedPoint, index: tl.tuple, term: tl.tensor, mask: tl.tensor) -> None:
    """Adds a term that is in its sample's units already."""
    sums, whole = pointers(fixed.sums, index), term.to(tl.int64)
    tl.atomic_add(sums, whole << 2, mask, sem="relaxed")
    if fixed.DOUBLE:
        tl.atomic_add(sums + fixed.low_words, ((term - whole) * fixed.one).to(tl.int64), mask, sem="relaxed")


@triton.jit
def add_non_finite(fixed: FixedPoint, index: tl.tuple, term: tl.tensor, mask: tl.tensor) -> None:
    flags = tl.where(term < _INF, 0, 1) + tl.where(term > -_INF, 0, 2)
    tl.atomic_or(pointers(fixed.sums, index), flags.to(tl.int64), mask & (flags != 0), sem="relaxed")


@triton.jit
def to_floating_point(
    fixed: FixedPoint,
    dx: Strided,
    rows: tl.tensor,
    columns: tl.tensor,
    first_program: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Rounds the sums to dx, with each sample as a matrix. A program owns one tile."""
    tiles = (0, tl.cdiv(rows, BLOCK_M), tl.cdiv(columns, BLOCK_N))
    sample, tile_m, tile_n = unravel(first_program + tl.program_id(0), tiles)
    row = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    index, mask = (sample, row, column), (row < rows) & (column < columns)
    pdl_wait(PDL)
    scale, words = sample_scale(fixed, sample, False), tl.load(pointers(fixed.sums, index), mask)
    values, unit = (words >> 2).to(scale.dtype), (1.0 / fixed.one.to(tl.float64)).to(scale.dtype)
    if fixed.DOUBLE:
        values += tl.load(pointers(fixed.sums, index) + fixed.low_words, mask).to(tl.float64) * unit
    values = values * unit * scale + tl.where(words & 1 != 0, _INF, 0.0) - tl.where(words & 2 != 0, _INF, 0.0)
    write(dx, index, values, mask)
