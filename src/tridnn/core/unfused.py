"""The solver of last resort for a fused problem: it runs the parts in turn, each on a solver of its own."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from tridnn.core import registry
from tridnn.core.problem import Problem
from tridnn.core.schedule import Schedule, View
from tridnn.core.target import Target


@dataclass(frozen=True)
class PartsConfig:
    choices: tuple[tuple[str, Hashable], ...]  # each part's solver and config


class Unfused:
    """The planner replaces its config with what the options and the records choose for each part."""

    name = "unfused"
    version = 1

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def configs(self, problem: Problem, target: Target) -> list[PartsConfig]:
        firsts = [(registry.first_solver(part, target), part) for part, _ in problem.parts]
        return [PartsConfig(tuple((solver.name, solver.configs(part, target)[0]) for solver, part in firsts))]

    def schedule(self, problem: Problem, target: Target, config: PartsConfig) -> Schedule:
        schedules, between = [], []
        for place, ((part, names), (name, choice)) in enumerate(zip(problem.parts, config.choices, strict=True)):
            solver = next(solver for solver in registry.solvers(part) if solver.name == name)
            schedule = solver.schedule(part, target, choice)
            own = {view.buffer: f"{place}.{view.buffer}" for view in schedule.scratch}
            schedules.append(schedule.renamed({**names, **own}))
            outputs = (View.whole(names.get(operand, operand), spec) for operand, spec in part.outputs.items())
            between += [view for view in outputs if view.buffer not in problem.outputs]
        return Schedule(
            [launch for schedule in schedules for launch in schedule.launches],
            tuple(schedule.order for schedule in schedules),
            [*between, *(view for schedule in schedules for view in schedule.scratch)],
            max(schedule.atomic_addends for schedule in schedules),
        )
