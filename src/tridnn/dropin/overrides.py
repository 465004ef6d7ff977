"""Takes over operators in PyTorch's dispatcher, beneath autocast, vmap and every module, whenever it was built."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _is_tracing

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import current_options
from tridnn.dropin.declining import ask_pytorch, pytorchs_kernel, refusal, tensors_in
from tridnn.dropin.layers import shortcuts
from tridnn.dropin.routes import ROUTES, Route
from tridnn.planner.ledger import count_fallback
from tridnn.planner.operators import untraced
from tridnn.planner.routing import fall_back, obstacle, pytorch_operators, this_thread
from tridnn.runtime.devices import common_device, interpreting

_library: torch.library.Library | None = None  # holds the overrides while they are in force
_lock = threading.Lock()


class _Enabled:
    """As a context manager, it ends by going back to how things were before `enable`."""

    def __init__(self, was_enabled: bool) -> None:
        self._was_enabled = was_enabled

    def __enter__(self) -> None:
        enable()

    def __exit__(self, *exception: object) -> None:
        if self._was_enabled:
            enable()
        else:
            disable()

    def __repr__(self) -> str:
        return "<tridnn is enabled>"


def enable() -> _Enabled:
    """Routes PyTorch's convolutions, recurrent layers, norms, pooling and softmax to tridnn, in every thread.

    `with tridnn.enable():` does so for a block; otherwise it lasts until `disable`.
    """
    global _library
    with _lock:
        was_enabled = _library is not None
        if not was_enabled:
            _library = _register()
    return _Enabled(was_enabled)


def disable() -> None:
    """Gives PyTorch its own operators back."""
    global _library
    with _lock:
        if _library is not None:
            _library._destroy()
        _library = None


def _register() -> torch.library.Library:
    keys = [
        (route, f"{layer}{backend}")
        for route in ROUTES
        for backend in ("CPU", "CUDA")
        for layer in (("", "Autograd") if route.differentiates else ("",))
        if torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{route.operator}", backend)
    ]
    # All of PyTorch's kernels are fetched first: registering one key changes what the others default to.
    overrides = [(route.operator, _override(route, key), key) for route, key in keys] + shortcuts()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for override in overrides:
            library.impl(*override)
    return library


def _override(route: Route, key: str) -> Callable[..., Any]:
    pytorch = pytorchs_kernel(route.operator, key)
    serve, on_gpu = route.serve, key.endswith("CUDA")
    slower = route.slower if on_gpu else None

    @untraced
    def override(*arguments: Any) -> Any:
        # torch.jit.trace records `_convolution`, and not `convolution` above it. What it records comes here untraced.
        if this_thread.wants_pytorch or _is_tracing():
            return pytorch(*arguments)
        if on_gpu or interpreting():
            try:
                if slower and (reason := slower(*arguments)) and _promises_nothing():
                    for layer in route.names(*arguments):
                        count_fallback(layer, reason)
                    return pytorch(*arguments)
                return serve(*arguments)
            except InvalidArgumentError:
                if _refusal(route, arguments) is None:
                    raise
        return _decline(route, pytorch, arguments)

    return override


def _promises_nothing() -> bool:
    options = current_options()
    return not (options.strict or options.deterministic or options.check_numerics or options.solver)


def _refusal(route: Route, arguments: tuple[Any, ...]) -> str | None:
    return refusal(lambda: (route.names(*arguments), common_device(tensors_in(arguments))))


def _decline(route: Route, pytorch: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if reason := _refusal(route, arguments):
        return ask_pytorch(lambda: pytorch(*arguments), route.operator, arguments, reason)
    for layer in route.names(*arguments):
        fall_back(layer, str(obstacle(arguments[0])))
    with pytorch_operators():
        return pytorch(*arguments)
