"""What a graph would run, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tridnn.core.errors import NoSolverError
from tridnn.core.options import current_options
from tridnn.core.problem import Candidate, Problem
from tridnn.core.target import Target
from tridnn.graph.workspace import PlacedStep
from tridnn.planner.choice import choose, explain


@dataclass(frozen=True)
class ExplainedStep:
    nodes: tuple[str, ...]  # by name: several were fused, and none means a copy to another dtype or layout
    problem: Problem
    candidates: Sequence[Candidate]  # in order of choice
    refusal: str | None
    workspace_bytes: int  # the intermediate tensors that are alive, and the solver's scratch

    @property
    def fused(self) -> bool:
        return len(self.nodes) > 1

    @property
    def kernels(self) -> list[str]:
        """The name of each launch's kernel, in stream order."""
        schedule = None if self.refusal else self.candidates[0].schedule
        return [launch.name for launch in schedule.launches] if schedule else []

    @property
    def launches(self) -> int:
        return len(self.kernels)

    def __str__(self) -> str:
        title = " + ".join(self.nodes) + (" (fused)" if self.fused else "") if self.nodes else "(a copy)"
        launches = f"launches: {self.launches} ({', '.join(self.kernels)})"
        outcome = f"refused: {self.refusal}" if self.refusal else f"{self.candidates[0]}, {launches}"
        return f"{title}\n  {self.problem}\n  {outcome}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """A sequence of steps in running order. It prints as a summary."""

    steps: Sequence[ExplainedStep]

    @property
    def refusal(self) -> str | None:
        return next((step.refusal for step in self.steps if step.refusal), None)

    @property
    def workspace_bytes(self) -> int:
        return max(step.workspace_bytes for step in self.steps)

    def __iter__(self) -> Iterator[ExplainedStep]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> ExplainedStep:
        return self.steps[index]

    def __repr__(self) -> str:
        steps = (f"{number}. {step}" for number, step in enumerate(self.steps, 1))
        return "\n".join([*steps, f"workspace: {self.workspace_bytes} bytes"])


def choose_step(placed: PlacedStep, target: Target) -> Candidate:
    return placed.within_limit(lambda problem: choose(problem, target, current_options()))


def explain_step(placed: PlacedStep, target: Target) -> ExplainedStep:
    candidates: list[Candidate] = []
    try:
        candidates = placed.within_limit(lambda problem: explain(problem, target))
        refusal, scratch_bytes = None, choose_step(placed, target).workspace_bytes
    except NoSolverError as error:
        refusal, scratch_bytes = str(error), 0
    step = placed.step
    names = tuple(node.name or str(node) for node in step.nodes)
    return ExplainedStep(names, step.problem, candidates, refusal, placed.scratch_offset + scratch_bytes)
