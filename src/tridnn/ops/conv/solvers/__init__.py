"""The convolution solvers of each direction, in order of preference.

common/ has what they share, igemm/ the portable implicit GEMMs, sm90/ Hopper's, and depthwise/ the FMA kernels.
"""

from collections.abc import Mapping, Sequence

from tridnn.core.problem import Solver
from tridnn.core.target import Target
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.bias import SumBias
from tridnn.ops.conv.solvers.common.joining import joined as joined
from tridnn.ops.conv.solvers.depthwise.solvers import DepthwiseFprop, DepthwiseWgrad
from tridnn.ops.conv.solvers.igemm.conv1x1 import Conv1x1, Conv1x1Wgrad
from tridnn.ops.conv.solvers.igemm.fprop import ImplicitGemm, ImplicitGemmNhwc, SplitKFprop
from tridnn.ops.conv.solvers.igemm.linear import Linear, LinearWgrad
from tridnn.ops.conv.solvers.igemm.wgrad import (
    AtomicWgrad,
    ImplicitGemmWgrad,
    SplitKWgrad,
    SplitKWgradNhwc,
)
from tridnn.ops.conv.solvers.igemm.widened import WidenedFprop, WidenedWgrad
from tridnn.ops.conv.solvers.sm90.conv1x1 import TmaConv1x1
from tridnn.ops.conv.solvers.sm90.fprop import TmaFprop
from tridnn.ops.conv.solvers.sm90.wgrad import TmaWgrad
from tridnn.ops.conv.solvers.sm90.wgrad_as_fprop import TmaAcrossBatch, TmaConv1x1Wgrad

_FPROP_AND_DGRAD: Sequence[Solver] = (
    DepthwiseFprop(),
    Linear(),
    TmaConv1x1(),
    Conv1x1(),
    TmaFprop(),
    WidenedFprop(),
    SplitKFprop(),
    ImplicitGemmNhwc(),
    ImplicitGemm(),
)

SOLVERS: Mapping[str, Sequence[Solver]] = {
    "forward": _FPROP_AND_DGRAD,
    "backward_data": _FPROP_AND_DGRAD,
    "backward_weights": (
        DepthwiseWgrad(),
        LinearWgrad(),
        TmaConv1x1Wgrad(),
        Conv1x1Wgrad(),
        TmaWgrad(),
        TmaAcrossBatch(),
        WidenedWgrad(),
        SplitKWgradNhwc(),
        SplitKWgrad(),
        AtomicWgrad(),
        ImplicitGemmWgrad(),
    ),
    "backward_bias": (SumBias(),),
}


def ranked(problem: ConvProblem, solvers: Sequence[Solver], target: Target) -> Sequence[Solver]:
    """A solver may define `comes_last`. The batch is no ground for a refusal: `batch_invariant` keeps to one solver."""
    return sorted(solvers, key=lambda solver: hasattr(solver, "comes_last") and solver.comes_last(problem, target))
