"""Cuts a batch of images into tiles of channels by positions. A position is a sample and one of its pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, View
from tridnn.core.target import Target
from tridnn.core.tensors import TensorSpec
from tridnn.kernels.division import coordinates, divisor
from tridnn.kernels.indexing import Strided, hinted, strided
from tridnn.kernels.merging import widest_vector
from tridnn.kernels.pdl import supports_pdl

# Where it sees no contiguous axis, Triton lays a warp along this one. Channels-first tensors need the positions there.
WARP_AXIS = int(not triton.__version__.startswith("3.6."))
THREADS = 128  # of a program


@dataclass(frozen=True)
class ImageTile:
    block_c: int  # channels
    block_p: int  # positions


class ImageGrid(NamedTuple):
    """How programs map to tiles."""

    samples: Any
    channels: Any  # None if no tile overhangs them
    channel_tiles: Any  # a Divisor
    image: Any  # its sizes, as Divisors
    BLOCK_C: Any
    BLOCK_P: Any
    POSITION_AXIS: Any  # of the tile
    PDL: Any


def image_tiles(channels: int, channels_last: bool, areas: Sequence[int]) -> list[ImageTile]:
    """A tile for each of `areas`. Channels-first, a thread has one position, whose indexing serves all its channels."""
    widest = min(max(channels & -channels, 16), 64) if channels > 64 else 64  # Prefer a divisor of `channels`.
    widths = [power_of_two(channels, 1, widest if channels_last else min(area // THREADS, 16)) for area in areas]
    return [ImageTile(width, area // width) for width, area in zip(widths, areas, strict=True)]


def is_channels_last(spec: TensorSpec) -> bool:
    """Whether a warp should run along the channels."""
    return spec.channels_last and spec.shape[1] > 1


def image_launches(
    kernel: triton.JITFunction,
    src: View,
    dst: View,
    tile: ImageTile,
    target: Target,
    int64_index: bool,
    arguments: Mapping[str, object],
) -> list[Launch]:
    """Launches `kernel` on tiles that cover `dst`. It takes `src`, `dst`, `grid`, `first_program` and `arguments`."""
    samples, channels, *image = dst.shape
    vector = widest_vector(channels) if is_channels_last(src) or is_channels_last(dst) else 1
    channel_tiles, pdl = cdiv(channels, tile.block_c), supports_pdl(target)
    grid = ImageGrid(
        samples=Integer(samples, int64_index=int64_index),
        channels=hinted(channels, vector, int64_index) if channels % tile.block_c else None,
        channel_tiles=divisor(channel_tiles, int64_index),
        image=tuple(divisor(size, int64_index) for size in image),
        BLOCK_C=Constant(tile.block_c),
        BLOCK_P=Constant(tile.block_p),
        POSITION_AXIS=Constant(WARP_AXIS),
        PDL=Constant(pdl),
    )
    tensors = {"src": strided(src, int64_index, vector), "dst": strided(dst, int64_index, vector)}
    if vector == 1 and is_channels_last(src) and tile.block_p >= THREADS:
        # Unaware that channels are adjacent, Triton gives a thread one position, and so indexes it only once.
        base, (sample_stride, _, *pixel_strides) = tensors["src"]
        tensors["src"] = Strided(base, (sample_stride, Integer(src.strides[1], 1, int64_index), *pixel_strides))
    programs = cdiv(samples * math.prod(image), tile.block_p) * channel_tiles
    return chunked(Launch(kernel, (programs,), {**tensors, "grid": grid, **arguments}, pdl=pdl), target, int64_index)


@triton.jit
def tile_index(first_program: tl.tensor, grid: ImageGrid) -> Any:
    """This program's (sample, channel), its pixels, and the mask. Even a masked pixel lies inside the image."""
    position_tile, channel_tile = coordinates(first_program + tl.program_id(0), (grid.channel_tiles,))
    channel = channel_tile * grid.BLOCK_C + tl.expand_dims(tl.arange(0, grid.BLOCK_C), grid.POSITION_AXIS)
    within = tl.expand_dims(tl.arange(0, grid.BLOCK_P), 1 - grid.POSITION_AXIS)
    position = coordinates(position_tile * grid.BLOCK_P + within, grid.image)
    mask = position[0] < grid.samples
    if grid.channels is not None:
        mask = mask & (channel < grid.channels)
    return (position[0], channel), position[1:], mask


@triton.jit
def images(tensor: Strided, nc: tl.tuple) -> Any:
    """Views of the tile's images."""
    return Strided(tensor.base + (nc[0] * tensor.strides[0] + nc[1] * tensor.strides[1]), tensor.strides[2:])


@triton.jit
def store_pixels(tensor: Strided, nc: tl.tuple, pixel: tl.tuple, value: tl.tensor, mask: tl.tensor) -> None:
    """The channel is added last, so the rest of an address is computed once for a position."""
    offset = nc[0] * tensor.strides[0]
    for axis in tl.static_range(len(pixel)):
        offset += pixel[axis] * tensor.strides[axis + 2]
    tl.store(tensor.base + offset + nc[1] * tensor.strides[1], value.to(tensor.base.dtype.element_ty), mask)
