"""Gives a batch norm's gradient that of the activation which followed the norm, as our kernels take it.

hipDNN spells that as three nodes: the norm again on its saved statistics, the activation's gradient, and the norm's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tridnn.core.epilogue import Activation
from tridnn.graph.fusing.epilogues import other_operand
from tridnn.graph.fusing.uses import Uses
from tridnn.ir.nodes.batch_norm import BackwardNode, InferenceNode, TrainingNode
from tridnn.ir.nodes.node import Node
from tridnn.ir.nodes.pointwise import PointwiseNode
from tridnn.ir.tensors import Tensors


def with_activation_gradients(order: Sequence[Node], tensors: Tensors) -> list[Node]:
    uses, fused, absorbed = Uses(order, tensors), dict[Node, Node](), set[Node]()
    for node in order:
        if isinstance(node, BackwardNode) and (found := _with_activation(node, uses)):
            fused[node] = found
            absorbed.update(found.absorbed)
    return [fused.get(node, node) for node in order if node not in absorbed]


def _with_activation(node: BackwardNode, uses: Uses) -> BackwardNode | None:
    dz, tensors = node.inputs["dy"], uses.tensors
    gradient = uses.writers.get(dz)
    if not (isinstance(gradient, PointwiseNode) and gradient.direction == "backward"):
        return None
    forward = _forward_pass(gradient.inputs["in_1"], node, uses)
    if not forward or not all(_fits(each, node, tensors) for each in (gradient, *forward[:-1])):
        return None
    *adds, norm = forward
    inputs, outputs = {**node.inputs, "dy": gradient.inputs["in_0"], "bias": norm.inputs["bias"]}, dict(node.outputs)
    for add in adds:
        inputs["residual"] = other_operand(add, norm, tensors).uid
    if not uses.is_private(dz):  # it is also the residual's gradient, which the kernels can write
        if not adds or uses.is_read_before(dz, node) or uses.readers[dz].count(node) > 1:
            return None
        outputs["dresidual"] = dz
    absorbed: list[Node] = [gradient]
    for each in forward:  # they stay if the graph has another use for them
        if isinstance(each, TrainingNode) or not uses.is_private(each.result):
            break
        absorbed.insert(0, each)
    assert isinstance(gradient.function, Activation)
    return replace(node, inputs=inputs, outputs=outputs, activation=gradient.function, absorbed=tuple(absorbed))


def _forward_pass(uid: int, backward: BackwardNode, uses: Uses) -> list[Node]:
    """The nodes that give the activation's input, last first: perhaps an `add`, and the norm of `backward`."""
    if not uses.tensors[uid].virtual:
        return []
    writer = uses.writers[uid]
    if isinstance(writer, PointwiseNode) and writer.operation == "add" and len(set(writer.inputs.values())) == 2:
        norms = (uses.writers[each] for each in writer.inputs.values() if _is_its_output(each, backward, uses))
        return next(([writer, norm] for norm in norms), [])
    return [writer] if _is_its_output(uid, backward, uses) else []


def _is_its_output(uid: int, backward: BackwardNode, uses: Uses) -> bool:
    norm = uses.writers.get(uid)
    if not (isinstance(norm, InferenceNode | TrainingNode) and norm.result == uid and uses.tensors[uid].virtual):
        return False
    own, others = backward.operands, norm.operands
    return "invstd" in own and all(others.get(name) == own[name] for name in ("x", "weight", "mean", "invstd"))


def _fits(node: Node, backward: BackwardNode, tensors: Tensors) -> bool:
    """Whether the norm's kernels can compute it: it broadcasts nothing, and needs no more precision."""
    dims, operands = tensors[backward.inputs["x"]].dims, [tensors[uid] for uid in node.operands.values()]
    is_alike = all(tensor.dims == dims and tensor.is_float for tensor in operands)
    return is_alike and node.arithmetic_dtype(tensors).itemsize <= backward.arithmetic_dtype(tensors).itemsize
