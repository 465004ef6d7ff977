"""The convolution solvers of each direction, in order of preference."""

from collections.abc import Mapping, Sequence

from tridnn.core.problem import Solver
from tridnn.primitives.conv.solvers.bias import SumBias
from tridnn.primitives.conv.solvers.gather import Gather
from tridnn.primitives.conv.solvers.gather_weights import AtomicWeights, GatherWeights, SplitWeights

_CORRELATIONS: Sequence[Solver] = (Gather(),)

SOLVERS: Mapping[str, Sequence[Solver]] = {
    "forward": _CORRELATIONS,
    "backward_data": _CORRELATIONS,
    "backward_weights": (SplitWeights(), AtomicWeights(), GatherWeights()),
    "backward_bias": (SumBias(),),
}
