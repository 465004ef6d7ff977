"""Pooling by PyTorch's operators: the fallback, the reference and the baseline of benchmarks."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.ops.pool.window import Window


def forward(window: Window, x: Tensor) -> tuple[Tensor, ...]:
    """The output, and a maximum's indices."""
    rank, placing = len(window.size), (window.size, window.stride, window.padding)
    if window.adaptive:
        return getattr(functional, f"adaptive_max_pool{rank}d")(x, window.size, True)
    if window.mode == "max":
        return getattr(functional, f"max_pool{rank}d")(x, *placing, window.dilation, window.ceil_mode, True)
    if window.mode == "adaptive":
        return (getattr(functional, f"adaptive_avg_pool{rank}d")(x, window.size),)
    if rank == 1:  # PyTorch's has no divisor
        return (forward(_with_rows(window), x.unsqueeze(-2))[0].squeeze(-2),)
    counting = (window.ceil_mode, window.count_include_pad, window.divisor)
    return (getattr(functional, f"avg_pool{rank}d")(x, *placing, *counting),)


def backward(window: Window, x: Tensor, dy: Tensor, *indices: Tensor) -> Tensor:
    """dx. Of `x`, only the shape and the layout count."""
    if len(window.size) == 1:
        return backward(_with_rows(window), *(each.unsqueeze(-2) for each in (x, dy, *indices))).squeeze(-2)
    aten, rank, placing = torch.ops.aten, len(window.size), (window.size, window.stride, window.padding)
    if window.adaptive:
        return getattr(aten, f"adaptive_max_pool{rank}d_backward")(dy, x, *indices)
    if window.mode == "max":
        settings = (*placing, window.dilation, window.ceil_mode, *indices)
        return getattr(aten, f"max_pool{rank}d_with_indices_backward")(dy, x, *settings)
    if window.mode == "adaptive":
        return getattr(aten, f"_adaptive_avg_pool{rank}d_backward")(dy, x)
    counting = (window.ceil_mode, window.count_include_pad, window.divisor)
    return getattr(aten, f"avg_pool{rank}d_backward")(dy, x, *placing, *counting)


def _with_rows(window: Window) -> Window:
    """A 1-D window as a 2-D one."""
    size, stride, dilation = ((1, *each) for each in (window.size, window.stride, window.dilation))
    return window._replace(size=size, stride=stride, padding=(0, *window.padding), dilation=dilation)
