"""Depthwise fprop, dgrad and wgrad, with any channel multiplier, in the memory format that the operands come in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.kernels.epilogue import device_epilogue
from tridnn.kernels.indexing import Strided, needs_int64_index, strided, vector_length
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import im2col
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, Axis, FpropView, WgradView, is_channels_last
from tridnn.ops.conv.solvers.common.layouts import Transforms
from tridnn.ops.conv.solvers.common.split_k import new_partials, splitk_reduce
from tridnn.ops.conv.solvers.depthwise.kernels import DepthwiseShape, depthwise_fprop, depthwise_wgrad
from tridnn.ops.conv.solvers.depthwise.strips import Strip, plan_strip

_THREADS = 128
_WARP = 32
_MAX_TAPS = 96  # along the last axis, where they are unrolled
_MAX_UNROLLED = 256  # FMAs, unless a strip of 4 has more: twice as many take two seconds to compile
_MAX_STRIDE = 16
_SMALL_FILTER = 9  # taps: a thread takes all of such a filter at once


@dataclass(frozen=True)
class DepthwiseConfig:
    strip: int  # the outputs along the last axis that one thread has
    channels: int  # that one thread has
    splits: int = 1  # wgrad only


def _refusal(problem: ConvProblem) -> str | None:
    geometry = problem.geometry
    if problem.w.shape[1] != 1 or (geometry.groups == 1 and problem.w.shape[0] > 1) or problem.x.numel == 0:
        return "it is for groups of one channel"
    if problem.is_scaled:
        return "it takes no 8-bit operands"
    if geometry.padding_mode != "zeros":
        return "it pads with zeros only"
    if problem.w.shape[-1] > _MAX_TAPS or geometry.stride[-1] > _MAX_STRIDE:
        return f"along the last axis it unrolls at most {_MAX_TAPS} taps, and a stride of {_MAX_STRIDE}"
    return None


def _strip_lengths(problem: ConvProblem, axis: Axis, size: int, multiple: int) -> list[int]:
    """Lists strip lengths, first the one that wastes least on overhang and halo. A sequence's length is ignored."""

    def cost(length: int) -> float:
        vector = 1 if is_channels_last(problem.x) else math.gcd(length, size, 8)
        return cdiv(size, length) * (length + axis.taps / 2 + 2) * (1 + 1 / vector)

    is_sequence = len(problem.geometry.stride) == 1
    along_rows = (14, 16, 28) if axis.taps >= 5 else (14, 16)  # the longest stores too little at a time for fewer taps
    options = (8, 4) if is_sequence else (8, 7, 4) if is_channels_last(problem.x) else (8, 7, 4, *along_rows)
    longest = max(_MAX_UNROLLED // axis.taps, 4)
    fitting = dict.fromkeys(round_up(length, multiple) for length in options if length <= longest)
    return list(fitting) if is_sequence else sorted(fitting, key=cost)[:2]


@dataclass(frozen=True)
class _Tiling:
    """The tile and the strip that both kernels derive from a config."""

    shape: DepthwiseShape
    strip: Strip
    row_channels: int
    lane_tiles: int
    vector: int  # of channels, or 0 if it is the last axis that is contiguous

    @staticmethod
    def of(
        problem: ConvProblem,
        target: Target,
        config: DepthwiseConfig,
        filters: View,
        axis: Axis,
        is_dgrad: bool,
        *ends: View,
    ) -> _Tiling:
        outputs, groups, inputs = filters.shape[:3]
        channels = groups * outputs
        if is_channels_last(problem.x):
            even = [lanes for lanes in (64, 32, 16) if round_up(channels, lanes) <= 1.15 * channels]
            lanes, vectors = max(even[0] if even else power_of_two(channels, 2, 16), config.channels), [1, 1]
        else:
            lanes, vectors = 1, [math.gcd(view.shape[5], vector_length(view)) for view in ends]
            if len(problem.geometry.stride) == 1:  # each width of vector is another binary
                vectors = [vector if vector >= 4 else 1 for vector in (min(vectors),) * 2]
        strip, vector = plan_strip(axis, is_dgrad, config.strip, *vectors), math.gcd(config.channels, channels)
        loaded = vector if lanes > 1 else min(strip.SOURCE_VECTOR.value, strip.RESULT_VECTOR.value)
        sizes = (_THREADS * config.channels // lanes, lanes, groups, inputs, outputs)
        shape = DepthwiseShape(*map(Constant, (*sizes, target.is_nvidia and loaded > 1, supports_pdl(target))))
        if lanes == 1:
            return _Tiling(shape, strip, channels, 1, 0)
        return _Tiling(shape, strip, 1, cdiv(channels, lanes), vector)

    def strided(self, view: View, int64_index: bool, vector: Constant | None = None) -> Strided:
        """Makes a kernel argument with a constant last stride, so that a strip's loads use immediate offsets."""
        base, strides = strided(view, int64_index, self.vector or (vector.value if vector else 1))
        return Strided(
            base, (*strides[:-1], Constant(view.strides[-1])) if self.vector and not int64_index else strides
        )


def _counts(problem: ConvProblem, strips: tuple[int, ...], int64_index: bool) -> tuple[Integer | Constant, ...]:
    """Makes the grid of strips a kernel argument. An axis that the convolution lacks costs no division."""
    rank, across = len(problem.geometry.stride), 2 if is_channels_last(problem.x) else 3
    exists = (True, rank > 2, rank > 1 or across == 2, rank > 1 or across == 3)
    return tuple(
        Integer(n, int64_index=int64_index) if is_real else Constant(1)
        for n, is_real in zip(strips, exists, strict=True)
    )


def _outer_axes(
    axes: tuple[Axis, ...], source: View, result: View, is_dgrad: bool, int64_index: bool
) -> tuple[im2col.DeviceAxis, ...]:
    """The outer two axes. The strip unrolls the last."""
    return im2col.device_axes((*axes[:2], Axis()), source, result, is_dgrad, int64_index)


def _with_channels_last_filter(gemm: FpropView, transforms: Transforms) -> FpropView:
    """Copies the filter, since each lane has its own weight. Flipped, it lets a dgrad share fprop's binary."""
    exchanged = gemm.weights.permute(2, 1, 0, *SPACE)
    copy = transforms.channels_last(exchanged.shape, accumulator_dtype(exchanged.dtype))
    as_fprop = gemm.is_dgrad and max(gemm.phases) == 1
    transforms.copied(exchanged, copy.flip(3).flip(4).flip(5) if as_fprop else copy, channel_tile=64)
    return replace(gemm.as_fprop() if as_fprop else gemm, weights=copy.permute(2, 1, 0, *SPACE))


class DepthwiseFprop:
    name = "depthwise"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem)

    def configs(self, problem: ConvProblem, target: Target) -> list[DepthwiseConfig]:
        gemm = FpropView.of(problem, target)
        lengths = _strip_lengths(problem, gemm.axes[2], gemm.result.shape[5], gemm.phases[2])
        return [
            DepthwiseConfig(length, n) for length in lengths for n in ((4, 8) if is_channels_last(problem.x) else (1,))
        ]

    def schedule(self, problem: ConvProblem, target: Target, config: DepthwiseConfig) -> Schedule:
        gemm, transforms, channels_last = FpropView.of(problem, target), Transforms(target), is_channels_last(problem.x)
        source = transforms.contiguous_along(gemm.source, channels_last)
        if channels_last:
            gemm = _with_channels_last_filter(gemm, transforms)
        weights, result, int64_index = gemm.weights, gemm.result, gemm.int64_index
        tiling = _Tiling.of(problem, target, config, weights, gemm.axes[2], gemm.is_dgrad, source, result)
        rows = _strips(problem, (*gemm.positions[:3], result.shape[5]), config.strip)
        row_tiles = cdiv(math.prod(rows) * tiling.row_channels, tiling.shape.BLOCK_STRIPS.value)
        tiles = (row_tiles, *gemm.phases[:2], tiling.lane_tiles)
        steps, (samples, *plane) = gemm.axes[0].taps * gemm.axes[1].taps, _counts(problem, rows, int64_index)
        arguments = {
            "source": tiling.strided(source, int64_index, tiling.strip.SOURCE_VECTOR),
            "weights": tiling.strided(weights, int64_index),
            "result": tiling.strided(result, int64_index, tiling.strip.RESULT_VECTOR),
            "epilogue": device_epilogue(gemm.epilogue, gemm.activation, int64_index),
            "axes": _outer_axes(gemm.axes, source, result, gemm.is_dgrad, int64_index),
            "rows": (samples, Constant(tiling.row_channels), *plane),
            "tiles": (tiles[0], *map(Constant, tiles[1:])),
            "SHAPE": tiling.shape,
            "STRIP": tiling.strip,
            "UNROLL": steps if steps * gemm.axes[2].taps <= _SMALL_FILTER and max(gemm.phases[:2]) == 1 else 1,
        }
        launch = Launch(depthwise_fprop, (math.prod(tiles),), arguments, pdl=supports_pdl(target))
        return Schedule([*transforms.launches, *chunked(launch, target, int64_index)], self.name, transforms.scratch)


class DepthwiseWgrad:
    name = "depthwise"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return _refusal(problem)

    def configs(self, problem: ConvProblem, target: Target) -> list[DepthwiseConfig]:
        gemm, channels_last = WgradView.of(problem, target), is_channels_last(problem.x)
        sums = _tap_rows(gemm) * gemm.axes[2].taps
        group_size, choices = 1 if channels_last else _WARP, []
        for length in _strip_lengths(problem, gemm.axes[2], gemm.dy.shape[5], 1):
            for channels in ((4, 2) if sums < _SMALL_FILTER else (2, 4)) if channels_last else (1,):
                threads_per_group = group_size * gemm.result.numel // (sums * channels)
                most = math.prod(_strips(problem, gemm.positions, length)) // (4 * group_size)
                for threads in (512, 1024) if channels == 2 else (1024, 512):  # on a multiprocessor
                    thread_groups = max(min(threads * target.multiprocessors // max(threads_per_group, 1), most), 1)
                    choices.append(DepthwiseConfig(length, channels, thread_groups * group_size))
        return list(dict.fromkeys(choices))

    def schedule(self, problem: ConvProblem, target: Target, config: DepthwiseConfig) -> Schedule:
        gemm, transforms, channels_last = WgradView.of(problem, target), Transforms(target), is_channels_last(problem.x)
        x, dy = (transforms.contiguous_along(view, channels_last) for view in (gemm.x, gemm.dy))
        tiling = _Tiling.of(problem, target, config, gemm.result, gemm.axes[2], False, x, dy)
        partials = new_partials(gemm.result, config.splits, problem.dtype)
        if not channels_last:  # neighbouring threads own neighbouring splits
            partials = View.scratch("partials", (*gemm.result.shape, config.splits), partials.dtype).permute(
                6, 0, 1, 2, *SPACE
            )
        group_size, strips = 1 if channels_last else _WARP, _strips(problem, gemm.positions, config.strip)
        rows = (
            config.splits // group_size,
            tiling.row_channels,
            gemm.axes[0].taps,
            gemm.axes[1].taps // _tap_rows(gemm),
            group_size,
        )
        int64_index = gemm.int64_index or needs_int64_index([partials], math.prod(strips) + config.splits)
        # A sequence's length must not decide the binary.
        may_overhang = dy.shape[5] % config.strip > 0 or len(problem.geometry.stride) == 1
        arguments = {
            "x": tiling.strided(x, int64_index, tiling.strip.SOURCE_VECTOR),
            "dy": tiling.strided(dy, int64_index, tiling.strip.RESULT_VECTOR),
            "partials": tiling.strided(partials, int64_index),
            "axes": _outer_axes(gemm.axes, x, dy, False, int64_index),
            "strips": _counts(problem, strips, int64_index),
            "steps": Integer(cdiv(math.prod(strips), config.splits), int64_index=int64_index),
            "rows": (Integer(rows[0], int64_index=int64_index), *map(Constant, rows[1:])),
            "lane_tiles": Constant(tiling.lane_tiles),
            "SHAPE": tiling.shape,
            "STRIP": tiling.strip,
            "TAP_ROWS": _tap_rows(gemm),
            "IN_BOUNDS": tiling.strip.RESULT_VECTOR.value if may_overhang else config.strip,
        }
        grid = (cdiv(math.prod(rows), tiling.shape.BLOCK_STRIPS.value) * tiling.lane_tiles,)
        launch = Launch(depthwise_wgrad, grid, arguments, pdl=supports_pdl(target))
        launches = [
            *transforms.launches,
            *chunked(launch, target, int64_index),
            *splitk_reduce(partials, gemm.result, target),
        ]
        return Schedule(launches, (self.name, config.strip, config.splits), [*transforms.scratch, partials])


def _tap_rows(gemm: WgradView) -> int:
    """The rows of the filter whose gradient one thread accumulates."""
    return gemm.axes[1].taps if gemm.axes[1].taps * gemm.axes[2].taps <= _SMALL_FILTER else 1


def _strips(problem: ConvProblem, positions: tuple[int, ...], length: int) -> tuple[int, ...]:
    """The grid of strips, in the order that the kernels take them."""
    samples, depth, height, width = positions
    plane = (cdiv(width, length), height) if is_channels_last(problem.x) else (height, cdiv(width, length))
    return samples, depth, *plane
