"""The SM90 fprop and dgrad kernel. TMA loads a box of pixels once per tap, and its zero fill is the padding."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tridnn.kernels.division import coordinates
from tridnn.kernels.epilogue import apply_epilogue, load_residual
from tridnn.kernels.hopper.epilogue import (
    EpilogueSmem,
    load_epilogue_smem,
    narrowed,
    read_chunk,
    read_int8_pairs,
    row_indices,
    store_box,
    wait_epilogue_smem,
    write_chunk,
    write_int8_pairs,
)
from tridnn.kernels.hopper.gemm import persistent_gemm
from tridnn.kernels.hopper.pipeline import Pipeline, acquire_stage, load_a, load_b
from tridnn.kernels.hopper.stream_k import Tiles
from tridnn.kernels.hopper.tile import GemmShape
from tridnn.kernels.indexing import address, cdiv
from tridnn.ops.conv.solvers.common import im2col
from tridnn.ops.conv.solvers.common.nan_flags import flag_nans, lower_nan_flag


class StoreLayout(NamedTuple):
    """How the epilogue stores a tile through pointers."""

    ALONG_PIXELS: Any  # neighbouring threads take neighbouring pixels, and not channels
    VECTOR: Any


class TmaFpropJob(NamedTuple):
    source_map: Any
    weights_map: Any
    result_map: Any  # None where the result is stored through pointers
    residual_map: Any  # None where there is none, or it is loaded through pointers
    result: Any
    nan_flags: Any  # one for each program, or None: see igemm/repair.py
    epilogue: Any
    norm: Any  # for the kernels of ops/conv_norm
    axes: Any
    tiles: Any  # of a split: boxes along four dimensions, phases along three, groups, tiles of filters
    extents: Any  # of a tile's box
    box_bits: Any  # log2 of each, rounded up
    advance: Any  # in the source, from one load of a tile to the next
    samples: Any
    channels: Any
    filters: Any
    last_filter: Any  # no tile starts after it
    split_size: Any  # the channels, or the taps of SPLIT_AXIS, in one split
    store: StoreLayout
    block: im2col.Block
    SPLIT_AXIS: Any  # -1 for the channels
    OUTERMOST: Any  # of a box's four dimensions, in shared memory. If it is not the samples, it has a halo
    PAIRS: Any  # a stage holds a tile's even filters and then its odd ones, so a thread has neighbouring results
    RUN: Any  # the pixels that a thread stores together


@gluon.jit
def locate(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape) -> Any:
    """A tile's split, first sample, spatial corner, stride phases, group and first filter."""
    split, n, d, h, w, phase_d, phase_h, phase_w, g, filter_tile = coordinates(tile, job.tiles)
    corner = (d * job.extents[1], h * job.extents[2], w * job.extents[3])
    return (
        split,
        n * job.extents[0],
        corner,
        (phase_d, phase_h, phase_w),
        g,
        gl.minimum(filter_tile * shape.BLOCK_M, job.last_filter),
    )


@gluon.jit
def _in_box_order(job: TmaFpropJob, index: gl.tuple) -> Any:
    return (index[job.OUTERMOST],) + index[: job.OUTERMOST] + index[job.OUTERMOST + 1 :]


@gluon.jit
def _window(job: TmaFpropJob, split: gl.tensor, corner: gl.tuple, phases: gl.tuple, AXIS: gl.constexpr) -> Any:
    """The taps of this split along one axis, less those for which this box reads only padding.

    Along a halo it has only the tap that reads first in the source, whose load serves the others too.
    """
    window = im2col.window(job.axes[AXIS], phases[AXIS])
    if AXIS == job.SPLIT_AXIS:
        window = im2col.narrowed(
            job.axes[AXIS], window, split * job.split_size, split * job.split_size + job.split_size
        )
    if AXIS == job.OUTERMOST - 1:
        first = window.count - 1 if job.axes[AXIS].JUMP < 0 else 0
        return im2col.Window(first, 1, window.origin + first * job.axes[AXIS].JUMP)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        return im2col.clipped(job.axes[AXIS], window, corner[AXIS], job.extents[AXIS + 1])


@gluon.jit
def _k_range(job: TmaFpropJob, split: gl.tensor, corner: gl.tuple, phases: gl.tuple, shape: GemmShape) -> Any:
    """The tile's range of K: a window of taps per axis, its first channel, and its blocks of channels."""
    first, stop = 0, job.channels
    if job.SPLIT_AXIS < 0:
        first, stop = split * job.split_size, gl.minimum(split * job.split_size + job.split_size, stop)
    d, h, w = (
        _window(job, split, corner, phases, 0),
        _window(job, split, corner, phases, 1),
        _window(job, split, corner, phases, 2),
    )
    return (d, h, w), first, cdiv(gl.maximum(stop - first, 0), shape.BLOCK_K)


@gluon.jit
def k_steps(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape) -> Any:
    split, _n, corner, phases, _g, _k = locate(job, tile, shape)
    windows, _first, blocks = _k_range(job, split, corner, phases, shape)
    return windows[0].count * windows[1].count * windows[2].count * blocks


@gluon.jit
def _load_step(
    job: TmaFpropJob,
    pixel: gl.tuple,
    tap: gl.tuple,
    g: gl.tensor,
    k: gl.tensor,
    c: gl.tensor,
    shape: GemmShape,
    pipeline: Pipeline,
    step: gl.tensor,
) -> None:
    """Loads a block of channels: the source once, with its halo, and the weights for each tap that this serves."""
    BOX_ROWS: gl.constexpr = job.source_map.block_type.shape[-2]
    BOXES: gl.constexpr = (shape.BLOCK_N + (shape.TAPS - 1) * shape.SHIFT) // BOX_ROWS
    A_BOXES: gl.constexpr = 2 if job.PAIRS else 1
    A_BYTES: gl.constexpr = A_BOXES * job.weights_map.block_type.nbytes
    B_BYTES: gl.constexpr = BOXES * job.source_map.block_type.nbytes
    for shift in gl.static_range(shape.TAPS):
        stage = acquire_stage(pipeline, step + shift, shape, A_BYTES + (shift == 0) * B_BYTES)
        if shift > 0:
            moved = tap[job.OUTERMOST - 1] + (1 if job.axes[job.OUTERMOST - 1].JUMP > 0 else -1)
            tap = tap[: job.OUTERMOST - 1] + (moved,) + tap[job.OUTERMOST :]
        if shape.A_TRANSPOSED:
            load_a(job.weights_map, (g * job.channels + c,) + tap + (k,), pipeline, stage)
        else:
            for box in gl.static_range(A_BOXES):
                load_a(job.weights_map, (g * job.filters + k + box,) + tap + (c,), pipeline, stage, box)
        for box in gl.static_range(BOXES if shift == 0 else 0):
            corner = ()  # type: Any
            for dim in gl.static_range(4):
                corner = corner + (pixel[dim] + box * job.advance[dim],)
            load_b(job.source_map, _in_box_order(job, corner + (g * job.channels + c,)), pipeline, step, shape, box)


@gluon.jit
def load_operands(
    job: TmaFpropJob,
    tile: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
    shape: GemmShape,
    pipeline: Pipeline,
    step: gl.tensor,
) -> None:
    split, n, corner, phases, g, k = locate(job, tile, shape)
    windows, first_c, blocks = _k_range(job, split, corner, phases, shape)
    for step_d in range(windows[0].count):
        for step_h in range(windows[1].count):
            for step_w in range(windows[2].count):
                at = im2col.padded_positions(job.axes, windows, corner, (step_d, step_h, step_w))
                tap = im2col.taps(job.axes, windows, (step_d, step_h, step_w))
                # No running sum: Triton 3.6 drops a loop-carried value that only bounds an inner loop.
                done = ((step_d * windows[1].count + step_h) * windows[2].count + step_w) * blocks
                for block in range(gl.maximum(first - done, 0), gl.minimum(stop - done, blocks)):
                    c = first_c + block * shape.BLOCK_K
                    _load_step(job, (n,) + at, tap, g, k, c, shape, pipeline, step)
                    step += shape.TAPS


@gluon.constexpr_function
def _store_layout(rows: int, columns: int, along_pixels: bool, vector: int, warps: int) -> Any:
    if not along_pixels:  # with more lanes along the channels, a thread has more pixels than registers for them
        return gl.BlockedLayout([vector, 1], [8, 4], [1, warps], [0, 1])
    lanes = min(columns // vector, 32)
    warps_along_n = min(columns // (vector * lanes), warps)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // warps_along_n, warps_along_n], [1, 0])


@gluon.jit
def _column_positions(job: TmaFpropJob, corner: gl.tuple, column: gl.tensor) -> Any:
    """Each column's sample within the box, and its position within the phase."""
    within = ()  # type: Any
    for dim in gl.static_range(3, -1, -1):
        if dim != job.OUTERMOST:
            within = (column & ((1 << job.box_bits[dim]) - 1),) + within
            column = column >> job.box_bits[dim]
    n, d, h, w = within[: job.OUTERMOST] + (column,) + within[job.OUTERMOST :]
    return n, (corner[0] + d, corner[1] + h, corner[2] + w)


@gluon.jit
def result_pixels(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, column: gl.tensor) -> Any:
    """The sample and the position in the result of each column of an unblocked tile, and whether it is in bounds."""
    _split, first_n, corner, phases, _g, _k = locate(job, tile, shape)
    n, positions = _column_positions(job, corner, column)
    at, mask = im2col.result_positions(job.axes, phases, positions, first_n + n < job.samples)
    return first_n + n, at, mask


@gluon.jit
def _result_index(job: TmaFpropJob, place: gl.tuple, shape: GemmShape, chunk: gl.tensor, layout: gl.constexpr) -> Any:
    """The index of each element of a chunk in the result, and whether it is in bounds."""
    _split, first_n, corner, phases, g, first_k = place
    RUN: gl.constexpr = job.RUN
    column = chunk * shape.CHUNK + gl.arange(0, shape.CHUNK, gl.SliceLayout(0, layout))[None, :]
    pixel, positions = _column_positions(job, corner, column // RUN * RUN)
    k = first_k + gl.arange(0, shape.BLOCK_M, gl.SliceLayout(1, layout))[:, None]
    mask = (first_n + pixel < job.samples) & (k < job.filters)
    positions, k = im2col.in_block(job.block, positions, k)
    at, mask = im2col.result_positions(job.axes, phases, positions, mask)
    # This form lets the compiler see that a run of pixels is one aligned vector.
    return (first_n + pixel, g, k, at[0], at[1], at[2] // RUN * RUN + column % RUN if RUN > 1 else at[2]), mask


@gluon.jit
def chunk_corner(job: TmaFpropJob, place: gl.tuple, shape: GemmShape, chunk: gl.tensor, ROW: gl.constexpr = 0) -> Any:
    """Where a chunk, from this row on, lies in a TMA descriptor of the result's shape."""
    _split, first_n, corner, phases, g, first_k = place
    n, positions = _column_positions(job, corner, chunk * shape.CHUNK)
    if job.block.CHANNELS:
        positions, channel = im2col.in_block(job.block, positions, first_k + ROW)[0], g * job.block.CHANNELS
    else:
        channel = g * job.filters + first_k
    return _in_box_order(
        job, (first_n + n,) + im2col.result_positions(job.axes, phases, positions, True)[0] + (channel,)
    )


@gluon.jit
def load_tile(tensor_map: gl.tensor, job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, smem: EpilogueSmem) -> None:
    """Starts to load this tile of an image of the result's shape."""
    place, corners = locate(job, tile, shape), ()  # type: Any, Any
    for chunk in gl.static_range(shape.BUFFERS):
        corners = corners + (chunk_corner(job, place, shape, gl.to_tensor(chunk)),)
    load_epilogue_smem(tensor_map, corners, smem, shape)


@gluon.jit
def prefetch_residual(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, smem: EpilogueSmem) -> None:
    if job.residual_map is not None:
        load_tile(job.residual_map, job, tile, shape, smem)


@gluon.jit
def store_chunk(
    job: TmaFpropJob, place: gl.tuple, shape: GemmShape, chunk: gl.tensor, values: gl.tensor, smem: EpilogueSmem
) -> None:
    """Stores through TMA. Each place in a block of results is a box of its own."""
    if job.PAIRS:
        write_int8_pairs(smem, shape, chunk, values)
    else:
        write_chunk(smem, shape, chunk, values.permute(1, 0))
    for strip in gl.static_range(shape.BLOCK_M // job.block.CHANNELS if job.block.CHANNELS else 1):
        store_box(
            job.result_map,
            chunk_corner(job, place, shape, chunk, strip * job.block.CHANNELS),
            smem,
            shape,
            chunk,
            strip,
        )


@gluon.jit
def _finish_chunk(
    job: TmaFpropJob, place: gl.tuple, shape: GemmShape, chunk: gl.tensor, acc: gl.tensor, smem: EpilogueSmem
) -> Any:
    split, _n, _corner, _phases, g, first_k = place
    layout: gl.constexpr = _store_layout(
        shape.BLOCK_M, shape.CHUNK, job.store.ALONG_PIXELS, job.store.VECTOR, gl.num_warps()
    )
    if job.result_map is None:
        index, mask = _result_index(job, place, shape, chunk, layout)
    if job.PAIRS:
        acc = acc.reshape(2, shape.BLOCK_M // 2, shape.CHUNK).permute(1, 0, 2).reshape(shape.BLOCK_M, shape.CHUNK)
    acc, row = row_indices(acc)
    if job.residual_map is not None:
        residual = read_int8_pairs(smem, shape, chunk, acc) if job.PAIRS else read_chunk(smem, shape, chunk, acc)
    elif job.epilogue.residual is not None:
        residual = gl.convert_layout(load_residual(job.epilogue, index, mask), acc.type.layout)
    else:
        residual = 0.0
    row += first_k
    flag_nans(job.nan_flags, gl.program_id(0), acc, row < job.filters)
    channel = g * job.block.CHANNELS + row % job.block.CHANNELS if job.block.CHANNELS else g * job.filters + row
    if job.result.base.dtype.element_ty == gl.int32:  # split-K partials stay exact
        values = acc
    else:
        values = apply_epilogue(acc, job.epilogue, channel, row < job.filters, residual)
        values = values if job.PAIRS else narrowed(values, job.result.base.dtype.element_ty)
    if job.result_map is None:
        gl.store(address(job.result, (split,) + index), gl.convert_layout(values, layout), mask)
    else:
        store_chunk(job, place, shape, chunk, values, smem)
    return values


@gluon.jit
def finish_tile(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, chunks: gl.tuple, smem: EpilogueSmem) -> Any:
    """Applies the epilogue, and stores the tile. Returns its chunks as stored."""
    place, stored = locate(job, tile, shape), ()  # type: Any, Any
    if job.residual_map is not None:
        wait_epilogue_smem(smem, 0, 1)
    for chunk in gl.static_range(len(chunks)):  # as a run-time value, so that Triton translates one function for all
        stored = stored + (_finish_chunk(job, place, shape, gl.to_tensor(chunk), chunks[chunk], smem),)
    return stored


@gluon.jit
def tma_fprop(job: TmaFpropJob, tiles: Tiles, shape: GemmShape) -> None:
    """A tile is BLOCK_M filters of one group by a box of BLOCK_N output positions of one phase."""
    lower_nan_flag(job.nan_flags)
    persistent_gemm(
        job,
        tiles,
        shape,
        job.weights_map,
        job.source_map,
        job.result_map,
        k_steps,
        load_operands,
        finish_tile,
        prefetch_residual,
    )
