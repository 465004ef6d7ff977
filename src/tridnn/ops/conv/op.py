"""FPROP is a convolution with its epilogue. BACKWARD is dgrad, wgrad and the bias gradient, as one plan.

A convolution is linear in each of x, w and dy, so the two derive each other to any order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.autograd import gradients_of
from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors, spread
from tridnn.bindings.torch_ops import batch_first
from tridnn.core import compat
from tridnn.core.epilogue import IDENTITY, Activation, Epilogue
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import Env
from tridnn.core.tensors import EIGHT_BIT_NAMES, dense_strides
from tridnn.ops.conv import eager
from tridnn.ops.conv.folding import folded
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.layout import check_same_dtype, result_layouts
from tridnn.ops.conv.problem import ConvProblem, unsupported_dtype
from tridnn.ops.pointwise.op import activation_backward

_DIRECTIONS = {"dx": "backward_data", "dw": "backward_weights", "db": "backward_bias"}


class Inputs(NamedTuple):
    x: Tensor
    w: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None


class BackwardInputs(NamedTuple):
    dy: Tensor
    x: Tensor
    w: Tensor


class Conv(NamedTuple):
    """A tuple has one entry, or one for each axis."""

    stride: tuple[int, ...] = (1,)
    pad_before: tuple[int, ...] = (0,)
    pad_after: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    output_padding: tuple[int, ...] = (0,)
    groups: int = 1
    transposed: bool = False
    padding_name: str = ""  # such as "same", which overrules the amounts
    padding_mode: str = "zeros"
    activation: Activation = IDENTITY
    wanted: tuple[int, ...] = ()  # for BACKWARD: whether to give each of dx, dw and db
    is_rnn: bool = False  # a recurrent layer's GEMM follows that layer's TF32 switch

    def geometry(self, w_shape: Sequence[int]) -> Geometry:
        padding = self.padding_name or list(zip(self.pad_before, self.pad_after, strict=True))
        rest = (self.dilation, self.groups, self.transposed, self.output_padding, self.padding_mode)
        return Geometry.of(w_shape, self.stride, padding, *rest)


def _infer(t: Inputs, conv: Conv) -> dict[str, Meta]:
    return {"y": Meta.dense(*result_layouts(t.x, t.w, conv.geometry(t.w.shape))["y"])}


def _infer_backward(t: BackwardInputs, conv: Conv) -> dict[str, Meta]:
    check_same_dtype({"input": t.x.dtype, "gradient": t.dy.dtype})
    layouts = result_layouts(t.x, t.w, conv.geometry(t.w.shape))
    if t.dy.shape != (shape := layouts["y"][0]):
        raise InvalidArgumentError(f"the output's gradient must have shape {shape}, not {tuple(t.dy.shape)}")
    return {name: Meta.dense(*layouts[name]) for name, wanted in zip(_DIRECTIONS, conv.wanted, strict=True) if wanted}


def _problems(specs: Specs, conv: Conv, env: Env) -> list[ConvProblem]:
    x, w = specs["x"], specs["w"]
    if x.dtype in EIGHT_BIT_NAMES:  # PyTorch's integers wrap around: only `scaled_conv` asks for saturation
        raise unsupported_dtype("x", x.dtype)
    geometry = conv.geometry(w.shape)
    tf32 = x.dtype == torch.float32 and (env.rnn_tf32 if conv.is_rnn else env.conv_tf32)
    if "y" in specs:
        epilogue = Epilogue(specs.get("scale"), specs.get("bias"), specs.get("residual"), conv.activation)
        return [ConvProblem("forward", x, w, specs["y"], geometry, tf32, epilogue)]
    operands = {"dx": (specs.get("dx", x), w), "dw": (x, specs.get("dw", w)), "db": (x, w)}
    wanted = [name for name in _DIRECTIONS if name in specs]
    return [ConvProblem(_DIRECTIONS[name], *operands[name], specs["dy"], geometry, tf32) for name in wanted]


def _eager(t: Inputs, conv: Conv) -> Tensors:
    geometry = conv.geometry([int(size) for size in t.w.shape])
    has_only_bias = t.scale is None and t.residual is None and conv.activation == IDENTITY
    if has_only_bias and (t.bias is None or t.bias.dtype == t.x.dtype):
        return [eager.convolve(t.x, t.w, t.bias, geometry)]
    return [eager.apply_epilogue(eager.convolve(t.x, t.w, None, geometry), *t[2:], conv.activation)]


def _eager_backward(t: BackwardInputs, conv: Conv) -> Tensors:
    flat = Inputs(t.x, t.w, None, t.dy.new_zeros(t.dy.shape[1]))
    needs_grad = [bool(each) for each in (*conv.wanted[:2], False, conv.wanted[2], False)]
    found = gradients_of(lambda inputs: _eager(inputs, conv), FPROP, flat, [t.dy], needs_grad)
    return [each for each in found if each is not None]


def _linear(conv: Conv, x: Tensor | None, w: Tensor | None, *epilogue: Tensor | None) -> Tensor | None:
    """The convolution with no activation, or None where a factor is."""
    if x is None or w is None:
        return None
    return FPROP(Inputs(x, w, *epilogue), conv._replace(activation=IDENTITY, wanted=()))[0]


def gradients(dy: Tensor, x: Tensor, w: Tensor, conv: Conv, wanted: Sequence[bool]) -> list[Tensor | None]:
    """dx, dw and db, each where it is wanted."""
    if wanted[0] and conv.padding_mode != "zeros":
        geometry = conv.geometry(w.shape)
        shape = (*x.shape[:2], *map(sum, zip(geometry.pad_before, x.shape[2:], geometry.pad_after, strict=True)))
        like_padded = x.new_empty_strided(shape, dense_strides(shape, compat.suggests_channels_last(x))).detach()
        unpadded = conv._replace(pad_before=(0,), pad_after=(0,), padding_name="", padding_mode="zeros")
        dx: Any = gradients(dy, like_padded, w, unpadded, (True, False, False))[0]
        return [folded(dx, geometry), *gradients(dy, x, w, conv, (False, *wanted[1:]))[1:]]
    attrs = conv._replace(activation=IDENTITY, wanted=tuple(map(int, wanted)))
    return spread(BACKWARD(BackwardInputs(dy, x, w), attrs) if any(wanted) else (), wanted)


def _slope_is_in_output(conv: Conv, dtype: torch.dtype) -> bool:
    return conv.activation != IDENTITY and conv.activation.has_same_slope_at_output(dtype)


def _save(t: Inputs, conv: Conv, outputs: Tensors) -> Optionals:
    """The activation's input is never kept: its slope is read off the output, or the input is computed again."""
    return t[:3] if conv.activation == IDENTITY else (*t[:3], outputs[0]) if _slope_is_in_output(conv, t.x.dtype) else t


def _times_slope(grad: Tensor, saved: Sequence[Any], conv: Conv) -> Tensor:
    if conv.activation == IDENTITY:
        return grad
    at = saved[-1] if _slope_is_in_output(conv, grad.dtype) else _linear(conv, *saved)
    return activation_backward(grad, at, conv.activation)  # type: ignore[arg-type]


def _backward(saved: Sequence[Any], conv: Conv, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    """The scale acts on the weight here, which is much smaller than the gradient."""
    (x, w, scale), (needs_x, needs_w, needs_scale, needs_bias, needs_residual) = saved[:3], needs_grad
    dz = _times_slope(grads[0], saved, conv)
    dx, dw, dbias = gradients(dz, x, _scaled(w, scale), conv, (needs_x, needs_w or needs_scale, needs_bias))
    dscale = _dot_per_filter(dw, w) if dw is not None and needs_scale else None
    return dx, _scaled(dw, scale) if dw is not None and needs_w else None, dscale, dbias, dz if needs_residual else None


def _tangent(saved: Sequence[Any], conv: Conv, tangents: Optionals) -> Optionals:
    (x, w, scale), (dx, dw, dscale, dbias, dresidual) = saved[:3], tangents
    through_x = _linear(conv, torch.zeros_like(x) if dx is None else dx, w, scale, dbias, dresidual)
    dz: Any = _sum(through_x, _linear(conv, x, dw, scale), None if dscale is None else _linear(conv, x, w, dscale))
    return [_times_slope(dz, saved, conv)]


def _double_backward(saved: Tensors, conv: Conv, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    """The gradient of dx takes the place of x, and that of dw the place of w."""
    (dy, x, w), (ddx, ddw, ddb) = saved, spread(grads, conv.wanted)
    through_bias = None if ddb is None else eager.along_first(ddb, dy.dim() - 1).expand(dy.shape).contiguous()
    return (
        _sum(_linear(conv, ddx, w), _linear(conv, x, ddw), through_bias) if needs_grad[0] else None,
        None if ddw is None else gradients(dy, x, ddw, conv, (needs_grad[1], False, False))[0],
        None if ddx is None else gradients(dy, ddx, w, conv, (False, needs_grad[2], False))[1],
    )


def _backward_tangent(saved: Tensors, conv: Conv, tangents: Optionals) -> Optionals:
    (dy, x, w), (ddy, dx, dw), wanted = saved, tangents, [bool(each) for each in conv.wanted]
    terms = [gradients(torch.zeros_like(dy) if ddy is None else ddy, x, w, conv, wanted)]
    terms += [gradients(dy, x, dw, conv, (wanted[0], False, False))] if dw is not None else []
    terms += [gradients(dy, dx, w, conv, (False, wanted[1], False))] if dx is not None else []
    return [_sum(*each) for each, is_wanted in zip(zip(*terms, strict=True), wanted, strict=True) if is_wanted]


def _sum(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _scaled(w: Tensor, scale: Tensor | None) -> Tensor:
    return w if scale is None else (w * eager.along_first(scale, w.dim())).to(w.dtype)


def _dot_per_filter(one: Tensor, other: Tensor) -> Tensor:
    """As the wgrad of a depthwise layer with one tap, so that it sums in a fixed order."""
    taps, conv = one.new_empty((one.shape[0], 1, 1)).detach(), Conv(groups=int(one.shape[0]), wanted=(0, 1, 0))
    return BACKWARD(BackwardInputs(one.flatten(1)[None], other.flatten(1)[None], taps), conv)[0].flatten()


def _merged(tensor: Tensor | None, dim: int | None, size: int, axis: int) -> Any:
    """Merges vmap's dimension into `axis`, as its outer part."""
    return None if tensor is None else batch_first(tensor, dim, size).movedim(0, axis).flatten(axis, axis + 1)


def _vmap(size: int, dims: Any, t: Inputs, conv: Conv) -> tuple[Tensors, list[int]]:
    """With one layer for all, vmap's dimension joins the samples. Otherwise each entry brings its own groups."""
    axis, layer = int(any(dim is not None for dim in dims[1:4])), t[1:4]
    if axis:
        layer = tuple(_merged(tensor, dim, size, 0) for tensor, dim in zip(layer, dims[1:4], strict=True))
    x, residual = _merged(t.x, dims.x, size, axis), _merged(t.residual, dims.residual, size, axis)
    (y,) = FPROP(Inputs(x, *layer, residual), conv._replace(groups=conv.groups * size**axis))
    return [y.unflatten(axis, (size, -1))], [axis]


def _backward_vmap(size: int, dims: Any, t: BackwardInputs, conv: Conv) -> tuple[Tensors, list[int]]:
    """As `_vmap`, but a gradient that sums over the samples must keep the entries apart."""
    axis = int(dims.w is not None or any(conv.wanted[1:]))
    dy, x = _merged(t.dy, dims.dy, size, axis), _merged(t.x, dims.x, size, axis)
    w = _merged(t.w, dims.w, size, 0) if axis else t.w
    outputs = BACKWARD(BackwardInputs(dy, x, w), conv._replace(groups=conv.groups * size**axis))
    axes = [axis] * conv.wanted[0] + [0] * sum(conv.wanted[1:])
    return [output.unflatten(each, (size, -1)) for output, each in zip(outputs, axes, strict=True)], axes


def _flops(t: Inputs | BackwardInputs, conv: Conv) -> int:
    """By PyTorch's own formulas, so that the count is the one that it gives for these layers."""
    from torch.utils.flop_counter import flop_registry

    aten, settings = torch.ops.aten, (None, None, None, None, conv.transposed, None, conv.groups)
    if isinstance(t, Inputs):
        return flop_registry[aten.convolution](t.x, t.w, *settings, out_val=_infer(t, conv)["y"].shape)
    return flop_registry[aten.convolution_backward](*t, *settings, conv.wanted, out_val=(t.x, t.w, None))


FPROP: Operator[Inputs, Conv] = Operator(
    "convolution",
    Inputs,
    Conv,
    _infer,
    _problems,
    _eager,
    Grad(_save, _backward, _tangent),
    _vmap,
    flops=_flops,
    takes_empty=True,
)
_BACKWARD_GRAD: Grad[BackwardInputs, Conv] = Grad(lambda t, conv, outputs: t, _double_backward, _backward_tangent)
BACKWARD: Operator[BackwardInputs, Conv] = Operator(
    "convolution_backward",
    BackwardInputs,
    Conv,
    _infer_backward,
    _problems,
    _eager_backward,
    _BACKWARD_GRAD,
    _backward_vmap,
    flops=_flops,
    takes_empty=True,
)
