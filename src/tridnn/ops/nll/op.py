"""The NLL loss and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import Env
from tridnn.ops.nll import eager
from tridnn.ops.nll.problem import NllProblem


class Inputs(NamedTuple):
    x: Tensor
    target: Tensor
    weight: Tensor | None


class BackwardInputs(NamedTuple):
    dy: Tensor
    x: Tensor  # only its shape and layout count
    target: Tensor
    weight: Tensor | None
    total_weight: Tensor


class Nll(NamedTuple):
    reduction: str
    ignore_index: int


def _infer(t: Inputs, nll: Nll) -> dict[str, Meta]:
    shape = t.target.shape if nll.reduction == "none" else ()
    return {"y": Meta.dense(shape, t.x.dtype), "total_weight": Meta.dense((), t.x.dtype)}


def _problems(specs: Specs, nll: Nll, env: Env) -> list[NllProblem]:
    direction, x, dy = ("backward", specs["dx"], specs["dy"]) if "dx" in specs else ("forward", specs["x"], None)
    if (specs["total_weight"].numel, specs["total_weight"].dtype) != (1, x.dtype):
        raise InvalidArgumentError(f"total_weight must be one number of dtype {x.dtype}")
    if dy and nll.reduction != "none" and dy.numel == 1:
        dy = replace(dy, shape=(), strides=(), aligned=False)
    return [NllProblem(direction, nll.reduction, x, specs["target"], specs.get("weight"), dy, nll.ignore_index)]


def _eager(t: Inputs, nll: Nll) -> Tensors:
    return [functional.nll_loss(*t, ignore_index=nll.ignore_index, reduction=nll.reduction)]


def _total_weight(t: Inputs, nll: Nll) -> Tensors:
    return [eager.weights(t.target, t.weight, nll.ignore_index, t.x.dtype).sum()]


def _eager_backward(t: BackwardInputs, nll: Nll) -> Tensors:
    dy = t.dy / t.total_weight if nll.reduction == "mean" else t.dy
    return [eager.gradient(dy, t.target, t.weight, t.x.shape[1], nll.ignore_index)]


def _backward(saved: Sequence[Any], nll: Nll, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    x, *others = saved
    return BACKWARD(BackwardInputs(grads[0], x.detach(), *others), nll)[0], None, None


FORWARD: Operator[Inputs, Nll] = Operator(
    "nll_loss",
    Inputs,
    Nll,
    _infer,
    _problems,
    _eager,
    Grad(lambda t, nll, outputs: (*t, outputs[1]), _backward, auxiliary=slice(1, None)),
    needs_atomics=lambda t, nll: t.x.dim() > 2 and nll.reduction != "none",
    auxiliary=_total_weight,
)
BACKWARD: Operator[BackwardInputs, Nll] = Operator(
    "nll_loss_backward", BackwardInputs, Nll, lambda t, nll: {"dx": Meta.like(t.x)}, _problems, _eager_backward
)
