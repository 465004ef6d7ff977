"""Reads tuning records of format version 1, which tridnn 0.2.0 wrote, under today's solver and field names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec

T = TypeVar("T")

# Both tables are keyed by (primitive, direction, the solver's name in 0.2.0). The direction "*" stands for each
# direction that has no entry of its own.
SolverKey = tuple[str, str, str]

RENAMED_SOLVERS: dict[SolverKey, str] = {
    # Convolution.
    ("conv", "*", "gather"): "implicit_gemm",
    ("conv", "*", "transposed_gather"): "implicit_gemm_nhwc",
    ("conv", "*", "pointwise"): "conv1x1",
    ("conv", "*", "tma_pointwise"): "tma_conv1x1",
    # Normalization, pooling, softmax and pointwise.
    ("norm", "*", "whole_sets"): "single_pass",
    ("norm", "*", "split_sets"): "split_reduction",
    ("pool", "*", "spread"): "global_average",
    # Recurrent layers.
    ("rnn", "*", "team"): "cooperative",
}

# Old field name to new. A nested config's fields are dotted, as in "tile.rows". Class names are not stored.
RENAMED_FIELDS: dict[SolverKey, dict[str, str]] = {
    # Convolution.
    **{
        ("conv", "*", solver): {"rows": "block_m", "columns": "block_n", "depth": "block_k", "split": "splits"}
        | {"tile.rows": "tile.block_m", "tile.columns": "tile.block_n", "tile.depth": "tile.block_k"}
        for solver in ("gather", "transposed_gather", "pointwise", "split_k", "atomic")
    },
    **{
        ("conv", "*", solver): {"filters": "block_m", "pixels": "block_n", "columns": "block_n"} | {"split": "splits"}
        for solver in ("tma", "tma_pointwise", "tma_across_batch")
    },
    ("conv", "*", "depthwise"): {"split": "splits"},
    ("conv", "*", "sum"): {"channels": "block_c", "split": "splits"},
    # Normalization, pooling, softmax and pointwise.
    **{
        ("norm", "*", solver): {"channels": "block_c", "samples": "block_n", "pixels": "block_p"}
        | {"parts": "splits", "run": "apply_steps"}
        for solver in ("whole_sets", "split_sets")
    },
    **{
        ("pool", "*", solver): {"channels": "block_c", "positions": "block_p"}
        for solver in ("wide_windows", "windows", "spread", "gather_cells", "gather_windows")
    },
    ("softmax", "*", "rows"): {"rows": "block_m", "columns": "block_n"},
    ("pointwise", "*", "elementwise"): {"rows": "block_m", "columns": "block_n"},
    # Recurrent layers.
    ("rnn", "*", "resident"): {"sequences": "block_b", "units": "block_h"},
    ("rnn", "*", "team"): {"sequences": "block_b", "units": "block_h"},
    ("rnn", "*", "stepwise"): {"sequences": "block_b", "units": "block_h", "parts": "split_k"},
}

# The key of a batch norm that is channels-last throughout, or has one pixel. Its tile's samples now count as pixels.
_JOINS_SAMPLES = re.compile(r"norm \w+ \w+ (batch|running) (\S+x1 |(?!.* (x:0|dy:0|residual:0|result:)))")

_CONFIG = re.compile(r"\w+\((.*)\)")
_TOKEN = re.compile(r"(?P<name>\w+)=(?:(?P<nested>\w+\()|(?P<value>\d{1,18}|True|False)\b)|(?P<end>\))|, |.")


class _Result(msgspec.Struct):
    solver: str
    solver_version: int
    config: str  # the config's repr
    outcome: str
    time_us: float | None = None
    reason: str | None = None
    rejected_on: str | None = None


class _Record(msgspec.Struct):
    arch: str
    key: str
    problem: str
    search_seconds: float
    results: list[_Result]


class _Document(msgspec.Struct):
    records: list[_Record]


def upgrade(text: str) -> list[dict[str, object]]:
    """Converts a version 1 document to version 2 records, as plain data."""
    records = msgspec.json.decode(text, type=_Document).records
    return [msgspec.structs.asdict(record) | {"results": _upgrade_results(record)} for record in records]


def _upgrade_results(record: _Record) -> list[dict[str, object]]:
    primitive, direction, *_ = *record.problem.split(), "", ""
    upgraded: dict[object, tuple[_Result, dict[str, object]]] = {}
    for result in record.results:
        key = primitive, direction, result.solver
        solver, names = _look_up(RENAMED_SOLVERS, key) or result.solver, _look_up(RENAMED_FIELDS, key) or {}
        config = {names.get(name, name): value for name, value in _parse_config(result.config).items()}
        if _JOINS_SAMPLES.match(record.key) and {"block_n", "block_p"} <= config.keys():
            config |= {"block_n": 1, "block_p": config["block_n"] * config["block_p"]}
        if (whole := config.pop("whole", None)) is not None:  # stream-K has replaced a split last wave
            config |= {"stream_k": True, "splits": 1} if whole else {"stream_k": False}
            config |= {} if key[1:] == ("backward_weights", "tma") else {"halo": False}
        # Solvers that have been merged can hold two results for one config.
        identity = solver, result.solver_version, frozenset(config.items())
        if identity not in upgraded or _precedence(result) < _precedence(upgraded[identity][0]):
            upgraded[identity] = result, {"solver": solver, "config": config}
    return [msgspec.structs.asdict(result) | changes for result, changes in upgraded.values()]


def _look_up(table: Mapping[SolverKey, T], key: SolverKey) -> T | None:
    primitive, _, solver = key
    return table.get(key, table.get((primitive, "*", solver)))


def _precedence(result: _Result) -> tuple[bool, float]:
    return result.outcome != "rejected", math.inf if result.time_us is None else result.time_us


def _parse_config(text: str) -> dict[str, int]:
    """Parses `SplitTile(tile=Tile(rows=32), split=2)` into {"tile.rows": 32, "split": 2}."""
    if text == "None":
        return {}
    error = msgspec.ValidationError(f"{text[:100]!r} is not a config")
    if not (config := _CONFIG.fullmatch(text)):
        raise error
    fields: dict[str, int] = {}
    parents: list[str] = []
    for token in _TOKEN.finditer(config[1]):
        if token["nested"] and len(parents) < 4:
            parents.append(token["name"])
        elif value := token["value"]:
            fields[".".join([*parents, token["name"]])] = int(value) if value.isdecimal() else value == "True"
        elif token["end"] and parents:
            parents.pop()
        elif token[0] != ", ":
            raise error
    return fields
