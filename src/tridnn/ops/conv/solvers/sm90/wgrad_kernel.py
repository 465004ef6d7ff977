"""The SM90 wgrad kernel. Each mainloop step loads a box of dy, and that box of x shifted by each strip's tap."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tridnn.kernels.division import coordinates
from tridnn.kernels.hopper.epilogue import EpilogueSmem, row_indices, store_box, write_chunk
from tridnn.kernels.hopper.gemm import persistent_gemm
from tridnn.kernels.hopper.pipeline import Pipeline, acquire_stage, load_a, load_b
from tridnn.kernels.hopper.stream_k import Tiles
from tridnn.kernels.hopper.tile import GemmShape
from tridnn.kernels.indexing import address, successor, unravel
from tridnn.ops.conv.solvers.common import im2col
from tridnn.ops.conv.solvers.common.nan_flags import flag_nans, lower_nan_flag


class TmaWgradJob(NamedTuple):
    x_map: Any
    dy_map: Any
    result_map: Any  # None where the result is stored through pointers
    result: Any  # [splits, groups, filters, columns]
    nan_flags: Any  # one for each program, or None: see igemm/repair.py
    axes: Any
    tiles: Any  # of a split: groups, then tiles of filters and of columns, in either order
    filters_are_inner: Any
    boxes: Any  # along four dimensions
    box_bits: Any
    split_size: Any  # the boxes in one split
    x_channels: Any
    dy_channels: Any
    filters: Any
    last_filter: Any
    columns: Any
    strips: Any  # of a plane of taps: its rows, its columns, and the strips of each
    STRIP_WIDTH: Any  # channels


@gluon.jit
def _place(job: TmaWgradJob, tile: gl.tensor) -> Any:
    """A tile's split, its group, and its place among the tiles of filters and among those of columns."""
    split, g, outer, inner = coordinates(tile, job.tiles)
    swaps = job.filters_are_inner != 0
    return split, g, gl.where(swaps, inner, outer), gl.where(swaps, outer, inner)


@gluon.jit
def _k_steps(job: TmaWgradJob, tile: gl.tensor, shape: GemmShape) -> Any:
    remaining = (
        job.boxes[0] * job.boxes[1] * job.boxes[2] * job.boxes[3] - coordinates(tile, job.tiles)[0] * job.split_size
    )
    return gl.maximum(gl.minimum(job.split_size, remaining), 0)


@gluon.jit
def _load(
    job: TmaWgradJob,
    tile: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
    shape: GemmShape,
    pipeline: Pipeline,
    step: gl.tensor,
) -> None:
    split, g, filter_tile, column_tile = _place(job, tile)
    STRIP_WIDTH: gl.constexpr = job.STRIP_WIDTH
    STRIPS: gl.constexpr = shape.BLOCK_N // STRIP_WIDTH
    strips = ()  # type: Any
    for strip in gl.static_range(STRIPS):
        # Past the last column the last strip is loaded again, which is quicker than TMA's zero fill.
        place = gl.minimum(column_tile * STRIPS + strip, (job.columns - 1) // STRIP_WIDTH)
        t, r, s, block = coordinates(place, job.strips)
        strips = strips + (((t, r, s), g * job.x_channels + block * STRIP_WIDTH),)
    windows = im2col.windows(job.axes, (0, 0, 0))
    k = g * job.dy_channels + gl.minimum(filter_tile * shape.BLOCK_M, job.last_filter)
    box = unravel(split * job.split_size + first, job.boxes)
    for _ in range(first, stop):
        n = box[0] << job.box_bits[0]
        corner = (box[1] << job.box_bits[1], box[2] << job.box_bits[2], box[3] << job.box_bits[3])
        box = successor(box, job.boxes)
        stage = acquire_stage(
            pipeline, step, shape, job.dy_map.block_type.nbytes + STRIPS * job.x_map.block_type.nbytes
        )
        load_a(job.dy_map, (n,) + corner + (k,), pipeline, stage)
        for strip in gl.static_range(STRIPS):
            at = im2col.padded_positions(job.axes, windows, corner, strips[strip][0])
            load_b(job.x_map, (n,) + at + (strips[strip][1],), pipeline, step, shape, strip)
        step += 1


@gluon.jit
def _epilogue(job: TmaWgradJob, tile: gl.tensor, shape: GemmShape, chunks: gl.tuple, smem: EpilogueSmem) -> None:
    split, g, filter_tile, column_tile = _place(job, tile)
    first_k = gl.minimum(filter_tile * shape.BLOCK_M, job.last_filter)
    k = first_k + row_indices(chunks[0])[1]
    for index in gl.static_range(len(chunks)):
        chunk, values = gl.to_tensor(index), chunks[index].to(job.result.base.dtype.element_ty)
        first = column_tile * shape.BLOCK_N + chunk * shape.CHUNK
        flag_nans(job.nan_flags, gl.program_id(0), chunks[index], k < job.filters)
        if job.result_map is None:
            column = first + gl.arange(0, shape.CHUNK, gl.SliceLayout(0, values.type.layout))[None, :]
            gl.store(address(job.result, (split, g, k, column)), values, (k < job.filters) & (column < job.columns))
        else:
            write_chunk(smem, shape, chunk, values)
            store_box(job.result_map, (split, g, first_k, first), smem, shape, chunk)


@gluon.jit
def tma_wgrad(job: TmaWgradJob, tiles: Tiles, shape: GemmShape) -> None:
    """A tile is BLOCK_M filters of one group by BLOCK_N columns, in strips of channels that each have their own tap."""
    lower_nan_flag(job.nan_flags)
    persistent_gemm(
        job,
        tiles,
        shape,
        job.dy_map,
        job.x_map,
        job.result_map,
        _k_steps,
        _load,
        _epilogue,
    )
