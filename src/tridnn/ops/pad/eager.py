"""Padding by PyTorch's operators: the fallback and the baseline of benchmarks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def aten_name(mode: str, rank: int) -> str:
    return f"{'reflection' if mode == 'reflect' else 'replication'}_pad{rank}d"


def forward(mode: str, padding: Sequence[int], x: Tensor) -> Tensor:
    return getattr(torch.ops.aten, aten_name(mode, len(padding) // 2))(x, padding)


def backward(mode: str, padding: Sequence[int], dy: Tensor, x: Tensor) -> Tensor:
    """dx. Of `x`, only the shape and the layout count."""
    return getattr(torch.ops.aten, f"{aten_name(mode, len(padding) // 2)}_backward")(dy, x, padding)
