"""PyTorch's switch for deterministic algorithms, which is one for the process, and which tridnn borrows.

If the user has turned it on, it is left as it is, with their `warn_only`. A `warn_only` that they set later holds.
CUBLAS_WORKSPACE_CONFIG needs no value: PyTorch gives cuBLAS a workspace for each stream.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from tridnn.core import compat

_ADVICE = (
    "tridnn's `deterministic` option turned that switch on. To allow this operator and its gradient, call it inside "
    "`with tridnn.options(deterministic=False):`. To allow all such operators, with a warning, call "
    "torch.use_deterministic_algorithms(True, warn_only=True)."
)


class _Settings(NamedTuple):
    warn_only: bool
    fills_memory: bool
    inductor: bool


_before: _Settings | None = None  # while it is borrowed


def is_borrowed() -> bool:
    return _before is not None


def borrow() -> None:
    """Turns it on, but not the filling of every empty tensor that comes with it."""
    global _before
    if is_borrowed() or torch.are_deterministic_algorithms_enabled():
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    _before = _Settings(warn_only, compat.fills_empty_tensors(), compat.inductor_is_deterministic())
    compat.set_fills_empty_tensors(False)
    compat.set_deterministic_algorithms(True, warn_only=False)


def give_back() -> None:
    global _before
    if _before is None:
        return
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        compat.set_deterministic_algorithms(False, warn_only=_before.warn_only)
        compat.set_inductor_deterministic(_before.inductor)  # each compilation copies the switch there
    compat.set_fills_empty_tensors(_before.fills_memory or compat.fills_empty_tensors())
    _before = None


def explain(error: object) -> None:
    """PyTorch's error names the operator, and blames a call that the user never made."""
    if not (is_borrowed() and isinstance(error, RuntimeError)):
        return
    if "not have a deterministic implementation" in str(error) and _ADVICE not in getattr(error, "__notes__", ()):
        error.add_note(_ADVICE)
