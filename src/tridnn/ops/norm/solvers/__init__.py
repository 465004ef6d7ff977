"""Normalisation's solvers, in order of preference.

Here a group is the values that share a mean and a variance: in a batch norm one channel over the whole batch, and in a
group norm `group_size` channels of one sample.
"""

from collections.abc import Sequence

from tridnn.core.problem import Solver
from tridnn.core.target import Target
from tridnn.ops.norm.problem import NormProblem
from tridnn.ops.norm.solvers.single_pass import SinglePass, is_latency_bound
from tridnn.ops.norm.solvers.split_reduction import SplitReduction

SOLVERS = dict.fromkeys(("forward", "backward"), (SinglePass(), SplitReduction()))


def ranked(problem: NormProblem, solvers: Sequence[Solver], target: Target) -> Sequence[Solver]:
    """A large batch is no ground for a refusal, since `batch_invariant` keeps every batch to one solver."""
    return sorted(solvers, key=lambda solver: solver.name == SinglePass.name and is_latency_bound(problem, target))
