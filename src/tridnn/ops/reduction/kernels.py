"""The reduction kernel. Its rows are the elements of the result, and its columns the values that each reduces."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import divide, read, square_root, write
from tridnn.kernels.indexing import Strided, unravel
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.reductions import sum_columns


class Reducer(NamedTuple):
    """`FINISH(COMBINE(MAP(x), ...))`."""

    MAP: Any
    COMBINE: Any
    FINISH: Any
    IDENTITY: Any


@triton.jit
def reduce(
    x: Strided,
    y: Strided,
    reducer: Reducer,
    row_shape: tl.tuple,
    column_shape: tl.tuple,
    steps: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    first_program: tl.tensor,
    DOUBLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program owns BLOCK_M rows of one split, and reduces `steps` tiles of columns to `y[rows, split]`."""
    row_tile, split = unravel(first_program + tl.program_id(0), (1, splits))
    row = unravel(row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], row_shape)
    is_row = row[0] < row_shape[0]
    acc = tl.full((BLOCK_M, BLOCK_N), reducer.IDENTITY, tl.float64 if DOUBLE else tl.float32)
    pdl_wait(PDL)
    for step in range(steps):
        column = unravel((split * steps + step) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :], column_shape)
        value = read(x, row + column, is_row & (column[0] < column_shape[0]), DOUBLE, reducer.IDENTITY)
        if reducer.MAP == "abs":
            value = tl.abs(value)
        elif reducer.MAP == "square":
            value = value * value
        elif reducer.MAP == "skip_zeros":
            value = tl.where(value == 0, 1.0, value)
        acc = _combine(acc, value, reducer.COMBINE)
    total = _combine_columns(acc, reducer.COMBINE)
    if reducer.FINISH == "mean":
        total = divide(total, count)
    elif reducer.FINISH == "sqrt":
        total = square_root(total)
    write(y, row + (split,), total, is_row)


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, COMBINE: tl.constexpr) -> Any:
    if COMBINE == "add":
        value = a + b
    elif COMBINE == "mul":
        value = a * b
    elif COMBINE == "min":
        value = tl.minimum(a, b, tl.PropagateNan.ALL)
    elif COMBINE == "max":
        value = tl.maximum(a, b, tl.PropagateNan.ALL)
    return value


@triton.jit
def _combine_columns(tile: tl.tensor, COMBINE: tl.constexpr) -> Any:
    """Neighbour with neighbour, so that the order does not follow the tile's layout."""
    if COMBINE == "add" or tile.shape[1] == 1:
        return sum_columns(tile)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        return _combine_columns(_combine(even, odd, COMBINE), COMBINE)
