"""Programmatic dependent launch: a kernel is scheduled while its predecessor ends, which hides the gap between them.

That saves under a microsecond, and its programs go wherever there is room first. So two kinds of launch start late:
- a short kernel after a persistent one, since it would pile up on the few multiprocessors that that one left free;
- a long persistent kernel after a copy. On Hopper its tiles share the L2 cache worse that way, and lose up to 28%.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import triton
import triton.language as tl

from tridnn.core.schedule import Launch
from tridnn.core.target import Target


def can_start_early(target: Target) -> bool:
    return target.is_hopper


def starts_early(copies: Sequence[Launch], programs: int, target: Target) -> bool:
    """For a persistent kernel."""
    return not copies or 2 * programs <= target.multiprocessors


def late(launch: Launch) -> Launch:
    return replace(launch, early_start=False)


@triton.jit
def await_predecessor(EARLY_START: tl.constexpr) -> None:
    """A kernel that is launched with `early_start` must call this before it touches global memory."""
    if EARLY_START:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )
