"""Rounding to 8 bits, and to TF32, which matrix units do not do: they ignore the low 13 bits of an fp32 operand."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

_SIGN_AND_EXPONENT = tl.constexpr(-(2**23))
_TF32_BITS = tl.constexpr(-(2**13))
_HALF_ULP = tl.constexpr(2.0**-11)
_INTEGER_SHIFT = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits of an fp32
_INTEGER_SHIFT_BITS = tl.constexpr(0x4B400000)


@triton.jit
def widen(values: tl.tensor) -> Any:
    """Converts to fp32. The instruction that does it for int8 runs at an eighth of the rate of these two."""
    if values.dtype == tl.int8:
        values = (values.to(tl.int32) + _INTEGER_SHIFT_BITS).to(tl.float32, bitcast=True) - _INTEGER_SHIFT
    return values.to(tl.float32)


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """Rounds to nearest even. 8 bits saturate, and in int8 a NaN becomes zero."""
    if tl.int8 == DTYPE:
        values = tl.minimum(tl.maximum(tl.where(values == values, values, 0.0), -128.0), 127.0)
        values = (values + _INTEGER_SHIFT).to(tl.int32, bitcast=True)
    elif DTYPE.is_fp8():
        LARGEST: tl.constexpr = 448.0 if tl.float8e4nv == DTYPE else 57344.0
        values = tl.minimum(tl.maximum(values, -LARGEST, tl.PropagateNan.ALL), LARGEST, tl.PropagateNan.ALL)
    return values.to(DTYPE)


@triton.jit
def round_to_tf32(value: tl.tensor) -> Any:
    """Rounds fp32 to the nearest TF32 value, ties away from zero as `cvt.rna` does. It works in Gluon kernels too.

    The half ulp is added in floating point, because an integer addition would carry a NaN over into a zero.
    """
    binade = (value.to(tl.int32, bitcast=True) & _SIGN_AND_EXPONENT).to(tl.float32, bitcast=True)
    nudged = tl.fma(binade, _HALF_ULP, value)
    return (nudged.to(tl.int32, bitcast=True) & _TF32_BITS).to(tl.float32, bitcast=True)
