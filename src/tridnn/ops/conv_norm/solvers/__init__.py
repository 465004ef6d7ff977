"""The solvers of a convolution with its norm, in order of preference."""

from tridnn.core.unfused import Unfused
from tridnn.ops.conv_norm.solvers.tma_epilogue import TmaEpilogue

SOLVERS = dict.fromkeys(("forward", "backward"), (TmaEpilogue(), Unfused()))
