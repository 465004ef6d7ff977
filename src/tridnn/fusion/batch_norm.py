"""Folds an inference batch norm into the per-channel scale and bias of the convolution before it.

The arithmetic goes through `apply(operation, *vectors)`, so the caller decides what a vector is: a step of a graph,
or a tensor. Each operation has the name of a function in `torch`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V")  # one value per channel


class BatchNorm(NamedTuple, Generic[V]):
    """`(x - mean) * invstd * weight + bias`."""

    mean: V
    invstd: V
    weight: V | None = None
    bias: V | None = None


def inverse_std(apply: Callable[..., V], variance: V, eps: V | float) -> V:
    return apply("rsqrt", apply("add", variance, eps))


def fold(apply: Callable[..., V], norm: BatchNorm[V], scale: V | None = None, bias: V | None = None) -> tuple[V, V]:
    """Returns the scale and the bias that give `norm(convolution * scale + bias)` in one epilogue."""
    factor = norm.invstd if norm.weight is None else apply("mul", norm.weight, norm.invstd)
    mean = norm.mean if bias is None else apply("sub", norm.mean, bias)
    offset = apply("mul", mean, factor)
    folded_bias = apply("neg", offset) if norm.bias is None else apply("sub", norm.bias, offset)
    return factor if scale is None else apply("mul", scale, factor), folded_bias
