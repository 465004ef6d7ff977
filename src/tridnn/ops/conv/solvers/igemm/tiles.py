"""The tiles of the portable kernels, and how their operands are vectorised."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from tridnn.core.schedule import Constant, Integer, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import Strided, strided, vector_length
from tridnn.ops.conv.solvers.common.gemm_view import Axis
from tridnn.ops.conv.solvers.common.transform_kernel import merge_into_last_axis


@dataclass(frozen=True)
class IgemmTile:
    """The tile sizes and launch parameters of a portable kernel."""

    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 3


def largest_tile(dtype: torch.dtype, tf32: bool) -> IgemmTile:
    """The largest tile that fits the registers, and at two stages the 64 KiB of shared memory of every target."""
    if dtype.itemsize <= 2:
        return IgemmTile(128, 128, 128 // dtype.itemsize, warps=8)
    return IgemmTile(128, 64, 32) if tf32 else IgemmTile(64, 64, 16)


def least_block_k(dtype: torch.dtype) -> int:
    """The depth of the smallest MMA."""
    return 32 if dtype.itemsize == 1 else 16


def transposing_tiles(tile: IgemmTile) -> list[IgemmTile]:
    """Tiles for TF32 operands that WGMMA cannot transpose. With two warps Triton uses mma.sync, which can."""
    return [replace(tile, warps=2, block_k=16, stages=4), replace(tile, warps=2)]


def tile_order(target: Target, dtype: torch.dtype, tile: IgemmTile) -> Hashable:
    """What the tile adds to the summation order. Only Hopper's 16-bit MMAs are measured not to depend on it."""
    return None if target.is_hopper and dtype.itemsize == 2 else (tile.block_m, tile.block_n, tile.block_k, tile.warps)


def as_rows(axes: tuple[Axis, ...], images: list[View]) -> tuple[int, list[View]]:
    """Flattens the pixels of channels-first images under a 1x1 filter. Returns their vector width, and the images."""
    if any(axis != Axis() for axis in axes) or len({image.shape[3:] for image in images}) > 1:
        return 1, images
    rows = merge_into_last_axis(images, dims=(4, 3))
    vector = math.gcd(rows[0].shape[5], vector_length(rows[0]))
    return (vector, rows) if vector >= 4 and rows[0].strides[5] == 1 else (1, images)


def channel_count(count: int, weights: View, is_run_time: bool) -> Integer | Constant:
    """Makes a count of channels a kernel argument. A network's 1x1 layers have many, which then share a binary."""
    return Integer(count, math.gcd(count, vector_length(weights))) if is_run_time else Constant(count)


def strided_image(image: View, int64_index: bool, row_vector: int) -> Strided:
    """Makes an image a kernel argument, vectorised along the rows of `as_rows` or else along the channels."""
    return strided(image, int64_index, None if row_vector == 1 and 1 in image.strides[1:3] else row_vector)
