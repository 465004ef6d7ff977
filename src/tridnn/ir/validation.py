"""Checks that nodes and tensors form a graph that can run, and sorts it topologically."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence

from tridnn.core.errors import InvalidArgumentError
from tridnn.ir.nodes.node import Node
from tridnn.ir.tensors import Tensors, look_up

MAX_NODES = 4096


def check_node(node: Node, tensors: Tensors) -> None:
    if node.position >= MAX_NODES:
        raise InvalidArgumentError(f"a graph may have at most {MAX_NODES} nodes")
    if not isinstance(node.name, str):
        raise InvalidArgumentError("its name must be a string")
    for uid in node.inputs.values():
        look_up(uid, tensors)
    for output in (look_up(uid, tensors) for uid in node.outputs.values()):
        if output.is_scalar:
            raise InvalidArgumentError(f"it writes {output}, which is a scalar")
        if output.spec.overlaps_itself:
            raise InvalidArgumentError(f"it writes {output}, whose strides {output.strides} make elements overlap")
    node.check_dtypes(tensors)
    node.problem(tensors)


def running_order(nodes: Sequence[Node], tensors: Tensors) -> list[Node]:
    """Sorts the nodes topologically. Raises on a cycle, a missing operand, or a graph with no output."""
    writers: dict[int, Node] = {}
    for node in nodes:
        for uid in node.outputs.values():
            if uid in writers:
                raise InvalidArgumentError(f"{node}: it writes {tensors[uid]}, and so does {writers[uid]}")
            writers[uid] = node
    for node in nodes:
        for uid in node.inputs.values():
            if tensors[uid].virtual and uid not in writers:
                raise InvalidArgumentError(f"{node}: an operand is missing: no node writes the virtual {tensors[uid]}")
    sources = {node: [writers[uid] for uid in node.inputs.values() if uid in writers] for node in nodes}
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        raise InvalidArgumentError(f"the graph has a cycle: {' -> '.join(map(str, error.args[1]))}") from None
    if all(tensors[uid].virtual for uid in writers):
        raise InvalidArgumentError("the graph has no output: no node writes a tensor that is not virtual")
    return _depth_first(sources)


def _depth_first(sources: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """Keeps the given order where that can run. Breadth first, more tensors would be alive at once."""
    done: dict[Node, None] = {}
    pending = list(reversed(list(sources)))
    while pending:
        if waiting := [node for node in sources[pending[-1]] if node not in done]:
            pending.append(waiting[0])
        else:
            done[pending.pop()] = None
    return list(done)
