"""Thin 1x1 convolutions on images of one pixel, such as squeeze-and-excitation gates.

A network has dozens, each with its own channel counts, and their time is mostly that of a launch. So they run on the
portable kernels in one launch, with those counts as run-time values: a few binaries then serve them all.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tridnn.core.schedule import Constant, Integer, Schedule
from tridnn.core.target import Target
from tridnn.kernels.indexing import Strided, hinted, vector_length
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.igemm.conv1x1 import is_1x1
from tridnn.ops.conv.solvers.igemm.fprop import ImplicitGemm
from tridnn.ops.conv.solvers.igemm.fprop_kernel import FpropJob
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile, SplitKConfig, largest_tile
from tridnn.ops.conv.solvers.igemm.wgrad import SplitKWgrad
from tridnn.ops.conv.solvers.igemm.wgrad_kernel import WgradJob

_MAX_BATCH = 512  # past it, the other solvers come first
_THIN = 64  # channels


def _refusal(problem: ConvProblem) -> str | None:
    if problem.is_scaled:
        return "it takes no 8-bit operands"
    if not is_1x1(problem) or math.prod(problem.x.shape[2:]) != 1 or min(problem.w.shape[:2]) > _THIN:
        return f"it is for 1x1 filters on images of one pixel, to or from {_THIN} channels or fewer"
    return None


class Linear(ImplicitGemm):
    name = "linear"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem)

    def comes_last(self, problem: ConvProblem, target: Target) -> bool:
        return problem.x.shape[0] > _MAX_BATCH

    def configs(self, problem: ConvProblem, target: Target) -> list[IgemmTile]:
        source, (result,) = next(iter(problem.inputs.values())), problem.outputs.values()
        block_k = largest_tile(problem.dtype, problem.tf32 and target.has_tf32).block_k
        # Few tiles then share a long sum, so each keeps many loads in flight.
        is_deep = source.shape[1] > result.shape[1]
        stages = 10 if target.is_nvidia else 3
        return [IgemmTile(16, 16, 2 * block_k, stages=stages) if is_deep else IgemmTile(32, 64, block_k, stages=1)]

    def schedule(self, problem: ConvProblem, target: Target, config: IgemmTile) -> Schedule:
        return _for_any_channels(super().schedule(problem, target, config), problem, config)


class LinearWgrad(SplitKWgrad):
    name = "linear"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem)

    def comes_last(self, problem: ConvProblem, target: Target) -> bool:
        return problem.x.shape[0] > _MAX_BATCH

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        block_k = largest_tile(problem.dtype, problem.tf32 and target.has_tf32).block_k
        return [SplitKConfig(IgemmTile(32, 32, 2 * block_k, warps=8), 1)]

    def schedule(self, problem: ConvProblem, target: Target, config: SplitKConfig) -> Schedule:
        return _for_any_channels(super().schedule(problem, target, config), problem, config.tile)


def _for_any_channels(schedule: Schedule, problem: ConvProblem, tile: IgemmTile) -> Schedule:
    """Turns the constants that depend on channels into run-time values. Only the wide side keeps its vector hints.

    In a wgrad neither does: it waits for the thin side's loads anyway, and either operand may be the wide one.
    """
    wide = None if problem.direction == "backward_weights" else max(problem.w.shape[:2])

    def run_time(count: Constant | Integer) -> Integer:
        return hinted(count.value, vector_length(problem.w) if count.value == wide else 1)

    def rehinted(field: Any) -> Any:
        if not isinstance(field, Strided):
            return field
        unit_sizes = [size for size, stride in zip(field.base.shape, field.base.strides, strict=True) if stride == 1]
        strides = (replace(each, multiple_of=1) if isinstance(each, Integer) else each for each in field.strides)
        return field if wide in unit_sizes else Strided(field.base, tuple(strides))

    def general(job: FpropJob | WgradJob) -> FpropJob | WgradJob:
        job = type(job)(*map(rehinted, job))._replace(C=run_time(job.C), K=run_time(job.K))
        if isinstance(job, FpropJob):
            return job._replace(EVEN_C=False, EVEN_K=False, PACK_TAPS=False)
        return job._replace(tiles=(*job.tiles[:2], job.tiles[2].value, job.tiles[3]), EVEN_N=False)

    launches = [
        replace(launch, arguments={**launch.arguments, "job": general(launch.arguments["job"])})
        for launch in schedule.launches
    ]
    return replace(schedule, launches=launches, order=(Linear.name, tile))
