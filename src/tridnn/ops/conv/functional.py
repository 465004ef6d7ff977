"""The public convolutions, with the signatures of torch.nn.functional and torch.ops.aten, and aten's overrides.

Beyond PyTorch's forms, padding may be "causal", or a (before, after) pair for each axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.entries import autocast, memoized, overrides, public
from tridnn.bindings.op import Optionals, Tensors, spread
from tridnn.bindings.yielding import leave_gemm_to_pytorch_if_untimed
from tridnn.core.epilogue import Activation
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer, as_integers
from tridnn.ops.conv.geometry import Padding, Sizes
from tridnn.ops.conv.layout import check_same_dtype
from tridnn.ops.conv.op import BACKWARD, FPROP, BackwardInputs, Conv, Inputs, gradients
from tridnn.ops.conv.scaled_op import SCALED, ScaledConv, ScaledInputs, check_dtypes


@public(torch.conv1d)
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return _convolve(1, input, weight, bias, attrs_of(stride, padding, dilation, False, 0, groups))


@public(torch.conv2d)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return _convolve(2, input, weight, bias, attrs_of(stride, padding, dilation, False, 0, groups))


@public(torch.conv3d)
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    return _convolve(3, input, weight, bias, attrs_of(stride, padding, dilation, False, 0, groups))


@public(torch.conv_transpose1d)
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`."""
    return _convolve(1, input, weight, bias, attrs_of(stride, padding, dilation, True, output_padding, groups))


@public(torch.conv_transpose2d)
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`."""
    return _convolve(2, input, weight, bias, attrs_of(stride, padding, dilation, True, output_padding, groups))


@public(torch.conv_transpose3d)
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose3d`."""
    return _convolve(3, input, weight, bias, attrs_of(stride, padding, dilation, True, output_padding, groups))


@public()
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    """As `torch.ops.aten.convolution`."""
    return FPROP(
        _inputs(*autocast(input, weight, bias)), attrs_of(stride, padding, dilation, transposed, output_padding, groups)
    )[0]


@public()
def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> Optionals:
    """As `torch.ops.aten.convolution_backward`: the gradients of input, weight and bias that the mask asks for."""
    if len(output_mask) != 3:
        raise InvalidArgumentError(f"output_mask must have three entries, not {len(output_mask)}")
    conv = attrs_of(stride, padding, dilation, transposed, output_padding, groups)
    return tuple(gradients(grad_output, input, weight, conv, output_mask))


@public()
def conv_bias_activation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = "relu",
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
) -> Tensor:
    """`activation(convolution(input, weight) * scale + bias + residual)` in 1 to 3 dimensions, rounded once.

    activation: identity, relu, elu, gelu, gelu_tanh, silu, hardswish, sigmoid, tanh, softplus or abs; also relu6,
        leaky_relu and swish. Parameters follow the name, as in "relu,lower:-1,upper:1" and "leaky_relu,slope:0.2".
    scale, bias: one entry per output channel. residual: the output's shape. Each may have any floating-point dtype.
    padding: as in `conv2d`, so also "causal". padding_mode: "zeros", "reflect", "replicate", "circular" or "causal".
    """
    if padding_mode == "causal":
        if padding not in (0, "causal"):
            raise InvalidArgumentError(f"padding_mode='causal' sets the padding itself, and got padding={padding!r}")
        padding, padding_mode = "causal", "zeros"
    conv = attrs_of(stride, padding, dilation, False, 0, groups, padding_mode, activation)
    input, weight = autocast(input, weight)
    return _batched(weight.dim() - 2, Inputs(input, weight, scale, bias, residual), conv)


@public()
def scaled_conv(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    output_scale: Tensor | None = None,
) -> Tensor:
    """`activation(convolution(input, weight) + bias + residual)` on 8-bit operands, in 1 to 3 dimensions.

    A real value is the stored one times its scale. Scales are float32 tensors of one element, and `weight_scale` may
    have one for each output channel.

    input, weight: both int8, or each float8_e4m3fn or float8_e5m2.
    residual: the output's shape. In 8 bits it needs `residual_scale`.
    out_dtype: bfloat16, float16, float32, or an 8-bit type, which needs `output_scale` and saturates.
    activation: as in `conv_bias_activation`.
    """
    conv = attrs_of(stride, padding, dilation, False, 0, groups, "zeros", activation)
    t = ScaledInputs(input, weight, weight_scale, input_scale, bias, residual, residual_scale, output_scale)
    check_dtypes(t, out_dtype)
    attrs = ScaledConv(*conv[:4], conv.groups, conv.padding_name, conv.activation, out_dtype)
    if input.dim() != weight.dim() - 1:
        return SCALED(t, attrs)[0]
    return SCALED(t._replace(x=input[None], residual=None if residual is None else residual[None]), attrs)[0].squeeze(0)


@overrides("convolution", "_convolution")
def _aten_forward(x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    conv = attrs_of(*settings[:6])  # `_convolution` adds cuDNN's switches
    if min(conv.output_padding, default=0) < 0:  # PyTorch minds this even where it does not transpose
        raise InvalidArgumentError(f"output_padding must be at least 0, not {conv.output_padding}")
    return _run_for_aten(FPROP, _inputs(x, w, bias), conv)[0]


@overrides("convolution_backward")
def _aten_backward(dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Sizes | None, *settings: Any) -> Optionals:
    *geometry, output_mask = settings
    conv = attrs_of(*geometry)._replace(wanted=tuple(map(int, output_mask)))
    found = _run_for_aten(BACKWARD, BackwardInputs(dy, x, w), conv) if any(conv.wanted) else ()
    return tuple(spread(found, conv.wanted))


def _run_for_aten(op: Operator[Any, Conv], t: Inputs | BackwardInputs, conv: Conv) -> Tensors:
    if conv.groups == 1 or t.w.shape[1:2] != (1,):  # every GPU runs the depthwise kernels that were timed
        leave_gemm_to_pytorch_if_untimed(op, t, conv)
    return op.run(t, conv)


@memoized
def attrs_of(
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    padding_mode: str = "zeros",
    activation: str | None = None,
) -> Conv:
    name, amounts = (padding, 0) if isinstance(padding, str) else ("", padding)
    if isinstance(amounts, list | tuple) and any(isinstance(each, list | tuple) for each in amounts):
        pairs = [each if isinstance(each, list | tuple) and len(each) == 2 else (each, each) for each in amounts]
        before, after = (as_integers("padding", side) for side in zip(*pairs, strict=True))
    else:
        before = after = as_integers("padding", amounts)
    return Conv(
        as_integers("stride", stride),
        before,
        after,
        as_integers("dilation", dilation),
        as_integers("output_padding", output_padding),
        as_integer("groups", groups),
        bool(transposed),
        name,
        padding_mode,
        Activation.of(activation),
    )


def _inputs(x: Tensor, w: Tensor, bias: Tensor | None) -> Inputs:
    if bias is not None and bias.dtype != x.dtype:  # an epilogue would take it, and PyTorch's convolution does not
        check_same_dtype({"input": x.dtype, "bias": bias.dtype})
    return Inputs(x, w, None, bias)


def _convolve(rank: int, x: Tensor, w: Tensor, bias: Tensor | None, conv: Conv) -> Tensor:
    return _batched(rank, _inputs(*autocast(x, w, bias)), conv)


def _batched(rank: int, t: Inputs, conv: Conv) -> Tensor:
    if t.w.dim() != rank + 2 or not rank + 1 <= t.x.dim() <= rank + 2:
        raise InvalidArgumentError(
            f"a {rank}-D convolution takes an input of {rank + 1} or {rank + 2} dimensions and a weight of "
            f"{rank + 2}, not shapes {tuple(t.x.shape)} and {tuple(t.w.shape)}"
        )
    if t.x.dim() == rank + 2:
        return FPROP(t, conv)[0]
    return FPROP(Inputs(t.x[None], t.w, t.scale, t.bias, None if t.residual is None else t.residual[None]), conv)[
        0
    ].squeeze(0)
