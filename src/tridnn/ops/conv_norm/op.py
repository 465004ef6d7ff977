"""Convolutions with the norms beside them. These take plain tensors only: a tracer sees their parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.op import Grad, Meta, Op, Optionals, Specs, Tensors
from tridnn.core.epilogue import IDENTITY, Epilogue
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import Env
from tridnn.core.problem import Problem
from tridnn.ops.conv import op as conv_op
from tridnn.ops.conv.op import Conv
from tridnn.ops.conv_norm.problem import CONV_PREFIX, ConvNormProblem
from tridnn.ops.norm import op as norm_op
from tridnn.ops.norm.op import Norm


class ConvNorm(NamedTuple):
    conv: Conv
    norm: Norm  # with the default scalars, since it is in the key
    eps: float
    momentum: float

    @staticmethod
    def of(conv: Conv, norm: Norm) -> ConvNorm:
        return ConvNorm(conv, Norm(*norm[:-2]), norm.eps, norm.momentum)

    @property
    def whole_norm(self) -> Norm:
        return self.norm._replace(eps=self.eps, momentum=self.momentum)


def _of_conv(specs: Specs) -> dict[str, Any]:
    return {name.removeprefix(CONV_PREFIX): spec for name, spec in specs.items() if name.startswith(CONV_PREFIX)}


# Forward. The outputs are y, the convolution's result x, and the norm's others.


class Inputs(NamedTuple):
    conv_x: Tensor
    conv_w: Tensor
    conv_bias: Tensor | None
    conv_residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None

    @property
    def of_conv(self) -> conv_op.Inputs:
        return conv_op.Inputs(self.conv_x, self.conv_w, None, self.conv_bias, self.conv_residual)

    def of_norm(self, x: Tensor) -> norm_op.Inputs:
        return norm_op.Inputs(x, *self[4:])


def _infer(t: Inputs, attrs: ConvNorm) -> dict[str, Meta]:
    x = conv_op.FPROP.infer(t.of_conv, attrs.conv)["y"]
    outputs = norm_op.FORWARD.infer(t.of_norm(x.empty(t.conv_x)), attrs.norm)
    return {"y": outputs["y"], "x": x, **outputs}


def _problems(specs: Specs, attrs: ConvNorm, env: Env) -> list[Problem]:
    (conv,) = conv_op.FPROP.problems(_of_conv(specs) | {"y": specs["x"]}, attrs.conv, env)
    if attrs.norm.statistics != "group" and specs["x"].numel == specs["mean"].numel:
        raise InvalidArgumentError(f"{attrs.norm.statistics} statistics need more than one value")
    return [ConvNormProblem(conv, *norm_op.FORWARD.problems(specs, attrs.norm, env))]  # type: ignore[arg-type]


def _eager(t: Inputs, attrs: ConvNorm) -> Tensors:
    (x,), norm = conv_op.FPROP.eager(t.of_conv, attrs.conv), attrs.whole_norm
    return [*norm_op.FORWARD.eager(t.of_norm(x), norm), x, *norm_op.FORWARD.auxiliary(t.of_norm(x.detach()), norm)]


def _save(t: Inputs, attrs: ConvNorm, outputs: Tensors) -> Optionals:
    y, x, *others = outputs
    return t.conv_x, t.conv_w, *norm_op.GRAD.save(t.of_norm(x), attrs.norm, [y, *others])


def _backward(saved: Sequence[Any], attrs: ConvNorm, grads: Optionals, needs_grad: Sequence[bool]) -> Optionals:
    """x has a gradient of its own only when this pass is differentiated in turn."""
    dx, of_norm = grads[1], [None] * 5
    if grads[0] is not None:
        through_y, *of_norm = norm_op.GRAD.backward(saved[2:], attrs.whole_norm, grads, (True, *needs_grad[4:]))  # type: ignore[assignment]
        dx = through_y if dx is None else dx + through_y  # type: ignore[operator]
    assert dx is not None
    return *conv_op.gradients(dx, *saved[:2], attrs.conv, needs_grad[:3]), dx if needs_grad[3] else None, *of_norm  # type: ignore[call-arg]


FORWARD: Op[Inputs, ConvNorm] = Op(
    "conv_norm",
    Inputs,
    ConvNorm,
    _infer,
    _problems,
    _eager,
    Grad(_save, _backward, auxiliary=slice(2, None)),
    mutates=lambda attrs: norm_op.FORWARD.mutates(attrs.norm),
)


# In inference, a batch norm and its epilogue fold into the convolution's.


class FoldedInputs(NamedTuple):
    x: Tensor
    w: Tensor
    scale: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    mean: Tensor
    variance: Tensor


def _infer_folded(t: FoldedInputs, attrs: ConvNorm) -> dict[str, Meta]:
    return dict(conv_op.FPROP.infer(conv_op.Inputs(t.x, t.w), attrs.conv))


def _folded_problems(specs: Specs, attrs: ConvNorm, env: Env) -> list[Problem]:
    (conv,) = conv_op.FPROP.problems(specs, attrs.conv, env)
    return [replace(conv, epilogue=Epilogue.of(specs, attrs.norm.activation))]  # type: ignore[type-var]


def _eager_folded(t: FoldedInputs, attrs: ConvNorm) -> Tensors:
    (x,) = conv_op.FPROP.eager(conv_op.Inputs(t.x, t.w), attrs.conv)
    return norm_op.FORWARD.eager(norm_op.Inputs(x, *t[2:]), attrs.whole_norm)


FOLDED: Op[FoldedInputs, ConvNorm] = Op(
    "conv_folded_norm", FoldedInputs, ConvNorm, _infer_folded, _folded_problems, _eager_folded
)


# Backward: a dgrad plus the gradient that came by a residual connection, alone or with the norm before them.


class DgradInputs(NamedTuple):
    dy: Tensor
    w: Tensor
    residual: Tensor


def _dgrad_problems(specs: Specs, conv: Conv, env: Env) -> list[Problem]:
    (dgrad,) = conv_op.BACKWARD.problems({**specs, "x": specs["dx"]}, conv, env)
    return [replace(dgrad, epilogue=Epilogue(residual=specs.get("residual")))]  # type: ignore[type-var]


def _eager_dgrad(dy: Tensor, w: Tensor, residual: Tensor | None, like: Tensor, conv: Conv) -> Tensor:
    stride, padding, _, dilation, extra, groups, transposed, *_ = conv.geometry(w.shape)
    settings = (stride, padding, dilation, transposed, extra, groups)
    dx = torch.ops.aten.convolution_backward(dy, like.to(dy.dtype), w, None, *settings, (True, False, False))[0]
    return dx if residual is None else dx + residual


DGRAD: Op[DgradInputs, Conv] = Op(
    "dgrad_residual",
    DgradInputs,
    Conv,
    lambda t, conv: {"dx": Meta.like(t.residual)},
    _dgrad_problems,
    lambda t, conv: [_eager_dgrad(*t, t.residual, conv)],
)


class BackwardInputs(NamedTuple):
    conv_dy: Tensor
    conv_w: Tensor
    conv_residual: Tensor | None
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    mean: Tensor
    invstd: Tensor
    mask: Tensor | None

    def of_norm(self, dy: Tensor) -> norm_op.BackwardInputs:
        return norm_op.BackwardInputs(*self[3:7], None, None, dy, *self[7:])


def _infer_backward(t: BackwardInputs, attrs: ConvNorm) -> dict[str, Meta]:
    outputs = dict(norm_op.BACKWARD.infer(t.of_norm(t.x), attrs.norm))
    return outputs | {"dy": outputs["dx"]} if attrs.norm.activation == IDENTITY else outputs


def _backward_problems(specs: Specs, attrs: ConvNorm, env: Env) -> list[Problem]:
    dy = specs.get("dy", specs["dx"])
    (dgrad,) = _dgrad_problems(_of_conv(specs) | {"dx": dy}, attrs.conv, env)
    return [ConvNormProblem(dgrad, *norm_op.BACKWARD.problems({**specs, "dy": dy}, attrs.norm, env))]  # type: ignore[arg-type]


def _eager_backward(t: BackwardInputs, attrs: ConvNorm) -> Tensors:
    dy = _eager_dgrad(*t[:4], attrs.conv)
    return [*norm_op.BACKWARD.eager(t.of_norm(dy), attrs.whole_norm), dy]


BACKWARD: Op[BackwardInputs, ConvNorm] = Op(
    "conv_norm_backward", BackwardInputs, ConvNorm, _infer_backward, _backward_problems, _eager_backward
)
