"""Derivatives to any order. A convolution is linear in each of x, w and dy, so its directions derive each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tridnn.core.options import changes_in_force, resumed
from tridnn.primitives.conv import ops
from tridnn.primitives.conv.geometry import Geometry

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def is_differentiated(*tensors: Tensor | None) -> bool:
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if is_differentiated(x, w, bias):
        return _Convolve.apply(x, w, bias, geometry)
    return ops.forward(x, w, bias, geometry)


def gradients(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, wanted: Sequence[bool]) -> Gradients:
    """Those of x, w and the bias, each where it is wanted."""
    if is_differentiated(dy, x, w):
        return _Gradients.apply(dy, x, w, geometry, wanted)
    return _gradients(dy, x, w, geometry, wanted)


def _gradients(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, wanted: Sequence[bool]) -> Gradients:
    return (
        ops.backward_data(dy, x, w, geometry) if wanted[0] else None,
        ops.backward_weights(dy, x, w, geometry) if wanted[1] else None,
        ops.backward_bias(dy, x, w, geometry) if wanted[2] else None,
    )


def _remember(ctx: Any, geometry: Geometry, *tensors: Tensor) -> None:
    ctx.geometry, ctx.options = geometry, changes_in_force()
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _sum(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _output_change(x: Tensor, w: Tensor, geometry: Geometry, changes: Gradients) -> Tensor | None:
    """How y moves with changes in x, w and the bias."""
    dx, dw, db = changes
    shape = geometry.output_shape(x.shape, w.shape)
    return _sum(
        None if dx is None else convolve(dx, w, None, geometry),
        None if dw is None else convolve(x, dw, None, geometry),
        None if db is None else db.reshape(-1, *[1] * (x.dim() - 2)).expand(shape).contiguous(),
    )


def _gradient_change(
    dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, dx: Tensor | None, dw: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """How the gradient of x moves with a change in w, and that of w with a change in x."""
    return (
        gradients(dy, x, dw, geometry, (True, False, False))[0] if wanted[0] and dw is not None else None,
        gradients(dy, dx, w, geometry, (False, True, False))[1] if wanted[1] and dx is not None else None,
    )


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
        _remember(ctx, geometry, x, w)
        return ops.forward(x, w, bias, geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        if dy is None:
            return None, None, None, None
        x, w = ctx.saved_tensors
        with resumed(ctx.options):
            return *gradients(dy, x, w, ctx.geometry, ctx.needs_input_grad[:3]), None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, dw: Tensor | None, db: Tensor | None, _: None) -> Any:
        x, w = ctx.saved_tensors
        return _output_change(x, w, ctx.geometry, (dx, dw, db))


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, wanted: Sequence[bool]) -> Gradients:
        _remember(ctx, geometry, dy, x, w)
        ctx.wanted = wanted
        return _gradients(dy, x, w, geometry, wanted)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor | None, ddw: Tensor | None, ddb: Tensor | None) -> Any:
        dy, x, w = ctx.saved_tensors
        with resumed(ctx.options):
            of_dy = _output_change(x, w, ctx.geometry, (ddx, ddw, ddb)) if ctx.needs_input_grad[0] else None
            return of_dy, *_gradient_change(dy, x, w, ctx.geometry, ddx, ddw, ctx.needs_input_grad[1:3]), None, None

    @staticmethod
    def jvp(ctx: Any, ddy: Tensor | None, dx: Tensor | None, dw: Tensor | None, *_: None) -> Any:
        dy, x, w = ctx.saved_tensors
        through_dy = gradients(torch.zeros_like(dy) if ddy is None else ddy, x, w, ctx.geometry, ctx.wanted)
        through_layer = (*_gradient_change(dy, x, w, ctx.geometry, dx, dw, ctx.wanted), None)
        return tuple(map(_sum, through_dy, through_layer))
