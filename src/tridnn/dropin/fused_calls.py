"""Runs layers that the fusion rules have chained as one call, as far as their tensors allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tridnn.bindings import launch
from tridnn.bindings.autograd import is_differentiated, record
from tridnn.bindings.deferring import ours_or_stand_in_above_autograd
from tridnn.bindings.dispatcher import are_plain
from tridnn.bindings.entries import autocast, widens_under_autocast
from tridnn.core.epilogue import Activation
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.tensors import accumulator_dtype
from tridnn.dropin.activations import ACTIVATIONS
from tridnn.dropin.routing import OurFunctions
from tridnn.fusion.rules import Role
from tridnn.nn.stand_in import original
from tridnn.ops.conv import op as conv_op
from tridnn.ops.conv.functional import attrs_of
from tridnn.ops.conv.op import Conv
from tridnn.ops.conv_norm import op as conv_norm_op
from tridnn.ops.conv_norm.op import ConvNorm
from tridnn.ops.norm.functional import wants_mask
from tridnn.ops.norm.op import Norm
from tridnn.runtime import stats
from tridnn.runtime.devices import runs_kernels

# With each layer, the dimensions of a batch of its inputs. A group norm takes any.
CONVOLUTIONS: dict[type, int] = {nn.Conv1d: 3, nn.Conv2d: 4, nn.Conv3d: 5}
BATCH_NORMS: dict[type, int] = {nn.BatchNorm1d: 3, nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
_INSTANCE_NORMS: dict[type, int] = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
NORMS = (*BATCH_NORMS, *_INSTANCE_NORMS, nn.GroupNorm)
_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


class Link(NamedTuple):
    role: Role
    name: str
    add: Callable[[Any, Any], Any] | None = None  # of the result so far and the residual, as the block wrote it
    residual_is_first: bool = False


class _Bound(NamedTuple):
    """A link with its layer, or its residual."""

    link: Link
    operand: Any

    def __call__(self, x: Any) -> Any:
        if self.link.add is None:
            return self.operand(x)
        return self.link.add(self.operand, x) if self.link.residual_is_first else self.link.add(x, self.operand)


def runs_fused(x: object) -> bool:
    """Whether a fused call can take this operand. Under torch.compile none can: that has its own passes."""
    return type(x) is Tensor and are_plain([x]) and runs_kernels(x.device) and x.numel() > 0


def run_chain(block: str, links: Sequence[Link], x: Any, *operands: Any) -> Any:
    """Where the head cannot take the whole chain, it runs alone, and the rest has another chance."""
    chain = list(map(_Bound, links, operands))
    while chain:
        head, *rest = chain
        if attempt := _attempt(head.link.role, {each.link.role for each in rest}):
            outcome = attempt(head.operand, x, rest) if runs_fused(x) else "the input is no plain tensor on a GPU"
            refusal = outcome if isinstance(outcome, str) else ""
            stats.fusions[f"{block}: {' + '.join(each.link.name for each in chain)}", refusal] += 1
            if not refusal:
                return outcome
        x, chain = head(x), rest
    return x


def _attempt(head: Role, rest: set[Role]) -> Callable[[Any, Tensor, Sequence[_Bound]], Tensor | str] | None:
    """The function that runs such a chain, if its head has an epilogue for it. That gives the result, or a refusal."""
    if rest <= {Role.IDENTITY}:
        return None
    if head is Role.CONVOLUTION:
        return _convolve
    return _normalize if head in (Role.NORM, Role.FOLDED_NORM) and Role.FOLDED_NORM not in rest else None


def _having(role: Role, chain: Sequence[_Bound]) -> list[Any]:
    return [each.operand for each in chain if each.link.role is role]


def _epilogue(rest: Sequence[_Bound], like: Tensor, dtype: torch.dtype) -> dict[str, Any] | None:
    """Its keywords, or None if adding the residual would promote the result, which has `dtype`."""
    keywords: dict[str, Any] = {"activation": None}
    for layer in _having(Role.ACTIVATION, rest):
        keywords["activation"] = ACTIVATIONS[type(layer)](layer)
    for residual in _having(Role.RESIDUAL, rest):
        if not runs_fused(residual) or (residual.dtype, residual.device) != (dtype, like.device):
            return None
        keywords["residual"] = residual
    return keywords


def _apart(chain: Sequence[_Bound], x: Any) -> Any:
    return functools.reduce(lambda x, link: link(x), chain, x)


def _in_pytorchs_layout(y: Tensor, rest: Sequence[_Bound]) -> Tensor:
    """A sum takes the strides of its first term."""
    for each in rest:
        if each.link.residual_is_first and y.stride() != each.operand.stride():
            return torch.empty_like(each.operand).copy_(y)
    return y


_UNLIKE = "the residual has another shape or dtype than the result"


def _normalize(norm: Any, x: Tensor, rest: Sequence[_Bound]) -> Tensor | str:
    kind: Any = original(type(norm))
    epilogue = _epilogue(rest, x, torch.float32 if kind is nn.GroupNorm and widens_under_autocast(x) else x.dtype)
    if epilogue is None or (epilogue.get("residual", x).shape != x.shape):
        return _UNLIKE
    if "residual" in epilogue and _INSTANCE_NORMS.get(kind, x.dim()) != x.dim():
        return "the input has no batch"
    with OurFunctions(epilogue, functools.partial(_apart, rest)):
        y = kind.forward(norm, x)
    return _in_pytorchs_layout(y, rest)


def _convolve(layer: Any, x: Tensor, rest: Sequence[_Bound]) -> Tensor | str:
    if layer.padding_mode != "zeros" or x.dim() != CONVOLUTIONS[original(type(layer))]:
        return "the convolution has a padding mode, or its input no batch"
    norms = [*_having(Role.NORM, rest), *_having(Role.FOLDED_NORM, rest)]
    if len(norms) > 1 or not all(_fits(norm, layer) for norm in norms):
        return "a convolution takes one norm, of its own rank and channels"
    x, w, bias = autocast(x, layer.weight, layer.bias)
    widens = any(isinstance(norm, nn.GroupNorm) for norm in norms) and widens_under_autocast(x)
    if (epilogue := _epilogue(rest, x, torch.float32 if widens else x.dtype)) is None:
        return _UNLIKE
    conv = attrs_of(layer.stride, layer.padding, layer.dilation, False, 0, layer.groups)
    t = conv_op.Inputs(x, w, None, bias, epilogue.get("residual"))
    operands = [*t, *(getattr(norm, name, None) for norm in norms for name in _NORM_TENSORS)]
    if not are_plain(operands) or (bias is not None and bias.dtype != x.dtype):
        return "a parameter is no plain tensor, or has another dtype"
    # A fused convolution that is differentiated would compute some activations' inputs twice.
    if is_differentiated(operands) and not _having(Role.NORM, rest):
        return "gradients are recorded"
    fused = _with_norm if _having(Role.NORM, rest) else _with_folded_norm if norms else _alone
    layers = [_Bound(Link(Role.CONVOLUTION, ""), layer), *rest]
    try:
        y = ours_or_stand_in_above_autograd(
            lambda: fused(t, conv, Activation.of(epilogue["activation"]), *norms),
            lambda: _apart([*map(_unconverted, layers)], x),
        )
    except (InvalidArgumentError, UnsupportedError):  # apart, the layers answer, or reject the call in PyTorch's words
        return _UNLIKE if "residual" in epilogue else "the convolution is invalid"
    return _in_pytorchs_layout(y, rest)


def _fits(norm: Any, convolution: Any) -> bool:
    """Whether one call can stand for both. An instance norm's running statistics take passes of their own."""
    kind: Any = original(type(norm))
    w = convolution.weight
    rank = (BATCH_NORMS | _INSTANCE_NORMS).get(kind, w.dim())
    is_tracked = kind in _INSTANCE_NORMS and norm.track_running_stats
    channels = getattr(norm, "num_features", None) or norm.num_channels
    return (rank, channels) == (w.dim(), len(w)) and 0 < norm.eps < math.inf and not is_tracked


def _unconverted(bound: _Bound) -> _Bound:
    kind: Any = original(type(bound.operand))
    return bound if bound.link.add else bound._replace(operand=functools.partial(kind.forward, bound.operand))


def _alone(t: conv_op.Inputs, conv: Conv, activation: Activation) -> Tensor:
    return conv_op.FPROP.run(t, conv._replace(activation=activation))[0]


def _with_folded_norm(t: conv_op.Inputs, conv: Conv, activation: Activation, norm: Any) -> Tensor:
    mean = norm.running_mean
    if t.bias is not None:
        mean = mean.to(accumulator_dtype(t.x.dtype)) - t.bias
    tensors = conv_norm_op.FoldedInputs(t.x, t.w, norm.weight, norm.bias, t.residual, mean, norm.running_var)
    attrs = ConvNorm.of(conv, Norm("running", activation=activation, eps=norm.eps))
    return launch.run(conv_norm_op.FOLDED, tensors, attrs)[0]


def _with_norm(t: conv_op.Inputs, conv: Conv, activation: Activation, norm: Any) -> Tensor:
    """Does what the norm's `forward` would do with the convolution's result."""
    kind: Any = original(type(norm))
    is_tracked = kind in BATCH_NORMS and norm.training and norm.track_running_stats
    counter = norm.num_batches_tracked if is_tracked else None
    momentum = getattr(norm, "momentum", 0.0)
    if momentum is None:  # a cumulative average
        momentum = 0.0 if counter is None else 1 / (float(counter) + 1)
    running = (norm.running_mean, norm.running_var) if is_tracked else (None, None)
    tensors = conv_norm_op.Inputs(t.x, t.w, t.bias, None, norm.weight, norm.bias, t.residual, *running)
    settings = Norm(
        "batch" if kind in BATCH_NORMS else "group" if kind is nn.GroupNorm else "instance",
        getattr(norm, "num_groups", 1),
        activation,
        fp32_output=kind is nn.GroupNorm and widens_under_autocast(t.x),
        masked=t.residual is not None and wants_mask(t.residual, activation, tensors),
        eps=norm.eps,
        momentum=momentum,
    )
    op, attrs = conv_norm_op.FORWARD, ConvNorm.of(conv, settings)
    y = (record(launch.run, op, attrs, tensors) if is_differentiated(tensors) else launch.run(op, tensors, attrs))[0]
    if counter is not None:
        counter.add_(1)
    return y
