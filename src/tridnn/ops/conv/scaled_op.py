"""SCALED is a forward convolution of 8-bit operands, with their scales and its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Meta, Specs, Tensors
from tridnn.core.epilogue import Activation, Epilogue
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import Env
from tridnn.core.tensors import EIGHT_BIT_NAMES, rounded_to
from tridnn.ops.conv import eager
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.layout import scaled_result_layout
from tridnn.ops.conv.problem import ConvProblem, with_vector_scales


class ScaledInputs(NamedTuple):
    x: Tensor
    w: Tensor
    scale: Tensor  # of the weights
    input_scale: Tensor
    bias: Tensor | None
    residual: Tensor | None
    residual_scale: Tensor | None
    output_scale: Tensor | None


class ScaledConv(NamedTuple):
    """As `Conv`."""

    stride: tuple[int, ...]
    pad_before: tuple[int, ...]
    pad_after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_name: str
    activation: Activation
    out_dtype: torch.dtype

    def geometry(self, w_shape: Sequence[int]) -> Geometry:
        padding = self.padding_name or list(zip(self.pad_before, self.pad_after, strict=True))
        return Geometry.of(w_shape, self.stride, padding, self.dilation, self.groups)


def check_dtypes(t: ScaledInputs, out_dtype: torch.dtype) -> None:
    """What `scaled_conv` asks beyond the problem, which takes 8 bits without a scale."""
    if t.x.dtype not in EIGHT_BIT_NAMES:
        raise InvalidArgumentError(f"input must be int8, float8_e4m3fn or float8_e5m2, not {t.x.dtype}")
    if t.scale.dtype != torch.float32 or t.input_scale.dtype != torch.float32:
        raise InvalidArgumentError(f"scales must be float32, not {t.input_scale.dtype} and {t.scale.dtype}")
    if not isinstance(out_dtype, torch.dtype):
        raise InvalidArgumentError(f"out_dtype must be a torch.dtype, not {out_dtype!r}")
    if t.output_scale is None and out_dtype in EIGHT_BIT_NAMES:
        raise InvalidArgumentError(f"a result of {out_dtype} needs output_scale")
    if t.residual is not None and t.residual_scale is None and t.residual.dtype in EIGHT_BIT_NAMES:
        raise InvalidArgumentError(f"a residual of {t.residual.dtype} needs residual_scale")


def _infer(t: ScaledInputs, conv: ScaledConv) -> dict[str, Meta]:
    return {"y": Meta.dense(*scaled_result_layout(t.x, t.w, conv.geometry(t.w.shape), conv.out_dtype))}


def _problems(specs: Specs, conv: ScaledConv, env: Env) -> list[ConvProblem]:
    scale, filters = specs["scale"], specs["w"].shape[0]
    strides = [stride for size, stride in zip(scale.shape, scale.strides, strict=True) if size != 1] or [0]
    if len(strides) > 1 or scale.numel not in (1, filters):
        raise InvalidArgumentError(f"weight_scale must be one value or a vector of {filters}, not shape {scale.shape}")
    operands = with_vector_scales(specs) | {"scale": replace(scale, shape=(filters,), strides=tuple(strides))}
    epilogue = Epilogue.of(operands, conv.activation)
    return [
        ConvProblem("forward", specs["x"], specs["w"], specs["y"], conv.geometry(specs["w"].shape), False, epilogue)
    ]


def _eager(t: ScaledInputs, conv: ScaledConv) -> Tensors:
    """In float64, which holds sums of int8 exactly, and which autocast leaves alone."""
    geometry = conv.geometry([int(size) for size in t.w.shape])
    acc = eager.convolve(t.x.double(), t.w.double(), None, geometry)
    residual = None if t.residual is None else t.residual.double()
    if residual is not None and t.residual_scale is not None:
        residual = residual * t.residual_scale.reshape(())
    y = eager.apply_epilogue(acc, t.scale.double() * t.input_scale.reshape(()), t.bias, residual, conv.activation)
    y = rounded_to(y if t.output_scale is None else y / t.output_scale.reshape(()), conv.out_dtype)
    _, _, is_channels_last = scaled_result_layout(t.x, t.w, geometry, conv.out_dtype)
    return [y.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else y.contiguous()]


SCALED: Operator[ScaledInputs, ScaledConv] = Operator(
    "scaled_conv", ScaledInputs, ScaledConv, _infer, _problems, _eager, takes_empty=True, dtypes=EIGHT_BIT_NAMES
)
