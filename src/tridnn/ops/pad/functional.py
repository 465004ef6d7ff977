"""Padding with torch.nn.functional's signature, and aten's overrides. An input may be unbatched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import are_plain, is_ours
from tridnn.bindings.entries import overrides, public, replaces_decomposition
from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.numbers import as_integer
from tridnn.ops.pad import eager
from tridnn.ops.pad.op import BACKWARD, FORWARD, BackwardInputs, Inputs, Pad
from tridnn.ops.pad.problem import MODES, padded_shape


@public(functional.pad, in_layers=False)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads the last 1 to 3 dimensions, the last one first, in mode "reflect" or "replicate". Others go to PyTorch."""
    if mode in ("constant", "circular"):
        if torch.compiler.is_dynamo_compiling():
            return functional.pad(input, pad, mode, value)
        raise UnsupportedError(f"there is no kernel for mode {mode}, which only copies")
    if value:
        raise InvalidArgumentError(f"mode {mode} takes no value")
    if not isinstance(pad, list | tuple):
        raise InvalidArgumentError(f"the padding must be 2, 4 or 6 integers, not {pad!r}")
    amounts: list[Any] = [each if isinstance(each, int | torch.SymInt) else as_integer("pad", each) for each in pad]
    return FORWARD(Inputs(input), _attrs(mode, input, amounts))[0]


def _attrs(mode: str, x: Tensor, padding: Sequence[int]) -> Pad:
    """PyTorch keeps the layout on the CPU. On the GPU, its results are contiguous."""
    keeps_layout = x.is_cpu and x.dim() == len(padding) // 2 + 2
    return Pad(mode, tuple(padding), keeps_layout and compat.suggests_channels_last(x))


def _aten_forward(mode: str, rank: int, x: Tensor, padding: Sequence[int]) -> object:
    if not (is_ours(x) and len(padding) == 2 * rank):
        return NotImplemented
    return FORWARD.run(Inputs(x), _attrs(mode, x, padding))[0]


def _aten_backward(mode: str, dy: Tensor, x: Tensor, padding: Sequence[int]) -> object:
    if (dy.shape, dy.dtype) != (shape := padded_shape(x.shape, mode, padding), x.dtype):
        raise InvalidArgumentError(f"dy must be {x.dtype} of shape {shape}")
    return BACKWARD.run(BackwardInputs(dy), _attrs(mode, x, padding))[0]


@replaces_decomposition("_replication_pad")
def _replicate(x: Tensor, padding: Sequence[int]) -> object:
    is_routed = are_plain([x]) and is_ours(x) and len(padding) in (2, 4, 6)
    return eager.forward("replicate", padding, x) if is_routed else NotImplemented


for _mode in MODES:
    for _rank in (1, 2, 3):
        overrides(eager.aten_name(_mode, _rank))(partial(_aten_forward, _mode, _rank))
        overrides(f"{eager.aten_name(_mode, _rank)}_backward")(partial(_aten_backward, _mode))
