"""The CTC loss by PyTorch's operators, on our operands: the fallback and the reference."""

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.core import compat
from tridnn.core.tensors import accumulator_dtype


def losses(x: Tensor, targets: Tensor, lengths: Tensor, blank: int, zero_infinity: bool) -> Tensor:
    wide = x.to(accumulator_dtype(x.dtype))
    return functional.ctc_loss(wide, _padded(targets, lengths), lengths[0], lengths[1], blank, "none", zero_infinity)


def gradient(x: Tensor, targets: Tensor, lengths: Tensor, blank: int, zero_infinity: bool) -> Tensor:
    """Of the sum of the losses."""
    arguments = (x.to(accumulator_dtype(x.dtype)), _padded(targets, lengths), *lengths[:2].tolist())
    loss, alpha = compat.ctc_loss(*arguments, blank, zero_infinity)
    dx = compat.ctc_loss_backward(torch.ones_like(loss), *arguments, loss, alpha, blank, zero_infinity)
    return dx.to(x.dtype)


def _padded(targets: Tensor, lengths: Tensor) -> Tensor:
    places = lengths[2, :, None] + torch.arange(targets.shape[1], device=targets.device)
    return targets.flatten()[places.clamp_max(targets.numel() - 1)]
