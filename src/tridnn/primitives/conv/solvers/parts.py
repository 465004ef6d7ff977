"""The second pass of a split sum: adds the parts in a fixed order, and applies the epilogue."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import torch
import triton
import triton.language as tl

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv
from tridnn.core.limits import chunked
from tridnn.core.schedule import Integer, Launch, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.tiles.epilogue import DeviceEpilogue, apply_epilogue, device_epilogue, load_residual
from tridnn.tiles.indexing import Strided, address, hinted, needs_wide_indices, strided, unravel
from tridnn.tiles.overlap import await_predecessor, can_start_early
from tridnn.tiles.sums import sum_rows

_CHANNELS_LAST = (0, 3, 4, 5, 1, 2)


@triton.jit
def sum_parts(
    parts: Strided,
    part_count: tl.tensor,
    result: Strided,
    epilogue: DeviceEpilogue,
    sizes: tl.tuple,
    first_program: tl.tensor,
    PARTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    EARLY_START: tl.constexpr,
) -> None:
    """One program owns ELEMENTS results, and reads PARTS of their parts at a time."""
    n, d, h, w, g, c = unravel((first_program + tl.program_id(0)) * ELEMENTS + tl.arange(0, ELEMENTS), sizes)
    index, is_element = (n, g, c, d, h, w), n < sizes[0]
    first = address(parts, (0, n, g, c, d, h, w))[None, :]
    await_predecessor(EARLY_START)
    totals = tl.zeros((PARTS, ELEMENTS), parts.base.dtype.element_ty)
    for start in tl.range(0, part_count, PARTS, loop_unroll_factor=4 if PARTS > 4 else 1):
        part = start + tl.arange(0, PARTS)[:, None]
        totals += tl.load(first + part * parts.strides[0], (part < part_count) & is_element[None, :], 0.0)
    residual = load_residual(epilogue, index, is_element)
    total = apply_epilogue(sum_rows(totals), epilogue, g * sizes[5] + c, is_element, residual)
    tl.store(address(result, index), total.to(result.base.dtype.element_ty), is_element)


def parts_of(result: View, count: int, dtype: torch.dtype) -> View:
    """Scratch for partial sums of products of `dtype`: [count, *result.shape], with groups and channels innermost."""
    shape = [count, *(result.shape[dim] for dim in _CHANNELS_LAST)]
    return View.scratch("parts", shape, accumulator_dtype(dtype)).permute(0, 1, 5, 6, 2, 3, 4)


def second_pass(
    parts: View,
    result: View,
    target: Target,
    epilogue: Mapping[str, View] | None = None,
    activation: Activation | None = None,
) -> list[Launch]:
    """Its order follows from the number of parts alone."""
    epilogue, count = epilogue or {}, parts.shape[0]
    wide, early_start = needs_wide_indices([parts, result, *epilogue.values()]), can_start_early(target)
    # Many parts come with few elements, so the work is spread across the parts instead.
    at_once, elements = (4, 512) if count <= 16 else (64, 32) if count <= 384 else (256, 8)
    *outer, channels = (result.shape[dim] for dim in _CHANNELS_LAST)
    arguments: dict[str, Hashable] = {
        "parts": strided(parts, wide),
        "part_count": count,
        "result": strided(result, wide, 4 if result.strides[2] == 1 else 1),
        "epilogue": device_epilogue(epilogue, activation or Activation(), wide),
        "sizes": (*(Integer(size, wide=wide) for size in outer), hinted(channels, 4, wide)),
        "PARTS": at_once,
        "ELEMENTS": elements,
        "EARLY_START": early_start,
    }
    launch = Launch(sum_parts, (cdiv(result.numel, elements),), arguments, early_start=early_start)
    return chunked(launch, target, wide)
