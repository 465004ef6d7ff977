"""Takes over those of torch.nn.functional's functions that have no operator in the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from tridnn.bindings.deferring import ours_or_stand_in_above_autograd
from tridnn.bindings.dispatcher import are_plain, is_ours
from tridnn.bindings.entries import COMPOSITES
from tridnn.bindings.fallback import fall_back, this_thread
from tridnn.core.errors import InvalidArgumentError, detached


def install() -> None:
    for original, replacement in COMPOSITES.items():
        setattr(functional, original.__name__, _routed(original, replacement))


def remove() -> None:
    for original in COMPOSITES:
        setattr(functional, original.__name__, original)


def _is_restored(original: Callable[..., Any]) -> bool:
    return getattr(functional, original.__name__) is original


def _routed(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Tracers and transforms see PyTorch's function, and the operators that it is made of."""

    @functools.wraps(original)
    def routed(input: Tensor, *args: object, **kwargs: object) -> Any:
        is_plain = type(input) is Tensor and are_plain([input])
        # An import by name keeps this function past `disable`.
        if not (is_plain and is_ours(input)) or this_thread.wants_pytorch or _is_restored(original):
            return original(input, *args, **kwargs)
        ours, pytorch = (functools.partial(each, input, *args, **kwargs) for each in (replacement, original))
        try:
            return ours_or_stand_in_above_autograd(ours, pytorch)
        except InvalidArgumentError as error:
            refusal = detached(error)
        return fall_back(pytorch, original.__name__, input, refusal)

    routed.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return routed
