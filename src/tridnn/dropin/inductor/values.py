"""What the passes ask of a node's fake tensor. Its sizes may be symbolic, and asking must add no guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from tridnn.bindings.yielding import avoids_our_gemms
from tridnn.core.tensors import DTYPE_NAMES
from tridnn.dropin.inductor import compat
from tridnn.runtime.devices import runs_kernels


def fake(node: object) -> Any:
    """After autograd, a node's value. Any other argument stands for itself."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def evaluate(node: Any) -> None:
    arguments, keywords = fx.map_arg((node.args, node.kwargs), fake)
    with compat.evaluating_fakes():
        node.meta["val"] = node.target(*arguments, **keywords)


def new_node(graph: fx.Graph, target: Any, *arguments: Any, **keywords: Any) -> Any:
    evaluate(node := graph.call_function(target, arguments, keywords))
    return node


def is_ours(value: object) -> bool:
    """Whether our kernels take such a tensor. With no convolutions of ours to fuse, all is left to Inductor."""
    if not (isinstance(value, Tensor) and compat.has_own_memory(value) and compat.has_known_sizes(value)):
        return False
    is_empty = any(isinstance(size, int) and size == 0 for size in value.shape)
    is_taken = value.dtype in DTYPE_NAMES and runs_kernels(value.device) and not is_empty
    return is_taken and not avoids_our_gemms(value.device)


def has_strides(value: Tensor, strides: Sequence[int]) -> bool:
    triples = zip(value.shape, value.stride(), strides, strict=False)
    return all(compat.are_known_equal([size], [1]) or compat.are_known_equal([a], [b]) for size, a, b in triples)


def is_channels_last(value: Tensor) -> bool:
    return value.dim() > 2 and compat.are_known_equal(value.stride()[1:2], [1])


def has_static_sizes(value: Tensor) -> bool:
    return all(type(size) is int for size in value.shape)


def has_static_strides(value: Tensor) -> bool:
    return compat.has_own_memory(value) and all(type(stride) is int for stride in value.stride())


def layout_of(value: Tensor) -> str | None:
    """Where the channels of a dense tensor lie: "first" or "last"."""
    order = ("last", "first") if is_channels_last(value) else ("first",)
    return next((name for name in order if has_strides(value, _dense(value.shape, name == "last"))), None)


def _dense(shape: Sequence[int], channels_last: bool) -> Sequence[int]:
    """With no `max(size, 1)`, which a symbolic stride may lack."""
    strides, step = [0] * len(shape), 1
    for dim in reversed([0, *range(2, len(shape)), 1] if channels_last else range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return strides
