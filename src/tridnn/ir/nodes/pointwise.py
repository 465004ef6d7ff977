"""hipDNN's pointwise operations, alone and as terms of one expression."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from tridnn.core.epilogue import ACTIVATIONS, Activation
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import TensorSpec
from tridnn.ir.nodes.node import Node
from tridnn.ir.tensors import INTEGERS, GraphTensor, Tensors
from tridnn.ops.pointwise.expression import ARITY, PREDICATES, Expression, Term
from tridnn.ops.pointwise.problem import PointwiseProblem

# From hipDNN's name of an activation to ours, and likewise for its parameters.
_ACTIVATIONS: Mapping[str, tuple[str, Mapping[str, str]]] = {
    "relu": ("relu", {"relu_lower_clip": "lower", "relu_upper_clip": "upper", "relu_lower_clip_slope": "slope"}),
    "elu": ("elu", {"elu_alpha": "alpha"}),
    "gelu": ("gelu", {}),
    "gelu_approx_tanh": ("gelu_tanh", {}),
    "sigmoid": ("sigmoid", {}),
    "softplus": ("softplus", {"softplus_beta": "beta"}),
    "swish": ("silu", {"swish_beta": "beta"}),
    "tanh": ("tanh", {}),
}
OPERATIONS: Mapping[str, tuple[str, Mapping[str, str]]] = {
    **{f"{name}_op" if name in ("min", "max") else name: (name, {}) for name in (*ARITY, "abs", "identity")},
    "gen_index": ("index", {}),
    **{f"{name}_{way}": meaning for name, meaning in _ACTIVATIONS.items() for way in ("fwd", "bwd")},
}
PARAMETERS = [key for _, keys in _ACTIVATIONS.values() for key in keys]
_ARITIES = (
    "a unary operation",
    "a binary operation, not an activation: it needs two operands",
    "a ternary operation: it needs three operands",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class PointwiseNode(Node):
    operation: str
    parameters: Mapping[str, float] = field(default_factory=dict)
    axis: int | None = None  # of gen_index

    @property
    def direction(self) -> str:
        return "backward" if self.operation.endswith("_bwd") else "forward"

    @property
    def function(self) -> Activation | str:
        if self.operation not in OPERATIONS:
            raise InvalidArgumentError(f"tridnn has no operation {self.operation!r}; it has {', '.join(OPERATIONS)}")
        name, keys = OPERATIONS[self.operation]
        if foreign := self.parameters.keys() - keys.keys():
            raise InvalidArgumentError(f"{self.operation} takes no parameter {min(foreign)}")
        if name not in ACTIVATIONS:
            return name
        activation = Activation(name, **{keys[key]: value for key, value in self.parameters.items()})
        passes_at_clip = self.direction == "backward" and activation.upper < math.inf  # hipDNN's rule
        return replace(activation, inclusive=1) if passes_at_clip else activation

    def arithmetic_dtype(self, tensors: Tensors) -> torch.dtype:
        """Arithmetic on integers needs the digits of fp64."""
        has_integers = any(tensors[uid].dtype in INTEGERS for uid in self.inputs.values())
        is_arithmetic = self.operation not in (*PREDICATES, "gen_index")
        return torch.float64 if has_integers and is_arithmetic else super().arithmetic_dtype(tensors)

    def converts(self, tensors: Tensors) -> bool:
        """Whether to store its result does more than round it, so that a reader must not go without."""
        result = tensors[self.result]
        is_exact = self.operation in PREDICATES or (self.operation == "gen_index" and result.dtype in INTEGERS)
        return not (result.is_float or is_exact)

    def check_dtypes(self, tensors: Tensors) -> None:
        """It takes them all. Whether it can read 8 bits depends on how it is fused."""

    def term(self, arguments: Sequence[int], tensors: Tensors) -> Term:
        function, rank = self.function, len(tensors[self.result].dims)
        needed = ARITY.get(function, 1) if isinstance(function, str) else 1 + (self.direction == "backward")
        if "in_2" in self.inputs and "in_1" not in self.inputs:
            raise InvalidArgumentError("an operand is missing: in_2 is set, and in_1 is not")
        if len(arguments) != needed:
            raise InvalidArgumentError(f"{self.operation!r} is {_ARITIES[needed - 1]}, and was given {len(arguments)}")
        if self.operation != "gen_index" and self.axis is not None:
            raise InvalidArgumentError(f"{self.operation} takes no axis")
        if self.operation == "gen_index" and self.axis not in range(rank):
            raise InvalidArgumentError(f"gen_index needs an axis from 0 to {rank - 1}, not {self.axis}")
        return Term(function, tuple(arguments), 0 if self.axis is None else self.axis - rank)

    def problem(self, tensors: Tensors) -> PointwiseProblem:
        return as_one_problem([self], tensors)[0]


def outside_inputs(nodes: Sequence[PointwiseNode]) -> list[int]:
    """What the nodes read and do not write, once each."""
    written = {node.result for node in nodes}
    return list(dict.fromkeys(uid for node in nodes for uid in node.inputs.values() if uid not in written))


def as_one_problem(nodes: Sequence[PointwiseNode], tensors: Tensors) -> tuple[PointwiseProblem, list[int]]:
    """The problem that gives the last node's result, and the uids of its operands. The nodes are in running order."""
    last, is_plain = nodes[-1], len(nodes) == 1 and nodes[0].operation != "gen_index"
    uids = list(last.inputs.values()) if is_plain else outside_inputs(nodes)
    places = [*uids, *(node.result for node in nodes)]
    terms = tuple(node.term([places.index(uid) for uid in node.inputs.values()], tensors) for node in nodes)
    direction, function = (last.direction, last.function) if is_plain else ("forward", Expression(len(uids), terms))
    *operands, result = (_wide_spec(tensors[uid]) for uid in (*uids, last.result))
    problem = PointwiseProblem(direction, function, tuple(operands), result)
    needs_double = any(node.arithmetic_dtype(tensors) == torch.float64 for node in nodes)
    return replace(problem, double=True) if needs_double and problem.precision != "fp64" else problem, uids


def _wide_spec(tensor: GraphTensor) -> TensorSpec:
    """The pointwise kernel has no 8-bit types, so it sees fp32 in the same layout."""
    return replace(tensor.spec, dtype=torch.float32) if tensor.is_8_bit else tensor.spec
