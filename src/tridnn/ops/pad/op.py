"""Padding and its gradient. Both are linear, and each is the other's transpose, so neither saves anything."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Specs, SymInts, Tensors
from tridnn.core.options import Env
from tridnn.ops.pad import eager
from tridnn.ops.pad.problem import PadProblem, padded_shape


class Inputs(NamedTuple):
    x: Tensor


class BackwardInputs(NamedTuple):
    dy: Tensor


class Pad(NamedTuple):
    mode: str
    padding: SymInts  # in PyTorch's order
    channels_last: bool  # of y and of dx


def _infer(t: Inputs, pad: Pad) -> dict[str, Meta]:
    return {"y": Meta.dense(padded_shape(t.x.shape, pad.mode, pad.padding), t.x.dtype, pad.channels_last)}


def _infer_backward(t: BackwardInputs, pad: Pad) -> dict[str, Meta]:
    shape = padded_shape(t.dy.shape, "replicate", [-amount for amount in pad.padding])  # either mode crops alike
    return {"dx": Meta.dense(shape, t.dy.dtype, pad.channels_last)}


def _problems(specs: Specs, pad: Pad, env: Env) -> list[PadProblem]:
    direction, x, y = ("forward", specs["x"], specs["y"]) if "y" in specs else ("backward", specs["dx"], specs["dy"])
    if len(x.shape) == len(pad.padding) // 2 + 1:
        x, y = x.unsqueeze(0), y.unsqueeze(0)
    return [PadProblem.of(direction, pad.mode, pad.padding, x, y)]


def _eager(t: Inputs | BackwardInputs, pad: Pad) -> Tensors:
    if isinstance(t, Inputs):
        return [eager.forward(pad.mode, pad.padding, t.x)]
    return [eager.backward(pad.mode, pad.padding, t.dy, _infer_backward(t, pad)["dx"].empty(t.dy).detach())]


def _needs_atomics(t: Inputs | BackwardInputs, pad: Pad) -> bool:
    return isinstance(t, BackwardInputs) or (t.x.requires_grad and torch.is_grad_enabled())


_GRAD: Grad[Inputs, Pad] = Grad(
    lambda t, pad, outputs: (), lambda saved, pad, grads, needs_grad: BACKWARD(BackwardInputs(*grads), pad)
)
_BACKWARD_GRAD: Grad[BackwardInputs, Pad] = Grad(
    lambda t, pad, outputs: (), lambda saved, pad, grads, needs_grad: FORWARD(Inputs(*grads), pad)
)
FORWARD: Operator[Inputs, Pad] = Operator(
    "pad", Inputs, Pad, _infer, _problems, _eager, _GRAD, needs_atomics=_needs_atomics
)
BACKWARD: Operator[BackwardInputs, Pad] = Operator(
    "pad_backward",
    BackwardInputs,
    Pad,
    _infer_backward,
    _problems,
    _eager,
    _BACKWARD_GRAD,
    needs_atomics=_needs_atomics,
)
