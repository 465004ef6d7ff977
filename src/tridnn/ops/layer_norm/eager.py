"""Layer norm by PyTorch's operators: the fallback, and the source of higher derivatives."""

from __future__ import annotations

import torch
from torch import Tensor

from tridnn.core.tensors import accumulator_dtype


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, rms: bool, dims: int, eps: float) -> Tensor:
    """PyTorch takes few mixtures of dtypes, so a mixture is widened."""
    if any(each is not None and each.dtype != x.dtype for each in (weight, bias)) and x.is_floating_point():
        dtype = accumulator_dtype(x.dtype)
        x, weight, bias = (
            x.to(dtype),
            weight if weight is None else weight.to(dtype),
            bias if bias is None else bias.to(dtype),
        )
    shape = x.shape[-dims:]
    return torch.rms_norm(x, shape, weight, eps) if rms else torch.layer_norm(x, shape, weight, bias, eps)


def statistics_of(x: Tensor, rms: bool, dims: int, eps: float) -> list[Tensor]:
    """rstd, after the mean if there is one."""
    rows = x.flatten(-dims).to(accumulator_dtype(x.dtype))
    if rms:
        return [(rows.square().mean(-1) + eps).rsqrt()]
    return [rows.mean(-1), (rows.var(-1, correction=0) + eps).rsqrt()]
