"""The NLL loss from PyTorch's plain operators: the reference, and the source of higher derivatives."""

import torch
from torch import Tensor


def weights(target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """Of each pixel. An ignored one has none."""
    counts = target != ignore_index
    return counts.to(dtype) if weight is None else weight[target * counts].where(counts, 0).to(dtype)


def gradient(dy: Tensor, target: Tensor, weight: Tensor | None, classes: int, ignore_index: int) -> Tensor:
    """dx, from the gradient of each pixel's loss."""
    each_class = torch.arange(classes, device=target.device).view(-1, *[1] * (target.dim() - 1))
    is_target = (target.unsqueeze(1) == each_class) & (each_class != ignore_index)
    return (-dy * weights(target, weight, ignore_index, dy.dtype)).unsqueeze(1).where(is_target, 0)
