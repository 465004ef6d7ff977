"""The CTC solver."""

from tridnn.ops.ctc.solvers.alpha_beta import AlphaBeta

SOLVERS = dict.fromkeys(("inference", "training"), (AlphaBeta(),))
