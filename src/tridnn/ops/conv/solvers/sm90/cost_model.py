"""A cost model of the TMA kernels, close enough to rank their configs with no timing run.

The rates were fitted to the times of each config on an H200, and `traffic` and `spread_dephasing` then raised by hand.
docs/performance.md says how near the ranking comes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from tridnn.core.integers import cdiv
from tridnn.core.schedule import View
from tridnn.core.target import Target
from tridnn.kernels.hopper.pipeline import widths
from tridnn.kernels.hopper.tile import WgmmaTile

C = TypeVar("C")

MAX_CONFIGS = 6  # a solver offers this many of those that it ranks


class TmaLoad(NamedTuple):
    """What TMA loads of one operand in one mainloop step."""

    rows: float
    row_bytes: int
    reuse: int  # tiles that load the same data
    ragged: float = 0  # the fraction of rows that end past their tensor
    straddling: bool = False  # rows share cache lines with others of the step
    misaligned: bool = False  # and even sectors of 32 bytes

    @staticmethod
    def of_image(image: View, pixels: float, strip: int, reuse: int) -> TmaLoad:
        channels = image.shape[2]
        ragged = bool(channels % strip) / cdiv(channels, strip)
        stride, itemsize = image.strides[5], image.dtype.itemsize
        return TmaLoad(pixels, strip * itemsize, reuse, ragged, stride % strip > 0, stride * itemsize % 32 > 0)


class GemmWork(NamedTuple):
    """One launch of a persistent GEMM."""

    tile: WgmmaTile
    tiles: int
    steps: float  # per tile
    loads: tuple[TmaLoad, TmaLoad]
    boxes: float  # that one step loads
    least_traffic: int  # bytes of operands
    partial_bytes: int  # that the split-K reduction reads
    unevenness: float = 1  # the longest tile's steps, over the mean
    store_vector: int = 0  # the pixels that a thread stores at once, or 0 if the epilogue stores channels
    overhang: float = 1  # the rows that tiles compute, over those that the result has
    widest_mma: int = 256  # columns
    stream_k: bool = False
    is_spread: bool = False  # a box has many samples, so neighbouring taps share no loads


class Rates(NamedTuple):
    """Costs in microseconds. MMAs and loads slow down as more multiprocessors share the power and L2."""

    mma: float = 0.25  # 128 by 128 by 128 bytes
    contended_mma: float = 0.067
    narrow_mma: float = 0.0041  # more, for each further instruction that 256 columns take
    row: float = 0.00034
    ragged_row: float = 0.00051
    straddling_row: float = 0.00025
    misaligned_row: float = 0.00061
    box: float = 0.0086
    contended_load: float = 0.0051  # a kilobyte
    unshared_load: float = 0.0051  # more, for a kilobyte that no other tile loads
    latency: float = 0.84  # of a load, which the stages in flight share
    tile: float = 0.15
    store: float = 0.78  # 32 KiB
    pixel_store: float = 1.1  # more, if each thread stores one pixel at a time
    exposed_store: float = 0.26  # the fraction that a second consumer does not hide
    traffic: float = 0.28  # a megabyte
    launch: float = 2.7
    reduce: float = 1.1
    partial_traffic: float = 0.41
    stream_k: float = 2.2
    handover: float = 2.8  # of 128 by 128 accumulators
    overhang: float = 0.05  # an exponent
    dephasing: float = 1.2  # a factor: under stream-K, programs no longer ask L2 for the same data at the same time
    spread_dephasing: float = 1.8


RATES = Rates()


def shortlist(best: C, ranked: Sequence[C], basic: Sequence[C], *others: C) -> list[C]:
    """What a solver offers: `best`, then in ranked order the first few, the first basic ones, and `others`."""
    offered = {*ranked[:MAX_CONFIGS], *basic[:MAX_CONFIGS], *others}
    return list(dict.fromkeys([best, *filter(offered.__contains__, ranked)]))


def microseconds(work: GemmWork, transforms: int, target: Target, rates: Rates = RATES) -> float:
    """Estimates a schedule's time. Layout transforms count only as launches: all configs copy the same bytes."""
    tile = work.tile
    store_bytes = tile.block_m * tile.block_n * max(tile.result_itemsize, 2)  # 8 bits take as many instructions as 16
    store = store_bytes / 2**15 * (rates.store + (work.store_vector and rates.pixel_store / work.store_vector))
    mmas = tile.block_m * tile.block_n * tile.block_k_bytes / 128**3
    instructions = sum(cdiv(width, work.widest_mma) for width in widths(tile.block_n))
    lone_mma = rates.mma + rates.narrow_mma * (256 / tile.block_n * instructions - 1)
    lone_load = work.boxes * rates.box + sum(each.rows * _row_cost(each, rates) for each in work.loads)
    contention = sum(
        each.rows * each.row_bytes / 1024 * (rates.contended_load + rates.unshared_load / each.reuse)
        for each in work.loads
    )
    if work.stream_k:
        contention *= rates.spread_dephasing if work.is_spread else rates.dephasing

    def wave(busy: float, steps: float) -> float:
        mma = mmas * (lone_mma + busy * rates.contended_mma)
        mainloop = steps * _slowest(mma, lone_load + busy * contention, rates.latency / (tile.stages - 1))
        return rates.tile + (
            _slowest(mainloop, store) + rates.exposed_store * store if tile.consumers == 2 else mainloop + store
        )

    earlier_waves, rest = divmod(work.tiles - 1, target.multiprocessors)
    if work.stream_k:
        last_waves = 1 + (rest + 1) / target.multiprocessors
        last = max(last_waves * wave(1, work.steps), wave(1, work.steps * work.unevenness))
        handover = rates.handover * tile.block_m * tile.block_n / 128**2 / tile.consumers
        waves = (earlier_waves - 1) * wave(1, work.steps) + last + rates.stream_k + handover
    else:
        last_steps = work.steps * work.unevenness ** (1 / (earlier_waves + 1))  # over several waves, it evens out
        waves = earlier_waves * wave(1, work.steps) + wave((rest + 1) / target.multiprocessors, last_steps)
    gemm = _slowest(waves + store * (tile.consumers - 1), work.least_traffic / 1e6 * rates.traffic)
    gemm *= work.overhang**rates.overhang
    reduce = rates.reduce + work.partial_bytes / 1e6 * rates.partial_traffic if work.partial_bytes else 0
    return gemm + reduce + rates.launch * (1 + transforms)


def _row_cost(load: TmaLoad, rates: Rates) -> float:
    awkward = load.straddling * rates.straddling_row + load.misaligned * rates.misaligned_row
    return rates.row + load.ragged * rates.ragged_row + awkward


def _slowest(*overlapping: float) -> float:
    """A soft maximum: a little over the longest time, since work seldom overlaps in full."""
    return sum(time**6 for time in overlapping) ** (1 / 6)
