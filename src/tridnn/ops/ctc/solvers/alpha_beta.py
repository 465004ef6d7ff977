"""Schedules CTC's forward-backward algorithm: both recursions in one launch, and then the gradient."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import hinted, needs_int64_index, strided
from tridnn.kernels.merging import widest_vector
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.ctc.problem import CtcProblem
from tridnn.ops.ctc.solvers.gradient import ctc_gradient, ctc_sort_labels
from tridnn.ops.ctc.solvers.recursion import Batch, ctc_recursion

_SORT_BLOCK = 32


@dataclass(frozen=True)
class CtcConfig:
    warps: int  # of a recursion


class AlphaBeta:
    """Any CTC loss, with each recursion of a sample in one program."""

    name = "alpha_beta"
    version = 1

    def refusal(self, problem: CtcProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: CtcProblem, target: Target) -> list[CtcConfig]:
        """A thread for each pair of states gives the shortest step."""
        most = power_of_two(_block_s(problem) // target.warp_size, 1, 16)
        return [CtcConfig(warps) for warps in (most, most // 2) if warps]

    def schedule(self, problem: CtcProblem, target: Target, config: CtcConfig) -> Schedule:
        (steps, samples, classes), block_s = problem.x.shape, _block_s(problem)
        dtype, training, pdl = problem.outputs["loss"].dtype, problem.direction == "training", supports_pdl(target)
        # Alpha or beta, sample, step, blank or label, place in the target.
        paths = View.scratch("paths", (2, samples, steps, 2, round_up(problem.labels + 1, 32)), dtype)
        order = View.scratch("order", (samples, 2, problem.labels), torch.int32)
        factors = View.scratch("factors", (samples,), torch.float32)
        int64_index, vector = needs_int64_index([problem.x, paths]), widest_vector(classes)
        batch = Batch(
            x=strided(problem.view("x"), int64_index, vector),
            targets=problem.view("targets"),
            lengths=strided(problem.view("lengths"), int64_index, 1),
            steps=Integer(steps, int64_index=int64_index),
            samples=samples,
            classes=hinted(classes, vector, int64_index),
            room=problem.labels,
            blank=problem.blank,
            zero_infinity=int(problem.zero_infinity),
            DOUBLE=Constant(dtype == torch.float64),
            PDL=Constant(pdl),
        )
        shared = {"batch": batch, "BLOCK_S": block_s, "factors": None, "paths": None}
        if training:
            shared |= {"factors": factors, "paths": strided(paths, int64_index, 1)}
        approximate = target.is_nvidia and dtype == torch.float32
        own = {"loss": problem.view("loss"), "TRAINING": training, "APPROXIMATE": approximate}
        launches = [Launch(ctc_recursion, (samples * (1 + training),), shared | own, config.warps, pdl=pdl)]
        if training:
            block_c = 128 if classes <= 512 else 1024
            ranks, dx = strided(order, int64_index, 1), strided(problem.view("dx"), int64_index, vector)
            sorting = {"batch": batch, "order": ranks, "BLOCK": _SORT_BLOCK}
            gradient = shared | {"order": ranks, "dx": dx, "BLOCK_C": block_c}
            warps = power_of_two(max(block_s // 128, block_c // 512), 1, 16)
            launches += [
                Launch(ctc_sort_labels, (samples * cdiv(problem.labels, _SORT_BLOCK),), sorting, pdl=pdl),
                Launch(ctc_gradient, (samples * steps,), gradient, warps, pdl=pdl),
            ]
        chunks = [chunk for launch in launches for chunk in chunked(launch, target, int64_index)]
        return Schedule(chunks, order=self.name, scratch=[paths, order, factors] if training else [])


def _block_s(problem: CtcProblem) -> int:
    return power_of_two(problem.labels + 1, 32)
