"""Matrices and mbarriers in shared memory, and the names of Gluon that changed between Triton 3.6 and 3.9."""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
_VIEWS_MAY_GROW = gl.constexpr(not hasattr(gl.shared_memory_descriptor, "reinterpret"))

_ATOM = gl.constexpr(8)  # rows, after which the swizzle repeats


@gluon.constexpr_function
def _matrix_layout(tensor_map_layout: Any) -> Any:
    return gl.NVMMASharedLayout(tensor_map_layout.swizzle_byte_width, tensor_map_layout.element_bitwidth, rank=2)


@gluon.constexpr_function
def _stack_of_boxes(elements: int, box: Any) -> list[int]:
    return [elements // (box[-2] * box[-1]), *box]


@gluon.jit
def allocate_matrices(tensor_map: gl.tensor, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(tensor_map.dtype, [COUNT, ROWS, COLUMNS], _matrix_layout(tensor_map.layout))


@gluon.jit
def box_view(tensor_map: gl.tensor, matrices: gl.tensor, index: gl.tensor, STRIP: gl.constexpr) -> Any:
    """Views one TMA box of one matrix. A swizzled matrix lies in shared memory as a row of boxes, called strips."""
    BOXES: gl.constexpr = matrices.numel // matrices.shape[0] // tensor_map.block_type.numel
    boxes: gl.constexpr = _stack_of_boxes(matrices.numel, tensor_map.block_type.shape)
    return _reinterpret(matrices, tensor_map.dtype, boxes, tensor_map.layout).index(index * BOXES + STRIP)


@gluon.jit
def rows_from(matrices: gl.tensor, first: gl.tensor, ROWS: gl.constexpr, MULTIPLE: gl.constexpr) -> Any:
    """Views ROWS rows of a stack of matrices as one. They start at row `first`, which MULTIPLE divides."""
    COLUMNS: gl.constexpr = matrices.shape[2]
    atoms = _reinterpret(
        matrices, matrices.dtype, [matrices.numel // COLUMNS // _ATOM, _ATOM, COLUMNS], matrices.layout
    )
    if _VIEWS_MAY_GROW:
        rows = _reinterpret(atoms.index(first // _ATOM), matrices.dtype, [ROWS, COLUMNS], matrices.layout)
    else:  # such a Triton slices at constant rows only
        rows = _reinterpret(atoms.slice(0, ROWS // _ATOM), matrices.dtype, [ROWS, COLUMNS], matrices.layout)
        for row in gl.static_range(MULTIPLE, atoms.shape[0] * _ATOM - ROWS + 1, MULTIPLE):
            if first == row:
                sliced = atoms.slice(row // _ATOM, ROWS // _ATOM)
                rows = _reinterpret(sliced, matrices.dtype, [ROWS, COLUMNS], matrices.layout)
    return rows


@gluon.jit
def as_byte_pairs(matrix: gl.tensor) -> Any:
    """Views an 8-bit matrix as 16 bits, which are all that `ldmatrix` and `stmatrix` can transpose."""
    layout: gl.constexpr = gl.NVMMASharedLayout(matrix.shape[1], 16, rank=2)
    return _reinterpret(matrix, gl.int16, [matrix.shape[0], matrix.shape[1] // 2], layout)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=1)
    return barriers
