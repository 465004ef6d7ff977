"""What an epilogue does with its tile: in registers, and through the shared memory that TMA loads and stores."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tridnn.kernels.hopper.smem import as_byte_pairs, barrier, box_view, tma_load, tma_store
from tridnn.kernels.hopper.tile import GemmShape

# Four fp32 values to four saturated bytes, the first lowest. `cvt.pack` shifts its last operand up by two bytes.
_PACK_INT8 = (
    "{ .reg .s32 a, b, c, d; .reg .b32 upper; "
    "cvt.rni.s32.f32 a, $%d; cvt.rni.s32.f32 b, $%d; cvt.rni.s32.f32 c, $%d; cvt.rni.s32.f32 d, $%d; "
    "cvt.pack.sat.s8.s32.b32 upper, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, upper; }"
)
_TO_INT8 = gl.constexpr(_PACK_INT8 % (1, 2, 3, 4))
_TO_INT8_PAIRS = gl.constexpr(_PACK_INT8 % (1, 3, 2, 4))  # from two tensors, a byte of each in turn
# And back. In a selector of `prmt`, 8 more than a byte's number is its sign.
_FROM_INT8_PAIRS = gl.constexpr(
    "{ .reg .s32 a, b, c, d; prmt.b32 a, $4, 0, 0x8880; prmt.b32 b, $4, 0, 0x9991; "
    "prmt.b32 c, $4, 0, 0xAAA2; prmt.b32 d, $4, 0, 0xBBB3; "
    "cvt.rn.f32.s32 $0, a; cvt.rn.f32.s32 $1, c; cvt.rn.f32.s32 $2, b; cvt.rn.f32.s32 $3, d; }"
)


class EpilogueSmem(NamedTuple):
    """A consumer's buffers, each for a chunk. What the epilogue loads, and then what it stores, pass through them."""

    matrices: Any  # of all consumers
    consumer: Any
    barriers: Any  # two for the consumers' turns, and then one for each consumer's loads
    tiles_done: Any  # by this consumer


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
def as_chunks(parts: gl.tuple, WIDTH: gl.constexpr) -> Any:
    chunks = ()  # type: Any
    for part in gl.static_range(len(parts)):
        chunks = chunks + split_columns(parts[part], WIDTH)
    return [row_indices(chunk)[0] for chunk in chunks]


@gluon.jit
def join_columns(chunks: gl.tuple) -> Any:
    if len(chunks) == 1:
        return chunks[0]
    else:  # noqa: RET505
        left, right = join_columns(chunks[: len(chunks) // 2]), join_columns(chunks[len(chunks) // 2 :])
        return gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@gluon.jit
def _buffer(smem: EpilogueSmem, shape: GemmShape, chunk: gl.tensor) -> Any:
    return smem.consumer * shape.BUFFERS + chunk % shape.BUFFERS


@gluon.jit
def load_epilogue_smem(tensor_map: gl.tensor, corners: gl.tuple, smem: EpilogueSmem, shape: GemmShape) -> None:
    """Starts a TMA load of each chunk's box, once the buffers' previous contents have been read."""
    tma.store_wait(0)
    hopper.fence_async_shared()
    barrier()
    full = smem.barriers.index(2 + smem.consumer)
    mbarrier.expect(full, len(corners) * tensor_map.block_type.nbytes)
    for chunk in gl.static_range(len(corners)):
        tma_load(tensor_map, corners[chunk], full, box_view(tensor_map, smem.matrices, _buffer(smem, shape, chunk), 0))


@gluon.jit
def wait_epilogue_smem(smem: EpilogueSmem, LOAD: gl.constexpr, LOADS: gl.constexpr) -> None:
    """Waits for the LOAD-th of this tile's LOADS."""
    mbarrier.wait(smem.barriers.index(2 + smem.consumer), (smem.tiles_done * LOADS + LOAD) & 1)


@gluon.jit
def read_chunk(smem: EpilogueSmem, shape: GemmShape, chunk: gl.tensor, like: gl.tensor, FIRST: gl.constexpr = 0) -> Any:
    """A loaded chunk, transposed, in the layout of `like`. If that is narrower, its columns from FIRST on."""
    rows = smem.matrices.index(_buffer(smem, shape, chunk)).slice(FIRST, like.shape[1])
    return rows.permute((1, 0)).load(like.type.layout)


@gluon.jit
def _write(matrix: gl.tensor, values: gl.tensor, PENDING: gl.constexpr) -> None:
    tma.store_wait(PENDING)
    barrier()
    matrix.store(values)
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def write_chunk(smem: EpilogueSmem, shape: GemmShape, chunk: gl.tensor, values: gl.tensor) -> None:
    """Writes a chunk to its buffer, once the TMA store of that buffer's previous chunk has read it."""
    _write(smem.matrices.index(_buffer(smem, shape, chunk)), values, shape.BUFFERS - 1)


@gluon.jit
def _even_and_odd_rows(tile: gl.tensor) -> Any:
    return gl.split(tile.reshape(tile.shape[0] // 2, 2, tile.shape[1]).permute(0, 2, 1))


@gluon.jit
def read_int8_pairs(smem: EpilogueSmem, shape: GemmShape, chunk: gl.tensor, like: gl.tensor) -> Any:
    """`read_chunk` in fp32, for a thread that holds pairs of neighbouring rows."""
    layout: gl.constexpr = _even_and_odd_rows(like)[0].type.layout
    pairs = as_byte_pairs(smem.matrices.index(_buffer(smem, shape, chunk))).permute((1, 0)).load(layout)
    even, odd = gl.inline_asm_elementwise(_FROM_INT8_PAIRS, "=r,=r,=r,=r,r", [pairs], (gl.float32, gl.float32), True, 2)
    tile = gl.join(even, odd).permute(0, 2, 1).reshape(like.shape)
    return gl.convert_layout(tile, like.type.layout, assert_trivial=True)


@gluon.jit
def write_int8_pairs(smem: EpilogueSmem, shape: GemmShape, chunk: gl.tensor, values: gl.tensor) -> None:
    """Rounds such a chunk, and writes it transposed."""
    even, odd = _even_and_odd_rows(values)
    pairs = gl.inline_asm_elementwise(_TO_INT8_PAIRS, "=r,r,r,r,r", [even, odd], gl.int16, True, 2)
    _write(as_byte_pairs(smem.matrices.index(_buffer(smem, shape, chunk))), pairs.permute(1, 0), shape.BUFFERS - 1)


@gluon.jit
def store_box(
    tensor_map: gl.tensor,
    corner: gl.tuple,
    smem: EpilogueSmem,
    shape: GemmShape,
    chunk: gl.tensor,
    STRIP: gl.constexpr = 0,
) -> None:
    """Starts a TMA store of one strip of a chunk to the box at `corner`."""
    tma_store(tensor_map, corner, box_view(tensor_map, smem.matrices, _buffer(smem, shape, chunk), STRIP))
