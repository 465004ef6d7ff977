"""Zeroes a buffer."""

from __future__ import annotations

import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.limits import chunked
from tridnn.core.schedule import Launch, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import hinted, needs_int64_index, vector_length
from tridnn.kernels.pdl import pdl_wait, supports_pdl


@triton.jit
def fill_zeros(
    buffer: tl.tensor, count: tl.tensor, first_program: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    element = (first_program + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    tl.store(buffer + element, 0, element < count)


def clear(buffer: View, target: Target) -> list[Launch]:
    """The launches that zero a buffer with no gaps."""
    block, int64_index, pdl = 1024 * vector_length(buffer), needs_int64_index([buffer]), supports_pdl(target)
    count = hinted(buffer.numel, vector_length(buffer), int64_index)
    arguments = {"buffer": buffer, "count": count, "BLOCK": block, "PDL": pdl}
    return chunked(Launch(fill_zeros, (cdiv(buffer.numel, block),), arguments, pdl=pdl), target, int64_index)
