"""Puts the native replay in front of each override, and teaches it what Python did for a call that it missed."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tridnn.bindings.entries import Route
from tridnn.bindings.launch import Call, recorder
from tridnn.core import compat, scopes, torch_switch
from tridnn.core.options import current_options
from tridnn.planner import plans
from tridnn.runtime import native, stats

NATIVE_BACKEND = "CUDA"
# aten's names for the arguments that are patched at launch, and ours.
_SCALARS = {"eps": "eps", "epsilon": "eps", "momentum": "momentum", "exponential_average_factor": "momentum"}
_numbers = itertools.count()
_published: dict[int, dict[str, scopes.OptionValue]] = {}  # the options that each number in C++ stands for


class Site:
    """One operator at one dispatch key. It must be made before that is overridden."""

    def __init__(self, route: Route, key: str) -> None:
        self.route, self.key, self._number = route, key, next(_numbers)
        self.pytorch: Any = torch.library.get_kernel(route.operator, key)
        self.call_pytorch = functools.partial(self.pytorch.call_boxed, compat.key_set(key))
        self._scalars: dict[str, int] = {}  # each one's place among the arguments
        self._front: Any = None

    def add_front(self) -> None:
        if native.module and self._front is None and self.key.endswith(NATIVE_BACKEND):
            _publish_scopes()
            names = compat.argument_names(self.route.operator)
            patched = _SCALARS.keys() & compat.float_arguments(
                self.route.operator
            )  # one that may be None is in the key
            self._scalars = {_SCALARS[name]: place for place, name in enumerate(names) if name in patched}
            name, _, overload = self.route.operator.partition(".")
            mask = sum(1 << place for place in self._scalars.values())
            self._front = native.module.Registration(name, overload, self.key, self._number, mask, self.pytorch)

    def remove_front(self) -> None:
        if native.module and self._front is not None:
            self._front.remove()
            self._front = None
            native.module.forget()

    def serve(self, function: Callable[..., object], arguments: Sequence[object]) -> object:
        """Calls `function`. If that only renamed the arguments for one launch, or passed, C++ does it from now on."""
        if not self._is_learning():
            return function(*arguments)
        calls: list[Call] = []
        outer, recorder.calls = recorder.calls, calls
        try:
            result = function(*arguments)
        finally:
            recorder.calls = outer
        if result is NotImplemented:
            self.learn_to_pass()
        elif len(calls) == 1 and (replay := self._replay_of(calls[0], arguments, result)):
            self._install(*replay)
        return result

    def learn_to_pass(self) -> None:
        """From now on, C++ hands calls like this one straight to PyTorch's kernel."""
        self._install(None, [], [], [], [])

    def learn_to_fall_back(self, layers: Sequence[str], reason: str) -> None:
        """The same, and it counts them."""
        if self.key == NATIVE_BACKEND and not current_options().check_numerics:
            self._install(None, [], [], [], [(layer, reason) for layer in layers])

    def _is_learning(self) -> bool:
        """Whether C++ has missed this call, under a key whose options are the ones that Python finds in force."""
        if not native.module or (number := native.module.pending_options(self._number)) < 0:
            return False
        if torch_switch.is_borrowed() and not current_options().deterministic:
            return False  # the key is the one that this call has when the user turns PyTorch's switch on
        return not compat.is_transforming() and _published.get(number) == dict(scopes.changes_in_force())

    def _install(self, *replay: object) -> None:
        with scopes.lock:  # a change of options is then either wholly before, or yet to come
            if native.module and self._is_learning():
                stats.collect_native()  # so that the counts hold no evicted replay for long
                native.module.install(2 * plans.MAX_PLANS, *replay)

    def _replay_of(self, call: Call, arguments: Sequence[object], result: object) -> tuple[object, ...] | None:
        """The fields of csrc/replay.h's Replay, or None where Python did more than launch."""
        outputs, results = [*map(id, call.outputs)], list[object]()
        for tensor in result if isinstance(result, tuple) else (result,):
            if tensor is None:
                results.append(-1)
            elif tensor.grad_fn is None and id(tensor) in outputs:
                results.append(outputs.index(id(tensor)))
            elif tensor.grad_fn is None and tensor.numel() == 0:
                results.append((tensor.shape, tensor.stride(), tensor.dtype))
            else:
                return None
        given = [*map(id, compat.tensors_in(arguments))]
        if not call.program.is_replayable or any(t is not None and given.count(id(t)) != 1 for t in call.tensors):
            return None
        tensors = [-1 if tensor is None else given.index(id(tensor)) for tensor in call.tensors]
        named = zip(call.program.interface.scalars, call.scalars, strict=True)
        scalars = [(self._scalars.get(name, -1), value) for name, value in named]
        program = call.program.native()
        return (program, tensors, scalars, results, call.program.labels) if program else None


@functools.lru_cache(maxsize=1024)
def _number_of(*situation: object) -> int:
    return next(_numbers)


def _publish_scopes() -> None:
    """Tells C++ which threads share their options, by a number for each situation that Python tells apart."""
    global _published
    if native.module is None:
        return
    now, main, numbers = scopes.state, scopes.main_thread_id(), {}

    def number(changes: scopes.Changes, is_main: bool = False) -> int:
        numbers[found := _number_of(now.process + changes, is_main, now.had_blocks)] = dict(now.process + changes)
        return found

    others = [(thread, number(changes)) for thread, changes in now.threads.items() if thread != main]
    own, history = now.threads.get(main, ()), scopes.histories.get(threading.main_thread(), ())
    # C++ serves the backward pass of what the main thread recorded under its present blocks, if no other has any.
    first_node = 2**62 if others else history[-1][0] if history else 0 if now.had_blocks else -1
    native.module.publish([(main, number(own, is_main=True)), *others], number(now.workers), number(own), first_node)
    _published = numbers


scopes.listeners.append(_publish_scopes)
