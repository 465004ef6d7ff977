"""A constant keeps its value in the compiler, however deep in a kernel's tuples it lies."""

from typing import Any, NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from support.absent_gpu import H100
from tridnn.core.schedule import Constant, Launch, View
from tridnn.runtime.compiler import compile_kernel
from tridnn.runtime.signature import Signature


class Inner(NamedTuple):
    out: Any
    WANTED: Any


class Outer(NamedTuple):
    inner: Any
    count: Any


@triton.jit
def after_a_loop(outer):
    for i in range(outer.count):
        tl.store(outer.inner.out + i, 0)
    tl.store(outer.inner.out, 12345 if outer.inner.WANTED == 1 else 54321)


@pytest.mark.offline
@pytest.mark.smoke
def test_after_a_run_time_loop():
    outer = Outer(Inner(View.scratch("out", [4], torch.int32), Constant(1)), 4)
    ptx = compile_kernel(Signature.of(Launch(after_a_loop, (1,), {"outer": outer})), H100, True).asm["ptx"]
    assert "12345" in ptx and "54321" not in ptx
