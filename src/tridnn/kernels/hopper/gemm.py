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
    EPILOGUE(job, tile, shape, acc, epilogue_smem), which stores the tile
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

from tridnn.kernels.hopper.epilogue import EpilogueSmem
from tridnn.kernels.hopper.pipeline import (
    Pipeline,
    allocate_pipeline,
    release_stage_before,
    stage_operands,
    wait_stage,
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
def _mainloop(
    pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, acc: gl.tensor, SWAPPED: gl.constexpr
) -> Any:
    """Leaves the last MMA in flight, and its stage taken."""
    layout: gl.constexpr = acc.type.layout
    acc = hopper.warpgroup_mma_init(acc)
    for step in range(start, stop):
        wait_stage(pipeline, step, shape)
        a, b = stage_operands(pipeline, step, shape)
        if SWAPPED:
            b_in_registers = b.permute((1, 0)).load(gl.DotOperandLayout(0, layout, 1))
            acc = hopper.warpgroup_mma(b_in_registers, a.permute((1, 0)), acc, is_async=True)
        else:
            acc = hopper.warpgroup_mma(a, b, acc, is_async=True)
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(0 if SWAPPED else 1, (acc,)))
        release_stage_before(pipeline, step, shape, step > start)
    return acc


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
    SIZES: gl.constexpr = [shape.BLOCK_N, shape.BLOCK_M] if SWAPPED else [shape.BLOCK_M, shape.BLOCK_N]
    COLUMNS: gl.constexpr = min(SIZES[1], INT8_MMA_COLUMNS) if pipeline.a.dtype.is_int() else SIZES[1]
    instruction: gl.constexpr = [16, COLUMNS, 256 // pipeline.a.dtype.primitive_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], instruction)
    start, turn, tiles_done = 0, 0, 0
    for slot in range(gl.program_id(0), share.end, gl.num_programs(0)):
        tile, first_k, stop_k, finishes = piece(job, tiles, share, slot, shape, K_STEPS)
        stop = start + (stop_k - first_k) * shape.TAPS
        if turn % shape.CONSUMERS == CONSUMER:
            epilogue_smem = EpilogueSmem(epilogue_buffers, CONSUMER, turns, tiles_done)
            if PREFETCH is not None and finishes:
                PREFETCH(job, tile, shape, epilogue_smem)
            acc = gl.zeros(SIZES, accumulator_type(pipeline.a.dtype), layout)
            if tiles.streamed is not None:
                acc = take_over(tiles, acc, first_k > 0)
            if shape.CONSUMERS == 2:  # an mbarrier has two phases, so a consumer must not run ahead of the other
                mbarrier.wait(turns.index(CONSUMER), (turn // 2 & 1) ^ (1 - CONSUMER))
            if PROMOTES:
                in_flight = _promoting_mainloop(pipeline, shape, start, stop, acc)
            else:
                in_flight = _mainloop(pipeline, shape, start, stop, acc, SWAPPED)
            if shape.CONSUMERS == 2:
                mbarrier.arrive(turns.index(1 - CONSUMER))
            acc = in_flight if PROMOTES else hopper.warpgroup_mma_wait(0, (in_flight,))
            release_stage_before(pipeline, stop, shape, stop > start)
            if tiles.streamed is None or finishes:
                EPILOGUE(job, tile, shape, acc.permute(1, 0) if SWAPPED else acc, epilogue_smem)
                tiles_done += 1
            else:
                hand_over(tiles, acc)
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
        HEIGHT: gl.constexpr = result_map.block_type.shape[-2]  # the tile may be stored transposed
        buffers = allocate_matrices(result_map, shape.CONSUMERS, HEIGHT, shape.BLOCK_M * shape.BLOCK_N // HEIGHT)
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
