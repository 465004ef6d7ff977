"""SM90 fprop and dgrad: an implicit GEMM with M = filters, N = a TMA box of pixels and K = taps by channels."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import torch

from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.ops.conv.problem import INVARIANT_BATCH, ConvProblem
from tridnn.ops.conv.solvers.common import layouts, rewrites
from tridnn.ops.conv.solvers.common.gemm_view import FpropView, is_channels_last
from tridnn.ops.conv.solvers.igemm.fprop import EXACT, TAP_BY_TAP
from tridnn.ops.conv.solvers.sm90.fprop_configs import (
    ByBlockM,
    Order,
    batch_invariant_order,
    configs_of_order,
    ranked_configs,
)
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig, PreparedFprop
from tridnn.ops.conv.solvers.sm90.limits import sm90_refusal

_MOST_HALO_TAPS, _LONGEST_HALO = 7, 16
_TYPICAL_BATCHES = (1, 8, INVARIANT_BATCH)


class TmaFprop:
    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return sm90_refusal(problem, target)

    def configs(self, problem: ConvProblem, target: Target) -> list[FpropConfig]:
        return ranked_configs(_by_block_m(problem, target), target)

    def batch_invariant_configs(self, problem: ConvProblem, target: Target) -> list[FpropConfig]:
        order = _order_for_any_batch(problem.canonical(any_batch=True), target.nominal())
        return configs_of_order(_by_block_m(problem, target), target, order)

    def schedule(self, problem: ConvProblem, target: Target, config: FpropConfig) -> Schedule:
        return prepare(problem, target, config.block_m).schedule(problem, config, target)


def _by_block_m(problem: ConvProblem, target: Target) -> ByBlockM:
    return {block_m: prepare(problem, target, block_m) for block_m in (64, 128)}


@functools.lru_cache(maxsize=256)
def _order_for_any_batch(problem: ConvProblem, target: Target) -> Order:
    problems = (problem.with_batch(batch) for batch in _TYPICAL_BATCHES)
    return batch_invariant_order((_by_block_m(each, target) for each in problems), target)


def order_of(gemm: FpropView) -> Hashable:
    """Names the summation order, which the rewritten axes and the block decide."""
    return EXACT if gemm.source.dtype == torch.int8 else ("tma", gemm.axes, gemm.block)


@functools.lru_cache(maxsize=16)
def prepare(problem: ConvProblem, target: Target, block_m: int, keeps_samples_apart: bool = False) -> PreparedFprop:
    """Rewrites the GEMM for tiles of `block_m` filters, and plans its layout transforms."""
    original, transforms = FpropView.of(problem, target), layouts.Transforms(target)
    (result,) = problem.outputs.values()
    is_sequence = len(problem.geometry.stride) == 1
    gemm = rewrites.widen(original, transforms, block_m, is_channels_last(result))
    # A box spans 256 positions at most. At a long stride those are few, and a small batch cannot make up the tile.
    gemm = rewrites.fold_taps(gemm, transforms, however_wide=is_sequence and original.axes[2].stride > 2)
    order = TAP_BY_TAP if gemm is original and problem.dtype.itemsize == 2 else order_of(gemm)
    channels, widest = gemm.source.shape[2], layouts.row_length(problem.dtype)
    # Where the last K block is ragged at either width, the wider takes fewer loads.
    block_k = widest if channels > widest and channels % (widest // 2) else layouts.strip_width(channels, problem.dtype)
    halo_axis = _halo_axis(gemm, is_channels_last(result))
    return PreparedFprop.of(
        gemm, transforms, order, block_k, is_sequence, keeps_samples_apart=keeps_samples_apart, halo_axis=halo_axis
    )


def _halo_axis(gemm: FpropView, channels_last: bool) -> int:
    """The axis with the most taps that could share a load, or -1. A channels-first result keeps its rows whole."""
    axes = enumerate(gemm.axes[: 3 if channels_last else 2])
    near = ((place, axis) for place, axis in axes if axis.reach <= _LONGEST_HALO + 1)
    taps = {place: axis.taps for place, axis in near if axis.stride == 1 < axis.taps <= _MOST_HALO_TAPS}
    return max(taps, key=lambda place: (taps[place], place == 1), default=-1)
