"""The options, their TRIDNN_* variables, and `Env`: all that a plan depends on beside the arguments of its call."""

from __future__ import annotations

import difflib
import dis
import functools
import inspect
import os
import warnings
from collections.abc import Mapping
from contextlib import ContextDecorator, suppress
from dataclasses import dataclass
from numbers import Real
from types import CodeType
from typing import Any, NamedTuple

from tridnn.core import compat, scopes, torch_switch
from tridnn.core.errors import OptionError
from tridnn.core.scopes import Changes, OptionValue


class Options(NamedTuple):
    tune: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    workspace_limit: int | None = None
    solver: str | None = None
    strict: bool = False
    check_numerics: bool = False
    records: bool = True


@dataclass(frozen=True, eq=False)
class Env:
    """Interned, so that it hashes by identity. Each setting of PyTorch's backend switches has its own."""

    options: Options
    promises_bits: bool  # whether tridnn's own options ask for determinism, and not just PyTorch's switches
    conv_tf32: bool
    rnn_tf32: bool
    matmul_tf32: bool = False


SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_OPTION_VARIABLES = {f"TRIDNN_{name.upper()}": name for name in Options._fields}
_VARIABLES = (
    *_OPTION_VARIABLES,
    "TRIDNN_BACKGROUND",
    "TRIDNN_CACHE_DIR",
    "TRIDNN_LOG",
    "TRIDNN_NATIVE",
    "TRIDNN_TUNE_SECONDS",
)
_NEEDS_WITH = "tridnn.options(...) acts only in a `with` statement; tridnn.enable(...) sets options for the process"


def current_env() -> Env:
    return _env(scopes.changes_in_force(), compat.backend_switches(), torch_switch.is_borrowed(), _nvidia_allows_tf32())


def current_options() -> Options:
    return current_env().options


@functools.lru_cache(maxsize=256)
def _env(changes: Changes, switches: tuple[bool | str, ...], is_borrowed: bool, allowed: bool) -> Env:
    cudnn_deterministic, torch_deterministic, cudnn_enabled, _, conv, rnn, matmul = switches
    changed: dict[str, Any] = dict(changes)
    chosen = defaults()._replace(**changed)
    promises_bits = is_promise(changes)
    asked_pytorch = cudnn_deterministic or (torch_deterministic and not is_borrowed)  # a loan may be another thread's
    chosen = chosen._replace(deterministic=bool(promises_bits or asked_pytorch))
    # Without cuDNN, PyTorch runs these layers as matmuls.
    conv_tf32, rnn_tf32 = (allowed and (own if cudnn_enabled else matmul) == "tf32" for own in (conv, rnn))
    return Env(chosen, promises_bits, conv_tf32, rnn_tf32, allowed and matmul == "tf32")


def is_promise(changes: Changes) -> bool:
    """Whether these changes, over the variables, ask for determinism."""
    changed = dict(changes)
    return any(changed.get(name, getattr(defaults(), name)) for name in scopes.PROMISES)


def is_switched_off(variable: str) -> bool:
    return SWITCH_WORDS.get(os.environ.get(variable, "").strip().lower()) is False


def _nvidia_allows_tf32() -> bool:
    """NVIDIA's variable overrules every switch of PyTorch's."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


@functools.cache
def defaults() -> Options:
    return from_environment(os.environ)


def from_environment(environment: Mapping[str, str]) -> Options:
    """Reads the variables. A near miss of a name is an error: its user counts on a setting that is not in force."""
    found: dict[str, Any] = {}
    for variable, given in environment.items():
        if not (variable.upper().startswith("TRIDNN_") and (text := given.strip())):
            continue
        if name := _OPTION_VARIABLES.get(variable):
            found[name] = _checked(name, _parsed(name, text), variable, text)
        elif variable not in _VARIABLES:
            known = [each.removeprefix("TRIDNN_") for each in _VARIABLES]
            if meant := difflib.get_close_matches(variable.upper().removeprefix("TRIDNN_"), known, 1, 0.75):
                raise OptionError(f"{variable} is no variable of tridnn: did you mean TRIDNN_{meant[0]}?")
            warnings.warn(f"{variable} is ignored: tridnn's variables are {', '.join(_VARIABLES)}", stacklevel=2)
    return Options(**found)


def _parsed(name: str, text: str) -> object:
    if name == "workspace_limit":
        with suppress(ValueError):
            return float(text)
    return text if name in ("solver", "workspace_limit") else SWITCH_WORDS.get(text.lower(), text)


def _checked(name: str, value: object, source: str, shown: object) -> OptionValue:
    if name not in Options._fields:
        raise OptionError(f"{name!r} is no option: they are {', '.join(Options._fields)}")
    if name == "workspace_limit":
        expected = "a number of bytes"
        if value is None or (isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0):
            return None if value in (None, float("inf")) else int(float(value or 0))
    elif name == "solver":
        expected = "a solver's name"
        if value is None or isinstance(value, str):
            return value
    else:
        expected = "true or false"
        if value in (True, False):
            return bool(value)
    raise OptionError(f"{source} must be {expected}, not {shown!r}")


def checked_changes(changes: Mapping[str, object]) -> Changes:
    return tuple((name, _checked(name, value, name, value)) for name, value in changes.items())


class _Block(ContextDecorator):
    def __init__(self, changes: Changes) -> None:
        self._changes, self._was_used = changes, False

    def __enter__(self) -> None:
        self._was_used = True
        scopes.open_block(self)

    def __exit__(self, *exception: object) -> None:
        for each in exception:
            torch_switch.explain(each)
        scopes.close_block(self)

    def __call__(self, function: compat.F) -> compat.F:
        self._was_used = True
        return super().__call__(function)

    def changes(self) -> Changes:
        return self._changes

    def __del__(self) -> None:
        if not self._was_used:
            warnings.warn(_NEEDS_WITH, RuntimeWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<{_NEEDS_WITH}>"


def options(**changes: object) -> _Block:
    """A context manager that changes the named options. Blocks nest.

    A block reaches its thread, the backward passes of what ran in it, and the threads that work for it.

    tune: search for the quickest solver where no record names one.
    deterministic: the same bits in every run, process and tuning state. Under `enable`, PyTorch's own operators take
        their deterministic forms or raise, but for those that are called in an inner block with False.
    batch_invariant: deterministic, and a sample's results do not depend on its batch.
    workspace_limit: the most scratch memory that one call may take, in bytes.
    solver: run this solver, on the kinds of problem that have one of that name.
    strict: raise where a call would fall back to PyTorch.
    check_numerics: raise at the first call that makes a NaN or an infinity.
    records: False ignores tuning records, and leaves the choice to the heuristic.
    """
    checked, frame = checked_changes(changes), inspect.currentframe()
    if frame and frame.f_back and _discards_result(frame.f_back.f_code, frame.f_back.f_lasti):
        raise OptionError(_NEEDS_WITH)
    return _Block(checked)


@functools.lru_cache(maxsize=256)
def _discards_result(code: CodeType, offset: int) -> bool:
    """Whether the call at `offset` is a statement by itself."""
    following = (each.opname for each in dis.get_instructions(code) if each.offset > offset)
    return next(following, None) == "POP_TOP"
