"""How a kernel that multiplies by structural zeros says that its accumulators held a NaN: see igemm/repair.py."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tridnn.core.schedule import View
from tridnn.kernels.pdl import pdl_wait


def new_nan_flags(count: int) -> View:
    """A persistent kernel has one for each program. Other kernels share one, which is cleared before they start."""
    return View.scratch("nan_flags", (count,), torch.int32)


@triton.jit
def lower_nan_flag(nan_flags: tl.tensor) -> None:
    """What a persistent kernel does first."""
    if nan_flags is not None:
        pdl_wait(True, TRIGGERS=False)
        tl.store(nan_flags + tl.program_id(0), 0)


@triton.jit
def flag_nans(nan_flags: tl.tensor, flag: tl.tensor, acc: tl.tensor, is_row: tl.tensor) -> None:
    """`is_row` is a column."""
    if nan_flags is not None:
        row_sums = tl.sum(acc, 1)[:, None]  # a NaN anywhere in a row shows in its sum
        tl.store(nan_flags + flag + is_row * 0, 1, (row_sums != row_sums) & is_row)
