"""Device code that the forward and backward kernels share: tile indexing, the affine transform and split reductions.

A tile has BLOCK_C rows, one for each channel, and BLOCK_N * BLOCK_P columns: BLOCK_P pixels of BLOCK_N samples. An
instance is the samples that share statistics: the whole batch in a batch norm, and one sample in a group norm. A
program owns one tile of channels of one instance, and loops over its split of the steps that cover the instance.

A channels-last batch norm sees its batch as one long sample.

Flat indexing treats [N, C, P] as [N, C * P, 1] with groups of P "channels". That keeps loads vectorised where channels
come first and P is odd.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import pointers, read, write
from tridnn.kernels.epilogue import DeviceEpilogue, add_two_terms, load_residual
from tridnn.kernels.indexing import Strided, address, cdiv, unravel
from tridnn.kernels.reductions import fold_columns, sum_columns


class NormParams(NamedTuple):
    """The sizes and the tiling of a kernel that loops over x."""

    samples: Any  # in an instance
    channels: Any
    channel_shape: Any  # `channels` as a shape: more than one axis only if flat indexing meets strides with gaps
    pixels: Any
    pixel_shape: Any  # `pixels` as a shape, of as few axes as the strides allow
    group_size: Any  # in channels
    tile_channels: Any  # the rows of a tile that are used: fewer than BLOCK_C if it holds one group of another size
    steps: Any  # tiles that cover an instance's samples and pixels
    splits: Any  # programs that share those steps
    BLOCK_C: Any
    BLOCK_N: Any
    BLOCK_P: Any
    ACC_COLUMNS: Any
    FLAT: Any
    DOUBLE: Any
    PDL: Any


class Statistics(NamedTuple):
    """Each group's mean, and its inverse standard deviation or, with IS_VARIANCE, its variance."""

    mean: Any
    invstd_or_variance: Any
    count: Any  # values in a group
    eps: Any  # as two fp32 terms
    IS_VARIANCE: Any


class ChannelTile(NamedTuple):
    """The work of one program. All but `instance`, `split` and `first_channel` are [BLOCK_C, 1]."""

    instance: Any
    split: Any
    channel: Any
    mask: Any
    group: Any  # the index into the statistics
    parameter: Any  # the index into weight and bias
    first_channel: Any


class Affine(NamedTuple):
    """A channel's preactivation is `(x - mean) * scale + bias`, where scale is invstd * weight."""

    mean: Any
    invstd: Any
    scale: Any
    bias: Any


class Partials(NamedTuple):
    """Two partial sums, each [instances, splits, channels], and the tiling of the kernel that reduces them."""

    sum1: Any
    sum2: Any
    sizes: Any  # instances, groups in an instance, splits, group size
    BLOCK_GROUPS: Any
    BLOCK_TERMS: Any


@triton.jit
def channel_tile(program: tl.tensor, params: NormParams) -> Any:
    instance, split, tile = unravel(program, (1, params.splits, cdiv(params.channels, params.tile_channels)))
    row = tl.arange(0, params.BLOCK_C)[:, None]
    channel = tile * params.tile_channels + row
    mask = (row < params.tile_channels) & (channel < params.channels)
    group = instance * (params.channels // params.group_size) + channel // params.group_size
    return ChannelTile(
        instance, split, channel, mask, group, group if params.FLAT else channel, tile * params.tile_channels
    )


@triton.jit
def step_index(step: tl.tensor, tile: ChannelTile, params: NormParams) -> Any:
    """The index into x, and the mask, of one step of the loop."""
    column = tl.arange(0, params.BLOCK_N * params.BLOCK_P)[None, :]
    sample, pixel = unravel(step, (1, cdiv(params.pixels, params.BLOCK_P)))
    if params.BLOCK_N == 1:
        pixel = pixel * params.BLOCK_P + column
    else:
        sample = sample * params.BLOCK_N + column // params.BLOCK_P
        pixel = pixel * params.BLOCK_P + column % params.BLOCK_P
    mask = tile.mask & (pixel < params.pixels) & (sample < params.samples)
    index = (tile.instance * params.samples + sample,) + unravel(tile.channel, params.channel_shape)
    return index + unravel(pixel, params.pixel_shape), mask


@triton.jit
def _mask_bytes(bits: Strided, index: tl.tuple, tile: ChannelTile, params: NormParams) -> Any:
    """The pointers to the bytes of a bit mask that cover a step, [BLOCK_C / 8, columns], and which are in bounds."""
    byte = tile.first_channel // 8 + tl.arange(0, params.BLOCK_C // 8)[:, None]
    is_inside = (byte * 8 < params.channels) & (index[2] < params.pixel_shape[0])
    is_inside &= index[0] < (tile.instance + 1) * params.samples
    return pointers(bits, (index[0], byte) + index[2:]), is_inside


@triton.jit
def store_bits(bits: Strided, index: tl.tuple, values: tl.tensor, tile: ChannelTile, params: NormParams) -> None:
    shifted = tl.where(values, 1 << tl.arange(0, params.BLOCK_C)[:, None] % 8, 0)
    packed = tl.sum(tl.reshape(shifted, (params.BLOCK_C // 8, 8, values.shape[1])), 1)
    at, is_inside = _mask_bytes(bits, index, tile, params)
    tl.store(at, packed.to(tl.uint8), is_inside)


@triton.jit
def load_bits(bits: Strided, index: tl.tuple, tile: ChannelTile, params: NormParams) -> Any:
    at, is_inside = _mask_bytes(bits, index, tile, params)
    packed = tl.load(at, is_inside, 0).to(tl.int32)[:, None, :]
    return tl.reshape(packed & (1 << tl.arange(0, 8))[None, :, None], (params.BLOCK_C, packed.shape[2])) != 0


@triton.jit
def zero_acc(params: NormParams) -> Any:
    return tl.full((params.BLOCK_C, params.ACC_COLUMNS), 0, tl.float64 if params.DOUBLE else tl.float32)


@triton.jit
def inverse_std(variance: tl.tensor, statistics: Statistics) -> Any:
    """1 / sqrt(variance + eps), with both steps rounded to nearest."""
    variance += add_two_terms(statistics.eps, variance)
    if variance.dtype == tl.float64:
        return 1 / tl.sqrt(variance)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        return tl.div_rn(1.0, tl.sqrt_rn(variance))


@triton.jit
def make_affine(mean: tl.tensor, invstd: tl.tensor, epilogue: DeviceEpilogue, tile: ChannelTile) -> Any:
    """Joins the statistics with the weight and the bias, which are the epilogue's `scale` and `bias`."""
    scale, bias = invstd, tl.zeros_like(mean)
    if epilogue.scale is not None:
        scale *= read(epilogue.scale, (tile.parameter,), tile.mask, mean.dtype == tl.float64)
    if epilogue.bias is not None:
        bias = read(epilogue.bias, (tile.parameter,), tile.mask, mean.dtype == tl.float64)
    return Affine(mean, invstd, scale, bias)


@triton.jit
def load_affine(statistics: Statistics, epilogue: DeviceEpilogue, tile: ChannelTile, params: NormParams) -> Any:
    mean = read(statistics.mean, (tile.group,), tile.mask, params.DOUBLE)
    invstd = read(statistics.invstd_or_variance, (tile.group,), tile.mask, params.DOUBLE)
    if statistics.IS_VARIANCE:
        invstd = inverse_std(invstd, statistics)
    return make_affine(mean, invstd, epilogue, tile)


@triton.jit
def preactivation(
    centred: tl.tensor, affine: Affine, epilogue: DeviceEpilogue, index: tl.tuple, mask: tl.tensor
) -> Any:
    """The activation's input, from `centred`, which is x - mean."""
    z = broadcast_fma(centred, affine.scale, affine.bias)
    if epilogue.residual is not None:
        z += load_residual(epilogue, index, mask).to(z.dtype)
    return z


@triton.jit
def broadcast_fma(values: tl.tensor, factor: tl.tensor, term: tl.tensor) -> Any:
    return tl.fma(values, tl.broadcast_to(factor, values.shape), tl.broadcast_to(term, values.shape))


@triton.jit
def sum_over_groups(sums: tl.tensor, GROUP_ROWS: tl.constexpr) -> Any:
    """Replaces each channel's sum with its group's. A group takes GROUP_ROWS rows of the tile."""
    GROUPS: tl.constexpr = sums.shape[0] // GROUP_ROWS
    group_sums = sum_columns(tl.reshape(sums, (GROUPS, GROUP_ROWS)))
    return tl.reshape(tl.broadcast_to(group_sums, (GROUPS, GROUP_ROWS)), (GROUPS * GROUP_ROWS, 1))


@triton.jit
def store_partials(partials: tl.tuple, sum1: tl.tensor, sum2: tl.tensor, tile: ChannelTile) -> None:
    write(partials[0], (tile.instance, tile.split, tile.channel), sum1, tile.mask)
    write(partials[1], (tile.instance, tile.split, tile.channel), sum2, tile.mask)


@triton.jit
def group_tile(program: tl.tensor, partials: Partials) -> Any:
    """The groups whose partial sums a program reduces, and their mask."""
    group = program * partials.BLOCK_GROUPS + tl.arange(0, partials.BLOCK_GROUPS)[:, None]
    return group, group < partials.sizes[0] * partials.sizes[1]


@triton.jit
def partial_terms(partials: Partials, group: tl.tensor, group_mask: tl.tensor, start: tl.tensor) -> Any:
    """The index and the mask of the next BLOCK_TERMS partial sums of each group."""
    groups, splits, group_size = partials.sizes[1], partials.sizes[2], partials.sizes[3]
    term = start + tl.arange(0, partials.BLOCK_TERMS)[None, :]
    channel = group % groups * group_size + term % group_size
    return (group // groups, term // group_size, channel), group_mask & (term < splits * group_size)


@triton.jit
def reduce_partials(partials: Partials, group: tl.tensor, group_mask: tl.tensor, weight: Strided) -> Any:
    """Adds up both partial sums over each group's splits and channels, times each channel's `weight` if it is given."""
    acc1 = tl.full((partials.BLOCK_GROUPS, partials.BLOCK_TERMS), 0, partials.sum1.base.dtype.element_ty)
    acc2 = acc1
    for start in range(0, partials.sizes[2] * partials.sizes[3], partials.BLOCK_TERMS):
        index, mask = partial_terms(partials, group, group_mask, start)
        factor = 1.0
        if weight is not None:
            factor = tl.load(address(weight, (index[2],)), mask, 0.0).to(acc1.dtype)
        acc1 += tl.load(address(partials.sum1, index), mask, 0.0) * factor
        acc2 += tl.load(address(partials.sum2, index), mask, 0.0) * factor
    COLUMNS: tl.constexpr = min(partials.BLOCK_TERMS, 128)
    return sum_columns(fold_columns(acc1, COLUMNS)), sum_columns(fold_columns(acc2, COLUMNS))
