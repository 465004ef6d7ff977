"""How much memory a graph holds at each of our calls.

Only their operands count, since Inductor may never store its own results. So do only sizes that are not symbolic.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from torch import fx

from tridnn.dropin.inductor.lifting import Call
from tridnn.dropin.inductor.values import fake, has_static_sizes


class HeldMemory:
    def __init__(self, places: Mapping[fx.Node, int], calls: Mapping[fx.Node, Call]) -> None:
        self._places, self._ends, changes = places, dict[fx.Node, int](), [0] * (len(places) + 1)
        starts = {output: places[node] for node, call in calls.items() for output in call.outputs.values()}
        for operand in {*starts, *(each for node in calls for each in node.all_input_nodes)}:
            if operand.op != "placeholder" and has_static_sizes(fake(operand)):
                self._ends[operand] = end = max(places[each] for each in (operand, *operand.users))
                changes[starts.get(operand, places[operand])] += _bytes(operand)
                changes[end + 1] -= _bytes(operand)
        self._held = list(itertools.accumulate(changes))
        self._peak = max((self._held[places[node]] for node in calls), default=0)

    def peaks_higher_if_fused(self, earlier: fx.Node, later: fx.Node) -> bool:
        """A fused call keeps the inputs of its first part until its last part is done."""
        place = self._places[later]
        kept = sum(_bytes(each) for each in earlier.all_input_nodes if self._ends.get(each, place) < place)
        return self._held[place] + kept > self._peak


def _bytes(node: fx.Node) -> int:
    return fake(node).numel() * fake(node).itemsize
