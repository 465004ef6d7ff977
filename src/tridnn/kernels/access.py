"""Loads that widen to the precision of the arithmetic, and stores that round to the tensor's."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tridnn.kernels.indexing import Strided


@triton.jit
def widened(value: tl.tensor, DOUBLE: tl.constexpr) -> Any:
    return value.to(tl.float64 if DOUBLE else tl.float32)


@triton.jit
def pointers(tensor: Strided, index: tl.tuple) -> Any:
    """As `address`, but an axis at a time: neighbours along the last then differ by a constant in one register."""
    found = tensor.base
    for dim in tl.static_range(len(index)):
        found = found + index[dim] * tensor.strides[dim]
    return found


@triton.jit
def read(tensor: Strided, index: tl.tuple, mask: tl.tensor, DOUBLE: tl.constexpr, OTHER: tl.constexpr = 0.0) -> Any:
    return widened(tl.load(pointers(tensor, index), mask, OTHER), DOUBLE)


@triton.jit
def write(tensor: Strided, index: tl.tuple, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers(tensor, index), value.to(tensor.base.dtype.element_ty), mask)


@triton.jit
def square_root(value: tl.tensor) -> Any:
    """Rounded to nearest, which Triton's own fp32 root is not."""
    return tl.sqrt(value) if value.dtype == tl.float64 else tl.sqrt_rn(value)


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> Any:
    """Rounded to nearest, which Triton's own fp32 quotient is not."""
    if dividend.dtype == tl.float64:
        return dividend / divisor.to(tl.float64)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        return tl.div_rn(dividend, tl.broadcast_to(divisor.to(tl.float32), dividend.shape))
