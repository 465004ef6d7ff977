"""Strided tensors inside a kernel, and the index arithmetic that reaches their elements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.schedule import Constant, Integer, View
from tridnn.core.tensors import ALIGNMENT, TensorSpec

# The limit is short of 2^31, so that a tile that overhangs the end still has indices that fit.
INT32_INDEX_LIMIT = 2**31 - 2**20


def needs_int64_index(specs: Iterable[TensorSpec], *other_bounds: int) -> bool:
    return max([*other_bounds, *(max(spec.span, spec.numel) for spec in specs)]) > INT32_INDEX_LIMIT


def hinted(value: int, vector: int, int64_index: bool = False) -> Integer:
    """Makes a run-time size or stride, of which the compiler learns only whether `vector` divides it."""
    return Integer(value, vector if value % vector == 0 else 1, int64_index)


def vector_length(spec: TensorSpec) -> int:
    """The elements in a 16-byte access."""
    return ALIGNMENT // spec.dtype.itemsize


class Strided(NamedTuple):
    base: Any
    strides: Any


def strided(view: View, int64_index: bool = False, vector: int | None = None) -> Strided:
    """`view` as a kernel argument, for accesses of `vector` elements. With `int64_index`, offsets have 64 bits."""
    vector = vector or vector_length(view)
    strides = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    return Strided(
        view, tuple(Constant(1) if stride == 1 else hinted(stride, vector, int64_index) for stride in strides)
    )


@triton.jit
def address(tensor: Strided, index: tl.tuple) -> Any:
    """The pointers to `tensor[index]`. The entries of `index` broadcast against each other."""
    offset = index[0] * tensor.strides[0]
    for dim in tl.static_range(1, len(index)):
        offset = offset + index[dim] * tensor.strides[dim]
    return tensor.base + offset


@triton.jit
def unravel(flat: tl.tensor, sizes: tl.tuple) -> Any:
    """The coordinates of `flat` in a row-major grid. Past its end, the first coordinate is past its size."""
    index = ()  # type: Any
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        index = (flat % sizes[dim],) + index
        flat = flat // sizes[dim]
    return (flat,) + index


@triton.jit
def successor(index: tl.tuple, sizes: tl.tuple) -> Any:
    """The next coordinates in a row-major grid, with none of `unravel`'s divisions."""
    carry, following = 1, ()  # type: Any, Any
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        wraps = index[dim] + carry == sizes[dim]
        following = (tl.where(wraps, 0, index[dim] + carry),) + following
        carry = wraps.to(tl.int32)
    return (index[0] + carry,) + following


@triton.jit
def is_below(index: tl.tensor, size: tl.tensor, EVEN: tl.constexpr) -> Any:
    """The mask `index < size`, which costs nothing if whole tiles are known to cover that size."""
    return tl.full(index.shape, True, tl.int1) if EVEN else index < size


@triton.jit
def cdiv(dividend: tl.tensor, divisor: tl.tensor) -> Any:
    return (dividend + (divisor - 1)) // divisor
