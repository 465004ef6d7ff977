"""The tiles of the portable kernels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from tridnn.core.target import Target


@dataclass(frozen=True)
class IgemmTile:
    """The tile sizes and launch parameters of a portable kernel."""

    block_m: int
    block_n: int
    block_k: int
    warps: int = 4
    stages: int = 3


@dataclass(frozen=True)
class SplitKConfig:
    tile: IgemmTile
    splits: int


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
