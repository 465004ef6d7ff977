"""How the portable kernels number their pixels, and how they vectorise their operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.schedule import Constant, Integer, View
from tridnn.kernels.division import coordinates, divisor
from tridnn.kernels.indexing import Strided, strided, unravel, vector_length
from tridnn.ops.conv.solvers.common.gemm_view import Axis
from tridnn.ops.conv.solvers.common.layouts import mergeable_dims
from tridnn.ops.conv.solvers.common.transform_kernel import merge_into_last_axis


class Pixels(NamedTuple):
    counts: Any  # samples, and positions along three axes
    divisors: Any  # of the layer's own axes. None where rows are vectors, which only `%` shows to the compiler

    @staticmethod
    def of(positions: Sequence[int], rank: int, int64_index: bool, vector: int) -> Pixels:
        """Axes that a convolution of this rank lacks cost no division."""
        samples, *space = map(Integer, positions, (1, 1, 1, vector), (int64_index,) * 4)
        divisors = tuple(divisor(max(count, 1), int64_index) for count in positions[4 - rank :])
        return Pixels((samples, *[Constant(1)] * (3 - rank), *space[3 - rank :]), divisors if vector == 1 else None)


@triton.jit
def pixel_count(pixels: Pixels) -> Any:
    return pixels.counts[0] * pixels.counts[1] * pixels.counts[2] * pixels.counts[3]


@triton.jit
def pixel_index(pixels: Pixels, pixel: tl.tensor) -> Any:
    """A pixel's sample and position. These kernels are bound by their instructions, and plain divisions take many."""
    if pixels.divisors is None:
        index = unravel(pixel, pixels.counts)
    else:
        index = coordinates(pixel, pixels.divisors)
        for _ in tl.static_range(3 - len(pixels.divisors)):
            index = index[:1] + (0,) + index[1:]
    return index


def flattened(axes: tuple[Axis, ...], images: list[View], rank: int) -> tuple[list[View], int, int]:
    """Under a 1x1 filter, channels-first images become rows, and channels-last ones a sample for each pixel.

    Returns the images, the axes that they have left, and how many pixels of a row make a vector.
    """
    if any(axis != Axis() for axis in axes) or len({image.shape[3:] for image in images}) > 1:
        return images, rank, 1
    rows = merge_into_last_axis(images, dims=(4, 3))
    vector = math.gcd(rows[0].shape[5], vector_length(rows[0]))
    if vector >= 4 and rows[0].strides[5] == 1:
        return rows, rank, vector
    samples = as_samples(images) if 0 in mergeable_dims(axes, images[0], images[1]) else None
    return (samples, 0, 1) if samples else (images, rank, 1)


def as_samples(images: list[View]) -> list[View] | None:
    """Views each pixel of channels-last images as a sample, if one stride steps through them all."""
    merged = merge_into_last_axis(images, dims=(4, 3, 0))
    is_flat = images[0].strides[2] == 1 and merged[0].shape[0] == merged[0].shape[3] == merged[0].shape[4] == 1
    return [view.permute(5, 1, 2, 3, 4, 0) for view in merged] if is_flat else None


def channel_count(count: int, weights: View, is_run_time: bool) -> Integer | Constant:
    """Makes a count of channels a kernel argument. A network's 1x1 layers have many, which then share a binary."""
    return Integer(count, math.gcd(count, vector_length(weights))) if is_run_time else Constant(count)


def strided_image(image: View, int64_index: bool, row_vector: int) -> Strided:
    """Makes an image a kernel argument, vectorised along its rows or else along the channels."""
    if row_vector > 1 or 1 not in image.strides[1:3]:
        return strided(image, int64_index, row_vector)
    return strided_channels(image, int64_index)


def strided_channels(view: View, int64_index: bool) -> Strided:
    """Makes a view a kernel argument, with vectors as wide as its contiguous channels allow."""
    channels = (view.shape[dim] for dim in (2, 0) if view.strides[dim] == 1 < view.shape[dim])
    vector = math.gcd(next(channels, 0), vector_length(view))
    return strided(view, int64_index, vector if vector > 1 else None)
