"""Rewrites narrow and thin convolutions as wide ones, which fill an MMA and whole cache lines.

Most rewrites add zero weights, and say so in `has_structural_zeros`: see igemm/repair.py.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.integers import cdiv, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Launch, View
from tridnn.kernels.indexing import Strided, address, hinted, needs_int64_index, strided, unravel, vector_length
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.ops.conv.solvers.common.gemm_view import Axis, FpropView
from tridnn.ops.conv.solvers.common.layouts import Transforms, strip_width

WGMMA_M = 64  # the fewest filters that one WGMMA takes
_THIN_BYTES = 32  # of channels: so few waste most of a TMA row
_THIN_FILTERS = 16
LARGE_SAMPLE = 64 * 64  # positions: under that, blocks would leave too few tiles
MAX_BLOCK_STRIDE = 4


class TapMap(NamedTuple):
    """Maps new tap t, at place p of a block, to the old tap `(t * per_tap + p * per_place + shift) / dilation`."""

    per_tap: Any
    per_place: Any
    shift: Any
    dilation: Any
    taps: Any


@triton.jit
def rewrite_filter(
    weights: Strided,
    result: tl.tensor,
    sizes: tl.tuple,
    tap_maps: tl.tuple,
    channels: tl.tensor,
    padded: tl.tensor,
    first_program: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program owns a tile of the new filter. Its rows are [group, place in a block, merged group, K, taps]."""
    row_tile, column_tile = unravel(first_program + tl.program_id(0), (1, (padded + BLOCK_N - 1) // BLOCK_N))
    row, column = (
        row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :],
    )
    g, place_d, place_h, place_w, member, k, t, r, s = unravel(row, sizes)
    places, taps, old_taps = (place_d, place_h, place_w), (t, r, s), ()  # type: Any, Any, Any
    c = column - member * channels
    is_weight = (g < sizes[0]) & (c >= 0) & (c < channels)
    for axis in tl.static_range(3):
        tap_map = tap_maps[axis]
        reach = taps[axis] * tap_map.per_tap + places[axis] * tap_map.per_place + tap_map.shift
        is_weight &= (reach >= 0) & (reach % tap_map.dilation == 0) & (reach < tap_map.taps * tap_map.dilation)
        old_taps = old_taps + (reach // tap_map.dilation,)
    pdl_wait(PDL)
    values = tl.load(address(weights, (k, g * sizes[4] + member, c) + old_taps), is_weight, 0.0)
    tl.store(result + row * padded + column, values, (g < sizes[0]) & (column < padded))


def _rewritten_filter(
    transforms: Transforms,
    weights: View,
    merged_groups: int,
    block: tuple[int, ...],
    axes: tuple[Axis, ...],
    tap_maps: tuple[TapMap, ...],
) -> View:
    filters, groups, channels = weights.shape[:3]
    sizes = (groups // merged_groups, *block, merged_groups, filters, *(axis.taps for axis in axes))
    padded = round_up(merged_groups * channels, strip_width(merged_groups * channels, weights.dtype))
    scratch = transforms.new_filter((math.prod(sizes[1:6]), sizes[0], padded, *sizes[6:]), weights.dtype)
    int64_index, pdl = needs_int64_index([weights, scratch]), supports_pdl(transforms.target)
    arguments = {
        "weights": strided(weights, int64_index, 1),
        "result": scratch,
        "sizes": sizes,
        "tap_maps": tap_maps,
        "channels": channels,
        "padded": hinted(padded, vector_length(weights)),
        "BLOCK_M": 16,
        "BLOCK_N": 32,
        "PDL": pdl,
    }
    programs = cdiv(math.prod(sizes), 16) * cdiv(padded, 32)
    launch = Launch(rewrite_filter, (programs,), arguments, pdl=pdl)
    transforms.filter_launches += chunked(launch, transforms.target, int64_index)
    return scratch


def groups_to_merge(weights: View, block_m: int) -> int:
    """Counts the groups that merge into one. Past the width of a WGMMA, more would only add zeros."""
    (filters, groups, channels), width = weights.shape[:3], min(block_m, WGMMA_M)
    return next(count for count in range(max(width // max(filters, channels), 1), 0, -1) if groups % count == 0)


def regrouped(image: View, merged_groups: int) -> View:
    """Views an image with this many adjacent groups merged into one."""
    samples, groups, channels, *space = image.shape
    strides = (image.strides[0], merged_groups * image.strides[1], *image.strides[2:])
    return replace(image, shape=(samples, groups // merged_groups, merged_groups * channels, *space), strides=strides)


def widen(gemm: FpropView, transforms: Transforms, block_m: int, channels_last: bool) -> FpropView:
    """Raises the filters of a group towards `block_m`, in two ways. The weights may come back with more channels.

    Narrow groups merge into one, whose filter is block-diagonal. And a block of neighbouring outputs becomes one pixel
    with more filters, which share their loads. In dgrad the stride phases are such a block, and the result is an fprop.
    The block sets the summation order, so it may depend on the result's memory format but not on its strides.
    """
    filters, merged_groups = gemm.weights.shape[0], groups_to_merge(gemm.weights, block_m)
    block, weights, phases = _block(gemm, merged_groups * filters, block_m, channels_last), gemm.weights, gemm.phases
    if block != (1, 1, 1):
        axes, tap_maps = zip(*map(blocked_axis, gemm.axes, block, (gemm.is_dgrad,) * 3), strict=True)
        gemm = replace(gemm, axes=axes, is_dgrad=False, block=block)
    elif merged_groups > 1:
        tap_maps = tuple(TapMap(1, 0, 0, 1, axis.taps) for axis in gemm.axes)
    else:
        return gemm
    taps = math.prod(axis.taps for axis in gemm.axes)
    has_zeros = merged_groups > 1 or taps * math.prod(phases) > math.prod(weights.shape[3:])
    weights = _rewritten_filter(transforms, weights, merged_groups, block, gemm.axes, tap_maps)
    gemm = replace(gemm, weights=weights, has_structural_zeros=has_zeros)
    return gemm.with_images([regrouped(image, merged_groups) for image in gemm.images])


def _block(gemm: FpropView, filters: int, block_m: int, channels_last: bool) -> tuple[int, ...]:
    """Chooses the block of outputs: it doubles along the axis that saves the most loads."""
    if max(gemm.phases) > 1 and (filters > _THIN_FILTERS or gemm.weights.shape[1] > 1):
        return (1, 1, 1)
    block = list(gemm.phases)

    def saving(dim: int) -> float:
        """The fraction of the loads that is left once the block is doubled along this axis."""
        now, doubled = (blocked_axis(gemm.axes[dim], n * block[dim], gemm.is_dgrad)[0] for n in (1, 2))
        is_possible = doubled.stride <= MAX_BLOCK_STRIDE and now.dilation == 1 and gemm.result.shape[3 + dim] > 1
        return doubled.taps / (2 * now.taps) if is_possible else 1

    is_large = block_m > WGMMA_M or math.prod(gemm.result.shape[3:]) >= LARGE_SAMPLE
    # A waveform has few loads to share, and a block would cost its channels-first result a layout transform.
    is_waveform = not channels_last and gemm.result.shape[3:5] == (1, 1) and folded_channels(gemm.source, gemm.axes[2])
    while 2 * filters * math.prod(block) <= block_m and is_large and not is_waveform:
        if not (useful := [dim for dim in (2, 1, 0) if saving(dim) <= 0.8]):
            break
        # A channels-first result is stored in vectors only if its rows stay whole.
        block[min(useful, key=lambda dim: (dim == 2 and not channels_last, saving(dim)))] *= 2
    return tuple(block)


def blocked_axis(axis: Axis, size: int, is_dgrad: bool) -> tuple[Axis, TapMap]:
    """The axis of an fprop that computes `size` neighbouring outputs at once, and how its taps map to the old ones."""
    if size == 1:
        if is_dgrad:
            return axis.flipped(), TapMap(-1, 0, axis.taps - 1, 1, axis.taps)
        return axis, TapMap(1, 0, 0, 1, axis.taps)
    if not is_dgrad:
        blocked = Axis((size - 1) * axis.stride + axis.reach, size * axis.stride, 1, axis.pad)
        return blocked, TapMap(1, -axis.stride, 0, axis.dilation, axis.taps)
    first, last = cdiv(axis.pad + 1 - axis.reach, axis.stride), (size - 1 + axis.pad) // axis.stride
    blocked = Axis(last - first + 1, size // axis.stride, 1, -first)
    return blocked, TapMap(-axis.stride, 1, axis.pad - first * axis.stride, axis.dilation, axis.taps)


def folded_channels(image: View, axis: Axis, however_wide: bool = False) -> int | None:
    """The padded channels of one position, if the image is so thin that its last axis should fold into them."""
    _, groups, channels = image.shape[:3]
    is_thin = channels * image.dtype.itemsize <= _THIN_BYTES
    if groups > 1 or axis.taps == 1 or axis.dilation > 1 or not (is_thin or however_wide):
        return None
    return round_up(channels, vector_length(image) // math.gcd(axis.stride, vector_length(image)))


def fold_taps(gemm: FpropView, transforms: Transforms, however_wide: bool = False) -> FpropView:
    """Folds the taps of a filter row into the channels of a thin source, so that one TMA row loads them all."""
    if max(gemm.phases) > 1 or (channels := folded_channels(gemm.source, gemm.axes[2], however_wide)) is None:
        return gemm
    gemm = gemm.as_fprop()
    source = transforms.folded(gemm.source, gemm.axes[2], gemm.positions[3], channels)
    weights = transforms.folded(
        gemm.weights.narrow(2, 0, gemm.source.shape[2]), replace(gemm.axes[2], pad=0), 1, channels
    )
    has_zeros = gemm.has_structural_zeros or source.shape[2] > gemm.axes[2].taps * channels  # rows are over-read
    axes = (*gemm.axes[:2], Axis())
    return replace(gemm, source=source, weights=weights, axes=axes, has_structural_zeros=has_zeros)
