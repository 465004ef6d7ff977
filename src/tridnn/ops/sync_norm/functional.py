"""aten's overrides. The merging of the ranks' statistics, which is small and deterministic, stays with PyTorch."""

from __future__ import annotations

from torch import Tensor

from tridnn.bindings.entries import overrides
from tridnn.bindings.op import Optionals, Tensors
from tridnn.ops.sync_norm.op import STEP, Inputs, Step


@overrides("batch_norm_stats")
def _aten_statistics(x: Tensor, eps: float) -> Tensors:
    return tuple(STEP.run(Inputs(x), Step("statistics", eps)))


@overrides("batch_norm_elemt")
def _aten_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, _eps: float
) -> Tensor:
    return STEP.run(Inputs(x, weight, bias, None, mean, invstd), Step("forward"))[0]


@overrides("batch_norm_backward_reduce")
def _aten_backward_sums(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> Optionals:
    found = STEP.run(Inputs(x, weight, None, dy, mean, invstd), Step("backward_sums"))
    pairs = zip(found, (wanted[0], *wanted), strict=True)  # dx needs two sums
    return tuple(each if is_wanted else None for each, is_wanted in pairs)


@overrides("batch_norm_backward_elemt")
def _aten_backward(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *sums_and_counts: Tensor
) -> Tensor:
    return STEP.run(Inputs(x, weight, None, dy, mean, invstd, *sums_and_counts), Step("backward"))[0]
