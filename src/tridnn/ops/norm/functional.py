"""Normalisation with torch.nn.functional's signatures, and aten's overrides.

Each function has two further keywords: `residual` is added to the result, and then `activation` is applied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.autograd import is_differentiated
from tridnn.bindings.dispatcher import are_plain
from tridnn.bindings.entries import AUTOGRAD_KEYS, BACKEND_KEYS, overrides, public, widens_under_autocast
from tridnn.bindings.op import Optionals, Tensors
from tridnn.core.epilogue import Activation
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer, as_real
from tridnn.core.options import current_options
from tridnn.core.tensors import DTYPE_NAMES
from tridnn.ops.norm.op import BACKWARD, FORWARD, BackwardInputs, Inputs, Norm, may_mask
from tridnn.runtime.devices import runs_kernels

_WORTH_A_NODE = 2**21  # elements: under this, PyTorch's copies cost less than an autograd node in Python


@public(functional.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Normalises each channel over the batch, and updates the running statistics; or in inference, uses them."""
    t = Inputs(input, weight, bias, residual, running_mean, running_var)
    statistics, momentum = ("batch", momentum) if training else ("running", 0.1)
    return FORWARD(t, _checked(t, statistics, activation, eps, momentum))[0]


@public(functional.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Normalises each group of a sample's channels. Under autocast the result is fp32, as PyTorch's is."""
    t = Inputs(input, weight, bias, residual)
    return FORWARD(t, _checked(t, "group", activation, eps, 0.1, as_integer("num_groups", num_groups)))[0]


@public(functional.instance_norm)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Normalises each channel of each sample. Running statistics follow the average over the samples."""
    t = Inputs(input, weight, bias, residual, running_mean, running_var)
    norm = _checked(t, "instance" if use_input_stats else "running_instance", activation, eps, momentum)
    running = [each.detach() for each in t[4:] if each is not None]
    if not use_input_stats or not running:
        return FORWARD(t, norm)[0]
    if len(running) == 1 or any(each.shape != input.shape[1:2] for each in running):
        raise InvalidArgumentError(f"running_mean and running_var come together, each with shape ({input.shape[1]},)")
    if input.numel() == 0:
        return FORWARD(Inputs(*t[:4]), norm)[0]
    of_each_sample = [each.repeat(input.shape[0]) for each in running]
    y = FORWARD(Inputs(*t[:4], *of_each_sample), norm)[0]
    for whole, repeated in zip(running, of_each_sample, strict=True):
        whole.copy_(repeated.view(input.shape[0], -1).mean(0))
    return y


def _checked(t: Inputs, statistics: str, activation: str | None, eps: float, momentum: float, groups: int = 1) -> Norm:
    x, least_rank = t.x, 3 if statistics == "instance" else 2
    eps, momentum = as_real("eps", eps), as_real("momentum", momentum)
    if x.dim() < least_rank and x.numel():
        raise InvalidArgumentError(f"the input needs at least {least_rank} dimensions, and has shape {tuple(x.shape)}")
    if not -math.inf < eps < math.inf or (eps < 0 and statistics in ("batch", "running")):  # as PyTorch has it
        raise InvalidArgumentError(f"eps must be finite, and in a batch norm at least 0, not {eps}")
    if not -math.inf < momentum < math.inf:
        raise InvalidArgumentError(f"momentum must be finite, not {momentum}")
    if statistics in ("batch", "instance") and not torch.jit.is_tracing():
        if 0 < x.numel() == x.shape[1] * (x.shape[0] if statistics == "instance" else 1):
            raise InvalidArgumentError(f"{statistics} statistics need more than one value, and got {tuple(x.shape)}")
    elif "running" in statistics and torch.is_grad_enabled() and any(s is not None and s.requires_grad for s in t[4:]):
        raise InvalidArgumentError("running_mean and running_var have no gradients, and must not require them")
    widens = statistics == "group" and widens_under_autocast(x)
    function = Activation.of(activation)
    masked = t.residual is not None and wants_mask(x, function, t)
    return Norm(statistics, groups, function, fp32_output=widens, masked=masked, eps=eps, momentum=momentum)


def wants_mask(like: Tensor, activation: Activation, operands: Optionals) -> bool:
    """Whether a norm with a residual should save a mask. Its bits run along the channels, so those must come last."""
    is_last = like.dim() > 2 and like.stride(1) == 1 and not torch.jit.is_tracing()
    return is_last and may_mask(activation, like.shape[1]) and is_differentiated(operands)


def _check_dtypes(x: Tensor, *parameters: Tensor | None) -> None:
    """We take any mixture, and PyTorch does not."""
    for each in parameters:
        if each is not None and each.dtype != x.dtype and (each.dtype, x.itemsize) != (torch.float32, 2):
            raise InvalidArgumentError(f"a parameter is {each.dtype}, and the input {x.dtype}")


@overrides("native_batch_norm")
def _aten_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any, kernel: str = "native"
) -> Tensors:
    mean, variance, training, momentum, eps = rest
    _check_dtypes(x, weight, bias, mean, variance)
    norm = Norm("batch" if training else "running", kernel=kernel, eps=eps, momentum=momentum)
    found = FORWARD.run(Inputs(x, weight, bias, None, mean, variance), norm)
    return tuple(found) if training else (found[0], mean.new_empty(0), mean.new_empty(0))


@overrides("miopen_batch_norm")
def _miopen_batch_norm(*arguments: Any) -> Tensors:
    return _aten_batch_norm(*arguments, kernel="vendor")


@overrides("cudnn_batch_norm")
def _cudnn_batch_norm(x: Tensor, *rest: Any) -> Tensors:
    return *_miopen_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


@overrides("native_batch_norm_backward")
def _aten_batch_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, *rest: Any, kernel: str = "native"
) -> Optionals:
    running_mean, running_var, mean, invstd, training, eps, wanted = rest
    statistics = (None, None, dy, mean, invstd) if training else (running_mean, running_var, dy, None, None)
    norm = Norm("batch" if training else "running", kernel=kernel, eps=eps)
    return _aten_gradients(BackwardInputs(x, weight, None, None, *statistics), norm, wanted)


@overrides("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _vendor_batch_norm_backward(x: Tensor, dy: Tensor, *rest: Any) -> Optionals:
    """These are called only in training."""
    weight_and_statistics, eps = rest[:5], rest[5]
    return _aten_batch_norm_backward(dy, x, *weight_and_statistics, True, eps, (True, True, True), kernel="vendor")


@overrides("native_group_norm")
def _aten_group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensors:
    samples, channels, _, groups, eps = rest
    _check_dtypes(x, weight, bias)
    if x.shape[:2] != (samples, channels):
        raise InvalidArgumentError(f"the input has shape {tuple(x.shape)}, and not {samples} by {channels}")
    return tuple(FORWARD.run(Inputs(x, weight, bias), Norm("group", groups, kernel="native", eps=eps)))


@overrides("native_group_norm_backward")
def _aten_group_norm_backward(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *rest: Any
) -> Optionals:
    *_sizes, groups, wanted = rest
    t = BackwardInputs(x, weight, None, None, None, None, dy, mean, invstd)
    return _aten_gradients(t, Norm("group", groups, kernel="native"), wanted)


def _aten_gradients(t: BackwardInputs, norm: Norm, wanted: Sequence[bool]) -> Optionals:
    found = BACKWARD.run(t, norm._replace(parameter_gradients=wanted[1] or wanted[2]))
    return tuple(found[place] if is_wanted else None for place, is_wanted in enumerate(wanted))


@overrides("group_norm", keys=("AutocastCUDA", *AUTOGRAD_KEYS, *BACKEND_KEYS))
def _whole_group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> object:
    """Comes before PyTorch casts or transposes an input that we read as it lies, or rounds the statistics."""
    if not (_is_ours(x, weight, bias) and (x.itemsize == 2 or not x.is_contiguous())):
        return NotImplemented
    dtypes = (torch.float32, x.dtype) if widens_under_autocast(x) else (x.dtype,)
    needs_node = is_differentiated((x, weight, bias))
    is_small = needs_node and x.numel() < _WORTH_A_NODE and not current_options().deterministic
    if is_small or any(each is not None and each.dtype not in dtypes for each in (weight, bias)):
        return NotImplemented
    return group_norm.__wrapped__(x, groups, weight, bias, eps)  # type: ignore[attr-defined]


@overrides("instance_norm", keys=(*AUTOGRAD_KEYS, *BACKEND_KEYS))
def _whole_instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> object:
    """PyTorch makes the samples channels of a batch norm, whose sums depend on their number."""
    mean, variance, *settings, _cudnn_enabled = rest
    if not (current_options().batch_invariant and _is_ours(x, weight, bias, mean, variance)):
        return NotImplemented
    _check_dtypes(x, weight, bias, mean, variance)
    return instance_norm.__wrapped__(x, mean, variance, weight, bias, *settings)  # type: ignore[attr-defined]


def _is_ours(x: Tensor, *others: Tensor | None) -> bool:
    is_image = x.dtype in DTYPE_NAMES and x.dim() > 2
    return are_plain((x, *others)) and runs_kernels(x.device) and is_image and x.numel() > 0
