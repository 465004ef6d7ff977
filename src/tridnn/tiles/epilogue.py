"""The epilogue on the device. Every solver applies it through `apply_epilogue`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.epilogue import Activation
from tridnn.core.schedule import Constant, View
from tridnn.tiles.indexing import address, strided


class DeviceActivation(NamedTuple):
    NAME: Any
    LOWER: Any
    UPPER: Any
    SLOPE: Any
    ALPHA: Any
    BETA: Any


class DeviceEpilogue(NamedTuple):
    scale: Any
    bias: Any
    residual: Any
    activation: DeviceActivation


def device_activation(activation: Activation) -> DeviceActivation:
    lower, slope, alpha, beta = map(float, (activation.lower, activation.slope, activation.alpha, activation.beta))
    upper = float(activation.upper) if activation.upper < math.inf else None
    return DeviceActivation(*map(Constant, (activation.name, lower, upper, slope, alpha, beta)))


def device_epilogue(operands: Mapping[str, View], activation: Activation, wide: bool) -> DeviceEpilogue:
    names = ("scale", "bias", "residual")
    scale, bias, residual = (strided(operands[name], wide) if name in operands else None for name in names)
    return DeviceEpilogue(scale, bias, residual, device_activation(activation))


@triton.jit
def load_residual(epilogue: DeviceEpilogue, index: tl.tuple, mask: tl.tensor) -> Any:
    if epilogue.residual is None:
        return 0.0
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        return tl.load(address(epilogue.residual, index), mask, 0.0)


@triton.jit
def apply_epilogue(
    total: tl.tensor, epilogue: DeviceEpilogue, channel: tl.tensor, is_channel: tl.tensor, residual: tl.tensor
) -> Any:
    """`channel` and its mask broadcast against `total`, and `residual` comes from `load_residual`."""
    if epilogue.scale is not None:
        total = total * tl.load(address(epilogue.scale, (channel,)), is_channel, 0.0).to(total.dtype)
    if epilogue.bias is not None:
        total = total + tl.load(address(epilogue.bias, (channel,)), is_channel, 0.0).to(total.dtype)
    if epilogue.residual is not None:
        total = total + residual.to(total.dtype)
    return activate(total, epilogue.activation)


@triton.jit
def activate(x: tl.tensor, activation: DeviceActivation) -> Any:
    """Each comparison is false for a NaN, which therefore passes through."""
    if activation.NAME == "relu":
        if activation.UPPER is not None:
            x = tl.where(x >= activation.UPPER, activation.UPPER, x)
        if activation.SLOPE == 0:
            x = tl.where(x <= activation.LOWER, activation.LOWER, x)
        else:
            x = tl.where(x <= activation.LOWER, (x - activation.LOWER) * activation.SLOPE + activation.LOWER, x)
    elif activation.NAME == "elu":
        x = tl.where(x < 0, expm1(x) * activation.ALPHA, x)
    elif activation.NAME == "gelu":
        x = x * 0.5 * (tl.erf(x * 0.7071067811865476) + 1)
    elif activation.NAME == "gelu_tanh":
        x = x * sigmoid((x * x * x * 0.044715 + x) * 1.5957691216057308)  # 2 * sqrt(2 / pi)
    elif activation.NAME == "silu":
        x = x * sigmoid(x * activation.BETA)
    elif activation.NAME == "sigmoid":
        x = sigmoid(x)
    elif activation.NAME == "tanh":
        x = tanh(x)
    elif activation.NAME == "softplus":
        x = tl.where(x * activation.BETA > 20, x, log1p(tl.exp(x * activation.BETA)) / activation.BETA)
    elif activation.NAME == "abs":
        x = tl.abs(x)
    return x


@triton.jit
def sigmoid(x: tl.tensor) -> Any:
    return 1 / (tl.exp(-x) + 1)


@triton.jit
def tanh(x: tl.tensor) -> Any:
    shrunk = expm1(tl.abs(x) * -2)
    return tl.where(x < 0, shrunk, -shrunk) / (shrunk + 2)


@triton.jit
def _is_tiny(x: tl.tensor) -> Any:
    """Where four terms of a series are more exact than a sum that cancels against 1."""
    return tl.abs(x) < (2**-12 if x.dtype == tl.float64 else 2**-5)


@triton.jit
def expm1(x: tl.tensor) -> Any:
    return tl.where(_is_tiny(x), x * (x * (x * (x * (1 / 24) + 1 / 6) + 0.5) + 1), tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> Any:
    return tl.where(_is_tiny(x), x * (x * (x * (x * -0.25 + 1 / 3) - 0.5) + 1), tl.log(x + 1))
