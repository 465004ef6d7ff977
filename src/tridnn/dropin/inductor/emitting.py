"""Puts calls of Ops into a graph. Images between them become channels-last, wherever nothing else can tell."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from tridnn.bindings import launch
from tridnn.bindings.op import Meta
from tridnn.core.compat import tensors_in
from tridnn.core.errors import TridnnError
from tridnn.core.options import current_env
from tridnn.dropin.inductor import compat
from tridnn.dropin.inductor.calls import CALLS, step_text, unpack
from tridnn.dropin.inductor.lifting import Call
from tridnn.dropin.inductor.values import (
    evaluate,
    fake,
    has_static_sizes,
    has_static_strides,
    is_channels_last,
    new_node,
)
from tridnn.ops.interpolate import op as interpolate_op
from tridnn.ops.norm import op as norm_op
from tridnn.ops.pool import op as pool_op
from tridnn.planner import background
from tridnn.planner.requests import Request
from tridnn.runtime.devices import target_of

aten = torch.ops.aten
_CONVERT, _STORE = torch.ops.prims.convert_element_type.default, aten.copy_.default
_FILTERS = ("w", "conv_w", "dw")
# A convolution prefers channels-last. These take the layout of one operand.
_FOLLOWS: dict[object, str] = {
    **dict.fromkeys((norm_op.FORWARD, norm_op.BACKWARD, pool_op.FORWARD, interpolate_op.FORWARD), "x"),
    **dict.fromkeys((pool_op.BACKWARD, interpolate_op.BACKWARD), "dy"),
}
_FEWEST_CHANNELS = 8  # thinner images are rewritten by the solvers, whatever their layout
_READERS_OF_STRIDES = ("as_strided", "resize", "view_as_complex", "view.dtype", "set_", "sym_stride", "sym_storage")


def emit(graph: fx.Graph, calls: Sequence[Call]) -> None:
    may_transpose = _strides_are_hidden(graph)
    emitted, successors = dict[fx.Node, Call](), dict[fx.Node, fx.Node]()
    for call in map(_with_wide_filter_gradient, calls):
        node, outputs = _insert(graph, call)
        emitted[node] = call
        successors |= {call.outputs[name]: output for name, output in outputs.items()}
    for old, new in successors.items():
        old.replace_all_uses_with(new)
    replaced = {node for call in emitted.values() for node in call.replaced}
    for node in reversed(graph.nodes):
        if node in replaced or (node.target is operator.getitem and node.args[0] in replaced):
            graph.erase_node(node)
    compat.sort_topologically(graph)
    changed: set[fx.Node] = set()
    for node in graph.nodes:
        if node in emitted:
            _update_in_place(node)
            _lay_out(node, emitted[node], may_transpose)
        elif changed.isdisjoint(node.all_input_nodes) or not compat.can_evaluate_again(node):
            continue
        evaluate(node)
        changed.add(node)


def _strides_are_hidden(graph: fx.Graph) -> bool:
    """Whether intermediate results may take other strides. Inductor restores those of the graph's outputs."""
    values = (each for node in graph.nodes for each in tensors_in(fake(node)))
    # The backward graph learns of the new strides of saved tensors as numbers.
    are_static = all(map(has_static_strides, values))
    return are_static and compat.restores_output_strides(graph) and not any(map(_reads_strides, graph.nodes))


def _reads_strides(node: fx.Node) -> bool:
    if compat.is_higher_order(node.target):
        return True
    if node.op != "call_function" or not str(node.target).removeprefix("aten.").startswith(_READERS_OF_STRIDES):
        return False
    # Global average pooling has these on its result and on its gradient, which have but one order.
    source: Any = node.args[0]
    is_flat = source.target is aten.mean.dim and fake(source).shape[2:].numel() == 1
    return not (is_flat or source.target in (aten.full.default, aten.as_strided_scatter.default))


def _with_wide_filter_gradient(call: Call) -> Call:
    """Under autocast wgrad writes fp32 at once, which saves a launch and a rounding."""
    readers = list(call.outputs["dw"].users) if "dw" in call.outputs else []
    if len(readers) == 1 and readers[0].target is _CONVERT and fake(readers[0]).dtype == torch.float32:
        return call._replace(outputs=call.outputs | {"dw": readers[0]}, replaced=[readers[0], *call.replaced])
    return call


def _insert(graph: fx.Graph, call: Call) -> tuple[fx.Node, dict[str, fx.Node]]:
    """Adds the call, and gives the node of each of its outputs that is used.

    Its step is yet to be written. New running statistics are outputs too, until the graph is in its final order.
    """
    op, tensors = call.op, call.tensors
    names = list(op.infer(op.tensors(*map(fake, tensors)), call.attrs))
    mutable = [name for name in op.mutates(call.attrs) if call.has(name)]
    is_read = any(name in call.outputs for name in mutable)  # not when a checkpoint recomputes the norm
    updated = [getattr(tensors, name) for name in mutable if is_read]
    with graph.inserting_before(call.replaced[-1]):
        node = graph.call_function(CALLS[len(names)], (list(tensors._replace(**dict.fromkeys(mutable))), updated, ""))
        node.meta = {key: value for key, value in call.replaced[-1].meta.items() if key in ("stack_trace", "custom")}
        places = {name: place for place, name in (*enumerate(names), *enumerate(mutable, -len(mutable)))}
        used = [name for name in places if name in call.outputs]
        if len(names) == 1:
            return node, dict.fromkeys(used, node)
        return node, {name: graph.call_function(operator.getitem, (node, places[name])) for name in used}


def _update_in_place(node: Any) -> None:
    """Has the kernel update the graph's own input, where that only goes there and is overwritten; or else a copy."""
    graph, updated = node.graph, list(node.args[1])
    items = {item.args[1]: item for item in node.users if item.target is operator.getitem}
    for place, old in enumerate(node.args[1], -len(updated)):
        new = items.get(place)
        readers = [reader for reader in old.users if reader is not node and reader.op != "output"]
        is_stored = [(each.target, each.args, len(each.users)) for each in readers] == [(_STORE, (old, new), 0)]
        if new and is_stored and len(new.users) == 1:
            graph.erase_node(readers[0])
        else:
            with graph.inserting_before(node):
                updated[place] = new_node(graph, aten.clone.default, old)
        if new:
            new.replace_all_uses_with(updated[place])
            graph.erase_node(new)
    node.update_arg(1, updated)


def _lay_out(node: fx.Node, call: Call, may_transpose: bool) -> None:
    """Chooses the layouts of a call's outputs, and has Inductor bring its images in the same."""
    arguments: Any = fx.map_arg(node.args, fake)
    op, (given, updated, _) = call.op, arguments
    tensors, as_given = op.tensors(*given), (*_FILTERS, "x") if op is pool_op.BACKWARD else _FILTERS
    transposes = may_transpose and (op not in _FOLLOWS or is_channels_last(getattr(tensors, _FOLLOWS[op])))

    def is_last(name: str, value: Tensor) -> bool:
        is_wide = transposes and name not in _FILTERS and value.dim() > 2 and value.shape[1] >= _FEWEST_CHANNELS
        return is_wide or name == "mask" or is_channels_last(value)

    outputs = []
    for name, meta in op.infer(tensors, call.attrs).items():
        value = fake(call.outputs[name]) if name in call.outputs else meta.empty(tensors[0])
        outputs.append((value.dtype, is_last(name, value)))
    node.update_arg(2, step := step_text(op, call.attrs, outputs))
    wanted = [
        value
        if value is None or name in as_given
        else Meta.dense(value.shape, value.dtype, is_last(name, value)).empty(value)
        for name, value in zip(tensors._fields, given, strict=True)
    ]
    node.meta["eager_input_vals"] = (wanted, updated, step), {}
    _compile_ahead(wanted, updated, step)


def _compile_ahead(*arguments: Any) -> None:
    """The workers compile our kernels while Inductor compiles its own."""
    op, tensors, attrs = unpack(*arguments)
    if tensors[0].is_cuda and all(each is None or has_static_sizes(each) for each in tensors):
        with suppress(TridnnError):  # the call itself will name the cause
            env = current_env()
            problems = launch.describe(op, tensors, attrs, env)[1]
            background.compile_ahead(Request(tuple(problems), target_of(tensors[0].device), env.options))
