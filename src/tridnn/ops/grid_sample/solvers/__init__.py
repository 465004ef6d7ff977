"""The grid sampler's solver."""

from tridnn.ops.grid_sample.problem import DIRECTIONS
from tridnn.ops.grid_sample.solvers.points import Points

SOLVERS = dict.fromkeys(DIRECTIONS, (Points(),))
