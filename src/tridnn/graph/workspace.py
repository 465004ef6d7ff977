"""Plans the memory of a graph's workspace. A tensor's bytes are reused after its last reader."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from tridnn.core.errors import NoSolverError
from tridnn.core.integers import round_up
from tridnn.core.options import current_options, options
from tridnn.core.problem import Problem
from tridnn.core.schedule import SCRATCH_ALIGNMENT
from tridnn.graph.steps import Constant, Step

T = TypeVar("T")


@dataclass(frozen=True)
class PlacedStep:
    step: Step
    offsets: Mapping[Hashable, int]  # in bytes, of those of its operands that lie in the workspace
    scratch_offset: int  # its solver's scratch starts here, above every tensor that is alive

    def within_limit(self, function: Callable[[Problem], T]) -> T:
        """Calls `function` on the step's problem, under what the tensors leave of the workspace limit."""
        limit, needed = current_options().workspace_limit, self.scratch_offset
        try:
            if limit is not None and needed > limit:
                raise NoSolverError(f"intermediate tensors need {needed} bytes of workspace, and the limit is {limit}")
            with options(workspace_limit=None if limit is None else limit - needed):
                return function(self.step.problem)
        except NoSolverError as error:
            raise NoSolverError(f"{self.step}: {error}") from None

    def operands(self, outside: Mapping[Hashable, Tensor], workspace: Tensor | None) -> Iterator[Tensor]:
        """Yields the step's inputs and then its outputs. `workspace` is a flat tensor of bytes."""
        step = self.step
        specs = (*step.problem.inputs.values(), *step.problem.outputs.values())
        for key, spec in zip(step.keys, specs, strict=True):
            if workspace is not None and key in self.offsets:
                start = self.offsets[key]
                yield workspace[start : start + spec.nbytes].view(spec.dtype).as_strided(spec.shape, spec.strides)
            else:
                yield outside[key]


def place(steps: Sequence[Step], outside: Collection[Hashable]) -> list[PlacedStep]:
    """Gives each tensor an offset, first fit. `outside` names those that have memory of their own."""
    last_use = {key: index for index, step in enumerate(steps) for key in step.keys}
    alive: dict[Hashable, range] = {}
    written = {key for step in steps for key in step.writes}
    for key in last_use:
        if not (key in outside or key in written or isinstance(key, Constant)):  # a runtime scalar, stored at the start
            alive[key] = _first_fit(SCRATCH_ALIGNMENT, alive.values())
    placed = []
    for index, step in enumerate(steps):
        for key, spec in zip(step.writes, step.problem.outputs.values(), strict=True):
            if key not in outside:
                alive[key] = _first_fit(round_up(spec.nbytes, SCRATCH_ALIGNMENT), alive.values())
        offsets = {key: alive[key].start for key in step.keys if key in alive}
        placed.append(PlacedStep(step, offsets, max((block.stop for block in alive.values()), default=0)))
        for key in offsets:
            if last_use[key] == index:
                del alive[key]
    return placed


def _first_fit(size: int, taken: Iterable[range]) -> range:
    start = 0
    for block in sorted(taken, key=lambda block: block.start):
        if block.start - start >= size:
            break
        start = block.stop
    return range(start, start + size)
