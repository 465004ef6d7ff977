"""Trims what the forward graph will save, while it is still one graph with the backward one."""

from __future__ import annotations

import torch
from torch import fx

from tridnn.dropin.inductor.values import fake, has_static_sizes, is_ours, new_node

aten = torch.ops.aten


def rewrite(graph: fx.Graph) -> None:
    """Max pooling's gradient takes the input only for its shape. Inductor could recompute that, but not our norm."""
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        if is_ours(x := fake(node.args[1])) and has_static_sizes(x):
            with graph.inserting_before(node):
                one = new_node(graph, aten.full.default, [1] * x.dim(), 0, dtype=x.dtype, device=x.device)
                node.update_arg(1, new_node(graph, aten.expand.default, one, list(x.shape)))
