"""MMAs and sums whose precision and order are fixed."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tridnn.kernels.precision import round_to_tf32

# Matrix units round towards zero as they accumulate, so a sum shrinks by about 1e-4 over this many terms.
# A longer one is cut into runs, which are added with ordinary rounding.
LONGEST_RUN = 2**16
LONGEST_INT32_SUM = 2**17 - 1  # of products of int8, each of which is at most 2^14


@triton.constexpr_function
def accumulator_type(dtype: Any) -> Any:
    return tl.float64 if dtype == tl.float64 else tl.int32 if dtype.is_int() else tl.float32


@triton.jit
def mma(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr) -> Any:
    """Computes `acc + a @ b` with one MMA. TF32 operands must be rounded already, since it truncates them."""
    if a.dtype.is_fp8():
        # An fp8 MMA keeps about 14 bits of its sum, so each starts at zero. Triton would fold a plain add back in.
        acc = tl.fma(tl.dot(a, b), 1.0, acc)
    elif acc.dtype == tl.int64:
        acc += tl.dot(a, b, out_dtype=tl.int32)
    else:
        acc = tl.dot(a, b, acc, input_precision="tf32" if TF32 else "ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def round_and_mma(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr) -> Any:
    """Computes `acc + a @ b`, with TF32 operands rounded to nearest first."""
    if TF32:
        a, b = round_to_tf32(a), round_to_tf32(b)
    return mma(a, b, acc, TF32)


@triton.jit
def sum_rows(tile: tl.tensor) -> Any:
    """Sums a 2-D tile over its rows, half onto half.

    `tl.sum` adds in an order that follows the tile's layout, and so the alignment of the pointers that it came from.
    """
    if tile.shape[0] == 1:
        return tl.sum(tile, 0)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        return sum_rows(tl.sum(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), 0))
