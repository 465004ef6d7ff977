"""Reorders the heuristic's candidates by a tuning record."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tridnn.core import registry
from tridnn.core.problem import Candidate, Problem
from tridnn.tuning.records import Fields, Record, Result, config_fields


def identity(problem: Problem, candidate: Candidate) -> tuple[str, int, Fields]:
    """Gives the solver name, solver version and config fields by which a record knows a candidate."""
    version = next(solver.version for solver in registry.solvers(problem) if solver.name == candidate.solver)
    return candidate.solver, version, config_fields(candidate.config)


def recorded(problem: Problem, candidate: Candidate, record: Record | None) -> Result | None:
    return record.closest(*identity(problem, candidate)) if record else None


def remembered_rejection(result: Result) -> str:
    return f"a search rejected it on `{result.rejected_on}`: {result.reason}"


def by_record(problem: Problem, candidates: Iterable[Candidate], record: Record) -> list[Candidate]:
    """Sorts the candidates quickest first, and refuses the rejected ones. What the options refuse stays refused."""
    allowed: list[tuple[Candidate, Result | None]] = []
    refused = []
    for candidate in candidates:
        result = recorded(problem, candidate, record)
        if candidate.refusal is not None:
            refused.append(candidate)
        elif result and result.outcome == "rejected":
            refused.append(replace(candidate, refusal=remembered_rejection(result)))
        else:
            allowed.append((candidate, result))

    def sort_key(index: int) -> tuple[float, ...]:
        candidate, result = allowed[index]
        if result and result.time_us is not None:
            fields = config_fields(candidate.config)
            return (1, result.time_us, result.distance(fields)) if result.has_flags_of(fields) else (2,)
        if result and result.outcome == "skipped" and result.config == config_fields(candidate.config):
            return (3,)
        return (2,) if index else (0,)  # a record that never timed the heuristic's choice cannot overrule it

    return [allowed[index][0] for index in sorted(range(len(allowed)), key=sort_key)] + refused
