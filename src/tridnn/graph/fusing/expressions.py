"""Joins the pointwise nodes that no epilogue took into expressions, each of which is one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tridnn.graph.fusing.uses import Uses
from tridnn.ir.nodes.node import Node
from tridnn.ir.nodes.pointwise import PointwiseNode, outside_inputs
from tridnn.ops.pointwise.expression import MAX_OPERANDS, MAX_TERMS


def expressions(nodes: Sequence[PointwiseNode], uses: Uses) -> dict[Node, list[PointwiseNode]]:
    """Takes them in running order. Returns each expression's nodes in that order, under its last, where it runs.

    A node joins an expression if its result is virtual, and read there and nowhere else.
    """
    found: dict[Node, list[PointwiseNode]] = {}
    lasts: dict[Node, Node] = {}  # of each node's expression
    for node in reversed(nodes):
        last, *others = {lasts.get(reader) for reader in uses.readers[node.result]} or {None}
        stays_inside = uses.tensors[node.result].virtual and not others and not node.converts(uses.tensors)
        if last and stays_inside and _fits(joined := [node, *found[last]]):
            found[last], lasts[node] = joined, last
        else:
            found[node], lasts[node] = [node], node
    return found


def _fits(nodes: Sequence[PointwiseNode]) -> bool:
    return len(nodes) <= MAX_TERMS and len(outside_inputs(nodes)) <= MAX_OPERANDS
