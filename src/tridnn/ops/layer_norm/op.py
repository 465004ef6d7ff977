"""Layer norm and its gradient. As in PyTorch, operands are made contiguous, and so are the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.autograd import gradients_of
from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors, spread
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import Env
from tridnn.core.tensors import TensorSpec, accumulator_dtype, dense_strides
from tridnn.ops.layer_norm.eager import normalize, statistics_of
from tridnn.ops.layer_norm.problem import EPS, LayerNormProblem


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None


class BackwardInputs(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None  # which only describes its gradient
    dy: Tensor
    mean: Tensor | None
    rstd: Tensor


class LayerNorm(NamedTuple):
    rms: bool
    dims: int  # how many of the last dimensions make a row
    fp32_output: bool = False
    weight_gradient: bool = False
    bias_gradient: bool = False
    eps: float = EPS


def _statistics(x: Tensor, norm: LayerNorm) -> Meta:
    return Meta.dense((*x.shape[: -norm.dims], *[1] * norm.dims), accumulator_dtype(x.dtype))


def _infer(t: Inputs, norm: LayerNorm) -> dict[str, Meta]:
    y = Meta.dense(t.x.shape, torch.float32 if norm.fp32_output else t.x.dtype)
    return {"y": y} | dict.fromkeys(("rstd",) if norm.rms else ("mean", "rstd"), _statistics(t.x, norm))


def _infer_backward(t: BackwardInputs, norm: LayerNorm) -> dict[str, Meta]:
    wanted = {
        "dx": t.x,
        "dweight": t.weight if norm.weight_gradient else None,
        "dbias": t.bias if norm.bias_gradient else None,
    }
    return {name: Meta.dense(like.shape, like.dtype) for name, like in wanted.items() if like is not None}


def _problems(specs: Specs, norm: LayerNorm, env: Env) -> list[LayerNormProblem]:
    x, is_forward = specs["x"], "y" in specs
    row_shape, given = x.shape[-norm.dims :], {}
    rows, length = math.prod(x.shape[: -norm.dims]), math.prod(row_shape)
    for name, spec in specs.items():
        if name in ("mean", "rstd"):
            if (spec.numel, spec.dtype) != (rows, accumulator_dtype(x.dtype)):
                raise InvalidArgumentError(f"{name} must hold {rows} values of {accumulator_dtype(x.dtype)}")
            continue
        expected, flat = (x.shape, (rows, length)) if name in ("x", "y", "dy", "dx") else (row_shape, (length,))
        if spec.shape != expected:
            raise InvalidArgumentError(f"{name} must have shape {expected}, not {spec.shape}")
        if is_forward or name not in ("dx", "bias"):
            given[name] = TensorSpec(flat, dense_strides(flat), spec.dtype, spec.aligned)
    return [LayerNormProblem.of("forward" if is_forward else "backward", norm.rms, **given)]


def _stage(launch: Callable[[Any, LayerNorm], Tensors], t: Any, norm: LayerNorm) -> Tensors:
    return launch(t._make(each if each is None else each.contiguous() for each in t), norm)


def _eager(t: Inputs, norm: LayerNorm) -> Tensors:
    return [normalize(*t, norm.rms, norm.dims, norm.eps).to(torch.float32 if norm.fp32_output else t.x.dtype)]


def _auxiliary(t: Inputs, norm: LayerNorm) -> Tensors:
    return statistics_of(t.x, norm.rms, norm.dims, norm.eps)


def _eager_backward(t: BackwardInputs, norm: LayerNorm) -> Tensors:
    """The statistics are measured again, so that derivatives of this reach x through them."""
    needs_grad = (True, norm.weight_gradient, norm.bias_gradient)
    found = gradients_of(lambda inputs: _eager(inputs, norm), FORWARD, t[:3], [t.dy], needs_grad)
    return [each for each in found if each is not None]


def _save(t: Inputs, norm: LayerNorm, outputs: Tensors) -> Optionals:
    return *t, None if norm.rms else outputs[1], outputs[-1]


def _backward(saved: Sequence[Any], norm: LayerNorm, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    x, weight, bias, mean, rstd = saved
    norm = norm._replace(weight_gradient=needs_grad[1], bias_gradient=needs_grad[2])
    dx, *others = BACKWARD(BackwardInputs(x, weight, bias, grads[0], mean, rstd), norm)
    return dx if needs_grad[0] else None, *spread(others, needs_grad[1:])


_GRAD = Grad(_save, _backward, auxiliary=slice(1, None))
FORWARD = Operator(
    "layer_norm", Inputs, LayerNorm, _infer, _problems, _eager, _GRAD, stage=_stage, auxiliary=_auxiliary
)
BACKWARD = Operator(
    "layer_norm_backward", BackwardInputs, LayerNorm, _infer_backward, _problems, _eager_backward, stage=_stage
)
