"""Reads a node of a functional graph as a call of one of our Ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from tridnn.bindings.op import Op
from tridnn.bindings.torch_ops import mutated
from tridnn.dropin.inductor.values import fake, is_ours, layout_of
from tridnn.ops.conv import op as conv_op
from tridnn.ops.conv.functional import attrs_of
from tridnn.ops.norm import op as norm_op
from tridnn.ops.pool import op as pool_op

aten = torch.ops.aten
_GRADIENTS = ("dx", "dw", "db")


class Call(NamedTuple):
    op: Op[Any, Any]
    tensors: Any  # of nodes
    attrs: Any
    outputs: dict[str, fx.Node]  # the nodes that give them now, and the new values of what the Op mutates
    replaced: Sequence[fx.Node]

    def has(self, operand: str) -> bool:
        return getattr(self.tensors, operand, None) is not None


def as_call(node: fx.Node) -> Call | None:
    """None for another operator, and where our kernels would not take the operands."""
    if node.target not in _READERS or not all(isinstance(fake(each), torch.Tensor) for each in node.all_input_nodes):
        return None
    call = _READERS[node.target](node, *node.args)
    numbers = (each for name, each in call.tensors._asdict().items() if each and name not in ("mask", "indices"))
    are_dense = call.outputs and all(layout_of(fake(each)) for each in call.outputs.values())
    return call if are_dense and all(map(is_ours, map(fake, numbers))) else None


def _convolution(node: fx.Node, x: Any, w: Any, bias: Any, *settings: Any) -> Call:
    return Call(conv_op.FPROP, conv_op.Inputs(x, w, None, bias), attrs_of(*settings), {"y": node}, [node])


def _convolution_backward(node: fx.Node, dy: Any, x: Any, w: Any, _bias_sizes: Any, *settings: Any) -> Call:
    tensors = conv_op.BackwardInputs(dy, x, w)
    return _only_used(Call(conv_op.BACKWARD, tensors, attrs_of(*settings[:-1]), _items(node, _GRADIENTS), [node]))


def _only_used(call: Call) -> Call:
    return call._replace(attrs=call.attrs._replace(wanted=tuple(int(name in call.outputs) for name in _GRADIENTS)))


def _max_pool_backward(node: fx.Node, dy: Any, x: Any, *rest: Any) -> Call:
    """Inductor's takes four times as long as ours."""
    *window, ceil_mode, indices = rest
    size, stride, padding, dilation = map(tuple, window)
    pool = pool_op.Pool("max", 2, size, stride, padding, dilation, ceil_mode, gives_indices=True)
    return Call(pool_op.BACKWARD, pool_op.BackwardInputs(dy, indices, x), pool, {"dx": node}, [node])


def _our_operator(node: fx.Node, *arguments: Any) -> Call:
    op = _OURS[node.target]
    tensors, attrs = op.torch_op.unpack(arguments)
    values = op.tensors(*map(fake, tensors))
    call = Call(op, tensors, attrs, _items(node, [*op.infer(values, attrs), *mutated(op, values, attrs)]), [node])
    return _only_used(call) if op is conv_op.BACKWARD else call


def _items(node: fx.Node, names: Sequence[str]) -> dict[str, fx.Node]:
    """The one node that picks each result that is used."""
    items: dict[str, fx.Node] = {}
    for item in list(node.users):
        if (first := items.setdefault(names[item.args[1]], item)) is not item:  # type: ignore[index]
            item.replace_all_uses_with(first)
            node.graph.erase_node(item)
    return items


_OURS: dict[object, Any] = {
    op.torch_op.overload: op for op in (conv_op.FPROP, conv_op.BACKWARD, norm_op.FORWARD, norm_op.BACKWARD)
}
_READERS: dict[object, Callable[..., Call]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    **dict.fromkeys(_OURS, _our_operator),
}
