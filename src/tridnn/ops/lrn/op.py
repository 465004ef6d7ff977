"""Local response norm and its gradient. As in PyTorch, the results are laid out as x is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.fallback import pullback
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors
from tridnn.core.options import Env
from tridnn.ops.lrn.eager import normalize
from tridnn.ops.lrn.problem import LrnProblem


class Inputs(NamedTuple):
    x: Tensor


class BackwardInputs(NamedTuple):
    x: Tensor
    dy: Tensor


class Lrn(NamedTuple):
    size: int
    fp32_output: bool
    alpha: float
    beta: float
    k: float


def _infer(t: Inputs | BackwardInputs, lrn: Lrn) -> dict[str, Meta]:
    if isinstance(t, BackwardInputs):
        return {"dx": Meta.like(t.x)}
    return {"y": Meta.like(t.x)._replace(dtype=torch.float32 if lrn.fp32_output else t.x.dtype)}


def _problems(specs: Specs, lrn: Lrn, env: Env) -> list[LrnProblem]:
    direction, result = ("forward", specs["y"]) if "y" in specs else ("backward", specs["dx"])
    return [LrnProblem(direction, lrn.size, specs["x"], result, specs.get("dy"))]


def _eager(t: Inputs | BackwardInputs, lrn: Lrn) -> Tensors:
    if isinstance(t, BackwardInputs):
        return pullback(lambda x: _eager(Inputs(x), lrn), [t.x], [t.dy])
    return [normalize(t.x.float() if lrn.fp32_output else t.x, lrn.size, lrn.alpha, lrn.beta, lrn.k)]


def _backward(saved: Tensors, lrn: Lrn, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    return BACKWARD(BackwardInputs(saved[0], grads[0]), lrn)


_GRAD: Grad[Inputs, Lrn] = Grad(lambda t, lrn, outputs: t, _backward)
FORWARD = Operator("lrn", Inputs, Lrn, _infer, _problems, _eager, _GRAD)
BACKWARD = Operator("lrn_backward", BackwardInputs, Lrn, _infer, _problems, _eager)
