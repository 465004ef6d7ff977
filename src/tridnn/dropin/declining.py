"""Calls that tridnn does not take: PyTorch answers them, or rejects them in its own words."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from tridnn.core.errors import InvalidArgumentError
from tridnn.planner.routing import fall_back, pytorch_operators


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
    shapes = ["x".join(map(str, tensor.shape)) for tensor in tensors]
    fall_back(" ".join([operation, str(tensors[0].dtype).removeprefix("torch."), *shapes]), reason)
    return result
