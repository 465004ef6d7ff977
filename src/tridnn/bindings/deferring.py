"""When a call need not wait for its kernels to compile, and what runs in their place."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from tridnn.bindings.fallback import pytorch_operators
from tridnn.bindings.op import A, Op, T, Tensors
from tridnn.core import compat
from tridnn.core.errors import StillCompilingError
from tridnn.core.options import Options
from tridnn.core.problem import Problem
from tridnn.planner import background
from tridnn.runtime import stats
from tridnn.runtime.devices import is_capturing

R = TypeVar("R")

PYTORCH_MAX_ELEMENTS = 2**31  # from here on, some of its kernels overflow their indices
_benchmark_lock = threading.RLock()
_pytorch_nodes: deque[int] = deque(maxlen=16_384)  # autograd's numbers for the latest calls that PyTorch stood in for


class _Caller(threading.local):
    is_preparing = False  # within `prepare`, which throws all results away
    has_stand_in = False  # within `ours_or_stand_in`, until something is launched


caller = _Caller()


def may_defer(problems: Sequence[Problem], device: torch.device, options: Options) -> bool:
    """Whether this call may leave its kernels to the workers, and break no promise by that."""
    if caller.is_preparing:
        return True
    if not (caller.has_stand_in and background.is_on() and options._replace(records=True) == Options()):
        return False
    # A checkpoint's recomputation must take the way of its forward pass, so both wait.
    if compat.has_saved_tensor_hooks() or compat.is_transforming() or is_capturing(device):
        return False
    if (node := compat.current_node()) is not None and compat.node_number(node) not in _pytorch_nodes:
        return False
    specs = (spec for problem in problems for spec in (*problem.inputs.values(), *problem.outputs.values()))
    return all(max(spec.numel, spec.span) < PYTORCH_MAX_ELEMENTS for spec in specs)


def ours_or_stand_in(ours: Callable[[], R], pytorch: Callable[[], R], arguments: object = ()) -> R:
    """Runs `ours`, or `pytorch` while the kernels of `ours` compile. An override passes its `arguments`."""
    caller.has_stand_in = not compat.in_function_forward()  # which may be a reentrant checkpoint's
    try:
        return ours()
    except StillCompilingError as error:
        problems, reason = error.problems, str(error)
    finally:
        caller.has_stand_in = False
    first_node = compat.next_node_number()
    try:
        with _pytorch_without_search():
            result = pytorch()
    except (RuntimeError, ValueError, IndexError):  # PyTorch refuses the call, or lacks the memory
        pass
    else:
        _remember_nodes(first_node, arguments)
        for problem in problems:
            stats.count_fallback(str(problem), reason)
        return result
    return ours()  # here, since the exception held on to PyTorch's tensors


def _remember_nodes(first: int, arguments: object) -> None:
    """Notes the nodes that PyTorch recorded for a call. Beneath autograd, that was one, just before the call."""
    if not torch.is_grad_enabled() or compat.current_node() is not None:
        return
    if made := range(first, compat.next_node_number()):
        _pytorch_nodes.extend(made)
    elif any(getattr(leaf, "requires_grad", False) for leaf in compat.tree_leaves(arguments)):
        _pytorch_nodes.append(first - 1)


def ours_or_stand_in_above_autograd(ours: Callable[[], R], pytorch: Callable[[], R]) -> R:
    """For a converted layer. The backward pass of its stand-in is out of our reach, and there cuDNN could search."""
    if torch.compiler.is_dynamo_compiling() or (torch.backends.cudnn.benchmark and torch.is_grad_enabled()):
        return ours()
    return ours_or_stand_in(ours, pytorch)


@contextmanager
def _pytorch_without_search() -> Iterator[None]:
    """cuDNN's search would take longer than the compiler. Its switch is one for all threads."""
    with _benchmark_lock, pytorch_operators():
        searches = torch.backends.cudnn.benchmark
        try:
            compat.set_cudnn_benchmark(False)
            yield
        finally:
            compat.set_cudnn_benchmark(searches)


def rehearse(op: Op[T, A], tensors: T, attrs: A) -> Tensors:
    """For `prepare`: PyTorch's values in our outputs. So later calls, backward too, are those that will really come."""
    with _pytorch_without_search(), torch.no_grad():
        return op.eager_as_inferred(tensors, attrs)
