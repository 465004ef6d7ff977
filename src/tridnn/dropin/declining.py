"""Calls that tridnn does not take: PyTorch answers them, or rejects them in its own words."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves

from tridnn.core.errors import InvalidArgumentError
from tridnn.planner.routing import fall_back, pytorch_operators


def pytorchs_kernel(operator: str, key: str) -> Callable[..., Any]:
    """What serves an aten operator at a dispatch key now, to be called once that has been overridden."""
    kernel = torch.library.get_kernel(f"aten::{operator}", key)
    return functools.partial(kernel.call_boxed, DispatchKeySet(getattr(DispatchKey, key)))


def refusal(check: Callable[[], object]) -> str | None:
    """What is wrong with the call itself. Any other error, such as an option's or a solver's, is not for PyTorch."""
    try:
        check()
    except InvalidArgumentError as error:
        return str(error)
    return None


def tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def ask_pytorch(pytorch: Callable[[], Any], operation: str, arguments: Sequence[Any], reason: str) -> Any:
    """PyTorch goes first, so that an invalid call gets its message, also under `strict`, and is not counted."""
    with pytorch_operators():
        result = pytorch()
    tensors = tensors_in(arguments)
    if tensors[0].numel():  # an empty batch has nothing to compute, and so breaks no promise
        shapes = ["x".join(map(str, tensor.shape)) for tensor in tensors]
        fall_back(" ".join([operation, str(tensors[0].dtype).removeprefix("torch."), *shapes]), reason)
    return result
