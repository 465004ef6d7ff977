"""Which node writes each tensor, and which read it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tridnn.ir.nodes.node import Node
from tridnn.ir.tensors import Tensors


class Uses:
    def __init__(self, order: Sequence[Node], tensors: Tensors) -> None:
        self.tensors, self.places = tensors, {node: place for place, node in enumerate(order)}
        self.writers = {uid: node for node in order for uid in node.outputs.values()}
        self.readers: dict[int, list[Node]] = defaultdict(list)  # once for each of its operands
        for node in order:
            for uid in node.inputs.values():
                self.readers[uid].append(node)

    def is_private(self, uid: int) -> bool:
        """Whether it is virtual and read once, so that fusion need not store it."""
        return self.tensors[uid].virtual and len(self.readers[uid]) == 1

    def is_read_before(self, uid: int, node: Node, apart_from: Sequence[Node] = ()) -> bool:
        return any(self.places[each] < self.places[node] for each in self.readers[uid] if each not in apart_from)
