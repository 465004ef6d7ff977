"""Traces a model, and makes one FoldedConv of each convolution and the layers that the fusion rules chain to it.

`convert` traces block by block. 8-bit activations must cross blocks, so this traces as much of the model as FX can.
"""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from tridnn.core import compat
from tridnn.dropin.activations import ACTIVATIONS, activation_layer
from tridnn.dropin.fusion import BlockDataflow, kind_of
from tridnn.dropin.quantization.layers import FoldedConv
from tridnn.dropin.tracing import InPlaceProxy
from tridnn.fusion.batch_norm import BatchNorm, fold, inverse_std
from tridnn.fusion.rules import Chain, Role, match

_IDLE = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)  # in inference
_NAMES = "tridnn_names"  # in a graph's `meta`: the name that each of its layers has in the whole model


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return InPlaceProxy(node, self)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return _is_opaque(module) or not _has_convolution(module)

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        is_idle = type(module) in _IDLE or (type(module) is nn.Sequential and not module)
        if is_idle and len(args) == 1 and not _is_opaque(module):
            return args[0]
        return super().call_module(module, forward, args, kwargs)


def _is_opaque(module: nn.Module) -> bool:
    return compat.is_hooked(module) or "forward" in vars(module)


def _role(module: nn.Module) -> Role | None:
    role = kind_of(module)
    return None if role is Role.NORM or getattr(module, "padding_mode", "zeros") != "zeros" else role


def _has_convolution(block: nn.Module) -> bool:
    return any(_role(each) is Role.CONVOLUTION for each in block.modules() if each is not block)


def traced(model: nn.Module, keep: Collection[str], whole: bool, name: str = "") -> nn.Module:
    """The model as a graph. If it cannot be one, or `whole` is off, its children become graphs in place."""
    if name in keep:
        return model
    if _role(model) is Role.CONVOLUTION:
        result = fx.GraphModule((single := nn.Sequential(model)), _Tracer().trace(single))
        result.meta[_NAMES] = {"0": name}
        return result
    if not _has_convolution(model):
        return model
    if whole and not _is_opaque(model) and (graph := _graph_of(model)):
        result = fx.GraphModule(model, graph, type(model).__name__)
        calls = {str(node.target) for node in graph.nodes if node.op == "call_module"}
        result.meta[_NAMES] = {target: f"{name}.{target}".lstrip(".") for target in calls}
        for target in calls:
            if _has_convolution(leaf := result.get_submodule(target)):
                traced(leaf, keep, whole, result.meta[_NAMES][target])
        return result
    children = compat.children(model)
    for key, child in children.items():
        children[key] = child if child is None else traced(child, keep, whole, f"{name}.{key}".lstrip("."))
    return model


def _graph_of(model: nn.Module) -> fx.Graph | None:
    parameters = inspect.signature(model.forward).parameters.values()
    if any(each.default is not each.empty or each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
        return None  # a proxy would pass for an argument that the caller leaves out
    try:
        return _Tracer().trace(model)
    except Exception:  # the model's own code runs on proxies, and may raise anything
        return None


def _graphs_in(model: nn.Module) -> list[fx.GraphModule]:
    return [each for each in model.modules() if isinstance(each, fx.GraphModule) and _NAMES in each.meta]


@contextmanager
def watching_additions(model: nn.Module) -> Iterator[set[fx.Node]]:
    """Collects the additions that cannot be a residual's, since they have a parameter or unlike terms."""
    broadcasts = set()
    graphs = _graphs_in(model)
    additions = {n: n.target for each in graphs for n in each.graph.nodes if n.target in (operator.add, operator.iadd)}

    def watched(node: fx.Node, add: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def watch(a: Any, b: Any) -> Any:
            are_alike = type(a) is type(b) is Tensor and (a.shape, a.dtype) == (b.shape, b.dtype)
            if not are_alike or any(each.op == "get_attr" for each in node.all_input_nodes):
                broadcasts.add(node)
            return add(a, b)

        return watch

    for node, add in additions.items():
        node.target = watched(node, add)
    for graph in graphs:
        graph.recompile()
    yield broadcasts
    for node, add in additions.items():
        node.target = add


class _InferenceDataflow(BlockDataflow):
    """An epilogue takes only a residual of its result's shape and dtype."""

    def __init__(self, module: fx.GraphModule, layers: Sequence[fx.Node], broadcasts: set[fx.Node]) -> None:
        names = [str(node.target) for node in layers]
        super().__init__(layers, names, [_role(module.get_submodule(name)) for name in names])
        self._broadcasts = broadcasts

    def role(self, node: fx.Node) -> Role | None:
        return None if node in self._broadcasts else super().role(node)


def fold_convolutions(model: nn.Module, broadcasts: set[fx.Node], keep: Collection[str]) -> None:
    """Rewrites the graphs that `traced` made."""
    for module in _graphs_in(model):
        _fold_graph(module, broadcasts)
    for layer in model.modules():
        if isinstance(layer, FoldedConv) and any(f"{layer.name}.".startswith(f"{name}.") for name in keep):
            layer.refusal = "`keep` names it"


def _fold_graph(module: fx.GraphModule, broadcasts: set[fx.Node]) -> None:
    graph, names = module.graph, module.meta.pop(_NAMES)
    layers = _call_layers_as_values(graph)
    flow = _InferenceDataflow(module, layers, broadcasts)
    free_names = (name for count in itertools.count() if not hasattr(module, name := f"fused{count}"))
    for chain in match(list(graph.nodes), flow):
        if chain.roles[0] is Role.CONVOLUTION:
            _replace(module, chain, names, next(free_names))
    _call_layers_by_name(graph, layers)
    module.delete_all_unused_submodules()
    module.recompile()


def _call_layers_as_values(graph: fx.Graph) -> list[fx.Node]:
    """Gives layer calls the form that a block's trace has. Returns the nodes of the layers."""
    calls = graph.find_nodes(op="call_module")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        layers = {target: graph.create_node("get_attr", target) for target in dict.fromkeys(n.target for n in calls)}
    for node in calls:
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_method("__call__", (layers[node.target], *node.args), node.kwargs))
        graph.erase_node(node)
    return list(layers.values())


def _call_layers_by_name(graph: fx.Graph, layers: Sequence[fx.Node]) -> None:
    """Undoes that. FX takes the children of any other layer for unused."""
    for layer in layers:
        for node in list(layer.users):
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.call_module(str(layer.target), node.args[1:], node.kwargs))
            graph.erase_node(node)
        graph.erase_node(layer)


def _replace(module: fx.GraphModule, chain: Chain[fx.Node], names: dict[str, str], new_name: str) -> None:
    """Puts one call in the place of the chain's last node."""

    def layer(call: Any) -> Any:
        return module.get_submodule(call.args[0].target) if call.target == "__call__" else activation_layer(call)

    head: Any = chain.nodes[0]
    conv, operands, activation = layer(head), [head.args[1]], None
    scale, bias = None, None if conv.bias is None else conv.bias.detach().float().clone()
    for source, node, role in zip(chain.nodes, chain.nodes[1:], chain.roles[1:], strict=False):
        if role is Role.FOLDED_NORM:
            scale, bias = fold(_by_name, _statistics(layer(node)), scale, bias)
        elif role is Role.RESIDUAL:
            operands += [each for each in node.args if each is not source]
        elif role is Role.ACTIVATION:
            activation = ACTIVATIONS[type(function := layer(node))](function)
    settings = {key: getattr(conv, key) for key in ("stride", "padding", "dilation", "groups")}
    # Copies, since a layer may be called twice, and safetensors takes no tensors that share memory.
    name, weight = names[head.args[0].target], conv.weight.detach().clone()
    module.add_module(new_name, FoldedConv(name, settings | {"activation": activation}, weight, scale, bias))
    with module.graph.inserting_after(last := chain.nodes[-1]):
        last.replace_all_uses_with(module.graph.call_module(new_name, tuple(operands)))
    for node in reversed(chain.nodes):
        module.graph.erase_node(node)


def _statistics(norm: Any) -> BatchNorm[Tensor]:
    affine = (each if each is None else each.detach().float() for each in (norm.weight, norm.bias))
    return BatchNorm(norm.running_mean.float(), inverse_std(_by_name, norm.running_var.float(), norm.eps), *affine)


def _by_name(operation: str, *operands: object) -> Tensor:
    return getattr(torch, operation)(*operands)
