"""A graph as the fusion rules see it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tridnn.core.epilogue import IDENTITY, Activation
from tridnn.core.tensors import TensorSpec
from tridnn.fusion.rules import Chain, Role
from tridnn.graph.fusing.uses import Uses
from tridnn.graph.steps import Value
from tridnn.ir.nodes.batch_norm import BackwardNode, InferenceNode, TrainingNode
from tridnn.ir.nodes.node import Node
from tridnn.ir.nodes.pointwise import PointwiseNode
from tridnn.ir.nodes.products import ConvolutionNode, MatmulNode
from tridnn.ir.tensors import Tensors
from tridnn.ops.pointwise.problem import expanded


def channel_axis(head: Node) -> int:
    """The axis along which an epilogue's scale and bias lie."""
    return -1 if isinstance(head, MatmulNode) else 1


def other_operand(node: Node, source: Node, tensors: Tensors) -> Value:
    """The operand of a binary node that is not the result of `source`, broadcast to that."""
    uid = node.inputs["in_1" if node.inputs["in_0"] == source.result else "in_0"]
    return Value(uid, expanded(tensors[uid].spec, tensors[node.result].dims))


class GraphDataflow:
    """To the rules a matrix product is a convolution, whose channels are its columns."""

    def __init__(self, uses: Uses) -> None:
        self._uses, self._tensors = uses, uses.tensors
        self._heads: dict[Node, Node] = {}  # of the nodes that have joined a chain

    def sources(self, node: Node) -> Sequence[Node]:
        return [self._uses.writers[uid] for uid in node.inputs.values() if uid in self._uses.writers]

    def head(self, node: Node) -> Role | None:
        if isinstance(node, MatmulNode) or (isinstance(node, ConvolutionNode) and node.direction != "backward_weights"):
            return Role.CONVOLUTION
        return Role.NORM if isinstance(node, InferenceNode | TrainingNode) else None

    def roles(self, node: Node, source: Node) -> Sequence[Role]:
        head = self._heads.get(source, source)
        if isinstance(source, BackwardNode) or source.result not in node.inputs.values() or not self.head(head):
            return ()
        if isinstance(node, PointwiseNode):
            return self._pointwise_roles(node, source, channel_axis(head))
        if not isinstance(head, ConvolutionNode):
            return ()
        if isinstance(node, BackwardNode):
            return [Role.NORM] * (node.inputs["dy"] == source.result and head.direction == "backward_data")
        if isinstance(node, InferenceNode | TrainingNode) and node.inputs["x"] == source.result:
            return [Role.FOLDED_NORM if isinstance(node, InferenceNode) else Role.NORM]
        return ()

    def refusal(self, chain: Chain[Node], node: Node, role: Role) -> str | None:
        written = [uid for each in chain.nodes for uid in each.outputs.values()]
        if sum(uid in written for uid in node.inputs.values()) > 1:
            return "it reads more than the result"
        if any(self._uses.is_read_before(uid, node, chain.nodes) for uid in written):
            return "another reader comes first"
        keeps_result = isinstance(node, TrainingNode) or (isinstance(node, BackwardNode) and not node.absorbed)
        if not (keeps_result or self._uses.is_private(chain.nodes[-1].result)):
            return "the result between them has another reader"
        if isinstance(node, BackwardNode) and Role.BIAS in chain.roles:
            return "a dgrad's epilogue has no bias before a norm"
        # A norm's own epilogue computes in its precision. It reads the convolution's result as that is stored.
        owner, stored = chain.nodes[chain.last_head], self._tensors[chain.nodes[-1].result].dtype
        own = stored if role is Role.NORM else owner.arithmetic_dtype(self._tensors)
        if node.arithmetic_dtype(self._tensors) == torch.float64 != own:
            return "it needs more precision"
        self._heads[node] = chain.nodes[0]
        return None

    def _pointwise_roles(self, node: PointwiseNode, source: Node, axis: int) -> Sequence[Role]:
        is_floating = all(self._tensors[uid].dtype.is_floating_point for uid in node.operands.values())
        keeps_dims = self._tensors[node.result].dims == self._tensors[source.result].dims
        if node.direction != "forward" or not (is_floating and keeps_dims):
            return ()
        if isinstance(function := node.function, Activation):
            return [Role.IDENTITY if function == IDENTITY else Role.ACTIVATION]
        is_vector = function in ("add", "mul") and _varies_along(axis, other_operand(node, source, self._tensors).spec)
        if function == "add":
            return [Role.BIAS, Role.RESIDUAL] if is_vector else [Role.RESIDUAL]
        return [Role.SCALE] if is_vector else ()


def _varies_along(axis: int, spec: TensorSpec) -> bool:
    """Whether it varies along no other axis."""
    return {dim for dim, size in enumerate(spec.shape) if size > 1 and spec.strides[dim]} <= {axis % len(spec.shape)}
