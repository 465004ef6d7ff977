"""Runs layers that the fusion rules have chained as one call, as far as their tensors allow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tridnn.bindings.autograd import is_differentiated
from tridnn.bindings.deferring import ours_or_stand_in
from tridnn.bindings.dispatcher import are_plain
from tridnn.bindings.entries import autocast, widens_under_autocast
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import accumulator_dtype
from tridnn.dropin.activations import ACTIVATIONS
from tridnn.dropin.routing import OurFunctions
from tridnn.fusion.batch_norm import BatchNorm, fold, inverse_std
from tridnn.fusion.rules import Role
from tridnn.nn.stand_in import original
from tridnn.ops.conv.functional import conv_bias_activation
from tridnn.runtime import stats
from tridnn.runtime.devices import runs_kernels

# With each layer, the dimensions of a batch of its inputs. A group norm takes any.
CONVOLUTIONS: dict[type, int] = {nn.Conv1d: 3, nn.Conv2d: 4, nn.Conv3d: 5}
BATCH_NORMS: dict[type, int] = {nn.BatchNorm1d: 3, nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
_INSTANCE_NORMS: dict[type, int] = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
NORMS = (*BATCH_NORMS, *_INSTANCE_NORMS, nn.GroupNorm)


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
    """Whether a fused call can take this operand. Under torch.compile none can, and Inductor makes its own fusions."""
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
    norms, kind = _having(Role.FOLDED_NORM, rest), original(type(layer))
    tensors = [x, *_having(Role.RESIDUAL, rest), *(getattr(m, n) for m in (layer, *norms) for n in ("weight", "bias"))]
    # A fused convolution that is differentiated would compute some activations' inputs twice.
    if is_differentiated([each for each in tensors if isinstance(each, Tensor)]):
        return "gradients are recorded"
    if layer.padding_mode != "zeros" or x.dim() != CONVOLUTIONS[kind]:
        return "the convolution has a padding mode, or its input no batch"
    (x,) = autocast(x)
    epilogue = _epilogue(rest, x, x.dtype)
    if epilogue is None:
        return _UNLIKE
    scale, bias = None, layer.bias
    for norm in norms:
        if (BATCH_NORMS[original(type(norm))], norm.running_var.shape) != (x.dim(), layer.weight.shape[:1]):
            return "the batch norm does not fit the convolution"
        scale, bias = _folded(norm, scale, bias)
    settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    layers = [_Bound(Link(Role.CONVOLUTION, ""), layer), *rest]
    try:
        y = ours_or_stand_in(
            lambda: conv_bias_activation(x, layer.weight, bias, scale=scale, **epilogue, **settings),
            lambda: _apart([*map(_unconverted, layers)], x),
        )
    except InvalidArgumentError:  # apart, the layers answer, or reject the call in PyTorch's words
        return _UNLIKE if "residual" in epilogue else "the convolution is invalid"
    return _in_pytorchs_layout(y, rest)


def _unconverted(bound: _Bound) -> _Bound:
    kind: Any = original(type(bound.operand))
    return bound if bound.link.add else bound._replace(operand=functools.partial(kind.forward, bound.operand))


def _folded(norm: Any, scale: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    def apply(operation: str, *operands: Tensor) -> Tensor:
        return getattr(torch, operation)(*operands)

    mean, variance = (each.to(accumulator_dtype(each.dtype)) for each in (norm.running_mean, norm.running_var))
    return fold(apply, BatchNorm(mean, inverse_std(apply, variance, norm.eps), norm.weight, norm.bias), scale, bias)
