"""Decides which layers of a graph run in 8 bits, and which pass 8 bits on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import fx

from tridnn.dropin.quantization.layers import FoldedConv, QuantizedConv, Quantizer

_LEAST_CHANNELS = 32  # of a group, in and out: the depth of an 8-bit MMA


def folded_layers(module: fx.GraphModule) -> dict[fx.Node, FoldedConv]:
    layers = {node: module.get_submodule(str(node.target)) for node in module.graph.find_nodes(op="call_module")}
    return {node: layer for node, layer in layers.items() if isinstance(layer, FoldedConv)}


def choose(module: fx.GraphModule) -> dict[fx.Node, FoldedConv]:
    """The layers that gain by 8 bits. The others get a `refusal`, if they have none yet."""
    layers = folded_layers(module)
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


def rewire(module: fx.GraphModule, chosen: Mapping[fx.Node, tuple[Quantizer, QuantizedConv]]) -> None:
    """Puts in the 8-bit layers, and their quantizers where the input is wide."""
    graph, layers = module.graph, folded_layers(module)
    rounded: dict[Any, Any] = {}  # each wide tensor's 8-bit copy, while nothing can have changed the tensor
    for node in list(graph.nodes):
        if node not in layers and node.op != "get_attr":
            rounded.clear()
        if node not in chosen:
            continue
        (quantizer, layer), (x, *residual) = chosen[node], node.args
        setattr(module, node.target, layer)
        if x not in rounded and (x not in chosen or chosen[x][1].output_scale is None):
            module.add_module(name := f"{node.target}_input", quantizer)
            with graph.inserting_before(node):
                rounded[x] = graph.call_module(name, (x,))
        if layer.output_scale is not None:  # TMA moves a residual only if it has the result's dtype
            residual = [rounded.get(each, each) for each in residual]
        node.args = (rounded.get(x, x), *residual)
    module.recompile()
