"""The layout transform kernel: copies such as NCHW to NHWC at memory speed, with zero padding if need be."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import address, hinted, needs_int64_index, strided, unravel, vector_length
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.ops.conv.solvers.common.gemm_view import SPACE

_TILE_ELEMENTS = 4096
_SHORT_ROW = 32  # positions
_TILE_CHANNELS = 64  # at most


@dataclass(frozen=True)
class Bands:
    """Shifts the copy along `dim`, and optionally cuts that axis into overlapping bands. Past its ends it reads zeros.

    Each channel of the source becomes `count` channels, which start `advance` apart, the first of them at `start`.
    """

    dim: int = 5
    start: int = 0
    count: int = 1
    advance: int = 0


@dataclass(frozen=True)
class Transform:
    """One copy. `result` may have more channels, and another length along `bands.dim`."""

    source: View
    result: View
    bands: Bands | None = None
    channel_tile: int | None = None  # fixes BLOCK_C, so that one binary serves any number of channels
    is_image: bool = False  # its rows are never taken for a filter's, so that one binary serves any length


class _DeviceTransform(NamedTuple):
    source: Any
    result: Any
    pixels: Any  # of the result: samples, and three axes
    channels: Any
    source_length: Any
    source_channels: Any
    start: Any
    bands: Any
    advance: Any
    tiles: Any
    BANDED: Any
    EVICT_FIRST: Any  # the source is read once, so it need not push the result out of L2
    AXIS: Any  # of the bands, among the pixels'
    BLOCK_PIXELS: Any
    BLOCK_C: Any


@triton.jit
def _transform_tile(job: _DeviceTransform, tile: tl.tensor, PDL: tl.constexpr) -> None:
    pixel_tile, g, channel_tile = unravel(tile, job.tiles)
    pixel = unravel(pixel_tile * job.BLOCK_PIXELS + tl.arange(0, job.BLOCK_PIXELS)[:, None], job.pixels)
    c = channel_tile * job.BLOCK_C + tl.arange(0, job.BLOCK_C)[None, :]
    is_result = (pixel[0] < job.pixels[0]) & (c < job.channels)
    source_c, position = c, pixel[job.AXIS] + job.start
    if job.BANDED:
        source_c, position = c // job.bands, position + c % job.bands * job.advance
    is_source = is_result & (position >= 0) & (position < job.source_length) & (source_c < job.source_channels)
    n, d, h, w = pixel[: job.AXIS] + (position,) + pixel[job.AXIS + 1 :]
    EVICTION: tl.constexpr = "evict_first" if job.EVICT_FIRST else ""
    pdl_wait(PDL)
    values = tl.load(address(job.source, (n, g, source_c, d, h, w)), is_source, 0.0, eviction_policy=EVICTION)
    tl.store(address(job.result, (pixel[0], g, c) + pixel[1:]), values.to(job.result.base.dtype.element_ty), is_result)


@triton.jit
def layout_transform(jobs: tl.tuple, first_program: tl.tensor, PDL: tl.constexpr) -> None:
    """One program owns a tile of one job. Tiles run last to first, so that the result's start is what stays in L2."""
    program = first_program + tl.program_id(0)
    for index in tl.static_range(len(jobs)):
        count = jobs[index].tiles[0].to(program.dtype) * jobs[index].tiles[1] * jobs[index].tiles[2]
        if (program >= 0) & (program < count):
            _transform_tile(jobs[index], count - 1 - program, PDL)
        program -= count


def transform_launches(transforms: Sequence[Transform], target: Target) -> list[Launch]:
    """Makes the launches. Transforms that do not read each other's results share one."""
    written = {each.result.buffer for each in transforms}
    if later := [each for each in transforms if each.source.buffer in written]:
        return transform_launches([each for each in transforms if each not in later], target) + transform_launches(
            later, target
        )
    return _launches(tuple(map(_on_device, transforms)), target)


def contents(launch: Launch) -> dict[str, Hashable]:
    """For each buffer that a launch fills by a copy, a key that is equal wherever the same bytes are written."""
    jobs = _jobs(launch)
    unnamed = (job._replace(result=job.result._replace(base=replace(job.result.base, buffer=""))) for job in jobs)
    return dict(zip((job.result.base.buffer for job in jobs), unnamed, strict=True))


def without(launch: Launch, buffers: Container[str], target: Target) -> list[Launch]:
    """What is left of any launch, once its copies into these buffers are taken out."""
    kept = tuple(job for job in _jobs(launch) if job.result.base.buffer not in buffers)
    if len(kept) == len(_jobs(launch)):
        return [launch]
    return [replace(each, pdl=launch.pdl) for each in _launches(kept, target)]


def _jobs(launch: Launch) -> tuple[_DeviceTransform, ...]:
    """The copies that a launch makes in full: none for another kernel, or for one chunk of an oversized grid."""
    jobs = launch.arguments["jobs"] if launch.kernel is layout_transform else ()
    return jobs if launch.grid == (sum(math.prod(job.tiles) for job in jobs),) else ()


def _launches(jobs: tuple[_DeviceTransform, ...], target: Target) -> list[Launch]:
    programs, pdl = sum(math.prod(job.tiles) for job in jobs), supports_pdl(target)
    launch = Launch(layout_transform, (programs,), {"jobs": jobs, "PDL": pdl}, pdl=pdl)
    return chunked(launch, target, int64_index=any(job.pixels[0].int64_index for job in jobs))


def _on_device(transform: Transform) -> _DeviceTransform:
    source, result, bands = transform.source, transform.result, transform.bands or Bands()
    is_sequence, axis = source.shape[3:5] == (1, 1), bands.dim - 2
    is_filter = math.prod(source.shape[3:]) < _SHORT_ROW and not (is_sequence and transform.is_image)
    is_plain = bands.start == 0 and bands.count == 1 and source.shape[3:] == result.shape[3:]
    if source.strides[0] == 1 and source.shape[0] > 1:  # a tile's pixels must run along what is contiguous
        source, result = (view.permute(3, 1, 2, 4, 5, 0) for view in (source, result))
        axis -= 1
    if is_plain:
        (source, result), axis = merge_into_last_axis([source, result], dims=(4, 3)), 3
    if source.shape[1:3] == result.shape[1:3] and bands.count == 1:
        source, result = _merge([source, result], 1, into=2) or (source, result)
    samples, groups, channels, depth, height, width = result.shape
    # Dividing in 64 bits is slow, and a large tensor seldom has that many pixels.
    int64_offsets, int64_index = (
        needs_int64_index([source, result]),
        needs_int64_index([], samples * depth * height * width, channels),
    )
    vector = vector_length(source)
    channel_tile = transform.channel_tile or power_of_two(channels, 2, _TILE_CHANNELS)
    # Only an axis that is contiguous gains from a hint, and each hint may cost another binary.
    reads_rows = source.strides[5] == 1 and (is_plain or axis < 3 or not is_sequence)
    row_vector = math.gcd(width, vector) if reads_rows or result.strides[5] == 1 else 1
    if row_vector < (vector if is_sequence else 4):
        row_vector = 1
    channel_vector = math.gcd(channels, vector)
    # A filter's short rows need an address for each element, whose registers would slow an image in the same launch.
    pixel_tile = min(_TILE_ELEMENTS // channel_tile // (4 if source.strides[5] == 1 and is_filter else 1), 512)
    return _DeviceTransform(
        source=strided(source, int64_offsets, row_vector if source.strides[5] == 1 else channel_vector),
        result=strided(result, int64_offsets, row_vector if result.strides[5] == 1 else channel_vector),
        pixels=(
            *(Integer(size, int64_index=int64_index) for size in (samples, depth, height)),
            hinted(width, row_vector, int64_index),
        ),
        channels=hinted(channels, channel_vector, int64_index),
        source_length=hinted(source.shape[(0, *SPACE)[axis]], row_vector if axis == 3 else 1, int64_index),
        source_channels=hinted(source.shape[2], vector if source.strides[2] == 1 else 1, int64_index),
        start=bands.start or Constant(0),
        bands=bands.count,
        advance=bands.advance,
        tiles=(cdiv(samples * depth * height * width, pixel_tile), groups, cdiv(channels, channel_tile)),
        BANDED=Constant(bands.count > 1),
        EVICT_FIRST=Constant(row_vector == vector and is_plain),
        AXIS=Constant(axis),
        BLOCK_PIXELS=Constant(pixel_tile),
        BLOCK_C=Constant(channel_tile),
    )


def merge_into_last_axis(views: Sequence[View], dims: Sequence[int]) -> list[View]:
    """Folds each of `dims` in turn into the last axis, for as long as every view continues it evenly."""
    for dim in dims:
        if (merged := _merge(views, dim, into=5)) is None:
            break
        views = merged
    return list(views)


def _merge(views: Sequence[View], dim: int, into: int) -> list[View] | None:
    merged = []
    for view in views:
        shape, strides = list(view.shape), list(view.strides)
        if shape[into] == 1:
            strides[into] = strides[dim]
        elif shape[dim] > 1 and strides[dim] != shape[into] * strides[into]:
            return None
        shape[dim], shape[into] = 1, shape[dim] * shape[into]
        merged.append(replace(view, shape=tuple(shape), strides=tuple(strides)))
    return merged
