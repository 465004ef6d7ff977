"""What grid samplers are verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.fallback import pytorch_operators
from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.grid_sample import eager
from tridnn.ops.grid_sample.problem import DIRECTIONS, GridSampleProblem


def samples() -> Sequence[GridSampleProblem]:
    return [GridSampleProblem.from_words(f"{way} fp32 bilinear x=1x3x5x6 grid=1x4x7x2".split()) for way in DIRECTIONS]


def reference(problem: GridSampleProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """On the CPU, since PyTorch's deterministic mode refuses the gradient on a GPU."""
    with pytorch_operators():
        found = _by_pytorch(problem, [each.cpu().double().contiguous() for each in inputs])
    return [each.to(inputs[0].device) for each in found]


def test_inputs(problem: GridSampleProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    tolerance = 2**-42 if problem.x.dtype == torch.float64 else 2**-15
    values = [real_values(spec, generator) for name, spec in problem.inputs.items() if name != "grid"]
    noise = real_values(problem.grid, generator)
    yield TestInputs("points far and wide", [*values, _snapped(problem, 2 * noise)], tolerance)
    # What networks ask for: a slight zoom and shear of the whole image, and a little noise.
    axes = [torch.linspace(-1, 1, size, device=noise.device) for size in problem.grid.shape[1:-1]]
    identity = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)
    warped = 0.97 * identity + 0.05 * identity.roll(1, -1) + noise / max(problem.x.shape[2:]) / 2
    yield TestInputs("real data", [*values, _snapped(problem, warped)], tolerance)


def vendor_call(problem: GridSampleProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    return lambda: _by_pytorch(problem, inputs)


def _by_pytorch(problem: GridSampleProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    settings = (problem.mode, problem.padding, problem.align_corners)
    if problem.direction == "forward":
        return [functional.grid_sample(inputs[0], inputs[1], *settings)]
    dy, x, grid = inputs
    return eager.gradients(dy, x, grid, *settings, problem.direction == "backward")


def _snapped(problem: GridSampleProblem, grid: Tensor) -> Tensor:
    """Rounds so that fp32 finds each pixel coordinate exactly. Else a point could cross a jump of the gradient."""
    steps = 2.0 ** (20 - max(problem.x.shape[2:]).bit_length())
    return (grid.double() * steps).round_().div_(steps).to(problem.grid.dtype)
