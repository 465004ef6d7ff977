"""Interpolation and its gradient. Both are linear, and each is the other's transpose."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Sizes, Specs, Tensors
from tridnn.core import compat
from tridnn.core.options import Env
from tridnn.ops.interpolate import eager
from tridnn.ops.interpolate.problem import InterpolateProblem
from tridnn.ops.interpolate.sampling import Sampling


class Inputs(NamedTuple):
    x: Tensor


class BackwardInputs(NamedTuple):
    dy: Tensor


class Interpolation(NamedTuple):
    """A Sampling, and the result: y, or in the backward direction dx."""

    mode: str
    align_corners: bool
    antialias: bool
    scale_factors: tuple[float, ...]  # of the forward direction
    size: Sizes  # of the result's images. That of y may be left to the scale factors
    dtype: torch.dtype

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.mode, self.align_corners, self.antialias, self.scale_factors)


def _infer(t: Inputs, attrs: Interpolation) -> dict[str, Meta]:
    shape = attrs.sampling.resized(t.x.shape, attrs.size)
    return {"y": Meta.dense(shape, attrs.dtype, compat.suggests_channels_last(t.x))}


def _infer_backward(t: BackwardInputs, attrs: Interpolation) -> dict[str, Meta]:
    shape = attrs.sampling.resized(t.dy.shape, attrs.size)
    keeps_layout = attrs.mode == "trilinear" or (len(shape) == 4 and attrs.mode != "bicubic")
    return {"dx": Meta.dense(shape, attrs.dtype, keeps_layout and compat.suggests_channels_last(t.dy))}


def _problems(specs: Specs, attrs: Interpolation, env: Env) -> list[InterpolateProblem]:
    direction, x, y = ("forward", specs["x"], specs["y"]) if "y" in specs else ("backward", specs["dx"], specs["dy"])
    return [InterpolateProblem(direction, attrs.sampling, x, y)]


def _eager(t: Inputs | BackwardInputs, attrs: Interpolation) -> Tensors:
    function = eager.forward if isinstance(t, Inputs) else eager.backward
    widened = t[0].to(torch.promote_types(t[0].dtype, attrs.dtype))
    return [function(attrs.sampling, widened, attrs.size).to(attrs.dtype)]


def _save(t: Any, attrs: Interpolation, outputs: Tensors) -> Optionals:
    """An empty batch of the operand's images: only their size and dtype count."""
    return [t[0].new_empty((0, *t[0].shape[2:]))]


def _transposed(saved: Tensors, attrs: Interpolation) -> Interpolation:
    return attrs._replace(size=tuple(saved[0].shape[1:]), dtype=saved[0].dtype)


def _needs_atomics(t: Inputs | BackwardInputs, attrs: Interpolation) -> bool:
    has_gradient = isinstance(t, BackwardInputs) or (t.x.requires_grad and torch.is_grad_enabled())
    return has_gradient and not attrs.sampling.is_nearest


_GRAD: Grad[Inputs, Interpolation] = Grad(
    _save,
    lambda saved, attrs, grads, needs_grad: BACKWARD(BackwardInputs(*grads), _transposed(saved, attrs)),
)
_BACKWARD_GRAD: Grad[BackwardInputs, Interpolation] = Grad(
    _save,
    lambda saved, attrs, grads, needs_grad: FORWARD(Inputs(*grads), _transposed(saved, attrs)),
)
FORWARD: Operator[Inputs, Interpolation] = Operator(
    "interpolate", Inputs, Interpolation, _infer, _problems, _eager, _GRAD, needs_atomics=_needs_atomics
)
BACKWARD: Operator[BackwardInputs, Interpolation] = Operator(
    "interpolate_backward",
    BackwardInputs,
    Interpolation,
    _infer_backward,
    _problems,
    _eager,
    _BACKWARD_GRAD,
    needs_atomics=_needs_atomics,
)
