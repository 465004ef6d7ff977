"""The persistent GEMM: its producer and its consumers.

One producer warp loads A and B with TMA into pipeline stages in shared memory. One or two consumers issue the WGMMAs.
Two consumer warpgroups ping-pong: they take tiles in turn, so one runs its epilogue during the other's mainloop.

A kernel supplies a `job`, which is passed along untouched, and three functions of it:
    K_STEPS(job, tile, shape) -> how often that tile loads B, which it does once for `shape.TAPS` stages
    LOAD(job, tile, first, stop, shape, pipeline, step), which fills the stages of that range of them, from `step` on
    EPILOGUE(job, tile, shape, chunks, epilogue_smem), which stores the tile. It comes as runs of `shape.CHUNK` columns
and, if the epilogue reads tiles of the result's shape, a fourth:
    PREFETCH(job, tile, shape, epilogue_smem), which starts the load of the first before the mainloop
A job's last field must be a Constant, or Triton 3.6 loses the constants in its inner tuples on entering a branch.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tridnn.kernels.hopper.epilogue import EpilogueSmem, as_chunks
from tridnn.kernels.hopper.mainloops import mainloop, new_accumulators, promoting_mainloop, swapped_mainloop, wait_mmas
from tridnn.kernels.hopper.pipeline import (
    Pipeline,
    allocate_pipeline,
    release_stage_before,
    wrapped,
)
from tridnn.kernels.hopper.smem import allocate_barriers, allocate_matrices
from tridnn.kernels.hopper.stream_k import Share, Tiles, hand_over, own_share, piece, take_over
from tridnn.kernels.hopper.tile import GemmShape
from tridnn.kernels.pdl import pdl_trigger, pdl_wait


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
            accs = new_accumulators(shape, pipeline.a.dtype, SWAPPED)
            if tiles.streamed is not None:
                accs = (take_over(tiles, accs[0], first_k > 0),)
            if shape.CONSUMERS == 2:  # an mbarrier has two phases, so a consumer must not run ahead of the other
                mbarrier.wait(turns.index(CONSUMER), (turn // 2 & 1) ^ (1 - CONSUMER))
            if PROMOTES:
                accs = (promoting_mainloop(pipeline, shape, start, stop, accs[0]),)
            elif SWAPPED:
                accs = (swapped_mainloop(pipeline, shape, start, stop, accs[0]),)
            else:
                accs = mainloop(pipeline, shape, start, stop, accs)
            if shape.CONSUMERS == 2:
                mbarrier.arrive(turns.index(1 - CONSUMER))
            accs = accs if PROMOTES or SWAPPED else wait_mmas(accs, 0)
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
