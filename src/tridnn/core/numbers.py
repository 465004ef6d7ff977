"""A setting as a plain number. PyTorch also takes NumPy's and a tensor of one element, which a launch cannot."""

from __future__ import annotations

import operator
from typing import Any

from tridnn.core.errors import InvalidArgumentError


def as_integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{name} must be an integer, not {value!r}") from None


def as_real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{name} must be a number, not {value!r}") from None
