"""Chooses which launches of a TMA schedule use programmatic dependent launch (PDL).

PDL saves about a microsecond, but programs then go wherever there is room first. A short kernel piles up on the
multiprocessors that a persistent one frees early. A persistent one shares L2 worse than in its usual placement: on an
H100, wgrad lost a tenth on average, and some problems took 1.6 times as long. TF32 suffers likewise, and so
does a GEMM whose result is transformed.
"""

from __future__ import annotations

from dataclasses import replace

from tridnn.core.schedule import Schedule
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common.transform_kernel import layout_transform

_FLOPS_PER_US, _BYTES_PER_US = 8e8, 3e6
_SHORT_US = 8
_SHORT_ALONE_US = 35  # a persistent kernel that follows a similar one inherits its placement


def with_pdl(schedule: Schedule, problem: ConvProblem, transforms: int) -> Schedule:
    """Sets PDL on each launch. The first `transforms` of them come before the GEMM."""
    floor = max(problem.flops / _FLOPS_PER_US, problem.least_traffic / _BYTES_PER_US)
    is_short = floor < (_SHORT_ALONE_US if len(schedule.launches) == 1 else _SHORT_US)
    before, (gemm, *after) = schedule.launches[:transforms], schedule.launches[transforms:]
    if any(launch.kernel is layout_transform for launch in after):
        on_gemm, after_gemm = is_short, False
    elif problem.direction == "backward_weights":
        on_gemm, after_gemm = is_short, max(problem.w.shape[2:]) == 1 and not is_short
    else:
        on_gemm, after_gemm = is_short or not problem.tf32, True
    launches = [*before, replace(gemm, pdl=on_gemm), *(replace(launch, pdl=after_gemm) for launch in after)]
    return replace(schedule, launches=launches)
