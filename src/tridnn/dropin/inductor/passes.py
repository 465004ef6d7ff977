"""Puts our passes into one compilation, beside the user's own, and into its cache key."""

from __future__ import annotations

import copy
from typing import Any

from torch import fx

from tridnn.core import torch_switch
from tridnn.dropin.inductor import after_autograd, before_autograd
from tridnn.dropin.inductor.compat import CustomGraphPass, config
from tridnn.runtime import kernel_store

_HOOK, _CACHEABLE = "post_grad_custom_post_pass", "unsafe_marked_cacheable_functions"


class _AfterTheUsers(CustomGraphPass):
    """Their passes see PyTorch's convolutions, as they do without ours."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []

    def __call__(self, graph: fx.Graph) -> None:
        for each in self._theirs:
            each(graph)
        after_autograd.rewrite(graph)

    def uuid(self) -> object:
        """A pass of theirs that has none turns the cache off, as it would alone."""
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._theirs]
        return (kernel_store.package_digest(), *theirs) if all(theirs) else None


def with_our_passes(backend: Any, module: fx.GraphModule) -> Any:
    """Rewrites Dynamo's graph, and returns a copy of the backend whose options include the later pass."""
    for part in module.modules():  # a checkpoint's body, for one, is a module of its own
        if isinstance(part, fx.GraphModule):
            before_autograd.rewrite(part.graph)
            part.recompile()
    theirs, cacheable = (backend.config.get(name, getattr(config, name)) for name in (_HOOK, _CACHEABLE))
    ours = {f"{each.__module__}.{each.__name__}": kernel_store.package_digest() for each in before_autograd.TARGETS}
    backend = copy.copy(backend)
    backend.config = backend.config | {_HOOK: _AfterTheUsers(theirs), _CACHEABLE: cacheable | ours}
    if torch_switch.is_borrowed():  # as torch.use_deterministic_algorithms would have set
        backend.config |= {"deterministic": True}
    return backend
