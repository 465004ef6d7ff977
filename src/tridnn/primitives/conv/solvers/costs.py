"""How long a TMA kernel takes, closely enough to rank its configs with no timing run.

The rates were fitted to what `find` measures on Hopper; docs/performance.md says how near the ranking comes.
"""

from __future__ import annotations

from typing import NamedTuple

from tridnn.core.target import Target
from tridnn.tiles.hopper import Tile


class Work(NamedTuple):
    tile: Tile
    tiles: int
    steps: float  # per tile
    depth_bytes: int  # of one step
    rows_fetched: int  # by TMA in one step
    stages: int
    least_traffic: int  # bytes of operands
    part_bytes: int  # that a second pass reads
    scattered: bool = False  # results leave through pointers, pixel by pixel


class Rates(NamedTuple):
    """Microseconds. Products and fetches slow down as more multiprocessors share the power and the L2 cache."""

    product: float = 0.26  # 128 by 128 by 128 bytes
    crowded_product: float = 0.086
    row: float = 0.00059
    crowded_row: float = 0.00068
    latency: float = 0.81  # of a fetch, which the stages in flight share
    tile: float = 0.55
    store: float = 0.63  # 32 KiB
    scattered_store: float = 0.89
    traffic: float = 0.32  # a megabyte
    second_pass: float = 1.7
    part_traffic: float = 0.47


RATES = Rates()


def microseconds(work: Work, target: Target, rates: Rates = RATES) -> float:
    tile = work.tile
    store = tile.result_bytes / 2**15 * (rates.scattered_store if work.scattered else rates.store)

    def wave(busy: float) -> float:
        product = tile.rows * tile.columns * work.depth_bytes / 128**3 * (rates.product + busy * rates.crowded_product)
        fetch = work.rows_fetched * (rates.row + busy * rates.crowded_row)
        summing = work.steps * _slowest(product, fetch, rates.latency / (work.stages - 1))
        return rates.tile + (_slowest(summing, store) if tile.teams == 2 and not work.scattered else summing + store)

    full_waves, rest = divmod(work.tiles, target.multiprocessors)
    waves = full_waves * wave(1) + (wave(rest / target.multiprocessors) if rest else 0)
    first_pass = _slowest(waves + store * (tile.teams - 1), work.least_traffic / 1e6 * rates.traffic)
    return first_pass + (rates.second_pass + work.part_bytes / 1e6 * rates.part_traffic if work.part_bytes else 0)


def _slowest(*overlapping: float) -> float:
    """A little over the longest, since things seldom overlap in full."""
    return sum(time**6 for time in overlapping) ** (1 / 6)
