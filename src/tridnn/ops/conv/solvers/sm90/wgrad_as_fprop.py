"""SM90 wgrads that run on the fprop kernel, with the dimensions of their operands in other roles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from tridnn.core.integers import cdiv, round_up
from tridnn.core.schedule import Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import INT32_INDEX_LIMIT, vector_length
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import layouts
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, Axis, FpropView, WgradView
from tridnn.ops.conv.solvers.common.transform_kernel import Bands
from tridnn.ops.conv.solvers.igemm.conv1x1 import is_1x1, layout_refusal
from tridnn.ops.conv.solvers.sm90.fprop_configs import ranked_configs
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig, PreparedFprop
from tridnn.ops.conv.solvers.sm90.limits import sm90_refusal

_LEAST_BATCH = 4
_THIN_CHANNELS = 128
_BLOCK_K = layouts.row_length(torch.float32)  # samples


class TmaConv1x1Wgrad:
    """The wgrad of a 1x1 filter on channels-first tensors, with no layout transform.

    With the pixels as its channels and the samples as its taps, it is an fprop that has one output position.
    """

    name = "tma_conv1x1"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := sm90_refusal(problem, target) or layout_refusal(problem):
            return reason
        pixels = math.prod(problem.x.shape[2:])
        is_padded = problem.tf32 and len(problem.geometry.stride) == 1  # any other solver would copy them too
        if (pixels % vector_length(problem.x) and not is_padded) or pixels > INT32_INDEX_LIMIT // 2:
            return "each channel must be a multiple of 16 bytes, and under 2^30 pixels"
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[FpropConfig]:
        return ranked_configs(dict.fromkeys((64, 128), _prepare_1x1(problem, target)), target)

    def schedule(self, problem: ConvProblem, target: Target, config: FpropConfig) -> Schedule:
        return _prepare_1x1(problem, target).schedule(problem, config, target)


@functools.lru_cache(maxsize=16)
def _prepare_1x1(problem: ConvProblem, target: Target) -> PreparedFprop:
    gemm, transforms = WgradView.of(problem, target), layouts.Transforms(target)
    rows = transforms.merged([gemm.dy, gemm.x], (4, 3))
    source, weights = (view.permute(2, 1, 5, 3, 4, 0) for view in rows)
    samples, pixels = source.shape[5], source.shape[2]
    axes = (Axis(), Axis(), Axis(samples))
    fprop = FpropView(source, weights, gemm.result, axes, tf32=gemm.tf32)
    block_k = layouts.row_length(problem.dtype)
    split_dim = 2 if pixels >= 64 * samples else 5  # whichever allows more splits
    return PreparedFprop.of(
        fprop, transforms, (TmaConv1x1Wgrad.name, split_dim), block_k, is_sequence=True, split_dim=split_dim
    )


class TmaAcrossBatch:
    """The TF32 wgrad. WGMMA cannot transpose TF32 operands, so both are transformed to have the batch innermost.

    With the samples as its channels, it is an fprop of x whose filter is dy. Where the samples are few, each is cut
    into bands that count as samples.
    """

    name = "tma_across_batch"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := sm90_refusal(problem, target):
            return reason
        if not problem.tf32:
            return "it is for TF32: 16-bit operands need no transposed copy"
        if problem.geometry.groups > 1 and problem.w.shape[1] < 32:
            return "narrow groups would leave its tiles all but empty"
        if is_1x1(problem) and min(problem.w.shape[:2]) < _THIN_CHANNELS:
            return "a thin 1x1 filter would not repay the copies"
        if (gemm := WgradView.of(problem, target)).positions[0] * max(gemm.positions[1:]) < _LEAST_BATCH:
            return f"it sums across samples, or bands of them, and needs {_LEAST_BATCH}"
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[FpropConfig]:
        return ranked_configs(dict.fromkeys((64, 128), _prepare_across_batch(problem, target)), target)

    def schedule(self, problem: ConvProblem, target: Target, config: FpropConfig) -> Schedule:
        return _prepare_across_batch(problem, target).schedule(problem, config, target)


@functools.lru_cache(maxsize=16)
def _prepare_across_batch(problem: ConvProblem, target: Target) -> PreparedFprop:
    gemm, transforms = WgradView.of(problem, target), layouts.Transforms(target)
    is_flat = 0 in layouts.mergeable_dims(gemm.axes, gemm.x, gemm.dy)
    operands = [gemm.x, gemm.dy]
    if is_flat:  # under a 1x1 filter every pixel counts as a sample
        operands = [view.permute(5, 1, 2, 3, 4, 0) for view in transforms.merged(operands, (4, 3, 0))]
    source, weights, result = (view.permute(2, 1, 0, *SPACE) for view in (*operands, gemm.result))
    sizes = zip(weights.shape[3:], gemm.axes, strict=True)
    axes = tuple(Axis(positions, axis.dilation, axis.stride, axis.pad) for positions, axis in sizes)
    fprop = FpropView(source, weights, result, axes, tf32=True)
    if not is_flat:
        fprop = _in_bands(fprop, transforms)
    longest = max(SPACE, key=lambda dim: fprop.weights.shape[dim])
    split_dim = longest if fprop.weights.shape[longest] > 1 else 2
    return PreparedFprop.of(
        fprop, transforms, TmaAcrossBatch.name, _BLOCK_K, len(problem.geometry.stride) == 1, split_dim
    )


def _in_bands(gemm: FpropView, transforms: layouts.Transforms) -> FpropView:
    """Transforms both operands, with their longest axis cut into as many bands as fill one K block."""
    samples, dim = gemm.source.shape[2], max(SPACE, key=lambda dim: gemm.weights.shape[dim])
    original = gemm.axes[dim - 3]
    taps = cdiv(original.taps, max(_BLOCK_K // samples, 1))
    axis, count = replace(original, taps=taps, pad=0), cdiv(original.taps, taps)

    def copied(view: View, allocate: Callable[..., View], length: int, start: int, advance: int) -> View:
        shape = [*view.shape[:2], round_up(samples * count, _BLOCK_K), *view.shape[3:]]
        shape[dim] = length
        return transforms.copied(view, allocate(shape, view.dtype), Bands(dim, start, count, advance), _BLOCK_K)

    reach = (gemm.result.shape[dim] - 1) * axis.stride + axis.reach
    source = copied(gemm.source, transforms.channels_last, reach, -original.pad, taps * axis.dilation)
    weights = copied(gemm.weights, transforms.new_filter, taps, 0, taps)
    axes = (*gemm.axes[: dim - 3], axis, *gemm.axes[dim - 2 :])
    has_zeros = (
        taps * count > original.taps and original.taps * original.dilation - original.pad < gemm.source.shape[dim]
    )
    return replace(gemm, source=source, weights=weights, axes=axes, has_structural_zeros=has_zeros)
