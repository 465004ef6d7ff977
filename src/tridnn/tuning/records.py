"""What a search found, as a value and as JSON. A record only ranks what solvers offer: no config is built from it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from tridnn.core.errors import InvalidArgumentError

FORMAT_VERSION = 1

# Skipped: it cannot compile, fit or launch, or time ran out. Untried: the options or a lack of memory kept it out.
Outcome = Literal["verified", "rejected", "skipped", "untried"]
_Amount = Annotated[float, msgspec.Meta(ge=0)]


class NewerFormatError(InvalidArgumentError):
    """Records come from a later version of tridnn."""


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    solver: str
    solver_version: int
    config: str  # its repr
    outcome: Outcome
    time_us: _Amount | None = None
    reason: str | None = None
    rejected_on: str | None = None  # the problem, since a rejection outlives the search that made it

    def __post_init__(self) -> None:
        if (self.outcome == "verified") != (self.time_us is not None):
            raise ValueError("a result has a time if, and only if, it is verified")

    @property
    def identity(self) -> tuple[str, int, str]:
        return self.solver, self.solver_version, self.config

    def distance(self, config: str) -> float:
        """Zero from its own config. Numbers count by their ratio, and any other difference as a large one."""
        if config == self.config:
            return 0.0
        ours, theirs = (re.findall(r"\d{1,18}|[^\W\d]+", text) for text in (self.config, config))
        return sum(map(_word_distance, ours, theirs)) + 4 * abs(len(ours) - len(theirs)) + 1e-9


class Record(msgspec.Struct, frozen=True):
    arch: str
    key: str  # shared by nearby problems
    problem: str  # the one of them that was timed
    search_seconds: _Amount
    results: tuple[Result, ...]

    @property
    def quickest(self) -> Result | None:
        verified = [result for result in self.results if result.outcome == "verified"]
        return min(verified, key=lambda result: result.time_us or 0, default=None)

    def closest(self, solver: str, version: int, config: str) -> Result | None:
        """The result for this config. At a nearby size a solver may offer another, and then the most like it."""
        own = [result for result in self.results if (result.solver, result.solver_version) == (solver, version)]
        return min(own, key=lambda result: result.distance(config), default=None)

    def over(self, older: Record | None) -> Record:
        """This record, and what of an older one still holds: its times for the same problem, and its rejections.

        Only passing on the very problem that it failed on lifts a rejection.
        """
        if older is None:
            return self
        results = {result.identity: result for result in self.results}
        for old in older.results:
            new = results.get(old.identity)
            if old.outcome == "rejected":
                holds = new is None or new.outcome != "verified" or old.rejected_on != self.problem
            else:
                holds = older.problem == self.problem and (new is None or new.outcome == "untried")
            if holds:
                results[old.identity] = old
        return msgspec.structs.replace(self, results=tuple(results.values()))


class _Header(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


class _Document(_Header):
    records: list[Record]


def encode(records: Sequence[Record], one_line: bool = False) -> str:
    text = msgspec.json.encode(_Document(FORMAT_VERSION, list(records))).decode()
    return (text if one_line else msgspec.json.format(text, indent=1)) + "\n"


def decode(data: bytes, source: str) -> list[Record]:
    try:
        text = data.decode("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Header).version) > FORMAT_VERSION:
            raise NewerFormatError(f"{source} has records of version {version}; this tridnn reads {FORMAT_VERSION}")
        return msgspec.json.decode(text, type=_Document).records
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgumentError(f"{source} holds no tuning records: {error}") from None


def _word_distance(ours: str, theirs: str) -> float:
    if ours.isdecimal() and theirs.isdecimal():
        return abs(math.log2((int(ours) + 1) / (int(theirs) + 1)))
    return 0 if ours == theirs else 4
