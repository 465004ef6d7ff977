"""Recasts narrow and thin convolutions as wide ones, which fill the matrix unit and whole TMA rows.

Each rewrite adds products with zero weights. Finite results are unchanged, but an infinity or a NaN can reach
neighbouring channels or positions of its own sample.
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
from tridnn.primitives.conv.solvers.forms import Axis, Correlation, FilterGradient
from tridnn.primitives.conv.solvers.staging import Staging
from tridnn.tiles.indexing import Strided, address, needs_wide_indices, strided, unravel, vector_length
from tridnn.tiles.overlap import await_predecessor, can_start_early

WIDTH = 64  # the fewest filters that Hopper's matrix instruction takes
_THIN_BYTES = 32  # of channels: so few waste most of a fetch
_THIN_FILTERS = 16
_LARGE_SAMPLE = 64 * 64  # positions: under that, blocks would leave too few tiles
_MAX_BLOCK_STRIDE = 4


class Placement(NamedTuple):
    """New tap t and place p in a block take the old tap `(t * per_tap + p * per_place + shift) / dilation`."""

    per_tap: Any
    per_place: Any
    shift: Any
    dilation: Any
    taps: Any


@triton.jit
def arrange_filter(
    weights: Strided,
    result: tl.tensor,
    sizes: tl.tuple,
    placements: tl.tuple,
    channels: tl.tensor,
    first_program: tl.tensor,
    ELEMENTS: tl.constexpr,
    EARLY_START: tl.constexpr,
) -> None:
    """One program owns ELEMENTS of a dense filter [groups, places, members, K, taps, padded channels]."""
    element = (first_program + tl.program_id(0)) * ELEMENTS + tl.arange(0, ELEMENTS)
    g, place_d, place_h, place_w, member, k, t, r, s, c = unravel(element, sizes)
    places, taps, old_taps = (place_d, place_h, place_w), (t, r, s), ()  # type: Any, Any, Any
    c -= member * channels
    is_weight = (g < sizes[0]) & (c >= 0) & (c < channels)
    for axis in tl.static_range(3):
        placement = placements[axis]
        reach = taps[axis] * placement.per_tap + places[axis] * placement.per_place + placement.shift
        is_weight &= (reach >= 0) & (reach % placement.dilation == 0) & (reach < placement.taps * placement.dilation)
        old_taps = old_taps + (reach // placement.dilation,)
    await_predecessor(EARLY_START)
    values = tl.load(address(weights, (k, g * sizes[4] + member, c) + old_taps), is_weight, 0.0)
    tl.store(result + element, values, g < sizes[0])


def _arranged(
    stage: Staging,
    weights: View,
    members: int,
    block: tuple[int, ...],
    axes: tuple[Axis, ...],
    placements: tuple[Placement, ...],
) -> View:
    filters, groups, channels = weights.shape[:3]
    taps, padded = [axis.taps for axis in axes], round_up(members * channels, vector_length(weights))
    sizes = (groups // members, *block, members, filters, *taps, padded)
    scratch = stage.allocate((sizes[0], math.prod(sizes[1:6]), *taps, padded), weights.dtype)
    wide, early_start = needs_wide_indices([weights, scratch]), can_start_early(stage.target)
    arguments = {
        "weights": strided(weights, wide, 1),
        "result": scratch,
        "sizes": sizes,
        "placements": placements,
        "channels": channels,
        "ELEMENTS": 128,
        "EARLY_START": early_start,
    }
    launch = Launch(arrange_filter, (cdiv(scratch.numel, 128),), arguments, early_start=early_start)
    stage.launches += chunked(launch, stage.target, wide)
    return scratch.permute(1, 0, 5, 2, 3, 4).narrow(2, 0, members * channels)


def members_per_group(groups: int, widest: int) -> int:
    """How many groups of up to `widest` channels make one."""
    return next(members for members in range(max(WIDTH // widest, 1), 0, -1) if groups % members == 0)


def regrouped(image: View, members: int) -> View:
    samples, groups, channels, *space = image.shape
    strides = (image.strides[0], members * image.strides[1], *image.strides[2:])
    return replace(image, shape=(samples, groups // members, members * channels, *space), strides=strides)


def merge_groups(form: Correlation, stage: Staging) -> Correlation:
    """Narrow groups become one, whose filter is block-diagonal."""
    filters, groups, channels = form.weights.shape[:3]
    if (members := members_per_group(groups, max(filters, channels))) == 1:
        return form
    unmoved = tuple(Placement(1, 0, 0, 1, axis.taps) for axis in form.axes)
    weights = _arranged(stage, form.weights, members, (1, 1, 1), form.axes, unmoved)
    return replace(form, weights=weights).with_images([regrouped(image, members) for image in form.images])


def block_results(form: Correlation, stage: Staging) -> Correlation:
    """With few filters, a block of neighbouring results becomes one position with more filters, and shares its reads.

    Walked backwards, the phases of a stride are such a block, and the walk turns into a forward one.
    """
    if (block := _block(form)) == (1, 1, 1):
        return form
    axes, placements = zip(*map(_blocked_axis, form.axes, block, (form.backwards,) * 3), strict=True)
    weights = _arranged(stage, form.weights, 1, block, axes, placements)
    return replace(form, weights=weights, axes=axes, backwards=False, block=block)


def _block(form: Correlation) -> tuple[int, ...]:
    filters, groups = form.weights.shape[:2]
    if groups > 1 or (filters > _THIN_FILTERS and max(form.phases) > 1):
        return (1, 1, 1)
    block = list(form.phases)

    def saving(dim: int) -> float:
        """The reads that doubling the block along this axis leaves, as a share of those before."""
        now, doubled = (_blocked_axis(form.axes[dim], n * block[dim], form.backwards)[0] for n in (1, 2))
        return doubled.taps / (2 * now.taps) if doubled.stride <= _MAX_BLOCK_STRIDE and now.dilation == 1 else 1

    while 2 * filters * math.prod(block) <= WIDTH and math.prod(form.result.shape[3:]) >= _LARGE_SAMPLE:
        dim = min((2, 1, 0), key=saving)
        if saving(dim) > 0.8:
            break
        block[dim] *= 2
    return tuple(block)


def _blocked_axis(axis: Axis, size: int, backwards: bool) -> tuple[Axis, Placement]:
    if size == 1:
        if backwards:
            return replace(axis, pad=axis.reach - 1 - axis.pad), Placement(-1, 0, axis.taps - 1, 1, axis.taps)
        return axis, Placement(1, 0, 0, 1, axis.taps)
    if not backwards:
        blocked = Axis((size - 1) * axis.stride + axis.reach, size * axis.stride, 1, axis.pad)
        return blocked, Placement(1, -axis.stride, 0, axis.dilation, axis.taps)
    first, last = cdiv(axis.pad + 1 - axis.reach, axis.stride), (size - 1 + axis.pad) // axis.stride
    blocked = Axis(last - first + 1, size // axis.stride, 1, -first)
    return blocked, Placement(-axis.stride, 1, axis.pad - first * axis.stride, axis.dilation, axis.taps)


def folded_channels(image: View, axis: Axis) -> int | None:
    """For a thin image whose last axis should fold into its channels: those of one position, padded. Else None."""
    _, groups, channels = image.shape[:3]
    if groups > 1 or axis.taps == 1 or axis.dilation > 1 or channels * image.dtype.itemsize > _THIN_BYTES:
        return None
    return round_up(channels, vector_length(image) // math.gcd(axis.stride, vector_length(image)))


def fold_taps(form: Correlation, stage: Staging) -> Correlation:
    """With few channels, the taps of a row become channels too, and are fetched together."""
    if max(form.phases) > 1 or (channels := folded_channels(form.source, form.axes[2])) is None:
        return form
    form = form.forwards()
    source = stage.folded(form.source, form.axes[2], form.positions[3], channels)
    weights = stage.folded(form.weights, replace(form.axes[2], pad=0), 1, channels)
    return replace(form, source=source, weights=weights, axes=(*form.axes[:2], Axis()))


def shift_the_thinner(form: FilterGradient) -> FilterGradient:
    """The image is read once per tap. With a stride of 1 the feature map can take its place, if that is thinner."""
    filters, _, channels = form.result.shape[:3]
    if filters >= min(channels, WIDTH) or any(axis.stride > 1 for axis in form.axes):
        return form
    axes = tuple(replace(axis, pad=axis.reach - 1 - axis.pad) for axis in form.axes)
    result = form.result.permute(2, 1, 0, 3, 4, 5).flip(3).flip(4).flip(5)
    return replace(form, image=form.feature, feature=form.image, result=result, axes=axes)
