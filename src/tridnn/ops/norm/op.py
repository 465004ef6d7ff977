"""Normalisation with a residual and an activation, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.autograd import gradients_of
from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors, spread
from tridnn.core import compat
from tridnn.core.epilogue import IDENTITY, Activation
from tridnn.core.options import Env
from tridnn.core.tensors import TensorSpec, accumulator_dtype, dense_strides
from tridnn.ops.norm.eager import masked_gradient, normalize, pack_slopes, statistics_of
from tridnn.ops.norm.layout import result_strides
from tridnn.ops.norm.problem import MASK_BITS, Normalization, NormProblem, mask_shape

_MEASURED = {"batch": "batch", "group": "group", "instance": "group"}  # what the problem calls them; else "running"


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None


class BackwardInputs(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    dy: Tensor
    mean: Tensor | None
    invstd: Tensor | None
    mask: Tensor | None = None


class Norm(NamedTuple):
    statistics: str  # measured over a "batch", a "group" or an "instance"; or "running" or "running_instance"
    groups: int = 1
    activation: Activation = IDENTITY
    fp32_output: bool = False
    kernel: str = ""  # which of aten's it stands for, "native" or "vendor"; by default, the one that PyTorch picks
    parameter_gradients: bool = True
    masked: bool = False  # see Normalization
    layout: str = ""  # of y: "first" or "last", by where the channels lie; by default, PyTorch's
    eps: float = 1e-5
    momentum: float = 0.1


def _strides(t: Inputs | BackwardInputs, norm: Norm) -> tuple[int, ...]:
    if norm.layout and isinstance(t, Inputs):
        return dense_strides(t.x.shape, norm.layout == "last")
    is_native = norm.kernel == "native"
    if not norm.kernel and t.x.is_cuda and norm.statistics in ("batch", "running"):
        is_native = not compat.batch_norm_uses_vendor(t.x, t.weight, t.bias, norm.statistics == "batch")
    return result_strides(t.x, norm.statistics, is_native, isinstance(t, BackwardInputs))


def _parameter_dtype(t: Inputs | BackwardInputs, otherwise: torch.dtype) -> torch.dtype:
    return next((each.dtype for each in (t.weight, t.bias) if each is not None), otherwise)


def _infer(t: Inputs, norm: Norm) -> dict[str, Meta]:
    outputs = {"y": Meta(tuple(t.x.shape), _strides(t, norm), torch.float32 if norm.fp32_output else t.x.dtype)}
    mask = {"mask": Meta.dense(mask_shape(t.x.shape), torch.uint8, channels_last=True)} if norm.masked else {}
    if norm.statistics not in _MEASURED:
        return outputs | mask
    shape = {"batch": t.x.shape[1:2], "group": (t.x.shape[0], max(norm.groups, 0)), "instance": t.x.shape[:2]}
    # aten's group norm keeps its statistics in the dtype of its parameters, and its derivatives count on that.
    is_narrow = norm.kernel and norm.statistics == "group" and _parameter_dtype(t, t.x.dtype) == t.x.dtype
    saved = Meta.dense(shape[norm.statistics], t.x.dtype if is_narrow else accumulator_dtype(t.x.dtype))
    return outputs | {"mean": saved, "invstd": saved} | mask


def _infer_backward(t: BackwardInputs, norm: Norm) -> dict[str, Meta]:
    outputs = {"dx": Meta(tuple(t.x.shape), _strides(t, norm), t.x.dtype)}
    if norm.parameter_gradients:
        per_channel = Meta.dense(t.x.shape[1:2], _parameter_dtype(t, accumulator_dtype(t.x.dtype)))
        outputs |= {"dweight": per_channel, "dbias": per_channel}
    if t.residual is not None or norm.masked:
        outputs["dresidual"] = outputs["dx"]._replace(dtype=(t.dy if t.residual is None else t.residual).dtype)
    return outputs


def _problems(specs: Specs, norm: Norm, env: Env) -> list[NormProblem]:
    x, is_forward = specs["x"], "y" in specs
    saved = {name: _flat(specs[name]) for name in ("mean", "invstd") if name in specs}
    is_narrow = bool(saved) and saved["mean"].dtype != accumulator_dtype(x.dtype)
    layer = Normalization(
        _MEASURED.get(norm.statistics, "running"),
        x.shape[1] if norm.statistics == "instance" else norm.groups,
        activation=str(norm.activation),
        parameter_gradients=norm.parameter_gradients,
        fp32_output=norm.fp32_output,
        narrow_statistics=is_narrow and saved["mean"].dtype == x.dtype,
        masked=norm.masked,
    )
    given = {name: spec for name, spec in specs.items() if name not in saved} | ({} if is_forward else saved)
    return [NormProblem.of("forward" if is_forward else "backward", layer, given, specs["y" if is_forward else "dx"])]


def _flat(spec: TensorSpec) -> TensorSpec:
    is_contiguous_matrix = len(spec.shape) == 2 and spec.span == spec.numel and spec.strides[1] == 1
    return replace(spec, shape=(spec.numel,), strides=(1,)) if is_contiguous_matrix else spec


def _eager(t: Inputs, norm: Norm) -> Tensors:
    z = normalize(*t[:3], list(t[4:]), norm.statistics, norm.groups, norm.eps, norm.momentum)
    y = norm.activation(z if t.residual is None else z + t.residual)
    return [y.to(torch.float32 if norm.fp32_output else t.x.dtype)]


def _auxiliary(t: Inputs, norm: Norm) -> Tensors:
    found = statistics_of(t.x, norm.statistics, norm.groups, norm.eps) if norm.statistics in _MEASURED else []
    if not norm.masked:
        return found
    running: list[Tensor | None] = [None, None] if found else list(t[4:])
    z = normalize(*t[:3], running, norm.statistics, norm.groups, norm.eps, norm.momentum)
    z = z if t.residual is None else z + t.residual
    return [*found, pack_slopes(z, norm.activation)]


def _eager_backward(t: BackwardInputs, norm: Norm) -> Tensors:
    """The statistics are measured again, so that derivatives of this reach x through them."""
    if t.mask is not None:
        dz = masked_gradient(t.dy, t.mask, norm.activation)
        return [*_eager_backward(t._replace(dy=dz, mask=None), norm._replace(activation=IDENTITY, masked=False)), dz]
    wants = norm.parameter_gradients
    weight = t.x.new_ones(t.x.shape[1]) if wants and t.weight is None else t.weight
    bias = t.x.new_zeros(t.x.shape[1]) if wants and t.bias is None else t.bias
    needs_grad = (True, wants, wants, t.residual is not None, False, False)
    found = gradients_of(lambda inputs: _eager(inputs, norm), FORWARD, (t.x, weight, bias, *t[3:6]), [t.dy], needs_grad)
    return [each for each in found if each is not None]


def _save(t: Inputs, norm: Norm, outputs: Tensors) -> Optionals:
    """Only an activation's slope needs the residual, and then only if no mask holds it."""
    residual = None if norm.masked or norm.activation == IDENTITY else t.residual
    statistics = (None, None, *outputs[1:3]) if norm.statistics in _MEASURED else (*t[4:], None, None)
    return *t[:3], residual, *statistics, outputs[3 if norm.statistics in _MEASURED else 1] if norm.masked else None


def _backward(saved: Sequence[Any], norm: Norm, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    wants = needs_grad[1] or needs_grad[2]
    found = BACKWARD(BackwardInputs._make((*saved[:6], grads[0], *saved[6:])), norm._replace(parameter_gradients=wants))
    dresidual = grads[0] if norm.activation == IDENTITY else found[-1]
    gradients = (*spread(found, (True, wants, wants)), dresidual, None, None)
    return [each if needed else None for each, needed in zip(gradients, needs_grad, strict=True)]


def may_mask(activation: Activation, channels: int) -> bool:
    """Whether a norm with a residual can save a mask. An epilogue reads its bytes in pairs."""
    return activation.has_two_slopes and channels % (2 * MASK_BITS) == 0


def _mutates(norm: Norm) -> tuple[str, ...]:
    return ("running_mean", "running_var") if norm.statistics in _MEASURED else ()


GRAD = Grad(_save, _backward, auxiliary=slice(1, None))
FORWARD = Operator("norm", Inputs, Norm, _infer, _problems, _eager, GRAD, mutates=_mutates, auxiliary=_auxiliary)
BACKWARD = Operator("norm_backward", BackwardInputs, Norm, _infer_backward, _problems, _eager_backward)
