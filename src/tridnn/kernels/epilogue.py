"""The epilogue on the device. Every solver applies it through `apply_epilogue`.

Gluon kernels call it too, so nothing here makes a tensor that would need a layout.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.epilogue import EPSILON, PER_TENSOR_SCALES, Activation
from tridnn.core.schedule import Scalar, View
from tridnn.kernels.activations import DeviceActivation, activate, device_activation
from tridnn.kernels.indexing import address, strided
from tridnn.kernels.precision import widen


class DeviceEpilogue(NamedTuple):
    scale: Any
    bias: Any
    residual: Any
    activation: DeviceActivation
    running: Any = None  # mean, variance, and eps as two fp32 terms
    input_scale: Any = None
    residual_scale: Any = None
    output_scale: Any = None


def device_epilogue(operands: Mapping[str, View], activation: Activation, int64_index: bool) -> DeviceEpilogue:
    scale, bias, residual, mean, variance = (
        strided(operands[name], int64_index) if name in operands else None
        for name in ("scale", "bias", "residual", "mean", "variance")
    )
    running = mean and (mean, variance, Scalar.pair("eps", EPSILON))
    scales = (replace(operands[name], aligned=False) if name in operands else None for name in PER_TENSOR_SCALES)
    return DeviceEpilogue(scale, bias, residual, device_activation(activation), running, *scales)


@triton.jit
def add_two_terms(terms: tl.tuple, like: tl.tensor) -> Any:
    """Rebuilds a scalar that was passed as two fp32 terms, so that fp64 kernels get more than fp32's digits."""
    return terms[0].to(like.dtype) + terms[1].to(like.dtype)


@triton.jit
def load_residual(epilogue: DeviceEpilogue, index: tl.tuple, mask: tl.tensor) -> Any:
    if epilogue.residual is None:
        return 0.0
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        return tl.load(address(epilogue.residual, index), mask, 0.0)


@triton.jit
def apply_epilogue(
    acc: tl.tensor, epilogue: DeviceEpilogue, channel: tl.tensor, is_channel: tl.tensor, residual: tl.tensor
) -> Any:
    """Computes `activation(acc * scale + bias + residual)`. `channel` and its mask broadcast against `acc`."""
    if acc.dtype.is_int():
        acc = acc.to(tl.float32)
    if epilogue.input_scale is not None:
        acc = _dequantize(acc, epilogue, channel, is_channel)
    else:
        acc = _scale_and_shift(acc, epilogue, channel, is_channel)
    if epilogue.residual_scale is not None:
        acc = tl.fma(widen(residual), tl.load(epilogue.residual_scale), acc)
    elif epilogue.residual is not None:
        acc = acc + residual.to(acc.dtype)
    acc = activate(acc, epilogue.activation)
    if epilogue.output_scale is not None:
        acc = acc * (1 / tl.load(epilogue.output_scale))
    return acc


@triton.jit
def _dequantize(acc: tl.tensor, epilogue: DeviceEpilogue, channel: tl.tensor, is_channel: tl.tensor) -> Any:
    """One FMA for each element: on so few bytes, a thin layer is bound by the instructions of its epilogue."""
    factor = tl.load(address(epilogue.scale, (channel,)), is_channel, 0.0).to(acc.dtype) * tl.load(epilogue.input_scale)
    if epilogue.bias is not None:
        acc = tl.fma(acc, factor, tl.load(address(epilogue.bias, (channel,)), is_channel, 0.0).to(acc.dtype))
    else:
        acc = acc * factor
    return acc


@triton.jit
def _scale_and_shift(acc: tl.tensor, epilogue: DeviceEpilogue, channel: tl.tensor, is_channel: tl.tensor) -> Any:
    if epilogue.running is not None:
        mean = tl.load(address(epilogue.running[0], (channel,)), is_channel, 0.0).to(acc.dtype)
        variance = tl.load(address(epilogue.running[1], (channel,)), is_channel, 1.0).to(acc.dtype)
        variance += add_two_terms(epilogue.running[2], acc)
        factor = 1 / tl.sqrt(variance) if acc.dtype == tl.float64 else tl.rsqrt(variance)
        if epilogue.scale is not None:
            factor *= tl.load(address(epilogue.scale, (channel,)), is_channel, 0.0).to(acc.dtype)
        acc = (acc - mean) * factor
    elif epilogue.scale is not None:
        acc = acc * tl.load(address(epilogue.scale, (channel,)), is_channel, 0.0).to(acc.dtype)
    if epilogue.bias is not None:
        acc = acc + tl.load(address(epilogue.bias, (channel,)), is_channel, 0.0).to(acc.dtype)
    return acc
