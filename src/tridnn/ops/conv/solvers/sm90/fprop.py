"""SM90 fprop and dgrad: an implicit GEMM with M = filters, N = a TMA box of pixels and K = taps by channels."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import torch

from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import layouts
from tridnn.ops.conv.solvers.common.gemm_view import FpropView, is_channels_last
from tridnn.ops.conv.solvers.igemm.fprop import EXACT, TAP_BY_TAP
from tridnn.ops.conv.solvers.sm90 import rewrites
from tridnn.ops.conv.solvers.sm90.fprop_configs import ranked_configs
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig, PreparedFprop
from tridnn.ops.conv.solvers.sm90.limits import sm90_refusal
from tridnn.ops.conv.solvers.sm90.repair import new_nan_flags, with_fprop_repair


class TmaFprop:
    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return sm90_refusal(problem, target)

    def configs(self, problem: ConvProblem, target: Target) -> list[FpropConfig]:
        return ranked_configs({block_m: prepare(problem, target, block_m) for block_m in (64, 128)}, target)

    def schedule(self, problem: ConvProblem, target: Target, config: FpropConfig) -> Schedule:
        prepared = prepare(problem, target, config.block_m)
        if not prepared.may_leak:
            return prepared.schedule(problem, config, target)
        flags = new_nan_flags(sum(piece.programs(each, target) for piece, each in prepared.pieces(config)))
        return with_fprop_repair(prepared.schedule(problem, config, target, flags), problem, target, flags)


def order_of(gemm: FpropView) -> Hashable:
    """Names the summation order, which the rewritten axes and the block decide."""
    return EXACT if gemm.source.dtype == torch.int8 else ("tma", gemm.axes, gemm.block)


@functools.lru_cache(maxsize=16)
def prepare(problem: ConvProblem, target: Target, block_m: int, keeps_samples_apart: bool = False) -> PreparedFprop:
    """Rewrites the GEMM for tiles of `block_m` filters, and plans its layout transforms."""
    original, transforms = FpropView.of(problem, target), layouts.Transforms(target)
    (result,) = problem.outputs.values()
    gemm = rewrites.fold_taps(rewrites.widen(original, transforms, block_m, is_channels_last(result)), transforms)
    order = TAP_BY_TAP if gemm is original and problem.dtype.itemsize == 2 else order_of(gemm)
    channels, widest = gemm.source.shape[2], layouts.row_length(problem.dtype)
    # Where the last K block is ragged at either width, the wider takes fewer loads.
    block_k = widest if channels > widest and channels % (widest // 2) else layouts.strip_width(channels, problem.dtype)
    is_sequence = len(problem.geometry.stride) == 1
    return PreparedFprop.of(gemm, transforms, order, block_k, is_sequence, keeps_samples_apart=keeps_samples_apart)
