"""How long a TMA kernel takes, closely enough to rank its configs with no timing run.

The rates were fitted to what `find` measures on Hopper; docs/performance.md says how near the ranking comes.
"""

from __future__ import annotations

from typing import NamedTuple

from tridnn.core.integers import cdiv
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

    product: float = 0.29  # 128 by 128 by 128 bytes
    crowded_product: float = 0.07
    row: float = 0.00058
    crowded_row: float = 0.00061
    least_step: float = 0.11
    latency: float = 0.7  # of a fetch, which the stages in flight share
    tile: float = 0.52
    store: float = 0.48  # 32 KiB
    scattered_store: float = 1.0
    traffic: float = 0.3  # a megabyte
    second_pass: float = 2.4
    part_traffic: float = 0.39


RATES = Rates()


def microseconds(work: Work, target: Target, rates: Rates = RATES) -> float:
    tile, waves = work.tile, cdiv(work.tiles, target.multiprocessors)
    crowding = work.tiles / (waves * target.multiprocessors)
    product = tile.rows * tile.columns * work.depth_bytes / 128**3 * (rates.product + crowding * rates.crowded_product)
    fetch = work.rows_fetched * (rates.row + crowding * rates.crowded_row)
    summing = work.steps * _slowest(product, fetch, rates.least_step, rates.latency / (work.stages - 1))
    store = tile.result_bytes / 2**15 * (rates.scattered_store if work.scattered else rates.store)
    per_tile = rates.tile + (_slowest(summing, store) if tile.teams == 2 else summing + store)
    first_pass = _slowest(waves * per_tile + store * (tile.teams - 1), work.least_traffic / 1e6 * rates.traffic)
    return first_pass + (rates.second_pass + work.part_bytes / 1e6 * rates.part_traffic if work.part_bytes else 0)


def _slowest(*overlapping: float) -> float:
    """A little over the longest, since things seldom overlap in full."""
    return sum(time**6 for time in overlapping) ** (1 / 6)
