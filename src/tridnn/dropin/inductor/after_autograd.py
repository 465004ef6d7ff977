"""Fuses a functional graph of aten's operators and ours: a forward, a backward or an inference graph."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tridnn.core.epilogue import IDENTITY, Activation
from tridnn.core.tensors import accumulator_dtype
from tridnn.dropin.inductor import compat
from tridnn.dropin.inductor.emitting import emit
from tridnn.dropin.inductor.lifting import Call, as_call
from tridnn.dropin.inductor.memory import HeldMemory
from tridnn.dropin.inductor.values import fake, is_ours, layout_of, new_node
from tridnn.fusion.rules import Chain, Role, match
from tridnn.ops.conv import op as conv_op
from tridnn.ops.conv_norm import op as conv_norm_op
from tridnn.ops.conv_norm.op import ConvNorm
from tridnn.ops.norm import op as norm_op
from tridnn.runtime import stats

aten = torch.ops.aten


def rewrite(graph: fx.Graph) -> None:
    calls = {node: call for node in list(graph.nodes) if (call := as_call(node))}
    flow = _Dataflow(graph, calls)
    chains = [chain for chain in match(list(graph.nodes), flow) if chain.nodes[0] in calls]
    for chain in chains:
        if len(chain.nodes) > 1:
            stats.fusions[flow.pattern(chain.nodes), ""] += 1
        if chain.refused:
            stats.fusions[flow.pattern([*chain.nodes, chain.refused[0]]), chain.refused[1]] += 1
    if chains:
        emit(graph, [call for chain in chains for call in _lowered(chain, flow)])


class _Dataflow:
    """A call stands for the nodes that pick its results."""

    def __init__(self, graph: fx.Graph, calls: dict[fx.Node, Call]) -> None:
        self.calls, self._places = calls, {node: place for place, node in enumerate(graph.nodes)}
        self._memory = HeldMemory(self._places, calls)

    def result(self, node: fx.Node) -> Any:
        """The image that an epilogue could go on with."""
        outputs = self.calls[node].outputs if node in self.calls else {"y": node}
        return outputs.get("y", outputs.get("dx"))

    def pattern(self, nodes: Sequence[fx.Node]) -> str:
        names = (self.calls[each].op.name if each in self.calls else str(each.target).split(".")[1] for each in nodes)
        return f"torch.compile: {' + '.join(names)}"

    def sources(self, node: fx.Node) -> Sequence[fx.Node]:
        """The latest first: of two dgrads that are added, the earlier is then the residual."""
        found: Any = (each.args[0] if each.target is operator.getitem else each for each in node.all_input_nodes)
        return sorted(found, key=self._places.__getitem__, reverse=True)

    def head(self, node: fx.Node) -> Role | None:
        call = self.calls.get(node)
        if not (call and call.op in (conv_op.FPROP, conv_op.BACKWARD) and self.result(node)):
            return None
        is_plain = call.attrs.padding_mode == "zeros" and not call.attrs.padding_name
        has_room = call.attrs.activation == IDENTITY and getattr(call.tensors, "scale", None) is None
        return Role.CONVOLUTION if has_room and (is_plain or call.op is conv_op.FPROP) else None

    def roles(self, node: fx.Node, source: fx.Node) -> Sequence[Role]:
        result, call, before = self.result(source), self.calls.get(node), self.calls.get(source)
        if before and not self.head(source):  # a norm came with its epilogue
            return []
        if call:
            between = call.tensors.x if call.op is norm_op.FORWARD else call.op is norm_op.BACKWARD and call.tensors.dy
            return [Role.NORM] if between is result else []
        if node.target is aten.add.Tensor and not node.kwargs and len(node.all_input_nodes) == 2:
            return [Role.RESIDUAL] if result in node.args and not (before and before.has("residual")) else []
        return [Role.ACTIVATION] if node.target is aten.relu.default and node.args[0] is result else []

    def refusal(self, chain: Chain[fx.Node], node: fx.Node, role: Role) -> str | None:
        conv, result = self.calls[chain.nodes[0]], self.result(chain.nodes[-1])
        others = [reader for reader in result.users if reader is not node]
        if role is Role.NORM:
            return self._norm_refusal(chain, node, others)
        if others:
            return "the result between them has another reader"
        if role is Role.ACTIVATION:
            return None if conv.op is conv_op.FPROP else "a dgrad's epilogue has no activation of its own"
        values = [fake(each) for each in (node, *node.all_input_nodes)]
        is_alike = all(is_ours(each) and each.dtype == values[0].dtype for each in values) and layout_of(values[0])
        if not (is_alike and all(compat.are_known_equal(each.shape, values[0].shape) for each in values)):
            return "the residual has another shape or dtype than the result"
        return None

    def _norm_refusal(self, chain: Chain[fx.Node], node: fx.Node, others: Sequence[fx.Node]) -> str | None:
        conv, norm, result = self.calls[chain.nodes[0]], self.calls[node], self.result(chain.nodes[-1])
        is_forward, is_frozen = norm.op is norm_op.FORWARD, "running" in norm.attrs.statistics
        if is_forward != (conv.op is conv_op.FPROP) or fake(result).dtype != fake(norm.tensors.x).dtype:
            return "the norm's direction or dtype is another"
        if is_frozen and (not is_forward or len(chain.nodes) > 1 or conv.has("residual") or not _can_fold(norm)):
            return "the norm on running statistics does not fold into the convolution"
        keeps_result = not is_frozen if is_forward else norm.attrs.activation == IDENTITY
        if list(norm.tensors).count(result) > 1 or (others and not keeps_result):
            return "the result between them has another reader"
        if is_forward and not is_frozen and self._memory.peaks_higher_if_fused(chain.nodes[0], node):
            return "to keep the convolution's input until the norm is done would raise the peak memory"
        # An earlier reader moves behind the fused call, and so must not lead to one of its operands.
        first_reader = min(map(self._places.__getitem__, result.users))
        is_ready = all(self._places[each] < first_reader for each in node.all_input_nodes)
        return None if is_ready else "the norm needs what another reader of the result gives"


def _can_fold(norm: Call) -> bool:
    return not (norm.attrs.masked or norm.attrs.fp32_output) and norm.has("running_var")


def _lowered(chain: Chain[fx.Node], flow: _Dataflow) -> list[Call]:
    head, last = flow.calls[chain.nodes[0]], chain.nodes[-1]
    if len(chain.nodes) == 1:
        return [head]
    residual, activation = getattr(head.tensors, "residual", None), IDENTITY
    for source, node, role in zip(chain.nodes, chain.nodes[1:], chain.roles[1:], strict=False):
        if role is Role.RESIDUAL:
            residual = next(each for each in node.all_input_nodes if each is not flow.result(source))
        elif role is Role.ACTIVATION:
            activation = Activation("relu")
    norm = flow.calls.get(last)
    result = flow.result(chain.nodes[-2] if norm else last)
    if head.op is conv_op.FPROP:
        conv = Call(
            head.op,
            head.tensors._replace(residual=residual),
            head.attrs._replace(activation=activation),
            {"y": result},
            chain.nodes,
        )
        return [_with_norm(conv, norm) if norm else conv]
    dy, w, attrs = head.tensors.dy, head.tensors.w, head.attrs._replace(wanted=())
    if norm:
        tensors = conv_norm_op.BackwardInputs(dy, w, residual, *norm.tensors[:4], *norm.tensors[7:])
        outputs = norm.outputs | ({"dy": result} if norm.attrs.activation == IDENTITY else {})
        dgrad = Call(conv_norm_op.BACKWARD, tensors, ConvNorm.of(attrs, norm.attrs), outputs, chain.nodes)
    else:
        dgrad = Call(conv_norm_op.DGRAD, conv_norm_op.DgradInputs(dy, w, residual), attrs, {"dx": result}, chain.nodes)  # type: ignore[arg-type]
    others = {name: node for name, node in head.outputs.items() if name != "dx"}
    wgrad = head._replace(attrs=head.attrs._replace(wanted=(0, *head.attrs.wanted[1:])), outputs=others)
    return [wgrad, dgrad] if others else [dgrad]


def _with_norm(conv: Call, norm: Call) -> Call:
    (x, w, _, bias, residual), attrs = conv.tensors, ConvNorm.of(conv.attrs, norm.attrs)
    if "running" not in norm.attrs.statistics:
        tensors = conv_norm_op.Inputs(x, w, bias, residual, *norm.tensors[1:])
        return Call(conv_norm_op.FORWARD, tensors, attrs, norm.outputs | {"x": conv.outputs["y"]}, conv.replaced)
    folded = conv_norm_op.FoldedInputs(x, w, *norm.tensors[1:])
    if bias is not None:
        with x.graph.inserting_before(conv.replaced[-1]):
            wide = new_node(
                x.graph, torch.ops.prims.convert_element_type.default, folded.mean, accumulator_dtype(fake(x).dtype)
            )
            folded = folded._replace(mean=new_node(x.graph, aten.sub.Tensor, wide, bias))
    return Call(conv_norm_op.FOLDED, folded, attrs, norm.outputs, conv.replaced)
