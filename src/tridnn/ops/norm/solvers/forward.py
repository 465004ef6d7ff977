"""The forward kernels.

The moments are sums of `x - shift` and of its square. The shift is one of the group's own values, so a mean far from
zero causes no cancellation.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import read, widened, write
from tridnn.kernels.activations import activate, has_unit_slope
from tridnn.kernels.epilogue import DeviceEpilogue, add_two_terms
from tridnn.kernels.indexing import Strided, address, cdiv, unravel
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.reductions import fold_columns, sum_columns
from tridnn.ops.norm.solvers.tiles import (
    Affine,
    ChannelTile,
    NormParams,
    Partials,
    Statistics,
    channel_tile,
    group_tile,
    inverse_std,
    load_affine,
    make_affine,
    preactivation,
    reduce_partials,
    step_index,
    store_bits,
    store_partials,
    sum_over_groups,
    zero_acc,
)


class ForwardTensors(NamedTuple):
    x: Any
    y: Any
    mask: Any


class RunningStatistics(NamedTuple):
    mean: Any
    variance: Any
    new_mean: Any  # may alias `mean`
    new_variance: Any  # may alias `variance`
    momentum: Any  # as two fp32 terms


@triton.jit
def norm_forward_single_pass(
    tensors: ForwardTensors,
    probes: tl.tuple,
    statistics: Statistics,
    running: RunningStatistics,
    epilogue: DeviceEpilogue,
    params: NormParams,
    first_program: tl.tensor,
    GROUP_ROWS: tl.constexpr,
) -> None:
    """Computes the statistics and y. A program owns whole groups, so its second read of x comes from L2."""
    tile = channel_tile(first_program + tl.program_id(0), params)
    pdl_wait(params.PDL)
    shift = _load_shift(tensors.x, probes, tile, params)
    sum1, sum2 = _sum_moments(tensors.x, shift, tile, params)
    leads_group = tile.mask & (tile.channel % params.group_size == 0)
    sum1, sum2 = sum_over_groups(sum1, GROUP_ROWS), sum_over_groups(sum2, GROUP_ROWS)
    mean, invstd = finalize_statistics(shift, sum1, sum2, statistics, running, tile.group, leads_group)
    _write_y(tensors, make_affine(mean, invstd, epilogue, tile), epilogue, tile, params)


@triton.jit
def norm_forward_partials(
    x: Strided, probes: tl.tuple, shifts: Strided, partials: tl.tuple, params: NormParams, first_program: tl.tensor
) -> None:
    """Writes each channel's partial moments. A program owns one split of a tile of channels."""
    tile = channel_tile(first_program + tl.program_id(0), params)
    pdl_wait(params.PDL)
    shift = _load_shift(x, probes, tile, params)
    sum1, sum2 = _sum_moments(x, shift, tile, params)
    store_partials(partials, sum1, sum2, tile)
    write(shifts, (tile.group,), shift, tile.mask & (tile.channel % params.group_size == 0) & (tile.split == 0))


@triton.jit
def norm_forward_reduce(
    shifts: Strided,
    partials: Partials,
    statistics: Statistics,
    rounded: tl.tuple,
    running: RunningStatistics,
    first_program: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Reduces the partial moments to mean and invstd, with 16-bit copies in `rounded`. A program owns some groups."""
    group, mask = group_tile(first_program + tl.program_id(0), partials)
    pdl_wait(PDL)
    shift = tl.load(address(shifts, (group,)), mask, 0.0)
    sum1, sum2 = reduce_partials(partials, group, mask, None)
    mean, invstd = finalize_statistics(shift, sum1, sum2, statistics, running, group, mask)
    if rounded is not None:
        write(rounded[0], (group,), mean, mask)
        write(rounded[1], (group,), invstd, mask)


@triton.jit
def norm_forward_apply(
    tensors: ForwardTensors,
    statistics: Statistics,
    epilogue: DeviceEpilogue,
    params: NormParams,
    first_program: tl.tensor,
) -> None:
    """Computes y from known statistics. A program owns one split of a tile of channels."""
    tile = channel_tile(first_program + tl.program_id(0), params)
    pdl_wait(params.PDL)
    _write_y(tensors, load_affine(statistics, epilogue, tile, params), epilogue, tile, params)


@triton.jit
def _load_shift(x: Strided, probes: tl.tuple, tile: ChannelTile, params: NormParams) -> Any:
    """The median of the group's three values at the offsets `probes`, so that one outlier cannot become the shift."""
    first_channel = unravel(tile.channel // params.group_size * params.group_size, params.channel_shape)
    group_start = address(x, (tile.instance * params.samples,) + first_channel)
    a = widened(tl.load(group_start + probes[0], tile.mask, 0.0), params.DOUBLE)
    b = widened(tl.load(group_start + probes[1], tile.mask, 0.0), params.DOUBLE)
    c = widened(tl.load(group_start + probes[2], tile.mask, 0.0), params.DOUBLE)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def _sum_moments(x: Strided, shift: tl.tensor, tile: ChannelTile, params: NormParams) -> Any:
    """Each channel's sums of x - shift and of its square.

    The loop runs backwards: x's producer left the end of x in L2, and the next pass begins at the start.
    """
    acc1, acc2 = zero_acc(params), zero_acc(params)
    for step in range(tile.split, params.steps, params.splits):
        index, mask = step_index(params.steps - 1 - step, tile, params)
        shifted = tl.where(mask, read(x, index, mask, params.DOUBLE) - shift, 0.0)
        acc1 += fold_columns(shifted, params.ACC_COLUMNS)
        acc2 += fold_columns(shifted * shifted, params.ACC_COLUMNS)
    return sum_columns(acc1), sum_columns(acc2)


@triton.jit
def finalize_statistics(
    shift: tl.tensor,
    sum1: tl.tensor,
    sum2: tl.tensor,
    statistics: Statistics,
    running: RunningStatistics,
    group: tl.tensor,
    store_mask: tl.tensor,
) -> Any:
    """Turns the groups' moments into mean and invstd, stores and returns them, and updates the running statistics."""
    count = statistics.count.to(shift.dtype)
    shifted_mean = sum1 / count
    variance = tl.maximum(sum2 / count - shifted_mean * shifted_mean, 0.0, tl.PropagateNan.ALL)
    mean, invstd = shift + shifted_mean, inverse_std(variance, statistics)
    write(statistics.mean, (group,), mean, store_mask)
    write(statistics.invstd_or_variance, (group,), invstd, store_mask)
    if running is not None:
        DOUBLE: tl.constexpr = mean.dtype == tl.float64
        momentum = add_two_terms(running.momentum, mean)
        new_mean = read(running.mean, (group,), store_mask, DOUBLE) * (1 - momentum) + mean * momentum
        decayed = read(running.variance, (group,), store_mask, DOUBLE) * (1 - momentum)
        tl.debug_barrier()  # The update is in place, and several threads read each value.
        write(running.new_mean, (group,), new_mean, store_mask)
        write(running.new_variance, (group,), decayed + variance * (count / (count - 1)) * momentum, store_mask)
    return mean, invstd


@triton.jit
def _write_y(
    tensors: ForwardTensors, affine: Affine, epilogue: DeviceEpilogue, tile: ChannelTile, params: NormParams
) -> None:
    steps = cdiv(params.steps, params.splits)
    for step in range(tile.split * steps, tl.minimum(tile.split * steps + steps, params.steps)):
        index, mask = step_index(step, tile, params)
        z = preactivation(read(tensors.x, index, mask, params.DOUBLE) - affine.mean, affine, epilogue, index, mask)
        write(tensors.y, index, activate(z, epilogue.activation), mask)
        if tensors.mask is not None:
            store_bits(tensors.mask, index, has_unit_slope(z, epilogue.activation), tile, params)
