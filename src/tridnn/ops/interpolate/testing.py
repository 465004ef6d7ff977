"""What interpolation is verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.interpolate import eager
from tridnn.ops.interpolate.problem import InterpolateProblem

_SAMPLES = (
    "forward bf16 bilinear x=2x8x5x5:last size=9",
    "forward fp16 bilinear x=1x3x9x9 size=5 antialias=yes",
    "backward fp32 bilinear x=1x3x5x5 size=9",
)


def samples() -> Sequence[InterpolateProblem]:
    return [InterpolateProblem.from_words(line.split()) for line in _SAMPLES]


def reference(problem: InterpolateProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """An axis at a time. PyTorch's own kernels for float64 differ from device to device in the nearest pixel."""
    values = inputs[0].double()
    for dim, scale in enumerate(problem.scales, start=2):
        x_size, y_size = problem.x.shape[dim], problem.y.shape[dim]
        pixels, weights = (each.to(values.device) for each in _taps(problem, x_size, y_size, scale))
        source = values.movedim(dim, -1)
        values = source.new_zeros(*source.shape[:-1], y_size if problem.direction == "forward" else x_size)
        for pixel, weight in zip(pixels.T, weights.T, strict=True):
            if problem.direction == "forward":
                values += (source[..., pixel] * weight).where(weight != 0, 0)
            else:
                values.index_add_(-1, pixel, (source * weight).where(weight != 0, 0))
        values = values.movedim(-1, dim)
    return [values]


def test_inputs(problem: InterpolateProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    tolerance = 2**-44 if problem.x.dtype == problem.y.dtype == torch.float64 else 2**-17
    if not problem.sampling.is_nearest:  # As in PyTorch, a weight carries the rounding of a coordinate.
        tolerance += 8 * torch.finfo(problem.coordinate_dtype).eps * sum(problem.x.shape[2:])
    elif problem.direction == "forward":
        tolerance = 0
    (spec,) = problem.inputs.values()
    yield TestInputs("real data", [real_values(spec, generator) + 1], tolerance)


def vendor_call(problem: InterpolateProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    """With two dtypes, it has the copy that autocast makes."""
    if problem.direction == "forward":
        return lambda: eager.forward(problem.sampling, inputs[0].to(problem.y.dtype), problem.y.shape[2:])
    return lambda: eager.backward(problem.sampling, inputs[0], problem.x.shape[2:]).to(problem.x.dtype)


def _taps(problem: InterpolateProblem, x_size: int, y_size: int, scale: float) -> tuple[Tensor, Tensor]:
    """The pixels that each output reads on one axis, and their weights: a row for each output."""
    sampling, out = problem.sampling, torch.arange(y_size, dtype=torch.float64)[:, None]
    if sampling.is_nearest:
        centre = (out + 0.5 * (sampling.mode == "nearest-exact")).to(problem.coordinate_dtype)
        return (centre * torch.tensor(scale, dtype=centre.dtype)).long().clamp(max=x_size - 1), torch.ones_like(out)
    centre = scale * out if sampling.align_corners and not sampling.antialias else scale * (out + 0.5) - 0.5
    stretch = max(scale, 1) if sampling.antialias else 1
    radius = int((2 if sampling.mode == "bicubic" else 1) * stretch) + 1
    pixels = centre.floor().long() + torch.arange(-radius, radius + 1)
    distance = (pixels - centre).abs() / stretch
    weights = (1 - distance).clamp(min=0)
    if sampling.mode == "bicubic":
        a = -0.5 if sampling.antialias else -0.75
        near, far = (a + 2) * distance**3 - (a + 3) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
        weights = near.where(distance < 1, far).where(distance < 2, 0)
    if sampling.antialias:
        weights = weights * ((pixels >= 0) & (pixels < x_size))
        weights = (weights / weights.sum(1, keepdim=True)).nan_to_num(0)
    return pixels.clamp(0, x_size - 1), weights
