"""Compiles a model's kernels before its first step, by a rehearsal that leaves no trace."""

from __future__ import annotations

import concurrent.futures
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from tridnn.bindings.deferring import caller
from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError
from tridnn.planner.background import wait
from tridnn.planner.workers import pool


def prepare(model: nn.Module, /, *example_inputs: object, **keywords: object) -> None:
    """Compiles the kernels of `model(*example_inputs)` on all cores, and of its backward pass if it records one.

    Call it after `enable` or `convert`, and as the real steps will run: in the same mode, autocast and options.
    The model, its gradients, the inputs and the random state stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"prepare takes a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, DistributedDataParallel):  # it would expect a step of all ranks
        model = model.module
    tensors = [*model.parameters(), *model.buffers(), *compat.tensors_in((example_inputs, keywords))]
    if any(map(is_lazy, tensors)):
        raise InvalidArgumentError("the model has lazy layers, which its first call changes: make that call first")
    # The backward pass stays on this thread, so that no other thread's calls are taken for the rehearsal.
    with _restoring(model, tensors), _same_random_state(tensors), torch.autograd.set_multithreading_enabled(False):
        caller.is_preparing = True
        try:
            outputs = [each for each in compat.tensors_in(model(*example_inputs, **keywords)) if each.requires_grad]
            if outputs and (inputs := [each for each in tensors if each.requires_grad]):
                torch.autograd.grad(outputs, inputs, [torch.ones_like(each) for each in outputs], allow_unused=True)
        finally:
            caller.is_preparing = False
    with _same_random_state(()):  # rich draws numbers too
        _show_progress()
    wait()


@contextmanager
def _restoring(model: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Puts back the tensors' values, and the modules' attributes, among which are their tables of buffers."""
    values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    tables = [vars(module) for module in model.modules()]
    tables += [each for table in tables for each in table.values() if isinstance(each, dict)]
    copies = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            for name in table.keys() - copy.keys():
                del table[name]
            table.update(copy)
        for tensor, before in zip(tensors, values, strict=True):
            if not torch.equal(tensor.detach().cpu(), before):
                tensor.data.copy_(before)


@contextmanager
def _same_random_state(tensors: Sequence[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng({tensor.device.index for tensor in tensors if tensor.is_cuda}))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def _show_progress() -> None:
    from rich.console import Console
    from rich.progress import track

    pending, console = pool.pending(), Console(stderr=True)
    if pending and (console.is_terminal or console.is_jupyter):
        finished = concurrent.futures.as_completed(pending)
        for _ in track(finished, "tridnn: compiling", total=len(pending), console=console, transient=True):
            pass
