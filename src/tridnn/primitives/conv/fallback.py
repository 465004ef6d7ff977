"""PyTorch's own convolution, for tensors that our kernels do not run on."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.primitives.conv.autograd import Gradients
from tridnn.primitives.conv.geometry import Geometry


def _even_part(geometry: Geometry) -> tuple[tuple[object, ...], list[int]]:
    """aten's arguments, which pad evenly, and the rest of the padding as `functional.pad` takes it."""
    even = [*map(min, geometry.pad_before, geometry.pad_after)]
    sides = zip(geometry.pad_before, geometry.pad_after, even, strict=True)
    rest = [side - shared for before, after, shared in reversed([*sides]) for side in (before, after)]
    settings = (geometry.stride, even, geometry.dilation, geometry.transposed, geometry.output_padding, geometry.groups)
    return settings, rest


def _padded(tensor: Tensor, amounts: Sequence[int], sign: int = 1) -> Tensor:
    return functional.pad(tensor, [sign * amount for amount in amounts]) if any(amounts) else tensor


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    settings, rest = _even_part(geometry)
    if geometry.transposed:
        return _padded(torch.ops.aten.convolution(x, w, bias, *settings), rest, -1)
    return torch.ops.aten.convolution(_padded(x, rest), w, bias, *settings)


def gradients(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, mask: Sequence[bool]) -> Gradients:
    settings, rest = _even_part(geometry)
    dy, x = (_padded(dy, rest), x) if geometry.transposed else (dy, _padded(x, rest))
    found = torch.ops.aten.convolution_backward(dy, x, w, dy.shape[1:2], *settings, mask)
    dx, dw, db = (gradient if wanted else None for gradient, wanted in zip(found, mask, strict=True))
    return dx if dx is None or geometry.transposed else _padded(dx, rest, -1), dw, db
