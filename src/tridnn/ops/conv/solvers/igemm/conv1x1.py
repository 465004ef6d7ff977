"""1x1 convolutions that the portable kernels serve first: they load channels-first rows with no layout transform."""

from __future__ import annotations

import math
from dataclasses import replace

from tridnn.core.target import Target
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common.gemm_view import FpropView, is_channels_last
from tridnn.ops.conv.solvers.common.layouts import Transforms
from tridnn.ops.conv.solvers.igemm.fprop import ImplicitGemm, suits_nhwc, with_filters_innermost
from tridnn.ops.conv.solvers.igemm.thin import is_slow_by_tma, thin_tile
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile, SplitKConfig
from tridnn.ops.conv.solvers.igemm.wgrad import SplitKWgrad

_WIDE = IgemmTile(128, 256, 64, warps=8)


def is_1x1(problem: ConvProblem) -> bool:
    is_identity = (
        max(*problem.w.shape[2:], *problem.geometry.stride) == 1 and problem.x.shape[2:] == problem.y.shape[2:]
    )
    return is_identity and problem.geometry.groups == 1


def layout_refusal(problem: ConvProblem) -> str | None:
    if problem.is_scaled:
        return "an 8-bit MMA cannot transpose rows of pixels"
    if not is_1x1(problem) or is_channels_last(problem.x) or is_channels_last(problem.y):
        return "it is for 1x1 filters on channels-first tensors, with no stride, padding or groups"
    return None


def shape_refusal(problem: ConvProblem) -> str | None:
    vector = 8 if len(problem.geometry.stride) == 1 else 4
    is_ragged = math.prod(problem.x.shape[2:]) % vector > 0
    return layout_refusal(problem) or (f"it needs a multiple of {vector} positions" if is_ragged else None)


def _is_thin(problem: ConvProblem, target: Target) -> bool:
    source = next(iter(problem.inputs.values()))
    is_16_bit_nhwc = is_channels_last(source) and problem.dtype.itemsize == 2
    return target.is_hopper and is_16_bit_nhwc and is_1x1(problem) and is_slow_by_tma(problem)


class Conv1x1(ImplicitGemm):
    name = "conv1x1"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return None if _is_thin(problem, target) else shape_refusal(problem)

    def configs(self, problem: ConvProblem, target: Target) -> list[IgemmTile]:
        (result,) = problem.outputs.values()
        fills = result.numel >= target.multiprocessors * _WIDE.block_m * _WIDE.block_n
        suits = fills and _suits_wide_tiles(problem, target, result.shape[1])
        usual = super().configs(problem, target)
        if _is_thin(problem, target) and usual[0].block_m == 128:
            return list(dict.fromkeys([thin_tile(problem, usual[0]), *usual]))
        return [_WIDE] * suits + usual

    def transformed(self, gemm: FpropView, transforms: Transforms) -> FpropView:
        return with_filters_innermost(gemm, transforms)


class Conv1x1Wgrad(SplitKWgrad):
    name = "conv1x1"

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return None if _is_thin(problem, target) else shape_refusal(problem)

    def comes_last(self, problem: ConvProblem, target: Target) -> bool:
        """Plain FMAs are quicker on a copy in NHWC."""
        is_fp32 = problem.dtype.itemsize == 4 and not problem.tf32
        return is_fp32 and suits_nhwc(problem.x, problem) and suits_nhwc(problem.y, problem)

    def configs(self, problem: ConvProblem, target: Target) -> list[SplitKConfig]:
        usual = super().configs(problem, target)
        suits = problem.w.shape[0] >= _WIDE.block_m and _suits_wide_tiles(problem, target, problem.w.shape[1])
        # The wide tile halves both the tiles and the programs on a multiprocessor, so the splits stay the same.
        return [replace(usual[0], tile=_WIDE)] * suits + usual


def _suits_wide_tiles(problem: ConvProblem, target: Target, block_n: int) -> bool:
    is_channels_first = not is_channels_last(problem.x)
    return target.is_hopper and is_channels_first and problem.dtype.itemsize == 2 and block_n % _WIDE.block_n == 0
