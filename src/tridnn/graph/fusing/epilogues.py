"""A graph as the fusion rules see it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tridnn.core.epilogue import IDENTITY, Activation
from tridnn.core.tensors import REAL_DTYPE_NAMES, TensorSpec
from tridnn.fusion.rules import Chain, Role
from tridnn.graph.fusing.scales import is_per_tensor
from tridnn.graph.fusing.uses import Uses
from tridnn.ir.nodes.batch_norm import BackwardNode, InferenceNode, TrainingNode
from tridnn.ir.nodes.node import Node
from tridnn.ir.nodes.pointwise import PointwiseNode
from tridnn.ir.nodes.products import ConvolutionNode, MatmulNode, is_scaled
from tridnn.ir.tensors import GraphTensor, Tensors
from tridnn.ops.pointwise.problem import expanded

_SCALED_RESULTS = REAL_DTYPE_NAMES.keys() - {torch.float64}


def channel_axis(head: Node) -> int:
    """The axis along which an epilogue's scale and bias lie."""
    return -1 if isinstance(head, MatmulNode) else 1


def other_operand(node: Node, source: Node, tensors: Tensors) -> GraphTensor:
    """The operand of a binary node that is not the result of `source`."""
    return tensors[node.inputs["in_1" if node.inputs["in_0"] == source.result else "in_0"]]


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
            return self._pointwise_roles(node, source, head)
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
        if role is Role.NORM and is_scaled(chain.nodes[0], self._tensors):
            return "an 8-bit convolution measures no statistics"
        if isinstance(node, BackwardNode) and Role.BIAS in chain.roles:
            return "a dgrad's epilogue has no bias before a norm"
        # A norm's own epilogue computes in its precision. It reads the convolution's result as that is stored.
        owner, stored = chain.nodes[chain.last_head], self._tensors[chain.nodes[-1].result].dtype
        own = stored if role is Role.NORM else owner.arithmetic_dtype(self._tensors)
        if node.arithmetic_dtype(self._tensors) == torch.float64 != own:
            return "it needs more precision"
        self._heads[node] = chain.nodes[0]
        return None

    def _pointwise_roles(self, node: PointwiseNode, source: Node, head: Node) -> Sequence[Role]:
        read, written = self._tensors[source.result], self._tensors[node.result]
        has_8_bits = is_scaled(head, self._tensors)
        can_write = written.dtype in _SCALED_RESULTS if has_8_bits else written.is_float
        if node.direction != "forward" or written.dims != read.dims or not (read.is_float and can_write):
            return ()
        if isinstance(function := node.function, Activation):
            return [Role.IDENTITY if function == IDENTITY else Role.ACTIVATION]
        if function not in ("add", "mul", "div"):
            return ()
        other = other_operand(node, source, self._tensors)
        is_vector = _varies_along(channel_axis(head), expanded(other.spec, read.dims))
        if not other.is_float:
            return [Role.RESIDUAL] * (function == "add" and has_8_bits and other.is_8_bit)
        if function == "add":
            return [Role.BIAS, Role.RESIDUAL] if is_vector else [Role.RESIDUAL]
        is_8_bit_scale = has_8_bits and is_per_tensor(other)
        if function == "div":
            return [Role.OUTPUT_SCALE] * (is_8_bit_scale and node.inputs["in_0"] == source.result)
        return [Role.INPUT_SCALE, Role.SCALE, Role.OUTPUT_SCALE] if is_8_bit_scale else [Role.SCALE] * is_vector


def _varies_along(axis: int, spec: TensorSpec) -> bool:
    """Whether it varies along no other axis."""
    return {dim for dim, size in enumerate(spec.shape) if size > 1 and spec.strides[dim]} <= {axis % len(spec.shape)}
