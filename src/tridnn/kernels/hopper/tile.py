"""An output tile of the Hopper GEMM, and the warps and shared memory that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Constant
from tridnn.core.target import Target

_MAX_STAGES = 8
_BOOKKEEPING_BYTES = 1024  # mbarriers, and Triton's own scratch


class GemmShape(NamedTuple):
    """The compile-time parameters of `persistent_gemm`."""

    BLOCK_M: Any
    BLOCK_N: Any
    BLOCK_K: Any
    CONSUMERS: Any
    STAGES: Any
    B_STAGES: Any  # fewer, if B has a halo
    TAPS: Any  # see Halo
    SHIFT: Any
    A_TRANSPOSED: Any  # a stage holds A as [BLOCK_K, BLOCK_M]
    B_TRANSPOSED: Any  # a stage holds B as [BLOCK_N, BLOCK_K]


class Halo(NamedTuple):
    """One load of B serves `taps` stages of A. Each reads it `shift` rows further on than the one before."""

    taps: int = 1
    shift: int = 0


@dataclass(frozen=True)
class WgmmaTile:
    block_m: int
    block_n: int
    result_itemsize: int
    promotes: bool = False  # the operands are fp8
    halo: Halo = Halo()  # noqa: RUF009 - immutable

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

    @property
    def b_rows(self) -> int:
        return self.block_n + (self.halo.taps - 1) * self.halo.shift

    def stages(self, block_k_bytes: int, target: Target, stores_from_registers: bool = False) -> int:
        """The most pipeline stages that fit beside the epilogue's shared memory, if that is needed."""
        epilogue_bytes = 0 if stores_from_registers else self.consumers * self.result_bytes
        rows = (target.shared_memory - _BOOKKEEPING_BYTES - epilogue_bytes) // block_k_bytes
        counts = range(1, _MAX_STAGES + 1)
        return sum(count * self.block_m + self._b_stages(count) * self.b_rows <= rows for count in counts)

    def _b_stages(self, stages: int) -> int:
        """So many that the producer, once it has a stage of A, knows that the next one of B is free."""
        return cdiv(stages - 1, self.halo.taps) + 1

    def shape(self, block_k: int, stages: int, transposed: tuple[bool, bool]) -> GemmShape:
        sizes = (self.block_m, self.block_n, block_k, self.consumers, stages, self._b_stages(stages))
        return GemmShape(*map(Constant, (*sizes, *self.halo, *transposed)))
