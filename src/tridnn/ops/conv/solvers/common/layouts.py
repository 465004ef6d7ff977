"""Plans the layout transforms that bring operands into the layout that a kernel needs, through scratch.

TMA needs channels innermost, and the address and every other stride a multiple of 16 bytes. Whether an operand is
transformed never changes the order of a sum, so a view or a misaligned pointer gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Launch, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import INT32_INDEX_LIMIT, vector_length
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, Axis
from tridnn.ops.conv.solvers.common.transform_kernel import Bands, Transform, merge_into_last_axis, transform_launches

ROW_BYTES = 128  # the widest row of a TMA box: one 128-byte swizzle atom
_STRIP_WASTE = 1.2
_MAX_STRIDE_BYTES = 2**40


def is_tma_ready(view: View) -> bool:
    """Whether TMA can describe this view. The groups are left to the caller, since they merge with N or with C."""
    outer = [view.strides[dim] for dim in (0, *SPACE) if view.shape[dim] > 1]
    steps_evenly = all(0 < s * view.dtype.itemsize < _MAX_STRIDE_BYTES and s % vector_length(view) == 0 for s in outer)
    return view.aligned and steps_evenly and (view.strides[2] == 1 or view.shape[2] == 1)


def is_tma_ready_image(view: View) -> bool:
    """Whether TMA can describe this image: its groups must also be adjacent, and each start on 16 bytes."""
    _, groups, channels = view.shape[:3]
    return is_tma_ready(view) and (groups == 1 or (view.strides[1] == channels and channels % vector_length(view) == 0))


def is_tma_ready_filter(view: View) -> bool:
    filters, groups = view.shape[:2]
    return is_tma_ready(view) and (groups == 1 or (filters > 1 and view.strides[1] == filters * view.strides[0]))


def mergeable_dims(axes: tuple[Axis, ...], source: View, result: View) -> tuple[int, ...]:
    """The dimensions that can merge into the last one, because the filter moves along none of them."""
    still = [axis == Axis() and source.shape[dim] == result.shape[dim] for axis, dim in zip(axes, SPACE, strict=True)]
    dims, size = [], result.shape[5]
    for dim, is_still in ((4, still[1]), (3, still[0]), (0, True)):
        size *= result.shape[dim]
        if not (still[2] and is_still and size <= INT32_INDEX_LIMIT):
            break
        dims.append(dim)
    return tuple(dims)


def channels_last(buffer: str, shape: Sequence[int], dtype: torch.dtype) -> View:
    samples, groups, channels, *space = shape
    return View.scratch(buffer, (samples, *space, groups, channels), dtype).permute(0, 4, 5, 1, 2, 3)


def dense_filter(buffer: str, shape: Sequence[int], dtype: torch.dtype) -> View:
    filters, groups, channels, *space = shape
    return View.scratch(buffer, (groups, filters, *space, channels), dtype).permute(1, 0, 5, 2, 3, 4)


def row_length(dtype: torch.dtype) -> int:
    """The elements in the widest row of a TMA box."""
    return ROW_BYTES // dtype.itemsize


def strip_width(channels: int, dtype: torch.dtype) -> int:
    """The channels in one TMA box: the widest row, unless padding the channels to that would waste too much."""
    widest = row_length(dtype)
    if round_up(channels, widest) <= _STRIP_WASTE * round_up(channels, widest // 2):
        return widest
    return power_of_two(channels, widest // 4, widest // 2)


@dataclass
class Transforms:
    """Collects the layout transforms and the scratch of one schedule. Each method returns the view to use.

    TMA takes several times as long over a row that ends past its tensor, so a copy can be padded to whole strips.
    """

    target: Target
    filter_launches: list[Launch] = field(default_factory=list)  # filter rewrites, which run before the copies
    pending: list[Transform] = field(default_factory=list)
    scratch: list[View] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return self.filter_launches + transform_launches(self.pending, self.target)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        self.scratch.append(View.scratch(f"transformed{len(self.scratch)}", shape, dtype))
        return self.scratch[-1]

    def channels_last(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        self.scratch.append(channels_last(f"transformed{len(self.scratch)}", shape, dtype))
        return self.scratch[-1]

    def new_filter(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        self.scratch.append(dense_filter(f"transformed{len(self.scratch)}", shape, dtype))
        return self.scratch[-1]

    def image(self, view: View, multiple: int = 1) -> View:
        """Makes an image that TMA can load. It may come back with more channels, which hold zeros."""
        return view if is_tma_ready_image(view) else self.dense_image(view, multiple)

    def dense_image(self, view: View, multiple: int = 1) -> View:
        """Copies an image to NHWC, with its channels padded to 16 bytes, or to `multiple` where that wastes little."""
        samples, groups, channels, *space = view.shape
        aligned = round_up(channels, vector_length(view))
        padded = round_up(aligned, multiple) if multiple < 2 * aligned else aligned
        scratch = self.channels_last((samples, groups, padded, *space), view.dtype)
        self.pending.append(Transform(view, scratch, is_image=True))
        return scratch

    def merged(self, views: Sequence[View], dims: Sequence[int]) -> list[View]:
        """Merges `dims` into the last axis, through a copy if need be, so that shapes alone decide the GEMM."""

        def merge(view: View) -> View:
            (merged,) = merge_into_last_axis([view], dims)
            if any(merged.shape[dim] > 1 for dim in dims):
                return merge(self.copied(view, self.channels_last(view.shape, view.dtype)))
            return merged

        return [merge(view) for view in views]

    def filter(self, view: View, multiple: int = 1) -> View:
        """Makes a filter that TMA can load, which is [G, K, T, R, S, C] if it has to be copied."""
        filters, groups, channels, *space = view.shape
        if is_tma_ready_filter(view) and not (self.pending and channels % multiple):  # one more copy is nearly free
            return view
        padded = round_up(channels, max(multiple, vector_length(view)))
        return self.copied(view, self.new_filter((filters, groups, padded, *space), view.dtype))

    def folded(self, view: View, axis: Axis, positions: int, channels: int) -> View:
        """Views each of `positions` as having all the taps of `axis` as its channels, so that neighbours overlap.

        The padding of that axis has to exist in memory. A filter folds likewise, to one position.
        """

        def fold(row: View, length: int) -> View:
            shape = (row.shape[0], 1, length, *row.shape[3:5], positions)
            return replace(row, shape=shape, strides=(*row.strides[:5], axis.stride * channels))

        length, last_start = axis.taps * channels, (positions - 1) * axis.stride
        is_whole = axis.pad == 0 and last_start + axis.taps <= view.shape[5]
        is_dense = view.shape[2] == view.strides[5] == channels and view.strides[2] == 1
        if is_whole and is_dense and is_tma_ready(fold(view, length)):
            return fold(view, length)
        # Where only strides or alignment force this copy, it must not over-read: that would decide what is repaired.
        if not (is_whole and view.shape[2] == channels and view.strides[2] < view.strides[5]):
            length = round_up(length, strip_width(length, view.dtype))
        vector = vector_length(view) // math.gcd(channels, vector_length(view))
        width = round_up(last_start + cdiv(length, channels), vector)
        scratch = self.channels_last((view.shape[0], 1, channels, *view.shape[3:5], width), view.dtype)
        return fold(self.copied(view, scratch, Bands(start=-axis.pad)), length)

    def contiguous_along(self, view: View, channels_last: bool) -> View:
        """Makes the channels contiguous, or else the last axis, so that loads coalesce."""
        dim = (1 if view.shape[2] == 1 else 2) if channels_last else 5
        if view.strides[dim] == 1 or view.shape[dim] == 1:
            return view
        return self.copied(view, (self.channels_last if channels_last else self.allocate)(view.shape, view.dtype))

    def copied(self, view: View, scratch: View, bands: Bands | None = None, channel_tile: int | None = None) -> View:
        self.pending.append(Transform(view, scratch, bands, channel_tile))
        return scratch
