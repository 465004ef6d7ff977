"""Decides which layers of a graph run in 8 bits, and which pass 8 bits on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import fx

from tridnn.dropin.quantization.layers import FoldedConv, QuantizedConv, Quantizer

Layer = TypeVar("Layer")

_LEAST_CHANNELS = 32  # of a group, in and out: the depth of an 8-bit MMA


def calls_of(kind: type[Layer], module: fx.GraphModule) -> dict[fx.Node, Layer]:
    layers = {node: module.get_submodule(str(node.target)) for node in module.graph.find_nodes(op="call_module")}
    return {node: layer for node, layer in layers.items() if isinstance(layer, kind)}


def choose(module: fx.GraphModule) -> dict[fx.Node, FoldedConv]:
    """The layers that gain by 8 bits. The others get a `refusal`, if they have none yet."""
    layers = calls_of(FoldedConv, module)
    for layer in layers.values():
        filters, channels = layer.weight.shape[:2]
        if min(channels, filters // layer.settings["groups"]) < _LEAST_CHANNELS:
            layer.refusal = layer.refusal or f"a group has fewer than {_LEAST_CHANNELS} channels"
    wide_enough = {node: layer for node, layer in layers.items() if not layer.refusal}
    for node, layer in wide_enough.items():
        is_chained = any(passes_8_bits(each, wide_enough) for each in (node, node.args[0]))
        if math.prod(layer.weight.shape[2:]) == 1 and not is_chained:
            layer.refusal = "to round the input of a lone 1x1 filter would take longer than it saves"
    return {node: layer for node, layer in wide_enough.items() if not layer.refusal}


def passes_8_bits(node: Any, chosen: Mapping[fx.Node, object]) -> bool:
    """Whether it is an 8-bit layer that only such layers read."""
    return node in chosen and all(user in chosen for user in node.users)


def unwire(module: fx.GraphModule) -> None:
    """Takes out the quantizers that `rewire` put in."""
    for node in calls_of(Quantizer, module):
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)


def rewire(module: fx.GraphModule) -> None:
    """Tells the 8-bit layers what to write, and calls their quantizers where the input is wide."""
    graph = module.graph
    wide, chosen = calls_of(FoldedConv, module), calls_of(QuantizedConv, module)
    rounded: dict[Any, Any] = {}  # each wide tensor's 8-bit copy, while nothing can have changed the tensor
    for node in list(graph.nodes):
        if node not in chosen:
            if node not in wide and node.op != "get_attr":
                rounded.clear()
            continue
        layer, (x, *residual) = chosen[node], node.args
        layer.writes_8_bits = passes_8_bits(node, chosen)
        if x not in rounded and (x not in chosen or not chosen[x].writes_8_bits):
            with graph.inserting_before(node):
                rounded[x] = graph.call_module(f"{node.target}.quantizer", (x,))
        if layer.writes_8_bits:  # TMA moves a residual only if it has the result's dtype
            residual = [rounded.get(each, each) for each in residual]
        node.args = (rounded.get(x, x), *residual)
    module.recompile()
