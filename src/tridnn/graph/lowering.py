"""Lowers nodes to steps, each of which is one problem."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tridnn.core.epilogue import IDENTITY, Activation, Epilogue
from tridnn.fusion.rules import Chain, Role, match
from tridnn.graph.folding import Folding
from tridnn.graph.fusing.epilogues import GraphDataflow, channel_axis, other_operand
from tridnn.graph.fusing.expressions import expressions
from tridnn.graph.fusing.norm_gradients import with_activation_gradients
from tridnn.graph.fusing.uses import Uses
from tridnn.graph.steps import Step, StepList, Value
from tridnn.ir.nodes.batch_norm import BackwardNode, BatchNormNode, InferenceNode
from tridnn.ir.nodes.node import SCALARS, Node
from tridnn.ir.nodes.pointwise import PointwiseNode, as_one_problem
from tridnn.ir.nodes.products import ConvolutionNode, MatmulNode
from tridnn.ir.tensors import Tensors
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv_norm.problem import ConvNormProblem
from tridnn.ops.matmul.problem import MatmulProblem
from tridnn.ops.norm.problem import Normalization, NormProblem

Values = dict[str, Value]  # a problem's operands, by name
_OPERANDS = {Role.SCALE: "scale", Role.BIAS: "bias", Role.RESIDUAL: "residual"}


def lower(order: Sequence[Node], tensors: Tensors) -> list[Step]:
    """Takes the nodes in topological order, and returns the steps in running order."""
    order = with_activation_gradients(order, tensors)
    uses, lowering = Uses(order, tensors), _Lowering(tensors)
    chains = match(order, GraphDataflow(uses))
    joined = expressions([head for chain in chains if isinstance(head := chain.nodes[0], PointwiseNode)], uses)
    for chain in chains:
        if not isinstance(head := chain.nodes[0], PointwiseNode):
            lowering.add_chain(chain)
        elif head in joined:
            lowering.add_expression(joined[head])
    return lowering.steps


class _Lowering(StepList):
    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._tensors = tensors

    def add_expression(self, nodes: Sequence[PointwiseNode]) -> None:
        problem, uids = as_one_problem(nodes, self._tensors)
        values = map(self._value, (*uids, nodes[-1].result))
        self.add(nodes, problem, dict(zip((*problem.inputs, *problem.outputs), values, strict=True)))

    def add_chain(self, chain: Chain[Node]) -> None:
        head, start = chain.nodes[0], chain.last_head
        owner = chain.nodes[start]  # of the last epilogue, and of the scalars
        nodes = [*chain.nodes[:start], *getattr(owner, "absorbed", ()), *chain.nodes[start:]]
        scalars = {name: uid for name, uid in owner.operands.items() if name in SCALARS}
        if isinstance(head, BatchNormNode):
            self.add(nodes, *self._norm(chain), {} if isinstance(head, InferenceNode) else scalars)
        elif start:
            self.add(nodes, *self._conv_norm(_part(chain, slice(start)), _part(chain, slice(start, None))), scalars)
        elif isinstance(head, ConvolutionNode | MatmulNode):
            self.add(nodes, *self._product(chain))
        else:
            self.add(nodes, head.problem(self._tensors), self._values(head), scalars)

    def _product(self, chain: Chain[Node], direction: str = "") -> tuple[ConvProblem | MatmulProblem, Values]:
        """`direction` is that of the norm which follows. With none, a dgrad that has an epilogue runs forward."""
        head, (operands, activation) = _writing_the_end(chain), self._epilogue(chain)
        assert isinstance(head, ConvolutionNode | MatmulNode)
        problem, values = head.problem(self._tensors), self._values(head) | operands
        epilogue = Epilogue.of({name: value.spec for name, value in operands.items()}, activation)
        runs_forward = direction == "forward" if direction else bool(epilogue)
        if isinstance(problem, ConvProblem) and problem.direction == "backward_data" and runs_forward:
            problem, values = _as_forward(problem), values | {"x": values["dy"], "y": values["dx"]}
        return replace(problem, epilogue=epilogue), values

    def _norm(self, chain: Chain[Node]) -> tuple[NormProblem, Values]:
        node, (operands, activation) = _writing_the_end(chain), self._epilogue(chain)
        problem = node.problem(self._tensors)
        assert isinstance(problem, NormProblem)
        specs, values = dict(problem.inputs), self._values(node)
        if isinstance(node, BackwardNode):
            if "mean" not in values:
                measuring = NormProblem.of("forward", Normalization("batch"), {"x": problem.x})
                values = self.add([node], measuring, values) | values
            return problem, values
        if isinstance(node, InferenceNode) and "epsilon" in node.inputs and not node.constants(self._tensors):
            del specs["running_var"]  # a runtime epsilon may lie on the GPU, so a step of its own adds it
            invstd = Folding(node, self._tensors, node.arithmetic_dtype(self._tensors), self).invstd()
            operands |= {"mean": Value(node.inputs["mean"], specs.pop("running_mean")), "invstd": invstd}
        specs |= {name: value.spec for name, value in operands.items()}
        layer = problem.layer._replace(activation=str(activation))
        return NormProblem.of("forward", layer, specs, problem.result), values | operands

    def _conv_norm(self, conv_part: Chain[Node], norm_part: Chain[Node]) -> tuple[ConvNormProblem, Values]:
        norm, values = self._norm(norm_part)
        conv, conv_values = self._product(conv_part, norm.direction)
        assert isinstance(conv, ConvProblem)
        problem = ConvNormProblem(conv, norm)
        return problem, values | {problem.conv_names[name]: conv_values[name] for name in conv.inputs}

    def _epilogue(self, chain: Chain[Node]) -> tuple[Values, Activation]:
        """The scale, the bias, the residual and the activation that follow the head."""
        head, operands, activation = chain.nodes[0], Values(), IDENTITY
        for source, node, role in zip(chain.nodes, chain.nodes[1:], chain.roles[1:], strict=False):
            if isinstance(node, InferenceNode):
                operands = Folding(node, self._tensors, head.arithmetic_dtype(self._tensors), self).fold(**operands)
            elif role in _OPERANDS:
                uid, spec = other_operand(node, source, self._tensors)
                spec = spec if role is Role.RESIDUAL else spec.permute(channel_axis(head))
                operands[_OPERANDS[role]] = Value(uid, spec)
            elif isinstance(node, PointwiseNode) and isinstance(node.function, Activation):
                activation = node.function
        return operands, activation

    def _values(self, node: Node) -> Values:
        return {name: self._value(uid) for name, uid in node.operands.items()}

    def _value(self, uid: int) -> Value:
        return Value(uid, self._tensors[uid].spec)


def _part(chain: Chain[Node], places: slice) -> Chain[Node]:
    return Chain(chain.nodes[places], chain.roles[places])


def _writing_the_end(chain: Chain[Node]) -> Node:
    """The head, with the chain's result in place of its own."""
    head = chain.nodes[0]
    return replace(head, outputs={**head.outputs, next(iter(head.outputs)): chain.nodes[-1].result})


def _as_forward(problem: ConvProblem) -> ConvProblem:
    """Rewrites dgrad as a transposed fprop, since only fprop has a whole epilogue."""
    geometry = problem.geometry
    axes = zip(problem.x.shape[2:], problem.w.shape[2:], geometry.dilation, strict=True)
    slack = [size - dilation * (taps - 1) - 1 for size, taps, dilation in axes]
    sides = zip(slack, geometry.pad_before, geometry.pad_after, geometry.stride, strict=True)
    output_padding = tuple((room + before + after) % stride for room, before, after, stride in sides)
    transposed = geometry._replace(transposed=True, output_padding=output_padding)
    return replace(problem, direction="forward", x=problem.y, y=problem.x, geometry=transposed)
