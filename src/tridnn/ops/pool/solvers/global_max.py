"""The gradient of an adaptive maximum over whole images: zeros, and dy at one pixel of each."""

from __future__ import annotations

from dataclasses import replace

import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.kernels.access import write
from tridnn.kernels.indexing import Strided
from tridnn.kernels.merging import merged, widest_vector
from tridnn.kernels.pdl import pdl_wait
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.solvers.launches import PoolConfig, pool_launches, window_tiles
from tridnn.ops.pool.solvers.tiles import PoolGrid, PoolParams, image_at, tile_index
from tridnn.ops.pool.window import Window


@triton.jit
def pool_backward_global_max(
    dy: Strided,
    indices: Strided,
    dx: Strided,
    params: PoolParams,
    grid: PoolGrid,
    first_program: tl.tensor,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """On flattened images. A program owns BLOCK_PIXELS pixels of some channels."""
    nc, position, mask = tile_index(first_program, grid, params)
    out, pixel = (position[0] * 0,), position[0] * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[None, :]
    pdl_wait(params.PDL)
    grad, argmax = tl.load(image_at(dy, nc, out).base, mask), tl.load(image_at(indices, nc, out).base, mask)
    values = tl.where(argmax.to(pixel.dtype) == pixel, grad, 0.0)
    write(dx, nc + (pixel,), values, mask & (pixel < params.in_shape[0]))


class GlobalMax:
    name = "global_max"
    version = 1

    def refusal(self, problem: PoolProblem, target: Target) -> str | None:
        return None if _flattened(problem) else "it takes the adaptive maximum of whole images only"

    def configs(self, problem: PoolProblem, target: Target) -> list[PoolConfig]:
        tiles = window_tiles(problem)
        return tiles if problem.x.channels_last else tiles[::-1]

    def schedule(self, problem: PoolProblem, target: Target, config: PoolConfig) -> Schedule:
        problem = _flattened(problem) or problem
        pixels, tile = problem.x.shape[2], PoolConfig(config.block_c, 1)
        grid_shape, vector = [cdiv(pixels, config.block_p)], widest_vector(pixels)
        launches = pool_launches(
            pool_backward_global_max, problem, target, tile, grid_shape, vector, BLOCK_PIXELS=config.block_p
        )
        return Schedule(launches, self.name)


def _flattened(problem: PoolProblem) -> PoolProblem | None:
    """The problem in 1-D, if its windows are whole images and their strides let them be flattened."""
    (dx,) = merged([problem.view("dx")], first=2)
    if not (problem.window.adaptive and problem.indices and max(problem.window.size) == 1 and len(dx.shape) == 3):
        return None
    y, indices = (spec.permute(0, 1, 2) for spec in (problem.y, problem.indices))
    return replace(problem, window=Window.of("max", 1, 1, adaptive=True), x=dx, y=y, indices=indices)
