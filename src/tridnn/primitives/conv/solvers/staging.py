"""Brings operands into the form that TMA can fetch, through scratch where they are not in it already.

TMA wants channels innermost, and every other stride and the address a multiple of 16 bytes. Whether an operand is
copied never changes the order of a sum, so a view or a misaligned pointer gives the same bits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from tridnn.core.integers import round_up
from tridnn.core.schedule import Launch, TensorMap, View
from tridnn.core.target import Target
from tridnn.primitives.conv.solvers.copies import copy
from tridnn.primitives.conv.solvers.forms import SPACE, Axis
from tridnn.primitives.conv.solvers.parts import channels_last_scratch
from tridnn.tiles.indexing import NARROW_LIMIT, vector_length

_MAX_STRIDE_BYTES = 2**40
_THIN_BYTES = 32  # of channels: so few waste most of a fetch, unless the taps of a row are fetched together


def is_fetchable(view: View) -> bool:
    """For [N, G, C, D, H, W]. The groups are left to the caller, since they merge with N or with C."""
    outer = [view.strides[dim] for dim in (0, *SPACE) if view.shape[dim] > 1]
    steps_evenly = all(0 < s * view.dtype.itemsize < _MAX_STRIDE_BYTES and s % vector_length(view) == 0 for s in outer)
    return view.aligned and steps_evenly and (view.strides[2] == 1 or view.shape[2] == 1)


def is_fetchable_image(view: View, multiple: int) -> bool:
    """Groups must lie side by side, each a `multiple` of channels, so that no fetch straddles two."""
    _, groups, channels = view.shape[:3]
    return is_fetchable(view) and (groups == 1 or (view.strides[1] == channels and channels % multiple == 0))


def is_fetchable_filter(view: View) -> bool:
    filters, groups = view.shape[:2]
    return is_fetchable(view) and (groups == 1 or (filters > 1 and view.strides[1] == filters * view.strides[0]))


def image_map(view: View, box: tuple[int, ...], steps: tuple[int, ...], tf32: bool = False) -> TensorMap:
    """[N, D, H, W, all channels]."""
    samples, groups, channels, *space = view.shape
    return _tensor_map(view, (samples, *space, groups * channels), box, (*steps, 1), tf32)


def filter_map(view: View, rows: int, columns: int, tf32: bool = False) -> TensorMap:
    """[all filters, T, R, S, C], in boxes of one tap."""
    filters, groups, channels, *space = view.shape
    return _tensor_map(view, (groups * filters, *space, channels), (rows, 1, 1, 1, columns), (1,) * 5, tf32)


def _tensor_map(
    view: View, shape: tuple[int, ...], box: tuple[int, ...], steps: tuple[int, ...], tf32: bool
) -> TensorMap:
    outer = (view.strides[dim] for dim in (0, *SPACE))
    strides = (stride if size > 1 else vector_length(view) for size, stride in zip(shape, outer, strict=False))
    return TensorMap(replace(view, shape=shape, strides=(*strides, 1)), box, steps, tf32)


def folded_channels(image: View, axis: Axis) -> int | None:
    """For a thin image whose last axis should fold into its channels: those of one position, padded. Else None."""
    _, groups, channels = image.shape[:3]
    if groups > 1 or axis.taps == 1 or axis.dilation > 1 or channels * image.dtype.itemsize > _THIN_BYTES:
        return None
    return round_up(channels, vector_length(image) // math.gcd(axis.stride, vector_length(image)))


def pointwise_dims(axes: tuple[Axis, ...], source: View, result: View) -> tuple[int, ...]:
    """The dimensions that can merge into the last one, because the filter moves along none of them."""
    still = [axis == Axis() and source.shape[dim] == result.shape[dim] for axis, dim in zip(axes, SPACE, strict=True)]
    dims, size = [], result.shape[5]
    for dim, is_still in ((4, still[1]), (3, still[0]), (0, True)):
        size *= result.shape[dim]
        if not (still[2] and is_still and size <= NARROW_LIMIT):
            break
        dims.append(dim)
    return tuple(dims)


@dataclass
class Staging:
    """Collects the copies and the scratch that one schedule needs."""

    target: Target
    launches: list[Launch] = field(default_factory=list)
    scratch: list[View] = field(default_factory=list)

    def image(self, view: View, multiple: int, force: bool = False) -> View:
        """It may come back with more channels, which hold zeros."""
        if is_fetchable_image(view, multiple) and not force:
            return view
        samples, groups, channels, *space = view.shape
        padded = round_up(channels, multiple if groups > 1 else vector_length(view))
        return self._copied(view, channels_last_scratch(self._name(), (samples, groups, padded, *space), view.dtype))

    def filter(self, view: View) -> View:
        if is_fetchable_filter(view):
            return view
        filters, groups, channels, *space = view.shape
        padded = round_up(channels, vector_length(view))
        scratch = View.scratch(self._name(), (groups, filters, *space, padded), view.dtype)
        return self._copied(view, scratch.permute(1, 0, 5, 2, 3, 4))

    def folded(self, view: View, axis: Axis, positions: int, channels: int) -> View:
        """An image in which each of `positions` has all the taps of `axis` as its channels. Neighbours overlap.

        The padding of that axis has to exist in memory. A filter folds likewise, to one position.
        """

        def fold(row: View) -> View:
            shape = (row.shape[0], 1, axis.taps * channels, *row.shape[3:5], positions)
            return replace(row, shape=shape, strides=(*row.strides[:5], axis.stride * channels))

        width = (positions - 1) * axis.stride + axis.taps
        in_place = axis.pad == 0 and width <= view.shape[5] and view.shape[2] == view.strides[5] == channels
        if in_place and view.strides[2] == 1 and is_fetchable(fold(view)):
            return fold(view)
        width = round_up(width, vector_length(view) // math.gcd(channels, vector_length(view)))
        scratch = channels_last_scratch(self._name(), (view.shape[0], 1, channels, *view.shape[3:5], width), view.dtype)
        return fold(self._copied(view, scratch, axis.pad))

    def dense(self, view: View, channels_last: bool) -> View:
        """Aligned and with no gaps, in the given format."""
        make = channels_last_scratch if channels_last else View.scratch
        wanted = make(self._name(), view.shape, view.dtype)
        strides = zip(view.shape, view.strides, wanted.strides, strict=True)
        is_so = view.aligned and all(size == 1 or have == want for size, have, want in strides)
        return view if is_so else self._copied(view, wanted)

    def _name(self) -> str:
        return f"staged{len(self.scratch)}"

    def _copied(self, view: View, scratch: View, shift: int = 0) -> View:
        self.launches += copy(view, scratch, self.target, shift)
        self.scratch.append(scratch)
        return scratch
