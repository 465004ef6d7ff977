"""Fuses Dynamo's graph, in which a norm is still one node, and an operator may write to its input."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from tridnn.core.compat import tensors_in
from tridnn.core.epilogue import Activation
from tridnn.dropin.activations import ACTIVATIONS, activation_layer, is_activation
from tridnn.dropin.inductor import compat
from tridnn.dropin.inductor.values import has_static_strides, has_strides, is_ours, layout_of
from tridnn.fusion.rules import Chain, Role, match
from tridnn.ops.conv.functional import conv_bias_activation
from tridnn.ops.interpolate.functional import interpolate
from tridnn.ops.norm.op import FORWARD, Inputs, Norm, may_mask
from tridnn.runtime import stats

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_NORMS = (functional.batch_norm, functional.group_norm, functional.instance_norm)
_ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")
_IN_PLACE_ADDITIONS = (operator.iadd, "add_")
_PRODUCTS = (operator.mul, operator.imul, torch.mul, "mul", "mul_")
_TENSOR_ARGUMENTS = ("input", "weight", "bias", "running_mean", "running_var")


def fused_norm(*tensors: Any, activation: str, **settings: Any) -> Tensor:
    t, norm = Inputs(*tensors), Norm(activation=Activation.parse(activation), **settings)
    # The backward pass may keep the residual, and the model is free to change it later. Inductor drops the copy.
    return FORWARD(t if t.residual is None else t._replace(residual=t.residual.clone()), norm)[0]


def fused_convolution(*tensors: Any, **settings: Any) -> Tensor:
    return conv_bias_activation(*tensors, **settings)


def resized(*arguments: Any, **keywords: Any) -> Tensor:
    return interpolate(*arguments, **keywords)


TARGETS = (fused_norm, fused_convolution, resized)


def rewrite(graph: fx.Graph) -> None:
    chains = [chain for chain in match(list(graph.nodes), _Dataflow()) if chain.roles[0]]
    for chain in chains:
        head, *rest = chain.nodes
        if chain.refused:
            _count([*chain.nodes, chain.refused[0]], chain.refused[1])
        if chain.roles[0] is Role.NORM and (reason := _left_to_inductor(head, chain.nodes[-1])):
            _count(chain.nodes, reason)
        elif rest or chain.roles[0] is Role.NORM:
            _replace(chain)
    for node in graph.find_nodes(op="call_function", target=functional.interpolate):
        if _is_slow_in_inductor(node):
            node.target = resized


def _is_slow_in_inductor(interpolation: fx.Node) -> bool:
    """It scatters the gradient with atomics, and its trilinear forward pass takes several kernels."""
    arguments, y = _arguments(interpolation), _value(interpolation)
    x, mode = _value(arguments["input"]), arguments["mode"]
    if interpolation.all_input_nodes != [arguments["input"]] or not (is_ours(x) and is_ours(y)):
        return False
    has_our_strides = layout_of(x) and layout_of(y) == layout_of(x) and y.dim() > 3
    return bool(has_our_strides) and (mode == "trilinear" or (mode in ("bilinear", "bicubic") and y.requires_grad))


def _count(nodes: Sequence[fx.Node], refusal: str = "") -> None:
    names = (getattr(node.target, "__name__", str(node.target)) for node in nodes)
    stats.fusions[f"torch.compile: {' + '.join(names)}", refusal] += 1


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _conv_signature(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1): ...  # type: ignore[no-untyped-def]


def _arguments(call: fx.Node) -> dict[str, Any]:
    function: Any = _conv_signature if call.target in _CONVOLUTIONS else call.target
    bound = inspect.signature(function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _statistics(norm: fx.Node) -> str:
    if norm.target is functional.batch_norm:
        return "batch" if _arguments(norm)["training"] else "running"
    return "group" if norm.target is functional.group_norm else "instance"


def _left_to_inductor(norm: fx.Node, last: fx.Node) -> str | None:
    """Why Inductor does better with a batch norm, whose passes it can merge with those of its neighbours."""
    x, statistics = _arguments(norm)["input"], _statistics(norm)
    if statistics == "running" and not (x.target in _CONVOLUTIONS and len(x.users) == 1):
        return "on running statistics, and with no convolution to fold into, Inductor does as well"
    if statistics == "running" and _value(last).requires_grad:
        return "Inductor does as well with a frozen norm's gradient"
    if statistics != "batch" or any(reader.target in _CONVOLUTIONS for reader in last.users):
        return None
    if any(reader.target in _PRODUCTS for reader in last.users):
        return "Inductor merges it with the product that follows"
    return None if x.target in _CONVOLUTIONS else "with no convolution beside it, Inductor does as well"


class _Dataflow:
    def sources(self, node: fx.Node) -> Sequence[fx.Node]:
        return node.all_input_nodes

    def head(self, node: fx.Node) -> Role | None:
        if node.target not in (*_CONVOLUTIONS, *_NORMS):
            return None
        arguments, y = _arguments(node), _value(node)
        tensors = [each for name in _TENSOR_ARGUMENTS if (each := arguments.get(name)) is not None]
        if set(node.all_input_nodes) != set(tensors) or not all(map(is_ours, [y, *map(_value, tensors)])):
            return None
        if node.target in _CONVOLUTIONS:  # in training, a fused activation would have its input computed twice
            return None if y.requires_grad or y.dim() != _value(arguments["weight"]).dim() else Role.CONVOLUTION
        is_tracked = node.target is functional.instance_norm and arguments["running_mean"] is not None
        return Role.NORM if y.dim() > 2 and layout_of(y) and not is_tracked else None

    def roles(self, node: fx.Node, source: fx.Node) -> Sequence[Role]:
        if is_activation(node):
            return [Role.ACTIVATION]
        is_sum = node.op.startswith("call") and node.target in _ADDITIONS and not node.kwargs
        writes_the_other = node.target in _IN_PLACE_ADDITIONS and node.args[0] is not source
        return [Role.RESIDUAL] if is_sum and len(node.all_input_nodes) == 2 and not writes_the_other else []

    def refusal(self, chain: Chain[fx.Node], node: fx.Node, role: Role) -> str | None:
        last, result = chain.nodes[-1], _value(node)
        if len(last.users) > 1:
            return "the result between them has another reader"
        if not all(is_ours(each) and _is_like(each, _value(last)) for each in map(_value, node.all_input_nodes)):
            return "the residual has another shape or dtype than the result"
        if not (is_ours(result) and has_strides(result, _value(chain.nodes[0]).stride())):
            return "the sum would have other strides"
        if chain.roles[0] is Role.CONVOLUTION and result.requires_grad:
            return "gradients are recorded"
        return None if _may_run_at(chain, node) else "something that runs between them could change an operand"


def _is_like(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and compat.are_known_equal(one.shape, other.shape)


def _may_run_at(chain: Chain[fx.Node], later: fx.Node) -> bool:
    """Whether no node in between gets any of the chain's memory. One that gives nothing may switch a mode."""
    operands = [_value(each) for node in chain.nodes for each in node.all_input_nodes]
    node = chain.nodes[-1].next
    while node is not later:
        given = tensors_in([*map(_value, node.all_input_nodes)])
        is_inert = isinstance(_value(node), Tensor | torch.SymInt | torch.Size) or node.target is compat.log_api_usage
        if not is_inert or not all(map(compat.has_own_memory, given)):
            return False
        if any(compat.shares_memory(one, other) for one in given for other in operands):
            return False
        node = node.next
    return True


def _replace(chain: Chain[fx.Node]) -> None:
    head, last = chain.nodes[0], chain.nodes[-1]
    arguments, activation, residual = _arguments(head), "identity", None
    for source, node, role in zip(chain.nodes, chain.nodes[1:], chain.roles[1:], strict=False):
        if role is Role.RESIDUAL:
            residual = next(each for each in node.all_input_nodes if each is not source)
        else:
            layer = activation_layer(node)
            activation = ACTIVATIONS[type(layer)](layer)
    tensors = [arguments.pop(name, None) for name in _TENSOR_ARGUMENTS]
    with last.graph.inserting_after(last):
        if chain.roles[0] is Role.CONVOLUTION:
            settings = arguments | {"residual": residual, "activation": activation}
            fused = last.graph.call_function(fused_convolution, tuple(tensors[:3]), settings)
        else:
            settings = _norm_settings(head, last, activation, residual)
            fused = last.graph.call_function(fused_norm, (*tensors[:3], residual, *tensors[3:]), settings)
    fused.meta = dict(last.meta)
    last.replace_all_uses_with(fused)
    if len(chain.nodes) > 1:
        _count(chain.nodes)
    for node in reversed(chain.nodes):
        last.graph.erase_node(node)


def _norm_settings(norm: fx.Node, last: fx.Node, activation: str, residual: fx.Node | None) -> dict[str, Any]:
    arguments, y = _arguments(norm), _value(last)
    x = _value(arguments["input"])
    # Under autocast a group norm gives fp32, which a convolution would only round again.
    is_narrowed = all(_convolves(reader, last) and _value(reader).dtype == x.dtype for reader in last.users)
    may_be_last = layout_of(x) == "last" or (arguments["input"].target in _CONVOLUTIONS and has_static_strides(x))
    has_slopes = residual is not None and y.requires_grad and may_mask(Activation.parse(activation), x.shape[1])
    return {
        "statistics": _statistics(norm),
        "groups": arguments.get("num_groups", 1),
        "activation": activation,
        "fp32_output": y.dtype != x.dtype and not is_narrowed,
        "masked": bool(has_slopes and may_be_last),
        "layout": layout_of(y),
        "eps": float(arguments["eps"]),
        "momentum": float(arguments.get("momentum") or 0),
    }


def _convolves(reader: fx.Node, image: fx.Node) -> bool:
    return reader.target in _CONVOLUTIONS and reader.args[:1] == (image,) and image not in reader.args[1:]
