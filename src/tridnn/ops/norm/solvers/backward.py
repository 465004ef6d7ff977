"""The backward kernels. With dz the gradient of the preactivation, and x_hat = (x - mean) * invstd,

    dbias = sum(dz)
    dweight = sum(dz * x_hat)
    dx = invstd * (weight * dz - mean(weight * dz) - x_hat * mean(weight * dz * x_hat))

where a sum is over a channel and a mean over a group. Running statistics are constants, which drops the means.
Below, `sum1` is a sum of dz and `sum2` a sum of dz * x_hat.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import read, write
from tridnn.kernels.activations import activation_gradient, masked_gradient
from tridnn.kernels.epilogue import DeviceEpilogue
from tridnn.kernels.indexing import Strided, cdiv
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.reductions import fold_columns, sum_columns
from tridnn.ops.norm.solvers.tiles import (
    Affine,
    ChannelTile,
    NormParams,
    Partials,
    Statistics,
    broadcast_fma,
    channel_tile,
    group_tile,
    load_affine,
    load_bits,
    preactivation,
    reduce_partials,
    step_index,
    store_partials,
    sum_over_groups,
    zero_acc,
)


class BackwardTensors(NamedTuple):
    x: Any
    dy: Any
    dx: Any
    dresidual: Any
    mask: Any


@triton.jit
def norm_backward_single_pass(
    tensors: BackwardTensors,
    statistics: Statistics,
    epilogue: DeviceEpilogue,
    partials: tl.tuple,
    params: NormParams,
    first_program: tl.tensor,
    GROUP_ROWS: tl.constexpr,
) -> None:
    """Computes dx, and each instance's dbias and dweight as `partials`.

    A program owns whole groups, so its second read of x and dy comes from L2. GROUP_ROWS is None under running
    statistics, where dx needs no sums.
    """
    tile = channel_tile(first_program + tl.program_id(0), params)
    pdl_wait(params.PDL)
    affine = load_affine(statistics, epilogue, tile, params)
    sum1, sum2 = _sum_gradients(tensors, affine, epilogue, tile, params)
    if partials is not None:
        store_partials(partials, sum1, sum2, tile)
    if GROUP_ROWS is None:
        _write_dx(tensors, affine, None, statistics, epilogue, tile, params)
    else:
        if epilogue.scale is not None:
            weight = read(epilogue.scale, (tile.channel,), tile.mask, params.DOUBLE)
            sum1, sum2 = sum1 * weight, sum2 * weight
        group_sums = (sum_over_groups(sum1, GROUP_ROWS), sum_over_groups(sum2, GROUP_ROWS))
        _write_dx(tensors, affine, group_sums, statistics, epilogue, tile, params)


@triton.jit
def norm_backward_partials(
    tensors: BackwardTensors,
    statistics: Statistics,
    epilogue: DeviceEpilogue,
    partials: tl.tuple,
    params: NormParams,
    first_program: tl.tensor,
) -> None:
    """Writes each channel's two partial sums. A program owns one split of a tile of channels."""
    tile = channel_tile(first_program + tl.program_id(0), params)
    pdl_wait(params.PDL)
    sum1, sum2 = _sum_gradients(tensors, load_affine(statistics, epilogue, tile, params), epilogue, tile, params)
    store_partials(partials, sum1, sum2, tile)


@triton.jit
def norm_backward_reduce(
    partials: Partials,
    weight: Strided,
    outputs: tl.tuple,
    copies: tl.tuple,
    first_program: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Reduces the two partial sums into `outputs`, and into `copies` if given. A program owns some groups."""
    group, mask = group_tile(first_program + tl.program_id(0), partials)
    pdl_wait(PDL)
    sums = reduce_partials(partials, group, mask, weight)
    for i in tl.static_range(2):
        write(outputs[i], (group,), sums[i], mask)
        if copies is not None:
            write(copies[i], (group,), sums[i], mask)


@triton.jit
def norm_backward_apply(
    tensors: BackwardTensors,
    statistics: Statistics,
    epilogue: DeviceEpilogue,
    group_sums: tl.tuple,
    weight: Strided,
    params: NormParams,
    first_program: tl.tensor,
) -> None:
    """Computes dx. A program owns one split of a tile of channels.

    `group_sums` is None under running statistics. `weight` is given if the sums still lack that factor.
    """
    tile = channel_tile(first_program + tl.program_id(0), params)
    pdl_wait(params.PDL)
    affine = load_affine(statistics, epilogue, tile, params)
    if group_sums is None:
        _write_dx(tensors, affine, None, statistics, epilogue, tile, params)
    else:
        sum1 = read(group_sums[0], (tile.group,), tile.mask, params.DOUBLE)
        sum2 = read(group_sums[1], (tile.group,), tile.mask, params.DOUBLE)
        if weight is not None:
            factor = read(weight, (tile.parameter,), tile.mask, params.DOUBLE)
            sum1, sum2 = sum1 * factor, sum2 * factor
        _write_dx(tensors, affine, (sum1, sum2), statistics, epilogue, tile, params)


@triton.jit
def _load_step(
    tensors: BackwardTensors,
    affine: Affine,
    epilogue: DeviceEpilogue,
    index: tl.tuple,
    mask: tl.tensor,
    tile: ChannelTile,
    params: NormParams,
) -> Any:
    """Returns x - mean, and dz. Without a mask the preactivation is recomputed, so it need not be saved."""
    centred = read(tensors.x, index, mask, params.DOUBLE) - affine.mean
    dy = read(tensors.dy, index, mask, params.DOUBLE)
    if tensors.mask is None:
        dz = activation_gradient(dy, preactivation(centred, affine, epilogue, index, mask), epilogue.activation)
    else:
        dz = masked_gradient(dy, load_bits(tensors.mask, index, tile, params), epilogue.activation)
    return centred, dz


@triton.jit
def _sum_gradients(
    tensors: BackwardTensors, affine: Affine, epilogue: DeviceEpilogue, tile: ChannelTile, params: NormParams
) -> Any:
    """Each channel's sums of dz and of dz * x_hat. The loop runs backwards, to end where the next pass begins."""
    acc1, acc2 = zero_acc(params), zero_acc(params)
    for step in range(tile.split, params.steps, params.splits):
        index, mask = step_index(params.steps - 1 - step, tile, params)
        centred, dz = _load_step(tensors, affine, epilogue, index, mask, tile, params)
        acc1 += fold_columns(dz, params.ACC_COLUMNS)
        acc2 += fold_columns(dz * centred, params.ACC_COLUMNS)
    return sum_columns(acc1), sum_columns(acc2) * affine.invstd


@triton.jit
def _write_dx(
    tensors: BackwardTensors,
    affine: Affine,
    group_sums: tl.tuple,
    statistics: Statistics,
    epilogue: DeviceEpilogue,
    tile: ChannelTile,
    params: NormParams,
) -> None:
    """Writes dx = dz * scale + (x - mean) * x_factor + offset, and dresidual = dz."""
    if group_sums is not None:
        factor = -affine.invstd / statistics.count.to(affine.invstd.dtype)
        offset, x_factor = group_sums[0] * factor, group_sums[1] * factor * affine.invstd
    steps = cdiv(params.steps, params.splits)
    for step in range(tile.split * steps, tl.minimum(tile.split * steps + steps, params.steps)):
        index, mask = step_index(step, tile, params)
        centred, dz = _load_step(tensors, affine, epilogue, index, mask, tile, params)
        if group_sums is None:
            dx = dz * affine.scale
        else:
            dx = broadcast_fma(dz, affine.scale, broadcast_fma(centred, x_factor, offset))
        write(tensors.dx, index, dx, mask)
        if tensors.dresidual is not None:
            write(tensors.dresidual, index, dz, mask)
