"""What a public function settles before it plans: the dtype under autocast, and whether our kernels serve the call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tridnn.core.errors import NoSolverError
from tridnn.core.options import current_options
from tridnn.planner.ledger import count_fallback
from tridnn.runtime.devices import common_device, runs_kernels


def autocast(first: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The tensors as PyTorch's autocast would hand them to a matrix product."""
    tensors = (first, *others)
    if not torch._C._is_any_autocast_enabled() or first.is_meta or not torch.is_autocast_enabled(first.device.type):
        return tensors
    dtype = torch.get_autocast_dtype(first.device.type)
    return tuple(t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t for t in tensors)


def served_by_kernels(operation: str, *tensors: Tensor | None) -> bool:
    """False where the caller must hand the call to PyTorch, which is then counted."""
    device = common_device(tensors)
    if not runs_kernels(device):
        fall_back(operation, f"the tensors are on {device.type}, and the kernels run on a GPU or in the interpreter")
        return False
    if not all(tensor is None or _holds_plain_data(tensor) for tensor in tensors):
        fall_back(operation, "a tensor is sparse, lazily negated, or of a subclass that handles its own operators")
        return False
    return True


def fall_back(operation: str, reason: str) -> None:
    """Counts a call that PyTorch is about to serve in our place, or refuses it under `strict`."""
    if current_options().strict:
        raise NoSolverError(f"{operation} would fall back to PyTorch, which strict forbids: {reason}")
    count_fallback(operation, reason)


def _holds_plain_data(tensor: Tensor) -> bool:
    plain_class = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain_class and tensor.layout is torch.strided and not tensor.is_neg()
