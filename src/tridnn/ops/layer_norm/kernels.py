"""Layer norm's kernels. With x_hat = (x - mean) * rstd and g = dy * weight,

    y = x_hat * weight + bias
    dx = rstd * (g - mean(g) - x_hat * mean(g * x_hat))
    dweight = sum(dy * x_hat)
    dbias = sum(dy)

where a mean is along a row and a sum over the rows. An RMS norm has None for `mean`, which also drops mean(g).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import divide, read, square_root, write
from tridnn.kernels.epilogue import add_two_terms
from tridnn.kernels.indexing import Strided, cdiv
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.reductions import fold_columns, sum_columns
from tridnn.kernels.sums import sum_rows


class RowParams(NamedTuple):
    rows: Any
    length: Any  # of a row
    BLOCK_M: Any  # rows
    BLOCK_N: Any  # elements of a row
    FOLDED_N: Any  # the columns that are left of a tile when each thread has added up its own
    SINGLE_PASS: Any  # whether a row fits BLOCK_N
    DOUBLE: Any
    PDL: Any


class Inputs(NamedTuple):
    """Of the backward direction."""

    x: Any
    weight: Any
    dy: Any
    mean: Any
    rstd: Any


@triton.jit
def layer_norm_forward(
    x: Strided,
    weight: Strided,
    bias: Strided,
    y: Strided,
    mean: Strided,
    rstd: Strided,
    eps: tl.tuple,
    params: RowParams,
    first_program: tl.tensor,
) -> None:
    """Computes y and the statistics. A program owns BLOCK_M rows, and reads long ones twice."""
    row = _rows(first_program + tl.program_id(0), params)
    pdl_wait(params.PDL)
    if params.SINGLE_PASS:
        column, mask = _columns(0, row, params)
        centred, row_mean = _centre(
            read(x, (row, column), mask, params.DOUBLE), mask, params.length, mean is None, params
        )
        row_rstd = _rstd(divide(_row_sum(centred * centred, params), params.length), eps)
        write(y, (row, column), _affine(centred * row_rstd, weight, bias, column, params), mask)
    else:
        row_mean, variance = _online_moments(x, row, mean is None, params)
        row_rstd = _rstd(variance, eps)
        for start in range(0, params.length, params.BLOCK_N):
            column, mask = _columns(start, row, params)
            x_hat = (read(x, (row, column), mask, params.DOUBLE) - row_mean) * row_rstd
            write(y, (row, column), _affine(x_hat, weight, bias, column, params), mask)
    write(rstd, (row,), row_rstd, row < params.rows)
    if mean is not None:
        write(mean, (row,), row_mean, row < params.rows)


@triton.jit
def layer_norm_row_sums(inputs: Inputs, row_sums: Strided, params: RowParams, first_program: tl.tensor) -> None:
    """Sums g and g * x_hat along rows that are longer than a tile. A program owns BLOCK_M rows."""
    row = _rows(first_program + tl.program_id(0), params)
    sum1, sum2 = tl.full(row.shape, 0, tl.float64), tl.full(row.shape, 0, tl.float64)
    pdl_wait(params.PDL)
    for start in range(0, params.length, params.BLOCK_N):
        column, mask = _columns(start, row, params)
        x_hat, _ = _normalized(inputs, row, column, mask, params)
        g = _affine(read(inputs.dy, (row, column), mask, params.DOUBLE), inputs.weight, None, column, params)
        sum1 += _row_sum(g, params).to(tl.float64)
        sum2 += _row_sum(g * x_hat, params).to(tl.float64)
    write(row_sums, (row, 0), sum1, row < params.rows)
    write(row_sums, (row, 1), sum2, row < params.rows)


@triton.jit
def layer_norm_backward(
    inputs: Inputs,
    row_sums: Strided,
    dx: Strided,
    dweight: Strided,
    dbias: Strided,
    splits: tl.tensor,
    params: RowParams,
    first_program: tl.tensor,
    STAGES: tl.constexpr,
) -> None:
    """Computes dx, and one split's share of dweight and dbias. A program owns every `splits`th tile of some columns."""
    program = first_program + tl.program_id(0)
    if params.SINGLE_PASS:
        split, column = program, tl.arange(0, params.BLOCK_N)[None, :]
    else:
        split, column = program % splits, program // splits * params.BLOCK_N + tl.arange(0, params.BLOCK_N)[None, :]
    weight_acc = tl.full((params.BLOCK_M, params.BLOCK_N), 0, tl.float64 if params.DOUBLE else tl.float32)
    bias_acc = weight_acc
    pdl_wait(params.PDL)
    weight = _affine(tl.full(weight_acc.shape, 1, weight_acc.dtype), inputs.weight, None, column, params)
    inverse_length = divide(tl.full((1, 1), 1, weight_acc.dtype), params.length)
    for tile in tl.range(split, cdiv(params.rows, params.BLOCK_M), splits, num_stages=STAGES):
        row = _rows(tile, params)
        mask = (row < params.rows) & (column < params.length)
        dy = read(inputs.dy, (row, column), mask, params.DOUBLE)
        x_hat, rstd = _normalized(inputs, row, column, mask, params)
        weight_acc = tl.fma(dy, x_hat, weight_acc)
        bias_acc += dy
        g = dy * weight
        if params.SINGLE_PASS:
            sum1, sum2 = _row_sum(g, params), _row_sum(g * x_hat, params)
        else:
            sum1 = read(row_sums, (row, 0), row < params.rows, params.DOUBLE)
            sum2 = read(row_sums, (row, 1), row < params.rows, params.DOUBLE)
        if inputs.mean is not None:
            g -= sum1 * inverse_length
        write(dx, (row, column), (g - x_hat * (sum2 * inverse_length)) * rstd, mask)
    if dweight is not None:
        write(dweight, (split, column), sum_rows(weight_acc)[None, :], column < params.length)
    if dbias is not None:
        write(dbias, (split, column), sum_rows(bias_acc)[None, :], column < params.length)


@triton.jit
def layer_norm_reduce(partials: tl.tuple, totals: tl.tuple, params: RowParams, first_program: tl.tensor) -> None:
    """Adds the splits' shares of dweight, of dbias or of both, which are the rows. A program owns BLOCK_N columns."""
    start = (first_program + tl.program_id(0)) * params.BLOCK_N
    pdl_wait(params.PDL)
    for i in tl.static_range(len(partials)):
        acc = tl.full((params.BLOCK_M, params.BLOCK_N), 0, tl.float64 if params.DOUBLE else tl.float32)
        for tile in range(cdiv(params.rows, params.BLOCK_M)):
            row = _rows(tile, params)
            column, mask = _columns(start, row, params)
            acc += read(partials[i], (row, column), mask, params.DOUBLE)
        own = start + tl.arange(0, params.BLOCK_N)
        write(totals[i], (own,), sum_rows(acc), own < params.length)


@triton.jit
def _rows(tile: tl.tensor, params: RowParams) -> Any:
    return tile * params.BLOCK_M + tl.arange(0, params.BLOCK_M)[:, None].to(params.rows.dtype)


@triton.jit
def _columns(start: tl.tensor, row: tl.tensor, params: RowParams) -> Any:
    """BLOCK_N columns from `start` on, and the mask of their tile."""
    column = start + tl.arange(0, params.BLOCK_N)[None, :].to(params.length.dtype)
    return column, (row < params.rows) & (column < params.length)


@triton.jit
def _row_sum(tile: tl.tensor, params: RowParams) -> Any:
    return sum_columns(fold_columns(tile, params.FOLDED_N))


@triton.jit
def _centre(values: tl.tensor, mask: tl.tensor, count: tl.tensor, RMS: tl.constexpr, params: RowParams) -> Any:
    """The values less their rows' means, and those means."""
    if RMS:
        mean = tl.full((params.BLOCK_M, 1), 0, values.dtype)
    else:
        mean = divide(_row_sum(values, params), count)
        values = tl.where(mask, values - mean, 0.0)
    return values, mean


@triton.jit
def _online_moments(x: Strided, row: tl.tensor, RMS: tl.constexpr, params: RowParams) -> Any:
    """Each row's mean and variance in one pass. Tiles are merged by Chan's formula, in fp64 for rows of any length."""
    mean, squares = tl.full(row.shape, 0, tl.float64), tl.full(row.shape, 0, tl.float64)
    for start in range(0, params.length, params.BLOCK_N):
        column, mask = _columns(start, row, params)
        count = tl.minimum(params.length - start, params.BLOCK_N)
        centred, tile_mean = _centre(read(x, (row, column), mask, params.DOUBLE), mask, count, RMS, params)
        squares += _row_sum(centred * centred, params).to(tl.float64)
        if not RMS:
            delta, share = tile_mean.to(tl.float64) - mean, count.to(tl.float64) / (start + count).to(tl.float64)
            squares += delta * delta * share * start
            mean += delta * share
    dtype: tl.constexpr = tl.float64 if params.DOUBLE else tl.float32
    return mean.to(dtype), divide(squares, params.length).to(dtype)


@triton.jit
def _rstd(variance: tl.tensor, eps: tl.tuple) -> Any:
    total = variance + add_two_terms(eps, variance)
    return divide(tl.full(total.shape, 1, total.dtype), square_root(total))


@triton.jit
def _affine(values: tl.tensor, weight: Strided, bias: Strided, column: tl.tensor, params: RowParams) -> Any:
    column = tl.broadcast_to(column, values.shape)  # a load of one short row would bring a layout of its own
    if weight is not None:
        values *= read(weight, (column,), column < params.length, params.DOUBLE)
    if bias is not None:
        values += read(bias, (column,), column < params.length, params.DOUBLE)
    return values


@triton.jit
def _normalized(inputs: Inputs, row: tl.tensor, column: tl.tensor, mask: tl.tensor, params: RowParams) -> Any:
    """x_hat and rstd, from the saved statistics."""
    centred = read(inputs.x, (row, column), mask, params.DOUBLE)
    rstd = read(inputs.rstd, (row,), row < params.rows, params.DOUBLE)
    if inputs.mean is not None:
        centred -= read(inputs.mean, (row,), row < params.rows, params.DOUBLE)
    return centred * rstd, rstd
