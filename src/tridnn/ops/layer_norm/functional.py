"""Layer norm and RMS norm with torch.nn.functional's signatures, and aten's overrides."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import is_ours
from tridnn.bindings.entries import overrides, public, widens_under_autocast
from tridnn.bindings.op import spread
from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer, as_real
from tridnn.core.tensors import accumulator_dtype
from tridnn.ops.layer_norm.op import BACKWARD, FORWARD, BackwardInputs, Inputs, LayerNorm

_AUTOCAST_WIDENS_RMS = compat.has_autocast_rule("aten::rms_norm")  # not in PyTorch 2.11


@public(functional.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises over the last dimensions, which have `normalized_shape`. Under autocast the result is fp32."""
    t = Inputs(input, weight, bias)
    return FORWARD(t, _checked(t, False, normalized_shape, eps, widens_under_autocast(input)))[0]


@public(functional.rms_norm)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides by the root mean square over the last dimensions. By default, `eps` is that of fp32, or of fp64."""
    t, widens = Inputs(input, weight, None), _AUTOCAST_WIDENS_RMS and widens_under_autocast(input)
    return FORWARD(t, _checked(t, True, normalized_shape, eps, widens))[0]


def _checked(t: Inputs, rms: bool, shape: Sequence[int], eps: float | None, fp32_output: bool = False) -> LayerNorm:
    shape = tuple(shape) if isinstance(shape, Sequence) else (as_integer("normalized_shape", shape),)
    if not torch.jit.is_tracing():
        if not shape or t.x.shape[-len(shape) :] != shape:
            raise InvalidArgumentError(f"the input's shape {tuple(t.x.shape)} must end in normalized_shape, {shape}")
        for name, parameter in (("weight", t.weight), ("bias", t.bias)):
            if parameter is not None and parameter.shape != shape:
                raise InvalidArgumentError(f"{name} must have shape {shape}, not {tuple(parameter.shape)}")
    eps = torch.finfo(accumulator_dtype(t.x.dtype)).eps if rms and eps is None else as_real("eps", eps)  # type: ignore[arg-type]
    if not -math.inf < eps < math.inf:
        raise InvalidArgumentError(f"eps must be finite, not {eps}")
    return LayerNorm(rms, len(shape), fp32_output, eps=eps)


def _parameter_dtype(t: Inputs) -> torch.dtype:
    """We take any mixture. PyTorch takes only fp32 parameters with a 16-bit input, and only on the CPU."""
    dtype, *others = {each.dtype for each in t[1:] if each is not None} or {t.x.dtype}
    if others or (dtype != t.x.dtype and not (t.x.is_cpu and (dtype, t.x.itemsize) == (torch.float32, 2))):
        raise InvalidArgumentError(f"the parameters must have the input's dtype, {t.x.dtype}")
    return dtype


@overrides("native_layer_norm")
def _aten_layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> object:
    if x.is_nested or not is_ours(x):
        return NotImplemented
    dtype = _parameter_dtype(t := Inputs(x, weight, bias))
    y, mean, rstd = FORWARD.run(t, _checked(t, False, shape, eps))
    return (y, mean.to(dtype), rstd.to(dtype)) if x.is_cpu else (y, mean, rstd)


@overrides("native_layer_norm_backward")
def _aten_layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> object:
    if x.is_nested or not is_ours(x):
        return NotImplemented
    wide = accumulator_dtype(x.dtype)
    return _aten_gradients(BackwardInputs(x, weight, bias, dy, mean.to(wide), rstd.to(wide)), shape, wanted)


@overrides("_fused_rms_norm", keys=("CUDA",))  # on the CPU, PyTorch composes it of other operators, above autograd
def _aten_rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> object:
    if x.is_nested or not is_ours(x):
        return NotImplemented
    _parameter_dtype(t := Inputs(x, weight, None))
    return tuple(FORWARD.run(t, _checked(t, True, shape, eps)))


@overrides("_fused_rms_norm_backward", keys=("CUDA",))
def _aten_rms_norm_backward(
    dy: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> object:
    if x.is_nested or not is_ours(x):
        return NotImplemented
    return _aten_gradients(BackwardInputs(x, weight, None, dy, None, rstd), shape, (*wanted, False))[:2]


def _aten_gradients(t: BackwardInputs, shape: Sequence[int], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    has_gradient = [is_wanted and each is not None for each, is_wanted in zip(t[1:3], wanted[1:], strict=True)]
    norm = _checked(Inputs(*t[:3]), t.mean is None, shape, 0.0)
    dx, *others = BACKWARD.run(t, norm._replace(weight_gradient=has_gradient[0], bias_gradient=has_gradient[1]))
    return dx if wanted[0] else None, *spread(others, has_gradient)
