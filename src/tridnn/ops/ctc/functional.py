"""The CTC loss with torch.nn.functional's signature, and aten's overrides."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import is_ours
from tridnn.bindings.entries import AUTOGRAD_KEYS, BACKEND_KEYS, overrides, public
from tridnn.bindings.yielding import leave_to_pytorch_unless_promised
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer
from tridnn.ops.ctc.op import CTC, Ctc, Inputs
from tridnn.ops.ctc.packing import Lengths, packed

_REDUCTIONS = ("none", "mean", "sum")  # in the order of aten's numbers


@public(functional.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of each target, over all its alignments. For 16-bit input the loss is float32.

    As in PyTorch, the gradient is right for the input of the log-softmax that made `log_probs`.
    A label that is no class makes its sample's loss a NaN.
    """
    if reduction not in _REDUCTIONS:
        raise InvalidArgumentError(f"reduction must be none, mean or sum, not {reduction!r}")
    if log_probs.dim() not in (2, 3) or not log_probs.numel():
        shape = tuple(log_probs.shape)
        raise InvalidArgumentError(f"log_probs must be steps x [samples x] classes and not empty, not {shape}")
    x = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    targets, lengths = packed(x, targets, input_lengths, target_lengths)
    # torch.jit.trace checks that it records the same graph with gradients and without.
    gives_gradient = x.requires_grad and torch.is_grad_enabled() and not torch.jit.is_tracing()
    loss = CTC(Inputs(x, targets, lengths), Ctc(as_integer("blank", blank), bool(zero_infinity), gives_gradient))[0]
    if reduction == "none":
        return loss if log_probs.dim() == 3 else loss.squeeze(0)
    return loss.sum() if reduction == "sum" else (loss / lengths[1].clamp_min(1)).mean()


@overrides("ctc_loss.IntList", "ctc_loss.Tensor", keys=(*AUTOGRAD_KEYS, *BACKEND_KEYS))
def _aten(
    x: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> object:
    """It stands above autograd, where PyTorch chooses between cuDNN's loss and its own."""
    if not is_ours(x):
        return NotImplemented
    leave_to_pytorch_unless_promised()
    return ctc_loss(x, targets, input_lengths, target_lengths, blank, _REDUCTIONS[reduction], zero_infinity)
