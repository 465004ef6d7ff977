"""The SM90 fprop and dgrad kernel, with epilogues that also write a norm's partial sums: one for each box and channel.

A thread holds rows of the accumulator, which are channels, so such a sum costs two shuffles and no shared memory.
The sums are of the values as they are rounded and stored, since those are what the norm goes on to read.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tridnn.kernels.access import pointers, read, write
from tridnn.kernels.activations import activation_gradient, masked_gradient
from tridnn.kernels.division import coordinates
from tridnn.kernels.hopper.epilogue import (
    EpilogueSmem,
    as_chunks,
    join_columns,
    narrowed,
    read_chunk,
    row_indices,
    split_columns,
    wait_epilogue_smem,
)
from tridnn.kernels.hopper.gemm import persistent_gemm
from tridnn.kernels.hopper.stream_k import Tiles
from tridnn.kernels.hopper.tile import GemmShape
from tridnn.kernels.indexing import Strided, cdiv
from tridnn.ops.conv.solvers.sm90.fprop_kernel import (
    TmaFpropJob,
    finish_tile,
    k_steps,
    load_operands,
    load_tile,
    locate,
    prefetch_residual,
    result_pixels,
    store_chunk,
)

MASK_WORD = gl.constexpr(16)  # channels whose bits one load brings: a thread has two of their rows
_SLICE = gl.constexpr(32)  # columns: a warp has a lane for each


class Moments(NamedTuple):
    """For each box: its pixels, and each channel's mean and sum of squared deviations from that."""

    counts: Any
    means: Any
    deviations: Any


class GradientSums(NamedTuple):
    """What dgrad needs of the norm before it. See norm/solvers/backward.py."""

    x_map: Any
    mask: Any  # as [N, D, H, W, words]; None where the preactivation is recomputed
    mean: Any  # as [N, channels // group_size], with no stride between the samples of a batch norm
    invstd: Any
    group_size: Any
    affine: Any  # a DeviceEpilogue
    sum1: Any
    sum2: Any


@gluon.jit
def _box_pixels(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape) -> Any:
    """How many of the tile's columns lie inside the result."""
    _split, first_n, corner, phases, _g, _k = locate(job, tile, shape)
    pixels = gl.minimum(job.samples - first_n, job.extents[0])
    for dim in gl.static_range(3):
        size = cdiv(job.axes[dim].result_size - phases[dim], job.axes[dim].PHASES)
        pixels *= gl.minimum(gl.maximum(size - corner[dim], 0), job.extents[dim + 1])
    return pixels


@gluon.jit
def _is_inside(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, chunk: gl.tensor, like: gl.tensor) -> Any:
    """Threads share a chunk's columns here, since each working out all of its own would take too many registers."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    is_inside = result_pixels(job, tile, shape, chunk * shape.CHUNK + gl.arange(0, shape.CHUNK, layout))[2]
    return gl.convert_layout(is_inside, gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _fill_outside(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, chunks: gl.tuple, value: gl.tensor) -> Any:
    if _box_pixels(job, tile, shape) < shape.BLOCK_N:
        filled = ()  # type: Any
        for i in gl.static_range(len(chunks)):
            filled = filled + (gl.where(_is_inside(job, tile, shape, gl.to_tensor(i), chunks[i]), chunks[i], value),)
        chunks = filled
    return chunks


@gluon.jit
def _add_products(acc: gl.tensor, one: gl.tensor, other: gl.tensor) -> Any:
    """Adds `one * other`, folded to the 8 columns that a row's four threads hold."""
    ones, others = split_columns(one, 8), split_columns(other, 8)
    for i in gl.static_range(len(ones)):
        acc = gl.fma(ones[i], others[i], acc)
    return acc


@gluon.jit
def _row_sums(tile: gl.tensor, row: gl.tensor) -> Any:
    return gl.convert_layout(gl.sum(tile, 1)[:, None], row.type.layout, assert_trivial=True)


@gluon.jit
def _partial_index(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, row: gl.tensor) -> Any:
    """The number of the tile's box, the channel of each row, and whether there is such a channel."""
    _split, _n, _corner, _phases, g, first_k = locate(job, tile, shape)
    return coordinates(tile, job.tiles[7:])[0], g * job.filters + first_k + row, first_k + row < job.filters


@gluon.jit
def _moments_epilogue(
    job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, chunks: gl.tuple, smem: EpilogueSmem
) -> None:
    chunks = [row_indices(chunk.to(gl.float32))[0] for chunk in finish_tile(job, tile, shape, chunks, smem)]
    chunks, row, pixels = (
        _fill_outside(job, tile, shape, chunks, 0.0),
        row_indices(chunks[0])[1],
        _box_pixels(job, tile, shape),
    )
    total, deviations = chunks[0], 0.0
    for i in gl.static_range(1, len(chunks)):
        total += chunks[i]
    mean = gl.sum(total, 1)[:, None] / gl.maximum(pixels, 1).to(gl.float32)
    chunks = _fill_outside(job, tile, shape, chunks, mean)
    for i in gl.static_range(len(chunks)):
        deviations = _add_products(deviations, chunks[i] - mean, chunks[i] - mean)
    box, channel, is_channel = _partial_index(job, tile, shape, row)
    write(job.norm.means, (box, channel), mean, is_channel)
    write(job.norm.deviations, (box, channel), _row_sums(deviations, row), is_channel)
    gl.store(job.norm.counts + box, pixels.to(gl.float32))


@gluon.jit
def tma_fprop_moments(job: TmaFpropJob, tiles: Tiles, shape: GemmShape) -> None:
    """As `tma_fprop`, and writes each tile's Moments."""
    persistent_gemm(
        job,
        tiles,
        shape,
        job.weights_map,
        job.source_map,
        job.result_map,
        k_steps,
        load_operands,
        _moments_epilogue,
        prefetch_residual,
    )


@gluon.jit
def _prefetch_first(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, smem: EpilogueSmem) -> None:
    if job.residual_map is None:
        load_tile(job.norm.x_map, job, tile, shape, smem)
    else:
        prefetch_residual(job, tile, shape, smem)


@gluon.jit
def _load_mask(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape) -> Any:
    """The tile's words of the mask, in slices. Each warp loads those of its own rows."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, _SLICE], [gl.num_warps(), 1], [1, 0])
    column = gl.arange(0, 256 if shape.BLOCK_N == 192 else shape.BLOCK_N, gl.SliceLayout(0, layout))[None, :]
    n, at, is_pixel = result_pixels(job, tile, shape, column)
    row = gl.arange(0, shape.BLOCK_M // MASK_WORD, gl.SliceLayout(1, layout))[:, None] * MASK_WORD
    _box, channel, is_channel = _partial_index(job, tile, shape, row)
    words = Strided(job.norm.mask.base.to(gl.pointer_type(gl.int16)), job.norm.mask.strides)
    loaded = gl.load(pointers(words, (n,) + at + (channel // MASK_WORD,)), is_pixel & is_channel, 0)
    return split_columns(loaded.to(gl.int32), _SLICE)


@gluon.jit
def _unpack(words: gl.tensor, like: gl.tensor) -> Any:
    """The bits of a slice, in the layout of `like`."""
    layout: gl.constexpr = like.reshape(words.shape[0], MASK_WORD, _SLICE).type.layout
    bit = 1 << gl.arange(0, MASK_WORD, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    bits = gl.convert_layout(words, gl.SliceLayout(1, layout))[:, None, :] & bit != 0
    return gl.convert_layout(bits.reshape(like.shape[0], _SLICE), like.type.layout, assert_trivial=True)


@gluon.jit
def _sums_epilogue(job: TmaFpropJob, tile: gl.tensor, shape: GemmShape, chunks: gl.tuple, smem: EpilogueSmem) -> None:
    SLICES: gl.constexpr = shape.CHUNK // _SLICE
    LOADS: gl.constexpr = 1 if job.residual_map is None else 2
    DTYPE: gl.constexpr = job.result.base.dtype.element_ty
    if job.norm.mask is not None:
        words = _load_mask(job, tile, shape)
    slices = as_chunks(_fill_outside(job, tile, shape, chunks, 0.0), _SLICE)
    like, row = row_indices(slices[0])
    if job.residual_map is not None:
        wait_epilogue_smem(smem, 0, LOADS)
        added = ()  # type: Any
        for i in gl.static_range(len(slices)):
            added = added + (
                slices[i] + read_chunk(smem, shape, i // SLICES, like, i * _SLICE % shape.CHUNK).to(gl.float32),
            )
        slices = added
        load_tile(job.norm.x_map, job, tile, shape, smem)

    place = locate(job, tile, shape)
    box, channel, is_channel = _partial_index(job, tile, shape, row)
    group = (place[1], channel // job.norm.group_size)
    mean, invstd = read(job.norm.mean, group, is_channel, False), read(job.norm.invstd, group, is_channel, False)
    scale, bias = invstd, 0.0
    if job.norm.affine.scale is not None:
        scale *= read(job.norm.affine.scale, (channel,), is_channel, False)
    if job.norm.affine.bias is not None:
        bias = read(job.norm.affine.bias, (channel,), is_channel, False)

    wait_epilogue_smem(smem, LOADS - 1, LOADS)
    sum1, sum2, results = 0.0, 0.0, ()  # type: Any, Any, Any
    for i in gl.static_range(len(slices)):
        centred = read_chunk(smem, shape, i // SLICES, like, i * _SLICE % shape.CHUNK).to(gl.float32) - mean
        if job.norm.mask is None:
            dz = activation_gradient(slices[i], gl.fma(centred, scale, bias), job.norm.affine.activation)
        else:
            dz = masked_gradient(slices[i], _unpack(words[i], like), job.norm.affine.activation)
        results = results + (narrowed(dz, DTYPE),)
        dz = results[i].to(gl.float32)
        sum1, sum2 = _add_products(sum1, dz, gl.full_like(dz, 1)), _add_products(sum2, dz, centred)
        if (i + 1) * _SLICE % shape.CHUNK == 0:
            store_chunk(job, place, shape, gl.to_tensor(i // SLICES), join_columns(results[i + 1 - SLICES :]), smem)
    write(job.norm.sum1, (box, channel), _row_sums(sum1, row), is_channel)
    write(job.norm.sum2, (box, channel), _row_sums(sum2, row) * invstd, is_channel)


@gluon.jit
def tma_dgrad_sums(job: TmaFpropJob, tiles: Tiles, shape: GemmShape) -> None:
    """As `tma_fprop`, but its result is the norm's dz, and it writes each tile's sums of dz and of dz * x_hat."""
    persistent_gemm(
        job,
        tiles,
        shape,
        job.weights_map,
        job.source_map,
        job.result_map,
        k_steps,
        load_operands,
        _sums_epilogue,
        _prefetch_first,
    )
