"""The convolution solvers of each direction, in order of preference."""

from collections.abc import Mapping, Sequence

from tridnn.core.problem import Solver
from tridnn.primitives.conv.solvers.bias import SumBias
from tridnn.primitives.conv.solvers.depthwise import Depthwise, DepthwiseWeights
from tridnn.primitives.conv.solvers.gather import Gather, TransposedGather
from tridnn.primitives.conv.solvers.gather_weights import AtomicWeights, GatherWeights, SplitWeights
from tridnn.primitives.conv.solvers.pointwise import Pointwise, PointwiseWeights
from tridnn.primitives.conv.solvers.tma import Tma
from tridnn.primitives.conv.solvers.tma_pointwise import TmaPointwise
from tridnn.primitives.conv.solvers.tma_recast import TmaAcrossBatch, TmaPointwiseWeights
from tridnn.primitives.conv.solvers.tma_weights import TmaWeights

_CORRELATIONS: Sequence[Solver] = (Depthwise(), TmaPointwise(), Pointwise(), Tma(), TransposedGather(), Gather())

SOLVERS: Mapping[str, Sequence[Solver]] = {
    "forward": _CORRELATIONS,
    "backward_data": _CORRELATIONS,
    "backward_weights": (
        DepthwiseWeights(),
        TmaPointwiseWeights(),
        PointwiseWeights(),
        TmaWeights(),
        TmaAcrossBatch(),
        SplitWeights(),
        AtomicWeights(),
        GatherWeights(),
    ),
    "backward_bias": (SumBias(),),
}
