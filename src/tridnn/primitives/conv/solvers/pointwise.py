"""1x1 convolutions of channels-first tensors, where the portable kernels read whole vectors with no transposition."""

from __future__ import annotations

import math

from tridnn.core.target import Target
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.conv.solvers.forms import is_channels_last
from tridnn.primitives.conv.solvers.gather import Gather
from tridnn.primitives.conv.solvers.gather_weights import SplitWeights


def refusal(problem: ConvProblem) -> str | None:
    geometry = problem.geometry
    is_pointwise = max(*problem.w.shape[2:], *geometry.stride) == 1 and problem.x.shape[2:] == problem.y.shape[2:]
    if not is_pointwise or geometry.groups > 1 or is_channels_last(problem.x) or is_channels_last(problem.y):
        return "it is for 1x1 filters on channels-first tensors, with no stride, padding or groups"
    vector = 8 if len(geometry.stride) == 1 else 4
    if math.prod(problem.x.shape[2:]) % vector:
        return f"it needs a multiple of {vector} positions"
    return None


class Pointwise(Gather):
    name = "pointwise"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return refusal(problem)


class PointwiseWeights(SplitWeights):
    name = "pointwise"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return refusal(problem)
