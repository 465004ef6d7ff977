"""Division by a run-time size in three instructions, where the hardware's takes some twenty."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.schedule import Constant, Integer
from tridnn.kernels.indexing import INT32_INDEX_LIMIT


class Divisor(NamedTuple):
    value: Any
    multiplier: Any = Constant(0)
    shift: Any = Constant(0)
    MAGIC: Any = False  # or else the division is left to the compiler


def divisor(value: int, int64_index: bool) -> Divisor:
    """Precomputes the magic numbers of Granlund and Montgomery's method, exact for dividends from 0 to 2^31."""
    if int64_index:
        return Divisor(Integer(value, int64_index=True))
    shift = (value - 1).bit_length()
    multiplier = 2**32 * (2**shift - value) // value + 1
    return Divisor(value, multiplier - 2**32 * (multiplier >= 2**31), shift, MAGIC=True)


def divisors(sizes: Iterable[int | Constant], count: int) -> tuple[Divisor, ...]:
    """The sizes of a grid of `count` places, for `coordinates`."""
    int64_index = count > INT32_INDEX_LIMIT
    return tuple(Divisor(size) if isinstance(size, Constant) else divisor(size, int64_index) for size in sizes)


@triton.jit
def quotient(dividend: tl.tensor, by: Divisor) -> Any:
    if not by.MAGIC:
        return dividend // by.value
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        bits = dividend.to(tl.uint32)
        return ((tl.umulhi(bits, by.multiplier.to(tl.uint32)) + bits) >> by.shift.to(tl.uint32)).to(tl.int32)


@triton.jit
def coordinates(flat: tl.tensor, sizes: tl.tuple) -> Any:
    """As `unravel`, in a grid whose first size is left out, and whose others are Divisors."""
    index = ()  # type: Any
    for dim in tl.static_range(len(sizes) - 1, -1, -1):
        outer = quotient(flat, sizes[dim])
        index, flat = (flat - outer * sizes[dim].value,) + index, outer
    return (flat,) + index
