"""The shapes and strides that PyTorch gives a convolution's results. Inductor asserts them, and DDP relies on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import DTYPE_NAMES
from tridnn.ops.conv.geometry import Geometry


def result_layouts(x: Tensor, w: Tensor, geometry: Geometry) -> dict[str, tuple[Sequence[int], torch.dtype, bool]]:
    """The shape and dtype of y, dx, dw and db, and whether each is channels-last."""
    check_same_dtype({"input": x.dtype, "weight": w.dtype})
    y_shape, is_empty = geometry.output_shape(x.shape, w.shape), x.numel() == 0
    last = not is_empty and x.dtype in DTYPE_NAMES and _gives_channels_last(x, w, geometry)
    return {
        "y": (y_shape, x.dtype, last),
        "dx": (x.shape, x.dtype, last),
        "dw": (w.shape, x.dtype, compat.suggests_channels_last(w) if is_empty else last),
        "db": (y_shape[1:2], x.dtype, False),
    }


def scaled_result_layout(
    x: Tensor, w: Tensor, geometry: Geometry, dtype: torch.dtype
) -> tuple[Sequence[int], torch.dtype, bool]:
    """PyTorch has no rule for 8 bits. The result is channels-last if an operand is, also in one dimension."""
    shape = geometry.output_shape(x.shape, w.shape)
    if x.dim() == 3:
        return shape, dtype, not x.is_contiguous() and x.stride(1) == 1
    return shape, dtype, compat.suggests_channels_last(x) or compat.suggests_channels_last(w)


def check_same_dtype(dtypes: Mapping[str, torch.dtype]) -> None:
    if len(set(dtypes.values())) > 1:
        listed = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise InvalidArgumentError(f"the operands must have one dtype: {listed}")


def _gives_channels_last(x: Tensor, w: Tensor, geometry: Geometry) -> bool:
    """The rule differs by device, dtype, size and backend switches, so PyTorch's own is asked."""
    stride, dilation, extra = geometry.stride, geometry.dilation, geometry.output_padding
    padding: Sequence[int] = [*map(min if geometry.transposed else max, geometry.pad_before, geometry.pad_after)]
    if x.dim() == 3:  # PyTorch makes such an input contiguous, and the convolution 2-D
        x, w = (x if x.is_contiguous() else x.as_strided(x.shape, (0, 0, 0))).unsqueeze(2), w.unsqueeze(2)
        stride, padding, dilation, extra = (1, *stride), (0, *padding), (1, *dilation), (0, *extra)
    if x.is_meta:  # with no device to ask about, the rule of PyTorch on a GPU
        return x.dtype != torch.float64 and (compat.suggests_channels_last(x) or compat.suggests_channels_last(w))
    return compat.conv_gives_channels_last(x, w, stride, padding, dilation, geometry.transposed, extra, geometry.groups)
