"""Activations and their gradients on the device, in fp32 or fp64. A NaN passes through every activation."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.epilogue import GELU_CUBIC, GELU_LINEAR, Activation
from tridnn.core.schedule import Constant

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)


class DeviceActivation(NamedTuple):
    NAME: Any
    LOWER: Any
    UPPER: Any
    SLOPE: Any
    ALPHA: Any
    BETA: Any
    INCLUSIVE: Any


def device_activation(activation: Activation) -> DeviceActivation:
    lower, slope, alpha, beta = map(float, (activation.lower, activation.slope, activation.alpha, activation.beta))
    upper = float(activation.upper) if activation.upper < math.inf else None
    values = (activation.name, lower, upper, slope, alpha, beta, bool(activation.inclusive))
    return DeviceActivation(*map(Constant, values))


@triton.jit
def activate(x: tl.tensor, activation: DeviceActivation) -> Any:
    if activation.NAME == "relu":
        lower = _like(x, activation.LOWER)
        if activation.UPPER is not None:
            x = tl.minimum(x, _like(x, activation.UPPER), tl.PropagateNan.ALL)
        if activation.SLOPE == 0:
            x = tl.maximum(x, lower, tl.PropagateNan.ALL)
        elif activation.LOWER == 0:
            x = tl.where(x <= 0, x * activation.SLOPE, x)
        else:
            x = tl.where(x <= lower, (x - lower) * activation.SLOPE + lower, x)
    elif activation.NAME == "elu":
        x = tl.where(x < 0, expm1(x) * activation.ALPHA, x)
    elif activation.NAME == "gelu":
        x = x * _normal_integral(x)
    elif activation.NAME == "gelu_tanh":
        x = x * sigmoid(x * (x * x * _CUBIC + _LINEAR))
    elif activation.NAME == "silu":
        x = x * sigmoid(x * activation.BETA)
    elif activation.NAME == "hardswish":
        x = x * (tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * _like(x, 1 / 6))
    elif activation.NAME == "sigmoid":
        x = sigmoid(x)
    elif activation.NAME == "tanh":
        x = tanh(x * activation.ALPHA) * activation.BETA
    elif activation.NAME == "softplus":
        x = tl.where(x * activation.BETA > 20, x, log1p(tl.exp(x * activation.BETA)) / activation.BETA)
    elif activation.NAME == "abs":
        x = tl.abs(x)
    return x


@triton.jit
def activation_gradient(dy: tl.tensor, x: tl.tensor, activation: DeviceActivation) -> Any:
    """`dy` times the derivative at `x`. Past a clip it is zero, whatever `dy` holds."""
    if activation.NAME == "relu":
        if activation.UPPER is None:
            above = dy
        elif activation.INCLUSIVE:
            above = tl.where(x > _like(x, activation.UPPER), 0.0, dy)
        else:
            above = tl.where(x >= _like(x, activation.UPPER), 0.0, dy)
        dy = tl.where(x <= _like(x, activation.LOWER), 0.0 if activation.SLOPE == 0 else dy * activation.SLOPE, above)
    elif activation.NAME == "elu":
        dy = tl.where(x > 0, dy, dy * tl.exp(x) * activation.ALPHA)
    elif activation.NAME == "gelu":
        dy = dy * (_normal_integral(x) + x * tl.exp(x * x * -0.5) * _NORMAL_PEAK)
    elif activation.NAME == "gelu_tanh":
        inner = x * (x * x * _CUBIC + _LINEAR)
        dy = dy * (sigmoid(inner) + x * _sigmoid_derivative(inner) * (x * x * (3 * _CUBIC) + _LINEAR))
    elif activation.NAME == "silu":
        inner = x * activation.BETA
        dy = dy * (sigmoid(inner) + inner * _sigmoid_derivative(inner))
    elif activation.NAME == "hardswish":
        dy = tl.where(x <= -3, 0.0, tl.where(x >= 3, dy, dy * (x * _like(x, 1 / 3) + 0.5)))
    elif activation.NAME == "sigmoid":
        dy = dy * _sigmoid_derivative(x)
    elif activation.NAME == "tanh":
        dy = dy * (_sigmoid_derivative(x * (2 * activation.ALPHA)) * (4 * activation.ALPHA * activation.BETA))
    elif activation.NAME == "softplus":
        dy = tl.where(x * activation.BETA > 20, dy, dy * sigmoid(x * activation.BETA))
    elif activation.NAME == "abs":
        dy = dy * ((x > 0).to(dy.dtype) - (x < 0).to(dy.dtype))
    return dy


@triton.jit
def has_unit_slope(x: tl.tensor, activation: DeviceActivation) -> Any:
    """The bit that an activation with two slopes saves in place of `x`."""
    return activation_gradient(_like(x, 1), x, activation) == 1


@triton.jit
def masked_gradient(dy: tl.tensor, unit_slope: tl.tensor, activation: DeviceActivation) -> Any:
    return tl.where(unit_slope, dy, 0.0 if activation.SLOPE == 0 else dy * activation.SLOPE)


@triton.jit
def _like(x: tl.tensor, VALUE: tl.constexpr) -> Any:
    """A scalar in the precision of `x`. In a comparison or a function call, Triton rounds a bare one to fp32."""
    return tl.cast(1.0, x.dtype) * VALUE


@triton.jit
def _normal_integral(x: tl.tensor) -> Any:
    return (tl.erf(x * _SQRT_HALF) + 1) * 0.5


@triton.jit
def sigmoid(x: tl.tensor) -> Any:
    return 1 / (tl.exp(-x) + 1)


@triton.jit
def _sigmoid_derivative(x: tl.tensor) -> Any:
    small = tl.exp(-tl.abs(x))
    return small / ((small + 1) * (small + 1))


@triton.jit
def tanh(x: tl.tensor) -> Any:
    shrunk = expm1(tl.abs(x) * -2)
    return tl.where(x < 0, shrunk, -shrunk) / (shrunk + 2)


@triton.constexpr_function
def _inverse_factorial(n: int) -> float:
    return 1 / math.factorial(n)


@triton.jit
def expm1(x: tl.tensor) -> Any:
    """Near zero, where `exp(x) - 1` cancels, a series that is exact to the last bit or so."""
    TERMS: tl.constexpr = 12 if x.dtype == tl.float64 else 6
    series = x * _inverse_factorial(TERMS) + _inverse_factorial(TERMS - 1)
    for power in tl.static_range(TERMS - 2, 0, -1):
        series = tl.fma(series, x, _like(x, _inverse_factorial(power)))
    return tl.where(tl.abs(x) < 0.25, series * x, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> Any:
    """The quotient makes up for what the sum rounded away."""
    total = x + 1
    return tl.where(total == 1, x, tl.log(total) * (x / (total - 1)))
