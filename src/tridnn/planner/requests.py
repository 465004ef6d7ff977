"""The problems of one call, and their way to a compiled schedule. It needs no GPU, so any process can take it.

For NVIDIA the result goes to the kernel store. A process that finds it there plans nothing, and imports no Triton.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tridnn.core import registry
from tridnn.core.errors import TridnnError
from tridnn.core.limits import validate_launch
from tridnn.core.options import Options
from tridnn.core.problem import Problem
from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.planner.choice import choose
from tridnn.runtime import kernel_store
from tridnn.runtime.commands import EncodedSchedule, encode
from tridnn.runtime.devices import interpreting
from tridnn.runtime.signature import Signature
from tridnn.tuning import records, store

MAX_STORED_PLANS = 16_384  # a server may meet new shapes for ever


class Planned(NamedTuple):
    solvers: Sequence[str]  # of each problem
    schedule: Schedule


class Compiled(NamedTuple):
    solvers: Sequence[str]
    schedule: EncodedSchedule


class Request(NamedTuple):
    problems: tuple[Problem, ...]
    target: Target
    options: Options

    @property
    def is_storable(self) -> bool:
        return self.target.is_nvidia and not interpreting()

    def gradients(self, needs_grad: Collection[str]) -> Iterator[Request]:
        """The backward calls that are likely to follow, one for each primitive. They are made only when needed."""
        try:
            problems = tuple(self.problems[0].gradients(needs_grad)) if needs_grad else ()
        except TridnnError:  # a guess that describes no call must not cost this one
            return
        for _, of_one_call in itertools.groupby(problems, type):
            yield self._replace(problems=tuple(of_one_call))

    def plan(self) -> Planned:
        """Chooses a candidate for each problem, and joins their schedules."""
        chosen = [choose(problem, self.target, self.options) for problem in self.problems]
        schedules = [candidate.schedule for candidate in chosen if candidate.schedule]
        schedule = registry.joined(type(self.problems[0]), schedules, self.target, self.options.workspace_limit)
        return Planned([candidate.solver for candidate in chosen], schedule)

    def key(self) -> str:
        """It holds the user's records as they are now, so that a search retires the plans that it outdates."""
        arch, options = self.target.arch, self.options._replace(tune=False, strict=False, check_numerics=False)
        own = [store.own(arch, problem.record_key) for problem in self.problems if options.records]
        recorded = [records.encode([record]) for record in own if record]
        return kernel_store.key_of("plans", self.problems[0].primitive, self.problems, self.target, options, recorded)


def load(key: str) -> Compiled | None:
    """The stored plan, if all of its binaries are stored too."""
    stored = kernel_store.load(key, Compiled)
    return stored if stored and all(map(kernel_store.find_binary, stored.schedule.binaries)) else None


def has_binaries(planned: Planned, target: Target) -> bool:
    from tridnn.runtime.compiler import store_key

    signatures = map(Signature.of, planned.schedule.launches)
    return all(kernel_store.find_binary(store_key(signature, target)) for signature in signatures)


def compile_and_store(key: str, planned: Planned, target: Target) -> Compiled:
    """Compiles the kernels that the store lacks, and stores the plan."""
    from tridnn.runtime.compiler import stored_binaries

    schedule = planned.schedule
    for launch in schedule.launches:
        validate_launch(launch, target)
    keys = stored_binaries(schedule.launches, target)
    commands = encode(
        [(launch, kernel_store.binaries[key]) for launch, key in zip(schedule.launches, keys, strict=True)]
    )
    compiled = Compiled(
        planned.solvers, EncodedSchedule(commands, keys, schedule.scratch_places, schedule.workspace_bytes)
    )
    if next(_plan_numbers(kernel_store.folders())) < MAX_STORED_PLANS:
        kernel_store.save(key, compiled)
    return compiled


@functools.cache
def _plan_numbers(folders: object) -> Iterator[int]:
    return itertools.count(kernel_store.count("plans"))
