"""aten's overrides. The merging of the ranks' statistics, which is small and deterministic, stays with PyTorch."""

from __future__ import annotations

from torch import Tensor

from tridnn.bindings.entries import overrides
from tridnn.bindings.op import Tensors
from tridnn.core.options import current_options
from tridnn.ops.sync_norm.op import STEP, Inputs, Step

ALWAYS_OURS = False  # whether `enable()` takes these from PyTorch outside deterministic mode too


def _run(t: Inputs, step: Step) -> Tensors:
    """Nothing, for a call that PyTorch keeps."""
    return STEP.run(t, step) if ALWAYS_OURS or current_options().deterministic else ()


@overrides("batch_norm_stats")
def _aten_statistics(x: Tensor, eps: float) -> object:
    return tuple(_run(Inputs(x), Step("statistics", eps))) or NotImplemented


@overrides("batch_norm_elemt")
def _aten_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, _eps: float
) -> object:
    found = _run(Inputs(x, weight, bias, None, mean, invstd), Step("forward"))
    return found[0] if found else NotImplemented


@overrides("batch_norm_backward_reduce")
def _aten_backward_sums(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> object:
    found = _run(Inputs(x, weight, None, dy, mean, invstd), Step("backward_sums"))
    pairs = zip(found, (wanted[0], *wanted), strict=False)  # dx needs two sums
    return tuple(each if is_wanted else None for each, is_wanted in pairs) or NotImplemented


@overrides("batch_norm_backward_elemt")
def _aten_backward(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *sums_and_counts: Tensor
) -> object:
    found = _run(Inputs(x, weight, None, dy, mean, invstd, *sums_and_counts), Step("backward"))
    return found[0] if found else NotImplemented
