"""The NLL loss with torch.nn.functional's signature, and aten's overrides for images and volumes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import is_ours
from tridnn.bindings.entries import overrides, public, widens_under_autocast
from tridnn.bindings.yielding import leave_to_pytorch_unless_promised
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer
from tridnn.ops.nll.op import BACKWARD, FORWARD, BackwardInputs, Inputs, Nll
from tridnn.ops.nll.problem import REDUCTIONS


@public(functional.nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each pixel's target, times the weight of that class.

    A target that is neither a class nor `ignore_index` makes its loss and its gradient a NaN.
    """
    if size_average is not None or reduce is not None:  # PyTorch's older spelling
        reduction = "none" if reduce == 0 else "sum" if size_average == 0 else "mean"
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise InvalidArgumentError("weight requires a gradient, which nll_loss does not have")
    if input.dim() == 1:
        return nll_loss(input[None], target.reshape(-1), weight, None, ignore_index, None, reduction).reshape(())
    dtype = torch.float32 if widens_under_autocast(input) else input.dtype
    # A mean saves the total weight in the input's dtype, and float16 cannot count the pixels of one image.
    x = input.float() if dtype != input.dtype or (dtype, reduction) == (torch.float16, "mean") else input
    if weight is not None and (x.dtype != input.dtype or widens_under_autocast(weight)):
        weight = weight.float()
    target = target.long() if target.dtype == torch.uint8 else target
    return FORWARD(Inputs(x, target, weight), Nll(reduction, as_integer("ignore_index", ignore_index)))[0].to(dtype)


@overrides("nll_loss2d_forward")
def _aten_forward(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> object:
    if not is_ours(x):
        return NotImplemented
    leave_to_pytorch_unless_promised()
    return tuple(FORWARD.run(Inputs(x, target, weight), Nll(REDUCTIONS[reduction], ignore_index)))


@overrides("nll_loss2d_backward")
def _aten_backward(
    dy: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> object:
    if not is_ours(x):
        return NotImplemented
    leave_to_pytorch_unless_promised()
    nll = Nll(REDUCTIONS[reduction], ignore_index)
    if (x.dtype, nll.reduction) != (torch.float16, "mean"):
        return BACKWARD.run(BackwardInputs(dy, x, target, weight, total), nll)[0]
    wide = Inputs(x.float(), target, None if weight is None else weight.float())  # `total` may have overflowed
    return BACKWARD.run(BackwardInputs(dy.float(), *wide, FORWARD.run(wide, nll)[1]), nll)[0].half()
