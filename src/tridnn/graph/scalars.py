"""The scalars of a graph: their precision, and how their values reach the device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError
from tridnn.ir.nodes.node import Node
from tridnn.ir.tensors import GraphTensor, Tensors

_FP32 = torch.finfo(torch.float32)


def narrow_scalars(nodes: Sequence[Node], tensors: Tensors) -> Tensors:
    """Turns fp64 scalars into fp32 where all their readers compute in fp32, so that a scalar alone widens no node."""
    stays_double: set[int] = set()
    for node in nodes:
        dtypes = [tensors[uid].dtype for uid in node.operands.values() if not tensors[uid].is_scalar]
        if torch.float64 in (node.compute_dtype, *dtypes):
            stays_double.update(node.inputs.values())
    return {
        uid: replace(tensor, dtype=torch.float32) if uid not in stays_double and _fits_fp32(tensor) else tensor
        for uid, tensor in tensors.items()
    }


def _fits_fp32(tensor: GraphTensor) -> bool:
    is_in_range = not tensor.value or _FP32.tiny <= abs(tensor.value) <= _FP32.max
    return tensor.is_scalar and tensor.dtype == torch.float64 and is_in_range


def constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a constant scalar on the device. It is never freed, since a CUDA graph may outlive the plan."""
    return _interned(float(value).hex(), dtype, device)  # as text, 0.0 and -0.0 differ


@functools.cache
def _interned(value: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([float.fromhex(value)], dtype=dtype, device=device)


def runtime_value(scalar: GraphTensor, value: object, device: torch.device) -> float | Tensor:
    """Checks what `execute` was given for a runtime scalar. Returns a number, or a 0-D tensor on the device."""
    value = scalar.value if value is None else value
    if value is None:
        raise InvalidArgumentError(f"{scalar} is missing: it is a scalar whose value is given at execution")
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.device == device:
            return value.detach().reshape(())
        value = value.item() if value.is_cpu else value
    if not isinstance(value, Real):
        raise InvalidArgumentError(f"{scalar} takes a number, or a tensor of one element on the CPU or on {device}")
    is_float = scalar.dtype.is_floating_point  # which is checked with no tensor, since this runs at each execution
    if not (abs(float(value)) <= torch.finfo(scalar.dtype).max if is_float else scalar.can_hold(float(value))):
        raise InvalidArgumentError(f"{scalar} must have a finite value in the range of {scalar.dtype}, not {value}")
    return float(value)


def launch_value(scalar: GraphTensor, value: object, device: torch.device) -> float:
    """Likewise, for a scalar that a kernel takes as a number."""
    found = runtime_value(scalar, value, device)
    if isinstance(found, Tensor) and not found.is_cpu:
        raise InvalidArgumentError(f"{scalar} is passed by value: it takes a number, or a tensor on the CPU")
    return float(found)
