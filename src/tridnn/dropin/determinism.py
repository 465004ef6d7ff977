"""Extends `deterministic` to PyTorch's own operators: under `enable()`, its switch is on while any thread needs it.

PyTorch's nodes do not ask us for their options. So a backward pass looks through its graph first, if blocks that have
ended could matter: the switch is on for a pass that has any node of a deterministic block, and off for each node of a
block that says `deterministic=False`. If a script turns it off, the next block or backward pass turns it on again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from tridnn.core import compat, scopes, torch_switch
from tridnn.core.options import is_promise

_is_installed = _wraps_backward = False
_in_backward: dict[int, bool] = {}  # by thread: whether its backward pass needs the switch, whatever its blocks say
_seen: set[bool] = set()  # for each block so far that named a promise: whether it made one


def install() -> None:
    global _is_installed
    _is_installed = True
    _update()


def remove() -> None:
    global _is_installed
    _is_installed = False
    _update()


def _update() -> None:
    """The caller holds the lock of the scopes."""
    global _wraps_backward
    now = scopes.state
    _seen.update(is_promise(now.process + own) for own in now.threads.values() if _names_promise(own))
    threads = {scopes.main_thread_id(): (), **now.threads} if _is_installed else {}
    needs = {thread: is_promise(now.process + own) for thread, own in threads.items()} | _in_backward
    is_needed = _is_installed and any(needs.values())
    if not (is_needed and torch.are_deterministic_algorithms_enabled()):  # a script may have turned it off
        torch_switch.give_back()
    if is_needed:
        torch_switch.borrow()
    if _wraps_backward != (wraps := _is_installed and (is_needed or bool(_seen))):
        compat.wrap_backward(_backward if wraps else None)
        _wraps_backward = wraps


def _names_promise(changes: scopes.Changes) -> bool:
    return any(name in scopes.PROMISES for name, _ in changes)


def _backward(
    engine: Callable[..., object], outputs: Sequence[Tensor | GradientEdge], *rest: Any, **named: Any
) -> object:
    with _switched_for(outputs):
        try:
            return engine(outputs, *rest, **named)
        except RuntimeError as error:
            torch_switch.explain(error)
            raise


@compat.untraced
def _switched_for(outputs: Sequence[Tensor | GradientEdge]) -> ExitStack:
    """Sets the switch for a backward pass, and returns what undoes that."""
    undo, is_promised = ExitStack(), is_promise(scopes.changes_in_force())
    if is_promised and not torch.are_deterministic_algorithms_enabled():
        with scopes.lock:
            _update()
    if _seen <= {is_promised} or compat.current_node() is not None:  # a pass inside a node follows that node
        return undo
    process, thread = scopes.state.process, threading.get_ident()
    promises = {
        node: is_promise(process + own) for node in _nodes(outputs) if _names_promise(own := scopes.changes_of(node))
    }
    if not (is_promised or any(promises.values())):
        return undo

    @compat.untraced
    def need(is_needed: bool | None) -> None:
        with scopes.lock:
            _in_backward.pop(thread, None)
            if is_needed is not None:
                _in_backward[thread] = is_needed
            _update()

    undo.callback(need, None)
    need(True)
    for node in (node for node, is_made in promises.items() if not is_made):
        undo.callback(node.register_prehook(compat.untraced(lambda *_: need(False))).remove)
        undo.callback(node.register_hook(compat.untraced(lambda *_: need(True))).remove)
    return undo


def _nodes(outputs: Sequence[Tensor | GradientEdge]) -> Iterator[Node]:
    """The nodes that lead to the outputs, but for those that only accumulate a leaf's gradient."""
    pending = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
    visited: set[Node] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            if edges := node.next_functions:
                pending += [earlier for earlier, _ in edges]
                yield node


scopes.listeners.append(_update)
