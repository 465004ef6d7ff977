"""Lowers nodes to steps, each of which is one problem."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tridnn.core.epilogue import IDENTITY, Activation, Epilogue
from tridnn.core.errors import InvalidArgumentError
from tridnn.fusion.rules import Chain, Role, match
from tridnn.graph.folding import Folding
from tridnn.graph.fusing.epilogues import GraphDataflow, channel_axis, other_operand
from tridnn.graph.fusing.expressions import expressions
from tridnn.graph.fusing.norm_gradients import with_activation_gradients
from tridnn.graph.fusing.scales import per_tensor, residual_scalings, values_and_scale
from tridnn.graph.fusing.uses import Uses
from tridnn.graph.steps import Constant, Step, StepList, Value
from tridnn.ir.nodes.batch_norm import BackwardNode, BatchNormNode, InferenceNode
from tridnn.ir.nodes.node import SCALARS, Node
from tridnn.ir.nodes.pointwise import PointwiseNode, as_one_problem
from tridnn.ir.nodes.products import ConvolutionNode, MatmulNode
from tridnn.ir.tensors import GraphTensor, Tensors
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv_norm.problem import ConvNormProblem
from tridnn.ops.matmul.problem import MatmulProblem
from tridnn.ops.norm.problem import Normalization, NormProblem
from tridnn.ops.pointwise.problem import PointwiseProblem, expanded

Values = dict[str, Value]  # a problem's operands, by name


def lower(order: Sequence[Node], tensors: Tensors) -> list[Step]:
    """Takes the nodes in topological order, and returns the steps in running order."""
    order = with_activation_gradients(order, tensors)
    uses = Uses(order, tensors)
    chains = match(order, GraphDataflow(uses))
    scalings = residual_scalings(chains, uses)
    chains, lowering = (
        [chain for chain in chains if chain.nodes[0] not in scalings.values()],
        _Lowering(tensors, scalings),
    )
    joined = expressions([head for chain in chains if isinstance(head := chain.nodes[0], PointwiseNode)], uses)
    for chain in chains:
        if not isinstance(head := chain.nodes[0], PointwiseNode):
            lowering.add_chain(chain)
        elif head in joined:
            lowering.add_expression(joined[head])
    return lowering.steps


class _Lowering(StepList):
    def __init__(self, tensors: Tensors, residual_scalings: Mapping[Node, Node]) -> None:
        super().__init__()
        self._tensors, self._residual_scalings = tensors, residual_scalings

    def add_expression(self, nodes: Sequence[PointwiseNode]) -> None:
        problem, uids = as_one_problem(nodes, self._tensors)
        _check_8_bits(nodes, [self._tensors[uid] for uid in uids], self._tensors[nodes[-1].result])
        values = map(self._value, (*uids, nodes[-1].result))
        self.add(nodes, problem, dict(zip((*problem.inputs, *problem.outputs), values, strict=True)))

    def add_chain(self, chain: Chain[Node]) -> None:
        head, start = chain.nodes[0], chain.last_head
        owner = chain.nodes[start]  # of the last epilogue, and of the scalars
        nodes = [*chain.nodes[:start], *getattr(owner, "absorbed", ()), *chain.nodes[start:]]
        nodes = [each for node in nodes for each in (self._residual_scalings.get(node), node) if each]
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
        """The scales, the bias, the residual and the activation that follow the head."""
        head, operands, activation = chain.nodes[0], Values(), IDENTITY
        for source, node, role in zip(chain.nodes, chain.nodes[1:], chain.roles[1:], strict=False):
            if isinstance(node, InferenceNode):
                folding = Folding(node, self._tensors, head.arithmetic_dtype(self._tensors), self)
                operands |= folding.fold(operands.get("scale"), operands.get("bias"))
            elif isinstance(node, PointwiseNode) and isinstance(node.function, Activation):
                activation = node.function
            elif isinstance(node, PointwiseNode):
                operands |= self._operands(head, node, role, other_operand(node, source, self._tensors))
        if "input_scale" in operands and "scale" not in operands:  # a problem has the former only beside the latter
            key, spec = operands.pop("input_scale")
            operands["scale"] = Value(key, expanded(spec, self._tensors[head.result].dims[1:2]))
        return operands, activation

    def _operands(self, head: Node, node: PointwiseNode, role: Role | None, other: GraphTensor) -> Values:
        """What a binary node brings to an epilogue."""
        dims = self._tensors[node.result].dims
        if role is Role.INPUT_SCALE:
            return {"input_scale": per_tensor(other)}
        if role is Role.OUTPUT_SCALE:
            return {"output_scale": per_tensor(other) if node.operation == "div" else self._reciprocal(node, other)}
        if mul := self._residual_scalings.get(node):
            values, scale = values_and_scale(mul, self._tensors)
            return {"residual": Value(values.uid, expanded(values.spec, dims)), "residual_scale": per_tensor(scale)}
        if role is Role.RESIDUAL:
            return {"residual": Value(other.uid, expanded(other.spec, dims))}
        vector = Value(other.uid, expanded(other.spec, dims).permute(channel_axis(head)))
        return {"scale" if role is Role.SCALE else "bias": vector}

    def _reciprocal(self, node: Node, scale: GraphTensor) -> Value:
        """An epilogue divides by its output scale."""
        if scale.value and not scale.runtime:
            return Constant(1 / scale.value).value
        x = per_tensor(scale)
        return self.add([node], PointwiseProblem("forward", "reciprocal", (x.spec,), x.spec.densified()), {"x": x})["y"]

    def _values(self, node: Node) -> Values:
        return {name: self._value(uid) for name, uid in node.operands.items()}

    def _value(self, uid: int) -> Value:
        return Value(uid, self._tensors[uid].spec)


def _check_8_bits(nodes: Sequence[Node], operands: Sequence[GraphTensor], result: GraphTensor) -> None:
    """Outside an epilogue no kernel reads 8 bits, and the one that writes them sees a vector."""
    for tensor in operands:
        if tensor.is_8_bit:
            reader = next(node for node in nodes if tensor.uid in node.inputs.values())
            raise InvalidArgumentError(
                f"{reader}: it reads {tensor}, which is {tensor.dtype}. Only a forward convolution reads 8 bits: as x "
                "and w, whose scales come after it, or as the residual of its epilogue, times one float32 scale"
            )
    if result.is_8_bit and not (result.spec.span == result.spec.numel and result.spec.aligned):
        raise InvalidArgumentError(
            f"{nodes[-1]}: outside the epilogue of an 8-bit convolution, its 8-bit result, {result}, "
            "must have no gaps and be aligned to 16 bytes"
        )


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
