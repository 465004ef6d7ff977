"""Interpolation's solvers, in order of preference. None uses atomics: one thread sums each result, in one order."""

from tridnn.ops.interpolate.solvers.banded import Banded, Separable
from tridnn.ops.interpolate.solvers.direct import Direct

SOLVERS = {"forward": (Direct(), Banded(), Separable()), "backward": (Banded(), Separable())}
