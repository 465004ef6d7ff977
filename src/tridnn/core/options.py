"""The options in force: environment variables, under nested `options` blocks, with PyTorch's own switches."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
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

_SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class _ThisThread(threading.local):
    changes: Changes = ()


_this_thread = _ThisThread()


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
    return _this_thread.changes


def current_options() -> Options:
    torch_is_deterministic = torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()
    return _resolve(_this_thread.changes, torch_is_deterministic)


@contextmanager
def _installed(changes: Changes) -> Iterator[None]:
    outer, _this_thread.changes = _this_thread.changes, changes
    try:
        # Autograd's own threads would not see these, so a backward pass that starts here stays on this one.
        # PyTorch's state for handing objects to them is no way out: 2.11 frees what is put there too early.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _this_thread.changes = outer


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


def resumed(forward_changes: Changes) -> AbstractContextManager[None]:
    """For a backward pass: the options of its forward pass, under any that are in force now."""
    return _installed(forward_changes + changes_in_force()) if forward_changes else nullcontext()
