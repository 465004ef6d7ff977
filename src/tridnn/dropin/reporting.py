"""What ran where, for people and for programs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tridnn.planner import ledger


class Served(NamedTuple):
    layer: str  # a problem's text form, which `tridnn tune`, `bench` and `explain` read
    solver: str
    calls: int


class Fallback(NamedTuple):
    layer: str
    reason: str
    calls: int


@dataclass(frozen=True, repr=False)
class Report:
    """A row for each distinct layer and direction, in the order of their first calls. It prints as a table."""

    served: tuple[Served, ...]
    fallbacks: tuple[Fallback, ...]

    def __repr__(self) -> str:
        served, fallbacks = (sum(row.calls for row in rows) for rows in (self.served, self.fallbacks))
        lines = [f"tridnn: {_count(served, 'call')} on its kernels, {_count(fallbacks, 'fallback')} to PyTorch"]
        if self.served:
            width = max(len("solver"), *(len(row.solver) for row in self.served))
            lines += ["", f"{'calls':>9}  {'solver':{width}}  layer"]
            lines += [f"{row.calls:9,}  {row.solver:{width}}  {row.layer}" for row in self.served]
        for reason in dict.fromkeys(row.reason for row in self.fallbacks):
            lines += ["", f"Left to PyTorch, because {reason}", f"{'calls':>9}  layer"]
            lines += [f"{row.calls:9,}  {row.layer}" for row in self.fallbacks if row.reason == reason]
        return "\n".join(lines)


def report(*, reset: bool = False) -> Report:
    """What ran on which solver in this process, how often, and the reason for each fallback to PyTorch.

    With `reset`, counting starts afresh after this report.
    """
    served, fallbacks = ledger.served.copy(), ledger.fallbacks.copy()  # other threads may be counting
    if reset:
        ledger.served.clear()
        ledger.fallbacks.clear()
    return Report(
        tuple(Served(*key, calls) for key, calls in served.items()),
        tuple(Fallback(*key, calls) for key, calls in fallbacks.items()),
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
