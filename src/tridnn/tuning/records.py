"""Tuning records and their JSON form. A record only ranks the configs that solvers offer: none is built from it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Annotated, Literal

import msgspec

from tridnn.core.errors import InvalidArgumentError
from tridnn.tuning import migration

FORMAT_VERSION = 2

# Skipped: it cannot compile, fit or launch, or time ran out. Untried: the options or a lack of memory kept it out.
Outcome = Literal["verified", "rejected", "skipped", "untried"]
_Amount = Annotated[float, msgspec.Meta(ge=0)]

Value = bool | int | float | str | None
Fields = dict[str, Value]

_UNLIKE = 4.0  # the distance between unequal values that are not sizes: that of a ratio of 16
_ANY_CONFIG = 1e6  # the distance from a result that is about a whole solver


class NewerFormatError(InvalidArgumentError):
    """Records come from a later version of tridnn."""


def config_fields(config: object) -> Fields:
    """Flattens a config to its fields. A nested config's are dotted, as in "tile.block_m"."""
    fields: Fields = {}
    for field in dataclasses.fields(config) if dataclasses.is_dataclass(config) else ():
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            fields |= {f"{field.name}.{name}": inner for name, inner in config_fields(value).items()}
        else:
            fields[field.name] = value if isinstance(value, Value) else str(value)
    return fields


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """The outcome of a search for one candidate."""

    solver: str
    solver_version: int
    config: Fields  # empty where the solver refused the problem
    outcome: Outcome
    time_us: _Amount | None = None
    reason: str | None = None
    rejected_on: str | None = None  # the problem, since a rejection outlives the search that made it

    def __post_init__(self) -> None:
        if (self.outcome == "verified") != (self.time_us is not None):
            raise ValueError("a result has a time if, and only if, it is verified")

    @property
    def identity(self) -> Hashable:
        return self.solver, self.solver_version, frozenset(self.config.items())

    def has_flags_of(self, config: Fields) -> bool:
        """A time carries over to a config of nearby sizes, but not to one with another switch, such as stream-K."""
        return all(config.get(name) == value for name, value in self.config.items() if isinstance(value, bool))

    def distance(self, config: Fields) -> float:
        """Measures how far a config is from this result's: sizes count by their log ratio.

        A config with other field names is infinitely far, so a renamed field never matches by chance.
        """
        if config.keys() != self.config.keys():
            return math.inf if self.config else _ANY_CONFIG
        return sum(_value_distance(value, config[name]) for name, value in self.config.items())


class Record(msgspec.Struct, frozen=True):
    """The results of searching one problem on one architecture."""

    arch: str
    key: str  # shared by nearby problems
    problem: str  # the one of them that was timed
    search_seconds: _Amount
    results: tuple[Result, ...]

    @property
    def quickest(self) -> Result | None:
        verified = [result for result in self.results if result.outcome == "verified"]
        return min(verified, key=lambda result: result.time_us or 0, default=None)

    def closest(self, solver: str, version: int, config: Fields) -> Result | None:
        """Finds the result for this config, or else the nearest: at a nearby size a solver may offer other configs."""
        own = [result for result in self.results if (result.solver, result.solver_version) == (solver, version)]
        nearest = min(own, key=lambda result: result.distance(config), default=None)
        return nearest if nearest and nearest.distance(config) < math.inf else None

    def over(self, older: Record | None) -> Record:
        """Merges in what still holds of an older record: its times for the same problem, and its rejections.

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
    """Reads records of this format version or an earlier one. `source` names the data in errors."""
    try:
        text = data.decode("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Header).version) > FORMAT_VERSION:
            raise NewerFormatError(f"{source} has records of version {version}; this tridnn reads {FORMAT_VERSION}")
        if version == 1:
            return msgspec.convert(migration.upgrade(text), list[Record])
        return msgspec.json.decode(text, type=_Document).records
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgumentError(f"{source} holds no tuning records: {error}") from None


def _value_distance(ours: Value, theirs: Value) -> float:
    if type(ours) is int and type(theirs) is int and 0 <= ours < 2**63 and 0 <= theirs < 2**63:
        return abs(math.log2((ours + 1) / (theirs + 1)))
    return 0.0 if ours == theirs else _UNLIKE
