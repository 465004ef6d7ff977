"""The forward direction without antialiasing: each output reads 1, 2 or 4 pixels on each axis."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.kernels.access import widened
from tridnn.kernels.image_tiles import (
    ImageGrid,
    ImageTile,
    image_launches,
    image_tiles,
    images,
    is_channels_last,
    store_pixels,
    tile_index,
)
from tridnn.kernels.indexing import Strided
from tridnn.kernels.pdl import pdl_wait
from tridnn.ops.interpolate.problem import InterpolateProblem
from tridnn.ops.interpolate.solvers.filters import axes, is_antialiased, taps_of, uses_int64_index


@triton.jit
def interpolate_forward(
    src: Strided, dst: Strided, grid: ImageGrid, axes: tl.tuple, first_program: tl.tensor, DOUBLE: tl.constexpr
) -> None:
    """A program owns a tile of the output, and computes its own weights."""
    nc, out, mask = tile_index(first_program, grid)
    taps = ()  # type: Any
    for axis in tl.static_range(len(out)):
        taps = taps + (taps_of(out[axis], axes[axis]),)
    pdl_wait(grid.PDL)
    x = images(src, (tl.minimum(nc[0], grid.samples - 1), nc[1]))  # A load with no mask saves an instruction.
    store_pixels(dst, nc, out, _blend(x, 0, taps, None if grid.channels is None else mask, 0, DOUBLE), mask)


@triton.jit
def _blend(
    x: Strided, offset: tl.tensor, taps: tl.tuple, mask: tl.tensor, AXIS: tl.constexpr, DOUBLE: tl.constexpr
) -> Any:
    """Interpolates along the axes from AXIS on, the last one first. `offset` locates a pixel on those before."""
    if len(taps) == AXIS:
        acc = widened(tl.load(x.base + offset, mask), DOUBLE)
    else:
        pixels, weights = taps[AXIS]
        for tap in tl.static_range(len(pixels)):
            value = _blend(x, offset + pixels[tap] * x.strides[AXIS], taps, mask, AXIS + 1, DOUBLE)
            if len(pixels) == 1:
                acc = value
            elif tap == 0:
                acc = value * widened(weights[tap], DOUBLE)
            else:
                acc = tl.fma(value, widened(weights[tap], DOUBLE), acc)
    return acc


class Direct:
    """One launch, with no scratch."""

    name = "direct_taps"
    version = 1

    def refusal(self, problem: InterpolateProblem, target: Target) -> str | None:
        return "antialiasing has no fixed number of taps" if is_antialiased(problem) else None

    def configs(self, problem: InterpolateProblem, target: Target) -> list[ImageTile]:
        channels = problem.x.shape[1]
        if channels < 4:  # Every position has its own weights, which fill the registers.
            return image_tiles(channels, False, (512, 1024))
        has_vectors = is_channels_last(problem.y) and channels % 4 == 0
        is_light = problem.sampling.is_nearest or (has_vectors and problem.sampling.mode != "bicubic")
        return image_tiles(channels, has_vectors, (2048, 1024) if is_light else (1024, 2048))

    def schedule(self, problem: InterpolateProblem, target: Target, config: ImageTile) -> Schedule:
        x, y, arguments = problem.view("x"), problem.view("y"), {"axes": axes(problem), "DOUBLE": problem.is_double}
        launches = image_launches(interpolate_forward, x, y, config, target, uses_int64_index(problem), arguments)
        return Schedule(launches, self.name)
