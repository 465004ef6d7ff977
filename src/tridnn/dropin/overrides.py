"""Takes over operators in PyTorch's dispatcher, beneath autocast, vmap and every module, whenever it was built."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping

import torch

from tridnn.bindings.deferring import ours_or_stand_in
from tridnn.bindings.entries import AUTOGRAD_KEYS, BACKEND_KEYS, ROUTES, Route
from tridnn.bindings.fallback import fall_back, plain_layers, this_thread
from tridnn.core import compat, scopes, torch_switch
from tridnn.core.errors import InvalidArgumentError, UnsupportedError, detached
from tridnn.core.options import checked_changes, defaults
from tridnn.dropin import composites, decompositions, determinism, inductor
from tridnn.dropin.fronts import Site
from tridnn.runtime import native

_libraries: dict[str, torch.library.Library] = {}  # by namespace: they hold the overrides while those are in force
_sites: dict[tuple[str, str], Site] = {}  # by operator and dispatch key
_installed: tuple[bool, bool] | None = None  # what `_complete` has seen: the native replay, and options blocks


class _Enabled:
    """As a context manager, it ends by going back to how things were before `enable`."""

    def __init__(self, was_enabled: bool, before: scopes.Changes, changes: scopes.Changes) -> None:
        self._was_enabled, self._before, self._changes = was_enabled, before, changes

    def __enter__(self) -> None:
        enable(**dict(self._changes))

    def __exit__(self, *exception: object) -> None:
        for each in exception:
            torch_switch.explain(each)
        enable() if self._was_enabled else disable()
        scopes.set_for_process(self._before)

    def __repr__(self) -> str:
        return "<tridnn is enabled>"


def enable(*refused: object, **options: bool | float | str | None) -> _Enabled:
    """Routes PyTorch's convolutions, recurrent layers, norms, pooling and softmax to tridnn, in every thread.

    Keywords are those of `tridnn.options`, and hold for the whole process. `with tridnn.enable():` does all this for a
    block; otherwise it lasts until `disable`.
    """
    if refused:
        raise InvalidArgumentError(
            "enable() serves every model in the process, and takes only options by name. "
            "For one model, use model = tridnn.convert(model)"
        )
    changes, _ = checked_changes(options), defaults()  # a bad variable is named now, and not in the first layer
    with scopes.lock:
        state = _Enabled(is_enabled(), scopes.state.process, changes)
        scopes.set_for_process(scopes.state.process + changes)
        if not is_enabled():
            for namespace in ("aten", "tridnn"):
                _libraries[namespace] = library = torch.library.Library(namespace, "IMPL")
            weakref.finalize(library, _remove_fronts, _sites)  # at exit, before PyTorch removes what they call
            inductor.install()
            determinism.install()
            composites.install()
            decompositions.install()
            _register((route, key, _override) for route in ROUTES for key in route.keys)
        _complete()
    return state


def disable() -> None:
    """Gives PyTorch its own operators back, and ends the options that `enable` set."""
    global _sites, _installed
    with scopes.lock:
        _remove_fronts(_sites)
        _sites = {}
        while _libraries:
            compat.unregister(_libraries.popitem()[1])
        inductor.remove()
        determinism.remove()
        composites.remove()
        decompositions.remove()
        _installed = None
        scopes.set_for_process(())


def _remove_fronts(sites: Mapping[tuple[str, str], Site]) -> None:
    for site in sites.values():
        site.remove_front()


def is_enabled() -> bool:
    return bool(_libraries)


def _complete() -> None:
    """Adds what only some processes need. Nothing is removed before `disable`, since a thread may be inside it."""
    global _installed
    if _installed == (wanted := (native.module is not None, scopes.state.had_blocks)):
        return
    with scopes.lock:
        if not is_enabled():
            return
        if scopes.state.had_blocks:
            beneath_autograd = [route for route in ROUTES if route.keys == BACKEND_KEYS and "aten::" in route.operator]
            _register((route, key, _tagging) for route in beneath_autograd for key in AUTOGRAD_KEYS)
        for site in _sites.values() if native.module else ():
            site.add_front()
        _installed = wanted


def _register(overrides: Iterable[tuple[Route, str, Callable[..., object]]]) -> None:
    # All of PyTorch's kernels are fetched first: registering one key changes what the others default to.
    new = [
        (Site(route, key), kernel)
        for route, key, kernel in overrides
        if (route.operator, key) not in _sites and compat.has_kernel(route.operator, key.removeprefix("Autograd"))
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for site, kernel in new:
            namespace, name = site.route.operator.split("::")
            _libraries[namespace].impl(name, functools.partial(kernel, site), site.key, with_keyset=kernel is _tagging)
            _sites[site.route.operator, site.key] = site


@compat.untraced
def _override(site: Site, *arguments: object) -> object:
    # torch.jit.trace records `_convolution`, and not `convolution` above it. What it records comes here untraced.
    if this_thread.wants_pytorch or compat.is_jit_tracing():
        return site.call_pytorch(*arguments)
    _complete()
    try:
        result = ours_or_stand_in(
            lambda: site.serve(site.route.serve, arguments), lambda: site.call_pytorch(*arguments), arguments
        )
    except (InvalidArgumentError, UnsupportedError) as error:
        refusal = detached(error)
    else:
        return site.call_pytorch(*arguments) if result is NotImplemented else result
    name = site.route.operator.partition("::")[2]
    result = fall_back(lambda: site.call_pytorch(*arguments), name, arguments, refusal)
    if isinstance(refusal, UnsupportedError) and refusal.is_optional:
        site.learn_to_fall_back(refusal.layers or plain_layers(name, arguments), str(refusal))
    return result


@compat.untraced
def _tagging(site: Site, keyset: torch.DispatchKeySet, *arguments: object) -> object:
    """Leaves the options in force on the node that PyTorch records, for its backward pass to find."""
    if not (torch.is_grad_enabled() and scopes.needs_tags()):
        site.learn_to_pass()
        return site.pytorch.call_boxed(keyset, *arguments)
    result = site.pytorch.call_boxed(keyset, *arguments)
    for tensor in compat.tensors_in(result)[:1]:
        scopes.tag(tensor)
    return result


scopes.listeners.append(_complete)
