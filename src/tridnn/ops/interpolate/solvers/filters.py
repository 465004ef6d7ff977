"""Where an output lies in the input, and the weights of the pixels around it, on one axis.

`out` is a coordinate of y and `pixel` one of x, whatever the direction. The arithmetic is PyTorch's.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.schedule import Constant, Integer
from tridnn.kernels.indexing import needs_int64_index
from tridnn.ops.interpolate.problem import InterpolateProblem


class Axis(NamedTuple):
    """An output lies at `scale * (out + shift) - offset`."""

    x_size: Any
    scale: Any  # see `real_argument`
    shift: Any
    offset: Any
    RADIUS: Any  # of the filter: 0 is nearest, 1 linear and 2 cubic


def filter_radius(problem: InterpolateProblem) -> int:
    is_copy = problem.x.shape == problem.y.shape and set(problem.scales) <= {0, 1}  # 0: one pixel, with aligned corners
    if problem.sampling.is_nearest or is_copy:
        return 0
    return 2 if problem.sampling.mode == "bicubic" else 1


def is_antialiased(problem: InterpolateProblem) -> bool:
    return problem.sampling.antialias and filter_radius(problem) > 0


def axes(problem: InterpolateProblem) -> tuple[Axis, ...]:
    sampling, radius = problem.sampling, filter_radius(problem)
    if radius == 0:
        shift, offset = 0.5 * (sampling.mode == "nearest-exact"), 0.0
    else:
        shift = offset = 0.0 if sampling.align_corners and not sampling.antialias else 0.5
    sizes = [Integer(size, int64_index=uses_int64_index(problem)) for size in problem.x.shape[2:]]
    return tuple(
        Axis(size, real_argument(scale, problem.coordinate_dtype), shift, offset, Constant(radius))
        for size, scale in zip(sizes, problem.scales, strict=True)
    )


def uses_int64_index(problem: InterpolateProblem) -> bool:
    return needs_int64_index([problem.x, problem.y])


def real_argument(value: float, dtype: torch.dtype) -> float | Integer:
    """A kernel's float arguments are fp32, so an fp64 goes as its bits."""
    return Integer(struct.unpack("q", struct.pack("d", value))[0], 1, True) if dtype == torch.float64 else float(value)


@triton.jit
def real(argument: tl.tensor) -> Any:
    return argument.to(tl.float64, bitcast=True) if argument.dtype == tl.int64 else argument


@triton.jit
def centre_of(out: tl.tensor, axis: Axis) -> Any:
    scale = real(axis.scale)
    return tl.fma(out.to(scale.dtype) + axis.shift.to(scale.dtype), scale, -axis.offset.to(scale.dtype))


@triton.jit
def taps_of(out: tl.tensor, axis: Axis) -> Any:
    """The pixels that an output reads, and their weights. Past an edge, the edge's pixel repeats."""
    centre = centre_of(out, axis)
    if axis.RADIUS == 1:
        centre = tl.maximum(centre, 0.0)
    floor = tl.floor(centre)
    left, t = floor.to(axis.x_size.dtype), centre - floor
    if axis.RADIUS == 0:
        pixels, weights = (left,), (tl.full(t.shape, 1, t.dtype),)  # type: Any, Any
    elif axis.RADIUS == 1:
        pixels, weights = (left, left + 1), (1 - t, t)
    else:
        pixels = (left - 1, left, left + 1, left + 2)
        weights = (_far(t + 1, -0.75), _near(t, -0.75), _near(1 - t, -0.75), _far(2 - t, -0.75))
    clamped = ()  # type: Any
    for tap in tl.static_range(len(pixels)):
        clamped = clamped + (tl.minimum(tl.maximum(pixels[tap], 0), axis.x_size - 1),)
    return clamped, weights


@triton.jit
def antialias_weight(pixel: tl.tensor, centre: tl.tensor, axis: Axis) -> Any:
    """The filter, stretched to the distance between outputs and cut off at the edges. It is yet to be normalised."""
    distance = tl.abs(pixel.to(centre.dtype) - centre) / tl.maximum(real(axis.scale), 1.0)
    if axis.RADIUS == 1:
        weight = tl.maximum(1 - distance, 0.0)
    else:
        weight = tl.where(distance < 1, _near(distance, -0.5), tl.where(distance < 2, _far(distance, -0.5), 0.0))
    return tl.where(pixel < axis.x_size, weight, 0.0)


@triton.jit
def _near(distance: tl.tensor, A: tl.constexpr) -> Any:
    """Keys's cubic convolution kernel, up to a distance of 1."""
    return ((A + 2) * distance - (A + 3)) * distance * distance + 1


@triton.jit
def _far(distance: tl.tensor, A: tl.constexpr) -> Any:
    """The same, from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * A
