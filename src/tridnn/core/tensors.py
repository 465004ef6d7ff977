"""Tensors without their data."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError

ALIGNMENT = 16  # bytes: what vector loads and TMA ask of an address
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
EXACT_DTYPES = {"int32": torch.int32, "int64": torch.int64, "bool": torch.bool}  # of indices and masks
# Only a scaled convolution takes these. A real value is the stored one times a scale.
EIGHT_BIT_DTYPES = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
EIGHT_BIT_NAMES = {dtype: name for name, dtype in EIGHT_BIT_DTYPES.items()}
REAL_DTYPES, REAL_DTYPE_NAMES = DTYPES | EIGHT_BIT_DTYPES, DTYPE_NAMES | EIGHT_BIT_NAMES
MAX_ELEMENTS = 2**48  # as many as a GPU has addresses

_SPEC_DTYPES = REAL_DTYPES | EXACT_DTYPES
_SPEC_DTYPE_NAMES = {dtype: name for name, dtype in _SPEC_DTYPES.items()}
_SPEC_TEXT = re.compile(rf"(\d+(?:x\d+)*)(?::(last|\d+(?:,\d+)*))?(?::({'|'.join(_SPEC_DTYPES)}))?(:misaligned)?")


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def largest_value(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds as kernels store: to nearest even. 8 bits saturate, and in int8 a NaN becomes zero."""
    if dtype == torch.int8:
        values = values.nan_to_num(0.0).round().clamp(-128, 127)
    elif is_fp8(dtype):
        values = values.clamp(-largest_value(dtype), largest_value(dtype))
    return values.to(dtype)


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    """Strides with no gaps, as PyTorch gives them. Channels are dimension 1."""
    outermost_first = [0, *range(2, len(shape)), 1] if channels_last and len(shape) > 2 else range(len(shape))
    strides, step = [0] * len(shape), 1
    for dim in reversed(outermost_first):
        strides[dim] = step
        step *= max(shape[dim], 1) if isinstance(shape[dim], int) else torch.sym_max(shape[dim], 1)
    return tuple(strides)


@dataclass(frozen=True)
class TensorSpec:
    """All that a kernel may depend on, short of the address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides) or any(size < 0 for size in self.shape):
            raise InvalidArgumentError(f"shape {self.shape} with strides {self.strides} describes no tensor")
        # A solver's view of a tensor may list each element many times.
        if type(self) is TensorSpec and max(self.numel, self.span, *self.shape) > MAX_ELEMENTS:
            raise InvalidArgumentError(
                f"shape {self.shape} with strides {self.strides} is larger than any memory: past the limit of 2^48"
            )

    @staticmethod
    def of(tensor: Tensor) -> TensorSpec:
        address = 0 if compat.is_fake(tensor) else tensor.data_ptr()
        return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, address % ALIGNMENT == 0)

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> TensorSpec:
        return TensorSpec(tuple(shape), dense_strides(shape, channels_last), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements of storage from the lowest to the highest, gaps included."""
        if self.numel == 0:
            return 0
        return 1 + sum((size - 1) * abs(stride) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    @property
    def overlaps_itself(self) -> bool:
        """Whether some stride falls short of the dimensions inside it, so that two indices may share an element."""
        reach = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return self.numel > 0
            reach += (size - 1) * stride
        return False

    @property
    def channels_last(self) -> bool:
        """Whether channels lie closer together than any spatial neighbours."""
        spatial = [abs(stride) for size, stride in zip(self.shape[2:], self.strides[2:], strict=True) if size > 1]
        return len(self.shape) > 2 and all(abs(self.strides[1]) < stride for stride in spatial)

    def densified(self, shape: Sequence[int] | None = None) -> TensorSpec:
        """An aligned tensor with no gaps in the same memory format, optionally of another shape."""
        return TensorSpec.dense(self.shape if shape is None else shape, self.dtype, self.channels_last)

    def permute(self, *dims: int) -> Self:
        return replace(self, shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def unflatten(self, dim: int, outer: int) -> Self:
        """Splits a dimension in two, the first of which has `outer` entries."""
        inner, stride = self.shape[dim] // outer, self.strides[dim]
        shape = (*self.shape[:dim], outer, inner, *self.shape[dim + 1 :])
        return replace(self, shape=shape, strides=(*self.strides[:dim], inner * stride, *self.strides[dim:]))

    def unsqueeze(self, dim: int, count: int = 1) -> Self:
        shape = self.shape[:dim] + (1,) * count + self.shape[dim:]
        return replace(self, shape=shape, strides=self.strides[:dim] + (0,) * count + self.strides[dim:])

    def empty(self, device: torch.device | str) -> Tensor:
        """A new tensor of this shape and these strides. It is aligned, whatever this spec says."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def mismatch(self, tensor: Tensor) -> str | None:
        """Why a kernel built for this spec cannot take `tensor`, or None."""
        if tuple(tensor.shape) != self.shape:
            return f"has shape {tuple(tensor.shape)}, not {self.shape}"
        if tensor.dtype != self.dtype:
            return f"has dtype {tensor.dtype}, not {self.dtype}"
        if self.numel == 0:
            return None
        if any(size > 1 and a != b for size, a, b in zip(self.shape, tensor.stride(), self.strides, strict=True)):
            return f"has strides {tensor.stride()}, not {self.strides}"
        if self.aligned and tensor.data_ptr() % ALIGNMENT:
            return f"is not aligned to {ALIGNMENT} bytes"
        return None

    def text(self, usual_dtype: torch.dtype) -> str:
        """`SHAPE[:last|:STRIDES][:DTYPE][:misaligned]`, such as `8x64x56x56:last`."""
        parts = ["x".join(map(str, self.shape))]
        if self.strides != dense_strides(self.shape):
            is_last = self.strides == dense_strides(self.shape, channels_last=True)
            parts.append("last" if is_last else ",".join(map(str, self.strides)))
        if self.dtype != usual_dtype:
            parts.append(_SPEC_DTYPE_NAMES[self.dtype])
        return ":".join(parts if self.aligned else [*parts, "misaligned"])

    @staticmethod
    def parse(text: str, usual_dtype: torch.dtype) -> TensorSpec:
        if re.search(r"\d{20}", text):
            raise InvalidArgumentError(f"{text[:40]!r} is no tensor: a size or a stride has too many digits")
        match = _SPEC_TEXT.fullmatch(text)
        if not match:
            raise InvalidArgumentError(f"{text!r} is no tensor: expected the likes of 8x64x56x56 or 8x64x56x56:last")
        sizes, layout, dtype, misaligned = match.groups()
        shape = tuple(map(int, sizes.split("x")))
        named = layout in (None, "last")
        strides = dense_strides(shape, layout == "last") if named else tuple(map(int, layout.split(",")))
        return TensorSpec(shape, strides, _SPEC_DTYPES.get(dtype, usual_dtype), not misaligned)
