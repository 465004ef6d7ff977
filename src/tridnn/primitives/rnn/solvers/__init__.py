"""The recurrent solvers, in order of preference. Each serves every direction."""

from collections.abc import Sequence

from tridnn.core.problem import Solver
from tridnn.primitives.rnn.solvers.resident import Resident
from tridnn.primitives.rnn.solvers.stepwise import Stepwise
from tridnn.primitives.rnn.solvers.team import Team

SOLVERS: Sequence[Solver] = (Resident(), Team(), Stepwise())
