"""The stages in which operands pass from the producer to the consumers."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tridnn.kernels.hopper.smem import allocate_barriers, allocate_matrices, box_view, rows_from, tma_load
from tridnn.kernels.hopper.tile import GemmShape


class Pipeline(NamedTuple):
    """The stages of both operands in shared memory."""

    a: Any
    b: Any  # a tuple: a matrix has a power of two of columns, so 192 are two
    full: Any  # mbarriers, one for each stage
    empty: Any


@gluon.constexpr_function
def widths(block_n: int) -> tuple[int, ...]:
    """The powers of two that make up a tile's columns. Each has its own MMAs and its own accumulator."""
    return (128, 64) if block_n == 192 else (block_n,)


@gluon.jit
def allocate_pipeline(a_map: gl.tensor, b_map: gl.tensor, shape: GemmShape) -> Any:
    if shape.A_TRANSPOSED:
        a = allocate_matrices(a_map, shape.STAGES, shape.BLOCK_K, shape.BLOCK_M)
    else:
        a = allocate_matrices(a_map, shape.STAGES, shape.BLOCK_M, shape.BLOCK_K)
    b = ()  # type: Any
    if shape.TAPS > 1:  # a matrix has a power of two of rows, so each box is one
        BOX_ROWS: gl.constexpr = b_map.block_type.shape[-2]
        b = (
            allocate_matrices(
                b_map,
                shape.B_STAGES * (shape.BLOCK_N + (shape.TAPS - 1) * shape.SHIFT) // BOX_ROWS,
                BOX_ROWS,
                shape.BLOCK_K,
            ),
        )
    else:
        for part in gl.static_range(len(widths(shape.BLOCK_N))):
            if shape.B_TRANSPOSED:
                b = b + (allocate_matrices(b_map, shape.STAGES, widths(shape.BLOCK_N)[part], shape.BLOCK_K),)
            else:
                b = b + (allocate_matrices(b_map, shape.STAGES, shape.BLOCK_K, widths(shape.BLOCK_N)[part]),)
    return Pipeline(a, b, allocate_barriers(shape.STAGES), allocate_barriers(shape.STAGES))


@gluon.jit
def wrapped(step: gl.tensor, shape: GemmShape) -> Any:
    """Keeps a count of steps from overflowing. It names the same stages, in the same phase."""
    return step % (2 * shape.STAGES * (shape.TAPS * shape.B_STAGES if shape.TAPS > 1 else 1))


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
def load_a(
    tensor_map: gl.tensor, corner: gl.tuple, pipeline: Pipeline, stage: gl.tensor, BOX: gl.constexpr = 0
) -> None:
    """Starts a TMA load of the box at `corner`, as the BOX-th of a stage."""
    tma_load(tensor_map, corner, pipeline.full.index(stage), box_view(tensor_map, pipeline.a, stage, BOX))


@gluon.jit
def load_b(
    tensor_map: gl.tensor, corner: gl.tuple, pipeline: Pipeline, step: gl.tensor, shape: GemmShape, BOX: gl.constexpr
) -> None:
    """Likewise, for the stage of this step."""
    stage = step % shape.STAGES
    BOXES: gl.constexpr = pipeline.b[0].numel // shape.B_STAGES // tensor_map.block_type.numel
    if shape.TAPS > 1:
        place = box_view(tensor_map, pipeline.b[0], step // shape.TAPS % shape.B_STAGES * BOXES + BOX, 0)
    else:
        place = box_view(tensor_map, pipeline.b[BOX // BOXES], stage, BOX % BOXES)
    tma_load(tensor_map, corner, pipeline.full.index(stage), place)


@gluon.jit
def wait_stage(pipeline: Pipeline, step: gl.tensor, shape: GemmShape, pred: gl.tensor = True) -> None:
    mbarrier.wait(pipeline.full.index(step % shape.STAGES), step // shape.STAGES & 1, pred=pred)


@gluon.jit
def stage_operands(pipeline: Pipeline, step: gl.tensor, shape: GemmShape, PART: gl.constexpr = 0) -> Any:
    """This step's A as [BLOCK_M, BLOCK_K], and one part of its B as [BLOCK_K, columns]."""
    a = pipeline.a.index(step % shape.STAGES)
    if shape.TAPS > 1:
        ROWS: gl.constexpr = shape.BLOCK_N + (shape.TAPS - 1) * shape.SHIFT
        first = step // shape.TAPS % shape.B_STAGES * ROWS + step % shape.TAPS * shape.SHIFT
        b = rows_from(pipeline.b[0], first, shape.BLOCK_N, shape.SHIFT & -shape.SHIFT)
    else:
        b = pipeline.b[PART].index(step % shape.STAGES)
    return a.permute((1, 0)) if shape.A_TRANSPOSED else a, b.permute((1, 0)) if shape.B_TRANSPOSED else b


@gluon.jit
def release_stage_before(pipeline: Pipeline, step: gl.tensor, shape: GemmShape, pred: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty.index((step + shape.STAGES - 1) % shape.STAGES), pred=pred)
