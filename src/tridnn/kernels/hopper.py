"""A persistent, warp-specialised GEMM for Hopper, in Gluon.

One producer warp loads A and B with TMA into pipeline stages in shared memory. One or two consumers issue the WGMMAs.
Two consumer warpgroups ping-pong: they take tiles in turn, so one runs its epilogue during the other's mainloop.

Both operands stay in shared memory, which avoids the miscompilation that runtime/compiler.py describes. The exception
is an N-major TF32 B, which WGMMA cannot transpose. It is loaded to registers and swapped with A, and each MMA is
waited for at once.

An fp8 WGMMA keeps about 14 bits of its sum. So each mainloop step starts at zero, and is promoted: added to an fp32
accumulator. That doubles the registers, and a warpgroup takes half the tile.

A kernel supplies a `job`, which is passed along untouched, and three functions of it:
    K_STEPS(job, tile, shape) -> the number of mainloop steps of that tile
    LOAD(job, tile, shape, pipeline, step) -> `step` after it has filled one stage for each of them
    EPILOGUE(job, tile, shape, acc, epilogue_smem), which stores the tile
and, if the epilogue reads tiles of the result's shape, a fourth:
    PREFETCH(job, tile, shape, epilogue_smem), which starts the load of the first before the mainloop
A job's last field must be a Constant, or Triton 3.6 loses the constants in its inner tuples on entering a branch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tridnn.core.schedule import Constant
from tridnn.core.target import Target
from tridnn.kernels.pdl import pdl_wait
from tridnn.kernels.sums import accumulator_type

# These names changed between Triton 3.6 and 3.9.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

INT8_MMA_COLUMNS = gl.constexpr(128)  # Triton has no wider int8 WGMMA
_MAX_STAGES = 8
_BOOKKEEPING_BYTES = 1024  # mbarriers, and Triton's own scratch
# Four fp32 values to four saturated bytes, the first lowest. `cvt.pack` shifts its last operand up by two bytes.
_TO_INT8 = gl.constexpr(
    "{ .reg .s32 a, b, c, d; .reg .b32 upper; "
    "cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4; "
    "cvt.pack.sat.s8.s32.b32 upper, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, upper; }"
)


class GemmShape(NamedTuple):
    """The compile-time parameters of `persistent_gemm`."""

    BLOCK_M: Any
    BLOCK_N: Any
    BLOCK_K: Any
    STAGES: Any
    CONSUMERS: Any
    A_TRANSPOSED: Any  # a stage holds A as [BLOCK_K, BLOCK_M]
    B_TRANSPOSED: Any  # a stage holds B as [BLOCK_N, BLOCK_K]


class Pipeline(NamedTuple):
    """The stages of both operands in shared memory."""

    a: Any
    b: Any
    full: Any  # mbarriers, one for each stage
    empty: Any


class EpilogueSmem(NamedTuple):
    """A consumer's buffer for one tile. What the epilogue loads, and then what it stores, pass through it in turn."""

    matrices: Any  # of all consumers
    consumer: Any
    barriers: Any  # two for the consumers' turns, and then one for each consumer's loads
    tiles_done: Any  # by this consumer


@dataclass(frozen=True)
class WgmmaTile:
    """An output tile, and the warps and shared memory that follow from it."""

    block_m: int
    block_n: int
    result_itemsize: int
    promotes: bool = False  # the operands are fp8

    @property
    def result_bytes(self) -> int:
        return self.block_m * self.block_n * self.result_itemsize

    @property
    def fits(self) -> bool:
        """Whether the result fits in the epilogue's shared memory, and the accumulators in the registers."""
        return self.result_bytes <= 64 * 1024 and not (self.promotes and self.block_n > 128)

    @property
    def consumers(self) -> int:
        """Two, where one warpgroup can hold the accumulator and two results leave room for the pipeline."""
        accumulators = self.block_m * self.block_n * (2 if self.promotes else 1)
        return 2 if self.result_itemsize <= 2 and accumulators <= 128 * 128 else 1

    @property
    def warps(self) -> int:
        return 4 if self.consumers == 2 else self.block_m // 16

    def stages(self, block_k_bytes: int, target: Target, stores_from_registers: bool = False) -> int:
        """The most pipeline stages that fit beside the epilogue's shared memory, if that is needed."""
        room = (
            target.shared_memory
            - _BOOKKEEPING_BYTES
            - (0 if stores_from_registers else self.consumers * self.result_bytes)
        )
        return min(room // ((self.block_m + self.block_n) * block_k_bytes), _MAX_STAGES)

    def shape(self, block_k: int, stages: int, transposed: tuple[bool, bool]) -> GemmShape:
        return GemmShape(*map(Constant, (self.block_m, self.block_n, block_k, stages, self.consumers, *transposed)))


@gluon.constexpr_function
def _matrix_layout(tensor_map_layout: Any) -> Any:
    return gl.NVMMASharedLayout(tensor_map_layout.swizzle_byte_width, tensor_map_layout.element_bitwidth, rank=2)


@gluon.constexpr_function
def _stack_of_boxes(elements: int, box: Any) -> list[int]:
    return [elements // (box[-2] * box[-1]), *box]


@gluon.jit
def _allocate(tensor_map: gl.tensor, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(tensor_map.dtype, [COUNT, ROWS, COLUMNS], _matrix_layout(tensor_map.layout))


@gluon.jit
def _box(tensor_map: gl.tensor, matrices: gl.tensor, index: gl.tensor, STRIP: gl.constexpr) -> Any:
    """Views one TMA box of one matrix. A swizzled matrix lies in shared memory as a row of boxes, called strips."""
    BOXES: gl.constexpr = matrices.numel // matrices.shape[0] // tensor_map.block_type.numel
    boxes: gl.constexpr = _stack_of_boxes(matrices.numel, tensor_map.block_type.shape)
    return _reinterpret(matrices, tensor_map.dtype, boxes, tensor_map.layout).index(index * BOXES + STRIP)


@gluon.jit
def acquire_stage(pipeline: Pipeline, step: gl.tensor, shape: GemmShape, BYTES: gl.constexpr) -> Any:
    """Waits until this step's stage is empty, and tells its mbarrier how many bytes will arrive.

    They need not fill the stage: rows that are left stale only reach results that are not stored.
    """
    stage = step % shape.STAGES
    mbarrier.wait(pipeline.empty.index(stage), (step // shape.STAGES & 1) ^ 1)
    mbarrier.expect(pipeline.full.index(stage), BYTES)
    return stage


@gluon.jit
def load_box(
    tensor_map: gl.tensor,
    corner: gl.tuple,
    stages: gl.tensor,
    stage: gl.tensor,
    full: gl.tensor,
    STRIP: gl.constexpr = 0,
) -> None:
    """Starts a TMA load of the box at `corner` into one strip of a stage."""
    _tma_load(tensor_map, corner, full.index(stage), _box(tensor_map, stages, stage, STRIP))


@gluon.jit
def row_indices(acc: gl.tensor) -> Any:
    """Returns `acc`, and a column of its row numbers that broadcasts against it.

    In the MMA layout, a load through such a column would be repeated for each register of the tile.
    """
    acc = gl.convert_layout(acc, gl.to_linear_layout(acc.type.layout, acc.shape), assert_trivial=True)
    return acc, gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def narrowed(values: gl.tensor, DTYPE: gl.constexpr) -> Any:
    """Rounds in pairs. Where a result is widened again, the compiler would take one at a time, which is slow.

    It gives the values of `round_to`: Hopper's conversions to 8 bits saturate by themselves.
    """
    if gl.int8 == DTYPE:
        values = gl.inline_asm_elementwise(_TO_INT8, "=r,r,r,r,r", [values], gl.int8, True, 4)
    elif gl.bfloat16 == DTYPE:
        values = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], gl.bfloat16, True, 2)
    elif gl.float16 == DTYPE:
        values = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [values], gl.float16, True, 2)
    return values.to(DTYPE)


@gluon.jit
def split_columns(tile: gl.tensor, WIDTH: gl.constexpr) -> Any:
    """Cuts a tile into chunks, in its registers. An epilogue that takes them in turn keeps few others alive."""
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        left, right = gl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        return split_columns(left, WIDTH) + split_columns(right, WIDTH)


@gluon.jit
def join_columns(chunks: gl.tuple) -> Any:
    if len(chunks) == 1:
        return chunks[0]
    else:  # noqa: RET505
        left, right = join_columns(chunks[: len(chunks) // 2]), join_columns(chunks[len(chunks) // 2 :])
        return gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@gluon.jit
def load_epilogue_smem(tensor_map: gl.tensor, corner: gl.tuple, smem: EpilogueSmem) -> None:
    """Starts a TMA load of the box at `corner`, once the buffer's previous contents have been read."""
    tma.store_wait(0)
    hopper.fence_async_shared()
    _barrier()
    full = smem.barriers.index(2 + smem.consumer)
    mbarrier.expect(full, tensor_map.block_type.nbytes)
    _tma_load(tensor_map, corner, full, _box(tensor_map, smem.matrices, smem.consumer, 0))


@gluon.jit
def wait_epilogue_smem(smem: EpilogueSmem, LOAD: gl.constexpr, LOADS: gl.constexpr) -> None:
    """Waits for the LOAD-th of this tile's LOADS."""
    mbarrier.wait(smem.barriers.index(2 + smem.consumer), (smem.tiles_done * LOADS + LOAD) & 1)


@gluon.jit
def read_epilogue_smem(smem: EpilogueSmem, like: gl.tensor, CHUNK: gl.constexpr = 0) -> Any:
    """The buffer's tile, transposed, in the layout of `like`. If that is narrower, the CHUNK-th run of its columns."""
    rows = smem.matrices.index(smem.consumer).slice(CHUNK * like.shape[1], like.shape[1])
    return rows.permute((1, 0)).load(like.type.layout)


@gluon.jit
def write_epilogue_smem(smem: EpilogueSmem, values: gl.tensor) -> None:
    """Writes a tile to this consumer's epilogue buffer, once the previous TMA store has read it."""
    tma.store_wait(0)
    _barrier()
    smem.matrices.index(smem.consumer).store(values)
    hopper.fence_async_shared()
    _barrier()


@gluon.jit
def store_box(tensor_map: gl.tensor, corner: gl.tuple, smem: EpilogueSmem, STRIP: gl.constexpr = 0) -> None:
    """Starts a TMA store of one strip of the epilogue buffer to the box at `corner`."""
    _tma_store(tensor_map, corner, _box(tensor_map, smem.matrices, smem.consumer, STRIP))


@gluon.jit
def _producer(job: gl.tuple, tiles: gl.tensor, shape: GemmShape, pipeline: Pipeline, LOAD: gl.constexpr) -> None:
    step = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        step = LOAD(job, tile, shape, pipeline, step) % (2 * shape.STAGES)


@gluon.jit
def _mainloop(
    pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, zeros: gl.tensor, SWAPPED: gl.constexpr
) -> Any:
    """Leaves the last MMA in flight, and its stage taken."""
    acc = hopper.warpgroup_mma_init(zeros)
    for step in range(start, stop):
        stage = step % shape.STAGES
        mbarrier.wait(pipeline.full.index(stage), step // shape.STAGES & 1)
        a, b = pipeline.a.index(stage), pipeline.b.index(stage)
        if SWAPPED:
            b_in_registers = b.permute((1, 0)).load(gl.DotOperandLayout(0, zeros.type.layout, 1))
            acc = hopper.warpgroup_mma(b_in_registers, a.permute((1, 0)), acc, is_async=True)
        else:
            acc = hopper.warpgroup_mma(
                a.permute((1, 0)) if shape.A_TRANSPOSED else a,
                b.permute((1, 0)) if shape.B_TRANSPOSED else b,
                acc,
                is_async=True,
            )
        acc = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(0 if SWAPPED else 1, (acc,)))
        mbarrier.arrive(pipeline.empty.index((step + shape.STAGES - 1) % shape.STAGES), pred=step > start)
    return acc


@gluon.jit
def _promoting_mainloop(
    pipeline: Pipeline, shape: GemmShape, start: gl.tensor, stop: gl.tensor, zeros: gl.tensor
) -> Any:
    """Adds each step's product in fp32. It leaves the last stage taken.

    Each use of an mbarrier brings a barrier across the warpgroups. So all come while an MMA is in flight, and one
    warpgroup can add while the other multiplies.
    """
    acc = zeros
    mbarrier.wait(pipeline.full.index(start % shape.STAGES), start // shape.STAGES & 1, pred=start < stop)
    for step in range(start, stop):
        a, b = pipeline.a.index(step % shape.STAGES), pipeline.b.index(step % shape.STAGES)
        product = hopper.warpgroup_mma(a, b.permute((1, 0)), zeros, use_acc=False, is_async=True)
        mbarrier.arrive(pipeline.empty.index((step + shape.STAGES - 1) % shape.STAGES), pred=step > start)
        ahead = step + 1
        mbarrier.wait(pipeline.full.index(ahead % shape.STAGES), ahead // shape.STAGES & 1, pred=ahead < stop)
        acc += hopper.warpgroup_mma_wait(0, (product,))
    return acc


@gluon.jit
def _consumer(
    job: gl.tuple,
    tiles: gl.tensor,
    shape: GemmShape,
    pipeline: Pipeline,
    turns: gl.tensor,
    epilogue_buffers: gl.tensor,
    CONSUMER: gl.constexpr,
    K_STEPS: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREFETCH: gl.constexpr,
) -> None:
    """Runs the mainloop and the epilogue of every CONSUMERS-th tile of this program."""
    SWAPPED: gl.constexpr = pipeline.a.dtype.primitive_bitwidth == 32 and not shape.B_TRANSPOSED
    PROMOTES: gl.constexpr = pipeline.a.dtype.is_fp8()
    SIZES: gl.constexpr = [shape.BLOCK_N, shape.BLOCK_M] if SWAPPED else [shape.BLOCK_M, shape.BLOCK_N]
    COLUMNS: gl.constexpr = min(SIZES[1], INT8_MMA_COLUMNS) if pipeline.a.dtype.is_int() else SIZES[1]
    instruction: gl.constexpr = [16, COLUMNS, 256 // pipeline.a.dtype.primitive_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], instruction)
    start, turn = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        stop = start + K_STEPS(job, tile, shape)
        if turn % shape.CONSUMERS == CONSUMER:
            epilogue_smem = EpilogueSmem(epilogue_buffers, CONSUMER, turns, turn // shape.CONSUMERS)
            if PREFETCH is not None:
                PREFETCH(job, tile, shape, epilogue_smem)
            if shape.CONSUMERS == 2:  # an mbarrier has two phases, so a consumer must not run ahead of the other
                mbarrier.wait(turns.index(CONSUMER), (turn // 2 & 1) ^ (1 - CONSUMER))
            zeros = gl.zeros(SIZES, accumulator_type(pipeline.a.dtype), layout)
            if PROMOTES:
                acc = _promoting_mainloop(pipeline, shape, start, stop, zeros)
            else:
                acc = _mainloop(pipeline, shape, start, stop, zeros, SWAPPED)
            if shape.CONSUMERS == 2:
                mbarrier.arrive(turns.index(1 - CONSUMER))
            finished = acc if PROMOTES else hopper.warpgroup_mma_wait(0, (acc,))
            mbarrier.arrive(pipeline.empty.index((stop + shape.STAGES - 1) % shape.STAGES), pred=stop > start)
            EPILOGUE(job, tile, shape, finished.permute(1, 0) if SWAPPED else finished, epilogue_smem)
        start, turn = stop % (2 * shape.STAGES), turn + 1
    tma.store_wait(0)


@gluon.jit
def persistent_gemm(
    job: gl.tuple,
    tiles: gl.tensor,
    shape: GemmShape,
    a_map: gl.tensor,
    b_map: gl.tensor,
    result_map: gl.tensor,
    K_STEPS: gl.constexpr,
    LOAD: gl.constexpr,
    EPILOGUE: gl.constexpr,
    PREFETCH: gl.constexpr = None,
) -> None:
    """Runs the GEMM: each program takes every `num_programs`-th tile. It may be launched with PDL.

    `result_map` is None where the epilogue stores from registers.
    """
    if shape.A_TRANSPOSED:
        a = _allocate(a_map, shape.STAGES, shape.BLOCK_K, shape.BLOCK_M)
    else:
        a = _allocate(a_map, shape.STAGES, shape.BLOCK_M, shape.BLOCK_K)
    if shape.B_TRANSPOSED:
        b = _allocate(b_map, shape.STAGES, shape.BLOCK_N, shape.BLOCK_K)
    else:
        b = _allocate(b_map, shape.STAGES, shape.BLOCK_K, shape.BLOCK_N)
    if result_map is None:
        epilogue_buffers = 0
    else:
        HEIGHT: gl.constexpr = result_map.block_type.shape[-2]  # the tile may be stored transposed
        epilogue_buffers = _allocate(result_map, shape.CONSUMERS, HEIGHT, shape.BLOCK_M * shape.BLOCK_N // HEIGHT)
    pipeline = Pipeline(a, b, _barriers(shape.STAGES), _barriers(shape.STAGES))
    turns = _barriers(4)
    pdl_wait(True)
    if shape.CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consumer, (job, tiles, shape, pipeline, turns, epilogue_buffers, 0, K_STEPS, EPILOGUE, PREFETCH)),
                (_consumer, (job, tiles, shape, pipeline, turns, epilogue_buffers, 1, K_STEPS, EPILOGUE, PREFETCH)),
                (_producer, (job, tiles, shape, pipeline, LOAD)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (job, tiles, shape, pipeline, turns, epilogue_buffers, 0, K_STEPS, EPILOGUE, PREFETCH)),
                (_producer, (job, tiles, shape, pipeline, LOAD)),
            ],
            [1],
            [40],
        )


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=1)
    return barriers
