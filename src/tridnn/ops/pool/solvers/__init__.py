"""Pooling's solvers, in order of preference. None uses atomics: each result is summed by one program, in one order."""

from tridnn.ops.pool.solvers.backward import GatherCells, GatherMaxima, GatherWindows, GlobalAverage
from tridnn.ops.pool.solvers.forward import WideWindows, Windows
from tridnn.ops.pool.solvers.global_max import GlobalMax

SOLVERS = {
    "forward": (WideWindows(), Windows()),
    "backward": (GlobalAverage(), GlobalMax(), GatherCells(), GatherMaxima(), GatherWindows()),
}
