"""The options in force: environment variables, under nested `options` blocks, with PyTorch's own switches."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from tridnn.core.errors import InvalidArgumentError


class Options(NamedTuple):
    tune: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    workspace_limit: int | None = None
    solver: str | None = None
    strict: bool = False
    check_numerics: bool = False
    records: bool = True


Changes = tuple[tuple[str, Any], ...]

# Blocks live in PyTorch's thread-local state, which autograd hands to the threads that run a backward pass.
_STATE_KEY = "tridnn.options"
_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _check(name: str, value: object, source: str) -> None:
    if name not in Options._fields:
        raise InvalidArgumentError(f"{name!r} is no option: they are {', '.join(Options._fields)}")
    if name == "workspace_limit":
        valid, expected = value is None or (type(value) is int and value >= 0), "a number of bytes"
    elif name == "solver":
        valid, expected = value is None or isinstance(value, str), "a solver's name"
    else:
        valid, expected = value in (True, False), "true or false"
    if not valid:
        raise InvalidArgumentError(f"{source} must be {expected}, not {value!r}")


def from_environment(environment: Mapping[str, str]) -> Options:
    found: dict[str, Any] = {}
    for name in Options._fields:
        variable = f"TRIDNN_{name.upper()}"
        if text := environment.get(variable, "").strip():
            if name == "workspace_limit":
                found[name] = int(text) if text.isdecimal() else text
            else:
                found[name] = text if name == "solver" else _SWITCH_WORDS.get(text.lower(), text)
            _check(name, found[name], variable)
    return Options(**found)


@functools.lru_cache(maxsize=256)
def _resolve(changes: Changes, torch_is_deterministic: bool) -> Options:
    chosen = _defaults()._replace(**dict(changes))
    return chosen._replace(deterministic=chosen.deterministic or chosen.batch_invariant or torch_is_deterministic)


@functools.cache
def _defaults() -> Options:
    return from_environment(os.environ)


def changes_in_force() -> Changes:
    """What the enclosing `options` blocks name, outermost first."""
    return torch._C._get_obj_in_tls(_STATE_KEY) if torch._C._is_key_in_tls(_STATE_KEY) else ()


def current_options() -> Options:
    torch_is_deterministic = torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()
    return _resolve(changes_in_force(), torch_is_deterministic)


def _install(changes: Changes) -> None:
    # An object left behind needs the interpreter's lock when its thread ends, so remove it where PyTorch can.
    if changes or not hasattr(torch._C, "_remove_obj_from_tls"):
        torch._C._stash_obj_in_tls(_STATE_KEY, changes)
    elif torch._C._is_key_in_tls(_STATE_KEY):
        torch._C._remove_obj_from_tls(_STATE_KEY)


@contextmanager
def _installed(changes: Changes) -> Iterator[None]:
    outer = changes_in_force()
    _install(changes)
    try:
        yield
    finally:
        _install(outer)


@contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Changes the named options for this thread, and for the backward passes that it starts. Blocks nest.

    tune: search for the quickest solver where no record names one.
    deterministic: the same bits in every run, process and tuning state.
    batch_invariant: deterministic, and a sample's results do not depend on its batch.
    workspace_limit: the most scratch memory that one call may take, in bytes.
    solver: run this solver, on the kinds of problem that have one of that name.
    strict: raise where a call would fall back to PyTorch.
    check_numerics: raise at the first call that makes a NaN or an infinity.
    records: False ignores tuning records, and leaves the choice to the heuristic.
    """
    for name, value in changes.items():
        _check(name, value, name)
    with _installed(changes_in_force() + tuple(changes.items())):
        yield


def resumed(forward_changes: Changes) -> Any:
    """For a backward pass: the options of its forward pass, under any that are in force now."""
    return _installed(forward_changes + changes_in_force())
