"""The grid sampler and its gradients. As in PyTorch, the results are contiguous."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors
from tridnn.core.options import Env
from tridnn.ops.grid_sample import eager
from tridnn.ops.grid_sample.problem import GridSampleProblem, output_shape


class Inputs(NamedTuple):
    x: Tensor
    grid: Tensor


class BackwardInputs(NamedTuple):
    dy: Tensor
    x: Tensor
    grid: Tensor


class Sampler(NamedTuple):
    mode: str
    padding: str
    align_corners: bool
    gives_dx: bool = False


def _infer(t: Inputs, sampler: Sampler) -> dict[str, Meta]:
    return {"y": Meta.dense(output_shape(t.x.shape, t.grid.shape), t.x.dtype)}


def _infer_backward(t: BackwardInputs, sampler: Sampler) -> dict[str, Meta]:
    dx = {"dx": Meta.dense(t.x.shape, t.x.dtype)} if sampler.gives_dx else {}
    return dx | {"dgrid": Meta.dense(t.grid.shape, t.grid.dtype)}


def _problems(specs: Specs, sampler: Sampler, env: Env) -> list[GridSampleProblem]:
    direction = "forward" if "y" in specs else "backward" if sampler.gives_dx else "backward_grid"
    operands = (specs["x"], specs["grid"], specs.get("dy"))
    return [GridSampleProblem(direction, sampler.mode, *operands, sampler.padding, sampler.align_corners)]


def _backward(saved: Sequence[Any], sampler: Sampler, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    *dx, dgrid = BACKWARD(BackwardInputs(grads[0], *saved), sampler._replace(gives_dx=needs_grad[0]))
    return dx[0] if dx else None, dgrid


FORWARD: Operator[Inputs, Sampler] = Operator(
    "grid_sample",
    Inputs,
    Sampler,
    _infer,
    _problems,
    lambda t, sampler: [functional.grid_sample(*t, sampler.mode, sampler.padding, sampler.align_corners)],
    Grad(lambda t, sampler, outputs: t, _backward),
    needs_atomics=lambda t, sampler: t.x.requires_grad and torch.is_grad_enabled(),
)
BACKWARD: Operator[BackwardInputs, Sampler] = Operator(
    "grid_sample_backward",
    BackwardInputs,
    Sampler,
    _infer_backward,
    _problems,
    lambda t, sampler: eager.gradients(t.dy, t.x, t.grid, *sampler),
    needs_atomics=lambda t, sampler: sampler.gives_dx,
)
