"""The portable kernels on narrow groups and thin layers, which are first rewritten as wide ones."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

import torch

from tridnn.core.schedule import Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.kernels.clearing import clear
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import rewrites
from tridnn.ops.conv.solvers.common.gemm_view import FpropView, WgradView, is_channels_last
from tridnn.ops.conv.solvers.common.layouts import Transforms, dense_filter
from tridnn.ops.conv.solvers.common.nan_flags import new_nan_flags
from tridnn.ops.conv.solvers.common.split_k import splitk_reduce
from tridnn.ops.conv.solvers.common.wgrad_rewrites import WideWgrad
from tridnn.ops.conv.solvers.igemm import fprop, wgrad
from tridnn.ops.conv.solvers.igemm.repair import repair_refusal, with_repair
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile, SplitKConfig

_SMALL_SAMPLE = 2**13  # elements
_LEAST_COPIED = 16  # channels: a source with fewer stays as it lies
_WIDE_ENOUGH = "the layer is neither narrow nor thin"


class WidenedFprop:
    name = "widened"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem, target) or (None if _fprop(problem, Transforms(target)) else _WIDE_ENOUGH)

    def configs(self, problem: ConvProblem, target: Target) -> list[IgemmTile]:
        gemm = _fprop(problem, Transforms(target))
        assert gemm
        return fprop.fprop_tiles(gemm, target)

    def schedule(self, problem: ConvProblem, target: Target, config: IgemmTile) -> Schedule:
        gemm = _fprop(problem, transforms := Transforms(target))
        assert gemm
        flags = new_nan_flags(1) if gemm.has_structural_zeros and problem.dtype.is_floating_point else None
        launches = fprop.fprop_launches(problem, gemm, target, config, nan_flags=flags)
        order = fprop.EXACT if problem.dtype == torch.int8 else (self.name, fprop.fprop_order(gemm, target, config))
        return _schedule(problem, transforms, launches, order, flags)


class WidenedWgrad:
    name = "widened"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem, target) or (None if _wgrad(problem, Transforms(target)).is_rewritten else _WIDE_ENOUGH)

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        return wgrad.wgrad_configs(_of_matrices(_wgrad(problem, Transforms(target))), target, channels_last=True)

    def schedule(self, problem: ConvProblem, target: Target, config: SplitKConfig) -> Schedule:
        wide = _wgrad(problem, transforms := Transforms(target))
        gemm, flags = _of_matrices(wide), new_nan_flags(1) if wide.is_swapped else None
        matrices, partials = wide.new_matrices(config.splits, accumulator_dtype(problem.dtype))
        transforms.scratch.append(matrices)
        split_stride, group_stride, row_stride, _ = matrices.strides
        strides = (split_stride, row_stride, group_stride, *gemm.result.strides[2:])
        result = replace(matrices, shape=(config.splits, *gemm.result.shape), strides=strides)
        launches = wgrad.wgrad_launches(problem, gemm, target, config, result, nan_flags=flags)
        launches += splitk_reduce(partials, wide.gemm.result, target)
        order = (self.name, wgrad.wgrad_order(self.name, gemm, target, config))
        return _schedule(problem, transforms, launches, order, flags)


def _refusal(problem: ConvProblem, target: Target) -> str | None:
    if problem.geometry.padding_mode != "zeros":
        return "it pads with zeros only"
    if max(math.prod(image.shape[1:]) for image in (problem.x, problem.y)) < _SMALL_SAMPLE or problem.x.numel == 0:
        return "so small a layer would not repay its further launches"
    return repair_refusal(problem) or fprop.dtype_refusal(problem, target)


def _filters(problem: ConvProblem) -> int:
    """How wide a rewrite makes a layer. The slower the multiplication, the fewer zeros it can afford."""
    return 64 if problem.dtype.itemsize <= 2 else 32 if problem.tf32 else 16


def _fprop(problem: ConvProblem, transforms: Transforms) -> FpropView | None:
    original = FpropView.of(problem, transforms.target)
    gemm = rewrites.widen(original, transforms, _filters(problem), is_channels_last(problem.result))
    if gemm.terms > fprop.THIN_CHANNELS:  # fewer are one step as they are
        gemm = rewrites.fold_taps(gemm, transforms)
    if gemm is original:
        return None
    channels = min(gemm.source.shape[2], gemm.weights.shape[2])  # either may have been padded for TMA
    source, weights = (view.narrow(2, 0, channels) for view in (gemm.source, gemm.weights))
    return fprop.as_nhwc(replace(gemm, source=source, weights=weights), transforms, _LEAST_COPIED)


def _wgrad(problem: ConvProblem, transforms: Transforms) -> WideWgrad:
    wide = WideWgrad.of(WgradView.of(problem, transforms.target), transforms, _filters(problem))
    return replace(wide, gemm=wgrad.as_nhwc(wide.gemm, transforms))


def _of_matrices(wide: WideWgrad) -> WgradView:
    """The wgrad whose result is one split's matrices."""
    gemm = wide.gemm
    shape = (wide.filters, *gemm.x.shape[1:3], *(axis.taps for axis in gemm.axes))
    return replace(gemm, result=dense_filter("partials", shape, gemm.result.dtype))


def _schedule(
    problem: ConvProblem, transforms: Transforms, launches: list[Launch], order: Hashable, flags: View | None
) -> Schedule:
    before = [*transforms.launches, *(clear(flags, transforms.target) if flags else ())]
    schedule = Schedule(before + launches, order, [*transforms.scratch, *filter(None, [flags])])
    return with_repair(schedule, problem, transforms.target, flags)
