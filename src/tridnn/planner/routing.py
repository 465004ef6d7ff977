"""What a public function settles before it plans: the dtype under autocast, and whether our kernels serve the call."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tridnn.core.errors import NoSolverError
from tridnn.core.options import current_options
from tridnn.core.tensors import is_lazy
from tridnn.planner.ledger import count_fallback
from tridnn.runtime.devices import common_device, runs_kernels


class _ThisThread(threading.local):
    wants_pytorch = False


this_thread = _ThisThread()


@contextmanager
def pytorch_operators() -> Iterator[None]:
    """Within it, this thread's calls of PyTorch's operators reach PyTorch, even under `enable()`."""
    outer, this_thread.wants_pytorch = this_thread.wants_pytorch, True
    try:
        yield
    finally:
        this_thread.wants_pytorch = outer


def autocast(first: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The tensors as PyTorch's autocast would hand them to a matrix product."""
    tensors = (first, *others)
    kind = "cuda" if first.is_cuda else first.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t for t in tensors)


def obstacle(*tensors: Tensor | None) -> str | None:
    """Why our kernels cannot take these tensors, or None."""
    device = common_device(tensors)
    if not runs_kernels(device):
        return f"the tensors are on {device.type}, and the kernels run on a GPU or in the interpreter"
    if not all(tensor is None or _holds_plain_data(tensor) for tensor in tensors):
        return "a tensor is sparse, lazily negated or zeroed, or of a subclass that handles its own operators"
    return None


def fall_back(layer: str, reason: str) -> None:
    """Counts a call that PyTorch serves in our place, or refuses it where the options ask for more than that gives."""
    options = current_options()
    if options.strict:
        objection = "which strict forbids"
    elif options.batch_invariant:
        objection = "which does not promise batch-invariant results"
    elif options.deterministic and not (
        torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    ):
        objection = "which promises deterministic results only under torch.use_deterministic_algorithms(True)"
    else:
        count_fallback(layer, reason)
        return
    raise NoSolverError(f"`{layer}` would fall back to PyTorch, {objection}: {reason}")


def _holds_plain_data(tensor: Tensor) -> bool:
    plain_class = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain_class and tensor.layout is torch.strided and not is_lazy(tensor)
