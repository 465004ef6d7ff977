"""The consumers' mainloops, which issue the WGMMAs.

Both operands stay in shared memory, which avoids the miscompilation that runtime/compiler.py describes. The exception
is an N-major TF32 B, which WGMMA cannot transpose. It is loaded to registers and swapped with A, and each MMA is
waited for before the next.

An fp8 WGMMA keeps about 14 bits of its sum. So each step starts at zero, and is promoted: added to an fp32
accumulator. That doubles the registers, and a warpgroup takes half the tile.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from tridnn.kernels.hopper.pipeline import (
    Pipeline,
    release_stage_before,
    stage_operands,
    wait_stage,
    widths,
)
from tridnn.kernels.hopper.tile import GemmShape
from tridnn.kernels.sums import accumulator_type

INT8_MMA_COLUMNS = gl.constexpr(128)  # Triton has no wider int8 WGMMA


@gluon.jit
def wait_mmas(accs: gl.tuple, STEPS_LEFT: gl.constexpr) -> Any:
    if len(accs) == 1:
        return (hopper.warpgroup_mma_wait(STEPS_LEFT, (accs[0],)),)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        wide, narrow = hopper.warpgroup_mma_wait(2 * STEPS_LEFT, (accs[0], accs[1]))
        return wide, narrow


@gluon.jit
def _in_flight(accs: gl.tuple) -> Any:
    return [hopper.warpgroup_mma_init(acc) for acc in accs]


@gluon.jit
def mainloop(pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, accs: gl.tuple) -> Any:
    """Leaves the last MMAs in flight, and their stage taken."""
    accs = _in_flight(accs)
    for step in range(start, stop):
        wait_stage(pipeline, step, shape)
        issued = ()  # type: Any
        for part in gl.static_range(len(accs)):
            a, b = stage_operands(pipeline, step, shape, part)
            issued = issued + (hopper.warpgroup_mma(a, b, accs[part], is_async=True),)
        accs = _in_flight(wait_mmas(issued, 1))
        release_stage_before(pipeline, step, shape, step > start)
    return accs


@gluon.jit
def _b_in_registers(pipeline: Pipeline, shape: GemmShape, step: gl.tensor, stop: gl.tensor, acc: gl.tensor) -> Any:
    """Past the last step, it loads that one again."""
    wait_stage(pipeline, step, shape, step < stop)
    b = stage_operands(pipeline, gl.minimum(step, stop - 1), shape)[1]
    return b.permute((1, 0)).load(gl.DotOperandLayout(0, acc.type.layout, 1))


@gluon.jit
def _swapped_step(
    pipeline: Pipeline,
    shape: GemmShape,
    step: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    acc: gl.tensor,
    b: gl.tensor,
) -> Any:
    in_flight = hopper.warpgroup_mma(b, stage_operands(pipeline, step, shape)[0].permute((1, 0)), acc, is_async=True)
    release_stage_before(pipeline, step, shape, step > start)
    following = _b_in_registers(pipeline, shape, step + 1, stop, acc)
    return hopper.warpgroup_mma_wait(0, (in_flight, b))[0], following  # b keeps its registers until here


@gluon.jit
def swapped_mainloop(pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, acc: gl.tensor) -> Any:
    """Loads the next step's B during each MMA, to two sets of registers in turn. It leaves the last stage taken."""
    b = _b_in_registers(pipeline, shape, start, stop, acc)
    for step in range(start, stop - 1, 2):
        acc, b = _swapped_step(pipeline, shape, step, start, stop, acc, b)
        acc, b = _swapped_step(pipeline, shape, step + 1, start, stop, acc, b)
    if (stop - start) % 2 == 1:
        acc = _swapped_step(pipeline, shape, stop - 1, start, stop, acc, b)[0]
    return acc.permute(1, 0)


@gluon.jit
def promoting_mainloop(pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, acc: gl.tensor) -> Any:
    """Adds each step's product in fp32. It leaves the last stage taken.

    Each use of an mbarrier brings a barrier across the warpgroups. So all come while an MMA is in flight, and one
    warpgroup can add while the other multiplies.
    """
    wait_stage(pipeline, start, shape, start < stop)
    for step in range(start, stop):
        a, b = stage_operands(pipeline, step, shape)
        product = hopper.warpgroup_mma(a, b, gl.zeros_like(acc), use_acc=False, is_async=True)
        release_stage_before(pipeline, step, shape, step > start)
        wait_stage(pipeline, step + 1, shape, step + 1 < stop)
        acc += hopper.warpgroup_mma_wait(0, (product,))
    return acc


@gluon.jit
def _zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, DTYPE: gl.constexpr) -> Any:
    WIDTH: gl.constexpr = min(COLUMNS, INT8_MMA_COLUMNS) if DTYPE.is_int() else COLUMNS
    instruction: gl.constexpr = [16, WIDTH, 256 // DTYPE.primitive_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], instruction)
    return gl.zeros([ROWS, COLUMNS], accumulator_type(DTYPE), layout)


@gluon.jit
def new_accumulators(shape: GemmShape, DTYPE: gl.constexpr, SWAPPED: gl.constexpr) -> Any:
    """One for each part of a tile, for operands of DTYPE."""
    accs = ()  # type: Any
    for part in gl.static_range(len(widths(shape.BLOCK_N))):
        if SWAPPED:
            accs = accs + (_zeros(widths(shape.BLOCK_N)[part], shape.BLOCK_M, DTYPE),)
        else:
            accs = accs + (_zeros(shape.BLOCK_M, widths(shape.BLOCK_N)[part], DTYPE),)
    return accs
