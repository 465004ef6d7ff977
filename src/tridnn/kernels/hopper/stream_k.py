"""Which program computes what: whole tiles in turn, and then, under stream-K, an equal share of the remaining steps.

A share ends with the head of a tile, and the next program's begins with its tail. A program takes its share backwards.
So it hands the head's accumulator over first, and takes over its neighbour's last, by when that is long there. The
tail goes on from that accumulator, so a sum has the same order, and the same bits, as if one program had done it all.
A program waits only for one that was launched before it, so the programs need not all be resident.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tridnn.core.schedule import View
from tridnn.kernels.hopper.smem import barrier
from tridnn.kernels.hopper.tile import GemmShape, WgmmaTile

_MOST_STREAMED = gl.constexpr(256)  # tiles
# A flag is up while it holds these 64 arbitrary bits. Its reader lowers it, so no launch need clear the workspace.
_RAISED = gl.constexpr(0x5AD3_C1E9_7B26_F48D)


class Tiles(NamedTuple):
    whole: Any
    streamed: Any = None  # the tiles after those
    accumulators: Any = None  # one for each program to hand over
    flags: Any = None

    @staticmethod
    def of(count: int, programs: int, tile: WgmmaTile, dtype: torch.dtype, stream_k: bool) -> Tiles:
        """`dtype` is the accumulator's."""
        if not (streamed := streamed_tiles(count, programs) * stream_k):
            return Tiles(count)
        accumulators = View.scratch("accumulators", (programs, tile.block_m * tile.block_n), dtype)
        return Tiles(count - streamed, streamed, accumulators, View.scratch("flags", (programs,), torch.int64))

    @property
    def scratch(self) -> list[View]:
        return [self.accumulators, self.flags] if self.streamed else []


def streamed_tiles(count: int, programs: int) -> int:
    """The tiles that stream-K would share out: a last wave that is part empty, and the one before it."""
    streamed = programs + count % programs
    return streamed if programs < streamed <= min(count, _MOST_STREAMED.value) else 0


class Share(NamedTuple):
    """One program's work. It has a piece for each of `range(program, end, programs)`. The rest is stream-K's."""

    end: Any
    first_tile: Any
    first_step: Any
    last_tile: Any
    last_step: Any


@gluon.jit
def _add(one: gl.tensor, other: gl.tensor) -> Any:
    return one + other


@gluon.jit
def _locate_step(ends: gl.tensor, step: gl.tensor) -> Any:
    """The tile that has this one of all steps, and its number there. `ends` is the running sum of the tiles' steps."""
    return gl.sum((ends <= step).to(gl.int32), 0), step - gl.max(gl.where(ends <= step, ends, 0), 0)


@gluon.jit
def own_share(job: gl.tuple, tiles: Tiles, shape: GemmShape, K_STEPS: gl.constexpr) -> Any:
    if tiles.streamed is None:
        return Share(tiles.whole, 0, 0, 0, 0)
    else:  # noqa: RET505 - Triton would go on to compile what follows a return
        program, programs = gl.program_id(0), gl.num_programs(0)
        index = gl.arange(0, _MOST_STREAMED, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        # Tiles differ in their steps. One with none still needs an owner.
        steps = gl.where(index < tiles.streamed, gl.maximum(K_STEPS(job, tiles.whole + index, shape), 1), 0)
        ends, total = gl.associative_scan(steps, 0, _add), gl.sum(steps, 0)
        first_tile, first_step = _locate_step(ends, total * program // programs)
        last_tile, last_step = _locate_step(ends, total * (program + 1) // programs - 1)
        end = tiles.whole + (last_tile - first_tile + 1) * programs
        return Share(end, tiles.whole + first_tile, first_step, tiles.whole + last_tile, last_step)


@gluon.jit
def piece(job: gl.tuple, tiles: Tiles, share: Share, slot: gl.tensor, shape: GemmShape, K_STEPS: gl.constexpr) -> Any:
    """A piece's tile, its first step, the step that it stops at, and whether that finishes the tile."""
    if tiles.streamed is None:
        return slot, 0, K_STEPS(job, slot, shape), True
    else:  # noqa: RET505
        tile = gl.where(slot < tiles.whole, slot, share.last_tile - (slot - tiles.whole) // gl.num_programs(0))
        steps = K_STEPS(job, tile, shape)
        stop = gl.where(tile == share.last_tile, gl.minimum(share.last_step + 1, steps), steps)
        return tile, gl.where(tile == share.first_tile, share.first_step, 0), stop, stop == steps


@gluon.jit
def _as_vectors(acc: gl.tensor) -> Any:
    """Flattens an accumulator so that a thread's registers make vectors of four, and a warp's vectors are adjacent."""
    return acc.reshape(acc.shape[0] // 16, 2, 8, acc.shape[1] // 8, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(acc.numel)


@gluon.jit
def _pointers(tiles: Tiles, program: gl.tensor, flat: gl.tensor) -> Any:
    return tiles.accumulators + program * flat.numel + gl.arange(0, flat.numel, flat.type.layout)


@gluon.jit
def hand_over(tiles: Tiles, acc: gl.tensor) -> None:
    flat = _as_vectors(acc)
    gl.store(_pointers(tiles, gl.program_id(0), flat), flat, cache_modifier=".cg")
    barrier()
    gl.atomic_xchg(tiles.flags + gl.program_id(0), _RAISED, sem="release", scope="gpu")


@gluon.jit
def take_over(tiles: Tiles, like: gl.tensor, is_tail: gl.tensor) -> Any:
    """Waits for the accumulator of the program before this one, and loads it. For any other piece it gives zeros.

    With a branch round the load, ptxas would serialise the WGMMAs that follow.
    """
    neighbour, raised, waits = gl.program_id(0) - 1, gl.to_tensor(_RAISED), is_tail
    while waits:
        waits = gl.atomic_cas(tiles.flags + neighbour, raised, raised * 0, sem="acquire", scope="gpu") != raised
    flat = gl.load(_pointers(tiles, neighbour, _as_vectors(like)), is_tail, 0, cache_modifier=".cg")
    acc = flat.reshape(like.shape[0] // 16, like.shape[1] // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
    return gl.convert_layout(acc.reshape(like.shape), like.type.layout, assert_trivial=True)
