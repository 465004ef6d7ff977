"""Takes the calls that torch.nn.functional sends to a slow decomposition when it is asked to be deterministic."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tridnn.bindings.entries import DECOMPOSITIONS
from tridnn.bindings.fallback import this_thread
from tridnn.core import compat

_originals: dict[str, Callable[..., object]] = {}


def install() -> None:
    module = compat.decompositions()
    for name, serve in DECOMPOSITIONS.items():
        if hasattr(module, name):
            _originals[name] = getattr(module, name)
            setattr(module, name, _ours_first(serve, _originals[name]))


def remove() -> None:
    while _originals:
        setattr(compat.decompositions(), *_originals.popitem())


def _ours_first(serve: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def wrapper(*arguments: object) -> object:
        result = NotImplemented if this_thread.wants_pytorch else serve(*arguments)
        return original(*arguments) if result is NotImplemented else result

    return wrapper
