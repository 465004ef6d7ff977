"""Chooses the TMA box that tiles the pixels: [samples, depth, height, width], each a power of two.

In a box of 192 pixels, the first extent above 1 has the factor of 3.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from tridnn.core.integers import cdiv
from tridnn.ops.conv.solvers.common.gemm_view import Axis

MAX_EXTENT = 256  # of a box along one dimension, counting the elements that it steps over
MAX_STEP = 8
_SCATTER_COST = 0.005  # per doubling of the samples in a box
_CROWDING_COST = 1.1  # measured, for boxes of 64 samples


class BoxAxis(NamedTuple):
    """One dimension to tile. With an `axis`, a box skips each tap that would read only padding."""

    positions: int
    step: int = 1  # between the elements that a box takes
    axis: Axis | None = None
    source_size: int = 0
    is_dgrad: bool = False
    is_apart: bool = False  # for the samples: a box takes only one, if it can
    halo_extent: int = 0  # if not 0, the box has this extent, and a halo that serves every tap

    def allows(self, extent: int) -> bool:
        if self.halo_extent:
            return extent == self.halo_extent
        return extent == 1 or (self.step <= MAX_STEP and extent * self.step <= MAX_EXTENT)


class Boxes(NamedTuple):
    extents: tuple[int, ...]
    counts: tuple[int, ...]
    visits: int  # pairs of a box and a tap that it does not skip
    outermost: int = 0  # the dimension that comes first in shared memory: that of the halo, if there is one

    @property
    def is_spread(self) -> bool:
        return self.extents[0] > 16

    @property
    def bits(self) -> tuple[int, ...]:
        return tuple((extent - 1).bit_length() for extent in self.extents)

    def part(self, volume: int) -> tuple[int, ...]:
        """The extents of the box's first `volume` pixels, as they lie in shared memory."""
        extents = list(self.extents)
        for dim in sorted((3, 2, 1, 0), key=lambda dim: dim == self.outermost):
            extents[dim] = min(extents[dim], volume)
            volume //= extents[dim]
        return tuple(extents)


@functools.lru_cache(maxsize=1024)
def choose_boxes(
    dims: tuple[BoxAxis, ...], volume: int, box_cost: float = 0.0, best_width: int = 1, is_shared: bool = False
) -> Boxes:
    """Finds the cheapest box of this volume. Each box costs `box_cost` visits, and more if narrower than `best_width`.

    `is_shared` says that many programs load the same box at once.
    """
    powers = [2**power for power in range(volume.bit_length())]
    lengths = [*powers, *(3 * power for power in powers if volume % 3 == 0)]
    visits = [{extent: _visits(dim, extent) for extent in lengths if dim.allows(extent)} for dim in dims]

    def boxes(extents: tuple[int, ...]) -> Boxes:
        counts = tuple(cdiv(dim.positions, extent) for dim, extent in zip(dims, extents, strict=True))
        total = math.prod(each[extent] for each, extent in zip(visits, extents, strict=True))
        return Boxes(extents, counts, total, max(place * bool(dim.halo_extent) for place, dim in enumerate(dims)))

    def cost(choice: Boxes) -> tuple[float, list[int]]:
        per_box = box_cost * max(best_width / choice.extents[-1], 1)
        # A box of many samples shares less of its memory with the next tap.
        scatter = 1 + _SCATTER_COST * math.log2(choice.extents[0])
        scatter *= math.inf if dims[0].is_apart and choice.extents[0] > 1 else 1
        scatter *= _CROWDING_COST if is_shared and choice.is_spread else 1
        return (choice.visits + per_box * math.prod(choice.counts)) * scatter, [-e for e in reversed(choice.extents)]

    spaces = (space for space in itertools.product(*visits[1:]) if volume % math.prod(space) == 0)
    choices = ((volume // math.prod(space), *space) for space in spaces)
    in_thirds = (each for each in choices if volume % 3 or next(extent for extent in each if extent > 1) % 3 == 0)
    return min(map(boxes, in_thirds), key=cost)


def _visits(dim: BoxAxis, extent: int) -> int:
    """Counts the pairs of a box and a tap along one dimension that are not skipped."""
    if (axis := dim.axis) is None:
        return cdiv(dim.positions, extent)
    if dim.halo_extent or axis.taps > MAX_EXTENT:  # of taps that are too many to count one by one, few are skipped
        return cdiv(dim.positions, extent) * axis.taps
    visits = 0
    for shift in range(-axis.pad, axis.reach - axis.pad, axis.dilation):
        if dim.is_dgrad:
            first, last = shift // axis.stride, shift // axis.stride + dim.source_size - 1
        else:
            first, last = cdiv(-shift, axis.stride), (dim.source_size - 1 - shift) // axis.stride
        first, last = max(first, 0), min(last, dim.positions - 1)
        visits += last // extent - first // extent + 1 if first <= last else 0
    return visits
