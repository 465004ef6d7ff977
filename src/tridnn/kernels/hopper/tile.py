"""An output tile of the Hopper GEMM, and the warps and shared memory that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Constant
from tridnn.core.target import TARGETS

_MAX_STAGES = 8
_SHARED_BYTES = TARGETS["sm_90"].shared_memory - 3 * 1024  # less the mbarriers, and Triton's own scratch


class GemmShape(NamedTuple):
    """The compile-time parameters of `persistent_gemm`."""

    BLOCK_M: Any
    BLOCK_N: Any  # a power of two, or 192
    BLOCK_K: Any
    CONSUMERS: Any
    STAGES: Any
    B_STAGES: Any  # fewer, if B has a halo
    TAPS: Any  # see Halo
    SHIFT: Any
    CHUNK: Any  # the columns that the epilogue takes at a time
    BUFFERS: Any  # that a consumer has for chunks: one, or one for each
    A_TRANSPOSED: Any  # a stage holds A as [BLOCK_K, BLOCK_M]
    B_TRANSPOSED: Any  # a stage holds B as [BLOCK_N, BLOCK_K]


class Halo(NamedTuple):
    """One load of B serves `taps` stages of A. Each reads it `shift` rows further on than the one before."""

    taps: int = 1
    shift: int = 0


class Staging(Enum):
    """How much of a tile the epilogue keeps in shared memory."""

    NONE = auto()  # it stores from registers
    CHUNK = auto()
    SHORT_CHUNK = auto()  # threads store single elements, whose addresses fill the registers
    LONG_CHUNK = auto()  # threads store runs of columns, or hold columns that cannot be split
    TILE = auto()  # it loads a tile of the result's shape


@dataclass(frozen=True)
class WgmmaTile:
    block_m: int
    block_n: int
    block_k_bytes: int
    result_itemsize: int
    staging: Staging = Staging.CHUNK
    may_ping_pong: bool = True
    promotes: bool = False  # the operands are fp8
    halo: Halo = Halo()  # noqa: RUF009 - immutable

    @property
    def fits(self) -> bool:
        """Whether the accumulators fit in the registers, and a pipeline in shared memory."""
        return self.stages > 2 and not (self.promotes and self.block_n > 128)

    @property
    def consumers(self) -> int:
        """Two, where one warpgroup can hold the accumulator."""
        accumulators = self.block_m * self.block_n * (2 if self.promotes else 1)
        return 2 if self.may_ping_pong and accumulators <= 128 * 128 else 1

    @property
    def warps(self) -> int:
        return 4 if self.consumers == 2 else self.block_m // 16

    @property
    def b_rows(self) -> int:
        return self.block_n + (self.halo.taps - 1) * self.halo.shift

    @cached_property
    def chunk(self) -> int:
        """Takes 16 KiB, or 32 where that costs no stage. A sixth stage is worth up to 15% to a short sum."""
        widest = self.block_n & -self.block_n
        small, large = (min(size // (self.block_m * self.result_itemsize), widest) for size in (2**14, 2**15))
        if columns := {Staging.SHORT_CHUNK: 64, Staging.LONG_CHUNK: 128}.get(self.staging):
            return min(columns, widest)
        return large if self.staging == Staging.CHUNK and self._stages(large) == self._stages(small) else small

    @cached_property
    def stages(self) -> int:
        return self._stages({Staging.NONE: 0, Staging.TILE: self.block_n}.get(self.staging, self.chunk))

    def _stages(self, staged_columns: int) -> int:
        """The most that fit beside the epilogue's shared memory."""
        epilogue_bytes = self.consumers * staged_columns * self.block_m * self.result_itemsize
        rows = (_SHARED_BYTES - epilogue_bytes) // self.block_k_bytes
        counts = range(1, _MAX_STAGES + 1)
        return sum(count * self.block_m + self._b_stages(count) * self.b_rows <= rows for count in counts)

    def _b_stages(self, stages: int) -> int:
        """So many that the producer, once it has a stage of A, knows that the next one of B is free."""
        return cdiv(stages - 1, self.halo.taps) + 1

    def shape(self, block_k: int, transposed: tuple[bool, bool]) -> GemmShape:
        sizes = (self.block_m, self.block_n, block_k, self.consumers, self.stages, self._b_stages(self.stages))
        buffers = self.block_n // self.chunk if self.staging == Staging.TILE else 1
        return GemmShape(*map(Constant, (*sizes, *self.halo, self.chunk, buffers, *transposed)))
