"""The split-K reduction: adds the partials in a fixed order, and applies the epilogue."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch
import triton
import triton.language as tl

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv, fitting_tile, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Integer, Launch, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.kernels.division import Divisor, coordinates, divisor
from tridnn.kernels.epilogue import DeviceEpilogue, apply_epilogue, device_epilogue, load_residual
from tridnn.kernels.indexing import Strided, address, hinted, needs_int64_index, strided
from tridnn.kernels.merging import merged
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.kernels.precision import round_to
from tridnn.kernels.sums import accumulator_type, sum_rows

_CHANNELS_LAST = (0, 3, 4, 5, 1, 2)
_LOADS_IN_FLIGHT = tl.constexpr(8)


@triton.jit
def splitk_reduce_kernel(
    first_partial: Strided,
    split_stride: tl.tensor,
    splits: tl.tensor,
    result: Strided,
    epilogue: DeviceEpilogue,
    channel_strides: tl.tuple,
    rows: tl.tensor,
    row_sizes: tl.tuple,
    length: tl.tensor,
    segments: Divisor,
    first_program: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program owns BLOCK_M segments, each of BLOCK_N results along the last dimension.

    They follow each other along a row, so that one tile suits any length, or if it TRANSPOSES across the rows.
    It adds BLOCK_SPLITS partials side by side, and then reduces across those.
    """
    program = first_program + tl.program_id(0)
    if TRANSPOSES:
        row_tile, segment = coordinates(program, (segments,))
        row = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    else:
        row, segment = coordinates(program * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], (segments,))
    column = segment * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    index, is_element = coordinates(row, row_sizes) + (column,), (row < rows) & (column < length)
    first = address(first_partial, index)[None, :, :]
    pdl_wait(PDL)
    accs = tl.zeros((BLOCK_SPLITS, BLOCK_M, BLOCK_N), accumulator_type(first_partial.base.dtype.element_ty))
    for start in range(0, splits, _LOADS_IN_FLIGHT * BLOCK_SPLITS):
        for load in tl.static_range(_LOADS_IN_FLIGHT):
            split = start + load * BLOCK_SPLITS + tl.arange(0, BLOCK_SPLITS)[:, None, None]
            mask = (split < splits) & is_element[None, :, :]
            accs += tl.load(first + split * split_stride, mask, 0.0).to(accs.dtype)
    acc = tl.reshape(sum_rows(tl.reshape(accs, (BLOCK_SPLITS, BLOCK_M * BLOCK_N))), (BLOCK_M, BLOCK_N))
    channel = address(Strided(0, channel_strides), index)
    acc = apply_epilogue(acc, epilogue, channel, is_element, load_residual(epilogue, index, is_element))
    tl.store(address(result, index), round_to(acc, result.base.dtype.element_ty), is_element)


def partial_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of a partial sum of operands of `dtype`."""
    return torch.int32 if dtype == torch.int8 else accumulator_dtype(dtype)


def new_partials(result: View, splits: int, dtype: torch.dtype) -> View:
    """Scratch for the partials of operands of `dtype`: [splits, *result.shape], with groups and channels innermost."""
    shape = [splits, *(result.shape[dim] for dim in _CHANNELS_LAST)]
    return View.scratch("partials", shape, partial_dtype(dtype)).permute(0, 1, 5, 6, 2, 3, 4)


def splitk_reduce(
    partials: View,
    result: View,
    target: Target,
    epilogue: Mapping[str, View] | None = None,
    activation: Activation | None = None,
) -> list[Launch]:
    """Makes the launches that reduce `partials` into `result`. The order follows from the number of splits alone."""
    epilogue, splits = dict(epilogue or {}), partials.shape[0]
    if result.numel == 0:
        return []
    int64_index = needs_int64_index([partials, result, *epilogue.values()])
    channel_strides = (0, result.shape[2], 1, 0, 0, 0) if epilogue.keys() - {"residual"} else (0,) * 6
    first_partial, result, channels, residual = _by_rows_of_first(
        partials.permute(1, 2, 3, 4, 5, 6), result, replace(result, strides=channel_strides), epilogue.get("residual")
    )
    epilogue |= {"residual": residual} if "residual" in epilogue else {}
    *outer, length = result.shape
    # Many splits come with few elements. The parallelism is then across the splits, and the stores need no hints.
    block_splits, area, widest = (1, 512, 16) if splits <= 16 else (8, 64, 32) if splits <= 384 else (128, 8, 8)
    unhinted = Strided(result, tuple(Integer(stride, int64_index=int64_index) for stride in result.strides))
    transposes = block_splits == 1 and result.strides[5] != 1
    block_n = fitting_tile(length, 32) if transposes else power_of_two(length, 1, widest)
    block_m = (2 * area if transposes else area) // block_n
    rows, segments = math.prod(outer), cdiv(length, block_n)
    programs = cdiv(rows, block_m) * segments if transposes else cdiv(rows * segments, block_m)
    vector = 4 if first_partial.strides[5] == 1 else 1
    arguments: dict[str, Hashable] = {
        "first_partial": strided(first_partial, int64_index, vector),
        "split_stride": hinted(partials.strides[0], vector, int64_index),
        "splits": splits,
        "result": strided(result, int64_index, 1 if transposes else 4) if block_splits == 1 else unhinted,
        "epilogue": device_epilogue(epilogue, activation or Activation(), int64_index),
        "channel_strides": channels.strides,
        "rows": Integer(rows, int64_index=int64_index),
        "row_sizes": tuple(divisor(size, int64_index) for size in outer[1:]),
        "length": hinted(length, vector, int64_index),
        "segments": divisor(segments, int64_index),
        "BLOCK_SPLITS": block_splits,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "TRANSPOSES": transposes,
        "PDL": supports_pdl(target),
    }
    return chunked(Launch(splitk_reduce_kernel, (programs,), arguments), target, int64_index)


def _by_rows_of_first(first: View, second: View, *others: View | None) -> list[View]:
    """Coalesces the views into six dimensions: last the longest run of `first`, the rest in the order of `second`."""
    views = [first, second, *(view or second for view in others)]
    dims = sorted(range(6), key=lambda dim: -abs(second.strides[dim]))
    inner = min(dims, key=lambda dim: (first.shape[dim] == 1, abs(first.strides[dim])))
    views = merged([view.permute(*(dim for dim in dims if dim != inner), inner) for view in views], first=0)
    return [view.unsqueeze(0, 6 - len(view.shape)) for view in views]
