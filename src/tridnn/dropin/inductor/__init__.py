"""Fusion under `torch.compile`. Our passes go with each compilation by Inductor, and leave its config as it is.

before_autograd.py makes each norm, with its residual and activation, one operator that Inductor will not decompose.
joint.py trims what the backward pass will need.
after_autograd.py joins the norms with convolutions, forward and backward, and emits the operators of calls.py.
"""

from __future__ import annotations

from typing import Any

from tridnn.core.compat import InductorBackend
from tridnn.dropin.inductor import calls as calls  # a cached graph may name its operator before any pass has run


def install() -> None:
    inner = InductorBackend.__call__

    def compile_with_our_passes(backend: Any, module: Any, *arguments: Any, **keywords: Any) -> Any:
        from tridnn.dropin.inductor.passes import with_our_passes  # which imports Inductor

        return inner(with_our_passes(backend, module), module, *arguments, **keywords)

    _replaced.append(inner)
    InductorBackend.__call__ = compile_with_our_passes


def remove() -> None:
    if _replaced:
        InductorBackend.__call__ = _replaced.pop()


_replaced: list[object] = []
