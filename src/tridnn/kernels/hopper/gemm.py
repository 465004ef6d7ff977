"""The persistent GEMM: its producer, its consumers and their mainloops.

One producer warp loads A and B with TMA into pipeline stages in shared memory. One or two consumers issue the WGMMAs.
Two consumer warpgroups ping-pong: they take tiles in turn, so one runs its epilogue during the other's mainloop.

Both operands stay in shared memory, which avoids the miscompilation that runtime/compiler.py describes. The exception
is an N-major TF32 B, which WGMMA cannot transpose. It is loaded to registers and swapped with A, and each MMA is
waited for at once.

An fp8 WGMMA keeps about 14 bits of its sum. So each mainloop step starts at zero, and is promoted: added to an fp32
accumulator. That doubles the registers, and a warpgroup takes half the tile.

A kernel supplies a `job`, which is passed along untouched, and three functions of it:
    K_STEPS(job, tile, shape) -> how often that tile loads B, which it does once for `shape.TAPS` stages
    LOAD(job, tile, first, stop, shape, pipeline, step), which fills the stages of that range of them, from `step` on
    EPILOGUE(job, tile, shape, chunks, epilogue_smem), which stores the tile. It comes as runs of `shape.CHUNK` columns
and, if the epilogue reads tiles of the result's shape, a fourth:
    PREFETCH(job, tile, shape, epilogue_smem), which starts the load of the first before the mainloop
A job's last field must be a Constant, or Triton 3.6 loses the constants in its inner tuples on entering a branch.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tridnn.kernels.hopper.epilogue import EpilogueSmem, as_chunks
from tridnn.kernels.hopper.pipeline import (
    Pipeline,
    allocate_pipeline,
    release_stage_before,
    stage_operands,
    wait_stage,
    widths,
    wrapped,
)
from tridnn.kernels.hopper.smem import allocate_barriers, allocate_matrices
from tridnn.kernels.hopper.stream_k import Share, Tiles, hand_over, own_share, piece, take_over
from tridnn.kernels.hopper.tile import GemmShape
from tridnn.kernels.pdl import pdl_trigger, pdl_wait
from tridnn.kernels.sums import accumulator_type

INT8_MMA_COLUMNS = gl.constexpr(128)  # Triton has no wider int8 WGMMA


@gluon.jit
def _producer(
    job: gl.tuple,
    tiles: Tiles,
    share: Share,
    shape: GemmShape,
    pipeline: Pipeline,
    K_STEPS: gl.constexpr,
    LOAD: gl.constexpr,
) -> None:
    step = 0
    for slot in range(gl.program_id(0), share.end, gl.num_programs(0)):
        tile, first, stop, _finishes = piece(job, tiles, share, slot, shape, K_STEPS)
        LOAD(job, tile, first, stop, shape, pipeline, step)
        step = wrapped(step + (stop - first) * shape.TAPS, shape)
    pdl_trigger()


@gluon.jit
def _wait_mmas(accs: gl.tuple, STEPS_LEFT: gl.constexpr) -> Any:
    if len(accs) == 1:
        return (hopper.warpgroup_mma_wait(STEPS_LEFT, (accs[0],)),)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        wide, narrow = hopper.warpgroup_mma_wait(2 * STEPS_LEFT, (accs[0], accs[1]))
        return wide, narrow


@gluon.jit
def _in_flight(accs: gl.tuple) -> Any:
    return [hopper.warpgroup_mma_init(acc) for acc in accs]


@gluon.jit
def _mainloop(pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, accs: gl.tuple) -> Any:
    """Leaves the last MMAs in flight, and their stage taken."""
    accs = _in_flight(accs)
    for step in range(start, stop):
        wait_stage(pipeline, step, shape)
        issued = ()  # type: Any
        for part in gl.static_range(len(accs)):
            a, b = stage_operands(pipeline, step, shape, part)
            issued = issued + (hopper.warpgroup_mma(a, b, accs[part], is_async=True),)
        accs = _in_flight(_wait_mmas(issued, 1))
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
def _swapped_mainloop(pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, acc: gl.tensor) -> Any:
    """Loads the next step's B during each MMA, to two sets of registers in turn. It leaves the last stage taken."""
    b = _b_in_registers(pipeline, shape, start, stop, acc)
    for step in range(start, stop - 1, 2):
        acc, b = _swapped_step(pipeline, shape, step, start, stop, acc, b)
        acc, b = _swapped_step(pipeline, shape, step + 1, start, stop, acc, b)
    if (stop - start) % 2 == 1:
        acc = _swapped_step(pipeline, shape, stop - 1, start, stop, acc, b)[0]
    return acc.permute(1, 0)


@gluon.jit
def _promoting_mainloop(pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, acc: gl.tensor) -> Any:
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
    """An accumulator for operands of DTYPE."""
    WIDTH: gl.constexpr = min(COLUMNS, INT8_MMA_COLUMNS) if DTYPE.is_int() else COLUMNS
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, WIDTH, 256 // DTYPE.primitive_bitwidth]
    )
    return gl.zeros([ROWS, COLUMNS], accumulator_type(DTYPE), layout)


@gluon.jit
def _consumer(
    job: gl.tuple,
    tiles: Tiles,
    share: Share,
    shape: GemmShape,
    pipeline: Pipeline,
    turns: gl.tensor,
    epilogue_buffers: gl.tensor,
    K_STEPS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREFETCH: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """Runs the mainloop and the epilogue of every CONSUMERS-th piece of this program."""
    SWAPPED: gl.constexpr = pipeline.a.dtype.primitive_bitwidth == 32 and not shape.B_TRANSPOSED
    PROMOTES: gl.constexpr = pipeline.a.dtype.is_fp8()
    start, turn, tiles_done = 0, 0, 0
    for slot in range(gl.program_id(0), share.end, gl.num_programs(0)):
        tile, first_k, stop_k, finishes = piece(job, tiles, share, slot, shape, K_STEPS)
        stop = start + (stop_k - first_k) * shape.TAPS
        if turn % shape.CONSUMERS == CONSUMER:
            epilogue_smem = EpilogueSmem(epilogue_buffers, CONSUMER, turns, tiles_done)
            if PREFETCH is not None and finishes:
                PREFETCH(job, tile, shape, epilogue_smem)
            if SWAPPED:
                accs = (_zeros(shape.BLOCK_N, shape.BLOCK_M, pipeline.a.dtype),)  # type: Any
            else:
                accs = ()
                for part in gl.static_range(len(pipeline.b)):
                    accs = accs + (_zeros(shape.BLOCK_M, widths(shape.BLOCK_N)[part], pipeline.a.dtype),)
            if tiles.streamed is not None:
                accs = (take_over(tiles, accs[0], first_k > 0),)
            if shape.CONSUMERS == 2:  # an mbarrier has two phases, so a consumer must not run ahead of the other
                mbarrier.wait(turns.index(CONSUMER), (turn // 2 & 1) ^ (1 - CONSUMER))
            if PROMOTES:
                accs = (_promoting_mainloop(pipeline, shape, start, stop, accs[0]),)
            elif SWAPPED:
                accs = (_swapped_mainloop(pipeline, shape, start, stop, accs[0]),)
            else:
                accs = _mainloop(pipeline, shape, start, stop, accs)
            if shape.CONSUMERS == 2:
                mbarrier.arrive(turns.index(1 - CONSUMER))
            accs = accs if PROMOTES or SWAPPED else _wait_mmas(accs, 0)
            release_stage_before(pipeline, stop, shape, stop > start)
            if tiles.streamed is None or finishes:
                EPILOGUE(job, tile, shape, as_chunks(accs, shape.CHUNK), epilogue_smem)
                tiles_done += 1
            else:
                hand_over(tiles, accs[0])
        start, turn = wrapped(stop, shape), turn + 1
    tma.store_wait(0)


@gluon.jit
def persistent_gemm(
    job: gl.tuple,
    tiles: Tiles,
    shape: GemmShape,
    a_map: gl.tensor,
    b_map: gl.tensor,
    result_map: gl.tensor,
    K_STEPS: gl.constexpr,
    LOAD: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREFETCH: gl.constexpr = None,
) -> None:
    """Runs the GEMM. It may be launched with PDL. `result_map` is None where the epilogue stores from registers."""
    share = own_share(job, tiles, shape, K_STEPS)
    pipeline = allocate_pipeline(a_map, b_map, shape)
    if result_map is None:
        buffers = 0
    else:
        HEIGHT: gl.constexpr = result_map.block_type.shape[-2]  # a chunk may be stored transposed
        buffers = allocate_matrices(
            result_map, shape.CONSUMERS * shape.BUFFERS, HEIGHT, shape.BLOCK_M * shape.CHUNK // HEIGHT
        )
    turns = allocate_barriers(4)
    pdl_wait(True, TRIGGERS=False)
    if shape.CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consumer, (job, tiles, share, shape, pipeline, turns, buffers, K_STEPS, EPILOGUE, PREFETCH, 0)),
                (_consumer, (job, tiles, share, shape, pipeline, turns, buffers, K_STEPS, EPILOGUE, PREFETCH, 1)),
                (_producer, (job, tiles, share, shape, pipeline, K_STEPS, LOAD)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (job, tiles, share, shape, pipeline, turns, buffers, K_STEPS, EPILOGUE, PREFETCH, 0)),
                (_producer, (job, tiles, share, shape, pipeline, K_STEPS, LOAD)),
            ],
            [1],
            [40],
        )
