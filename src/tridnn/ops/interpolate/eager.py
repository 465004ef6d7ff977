"""Interpolation by PyTorch's operators: the fallback and the baseline of benchmarks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tridnn.ops.interpolate.sampling import Sampling


def aten_name(sampling: Sampling, rank: int) -> str:
    name = f"upsample_{sampling.mode.replace('-', '_')}{rank}d{'_aa' if sampling.antialias else ''}"
    return f"_{name}" if sampling.antialias or sampling.mode == "nearest-exact" else name


def forward(sampling: Sampling, x: Tensor, size: Sequence[int]) -> Tensor:
    """With no `size`, it follows from the scale factors, and a trace does not see it as a number."""
    operator = getattr(torch.ops.aten, aten_name(sampling, x.dim() - 2))
    if size:
        return operator.default(x, size, *_corners(sampling), *sampling.scale_factors)
    return operator.vec(x, None, *_corners(sampling), sampling.scale_factors)


def backward(sampling: Sampling, dy: Tensor, x_size: Sequence[int]) -> Tensor:
    operator = getattr(torch.ops.aten, f"{aten_name(sampling, dy.dim() - 2)}_backward")
    return operator.default(dy, dy.shape[2:], [*dy.shape[:2], *x_size], *_corners(sampling), *sampling.scale_factors)


def _corners(sampling: Sampling) -> tuple[bool, ...]:
    return () if sampling.is_nearest else (sampling.align_corners,)
