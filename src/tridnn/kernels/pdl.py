"""Programmatic dependent launch: a kernel is scheduled while its predecessor ends, which hides the gap between them."""

from __future__ import annotations

import triton
import triton.language as tl

from tridnn.core.target import Target


def supports_pdl(target: Target) -> bool:
    return target.is_hopper


@triton.jit
def pdl_wait(PDL: tl.constexpr, TRIGGERS: tl.constexpr = True) -> None:
    """Waits for the previous kernel. One launched with `pdl` must call this before it touches global memory."""
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
        if TRIGGERS:
            pdl_trigger()


@triton.jit
def pdl_trigger() -> None:
    """Lets the next kernel be scheduled, once every program has called this or has ended."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
