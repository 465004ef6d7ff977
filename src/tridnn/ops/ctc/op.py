"""The CTC loss of each sample. Its gradient is computed with it, since the two recursions can run side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors
from tridnn.core.errors import InvalidArgumentError, TridnnError
from tridnn.core.options import Env
from tridnn.core.tensors import accumulator_dtype
from tridnn.ops.ctc import eager
from tridnn.ops.ctc.problem import CtcProblem


class Inputs(NamedTuple):
    x: Tensor
    targets: Tensor
    lengths: Tensor


class Ctc(NamedTuple):
    blank: int
    zero_infinity: bool
    gives_gradient: bool


def _infer(t: Inputs, ctc: Ctc) -> dict[str, Meta]:
    loss = {"loss": Meta.dense(t.x.shape[1:2], accumulator_dtype(t.x.dtype))}
    return loss | {"dx": Meta.dense(t.x.shape, t.x.dtype)} if ctc.gives_gradient else loss


def _problems(specs: Specs, ctc: Ctc, env: Env) -> list[CtcProblem]:
    direction = "training" if ctc.gives_gradient else "inference"
    problem = CtcProblem(direction, specs["x"], specs["targets"].shape[-1], ctc.blank, ctc.zero_infinity)
    for name, spec in problem.inputs.items():
        if (specs[name].shape, specs[name].dtype) != (spec.shape, spec.dtype):
            raise InvalidArgumentError(f"{name} must have shape {spec.shape} and dtype {spec.dtype}")
    return [problem]


def _stage(launch: Callable[[Inputs, Ctc], Tensors], t: Inputs, ctc: Ctc) -> Tensors:
    return launch(Inputs(t.x, t.targets.contiguous(), t.lengths.contiguous()), ctc)


def _backward(saved: Sequence[Any], ctc: Ctc, grads: Sequence[Any], needs_grad: Sequence[bool]) -> Optionals:
    if ctc.gives_gradient and grads[1] is not None:
        raise TridnnError("ctc_loss has no second derivative")
    # vmap can hide from the forward pass that a gradient will be needed.
    dx = saved[0] if ctc.gives_gradient else CTC(Inputs(*saved), ctc._replace(gives_gradient=True))[1]
    return (dx * grads[0][:, None]).to(dx.dtype), None, None


CTC: Operator[Inputs, Ctc] = Operator(
    "ctc_loss",
    Inputs,
    Ctc,
    _infer,
    _problems,
    lambda t, ctc: [eager.losses(*t, ctc.blank, ctc.zero_infinity)],
    Grad(lambda t, ctc, outputs: outputs[1:] if ctc.gives_gradient else t, _backward),
    stage=_stage,
    needs_atomics=lambda t, ctc: t.x.requires_grad and torch.is_grad_enabled(),
    auxiliary=lambda t, ctc: [eager.gradient(*t, ctc.blank, ctc.zero_infinity)] if ctc.gives_gradient else [],
)
