"""Puts our passes into one compilation, beside the user's own, and into its cache key."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import fx

from tridnn.bindings.yielding import options_ask_for_ours
from tridnn.core import torch_switch
from tridnn.dropin.inductor import after_autograd, before_autograd, joint
from tridnn.dropin.inductor.compat import CustomGraphPass, config
from tridnn.runtime import kernel_store

_PASSES = {"joint_custom_post_pass": joint.rewrite, "post_grad_custom_post_pass": after_autograd.rewrite}
_CACHEABLE = "unsafe_marked_cacheable_functions"


class _AfterTheUsers(CustomGraphPass):
    """Their passes see PyTorch's convolutions, as they do without ours."""

    def __init__(self, theirs: Any, ours: Callable[[fx.Graph], None]) -> None:
        self._theirs, self._ours = (
            list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else [],
            ours,
        )

    def __call__(self, graph: fx.Graph) -> None:
        for each in (*self._theirs, self._ours):
            each(graph)

    def uuid(self) -> object:
        """A pass of theirs that has none turns the cache off, as it would alone."""
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._theirs]
        return (kernel_store.package_digest(), options_ask_for_ours(), *theirs) if all(theirs) else None


def with_our_passes(backend: Any, module: fx.GraphModule) -> Any:
    """Rewrites Dynamo's graph, and returns a copy of the backend whose options include the later passes."""
    for part in module.modules():  # a checkpoint's body, for one, is a module of its own
        if isinstance(part, fx.GraphModule):
            before_autograd.rewrite(part.graph)
            part.recompile()
    theirs = {name: backend.config.get(name, getattr(config, name)) for name in (*_PASSES, _CACHEABLE)}
    targets = {f"{each.__module__}.{each.__name__}": kernel_store.package_digest() for each in before_autograd.TARGETS}
    passes = {name: _AfterTheUsers(theirs[name], ours) for name, ours in _PASSES.items()}
    backend = copy.copy(backend)
    backend.config = backend.config | passes | {_CACHEABLE: theirs[_CACHEABLE] | targets}
    if torch_switch.is_borrowed():  # as torch.use_deterministic_algorithms would have set
        backend.config |= {"deterministic": True}
    return backend
