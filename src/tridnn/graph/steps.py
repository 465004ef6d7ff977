"""A step of a graph's execution: one problem, and the names of its operands."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tridnn.core.epilogue import IDENTITY
from tridnn.core.problem import Problem
from tridnn.core.tensors import EIGHT_BIT_NAMES, TensorSpec
from tridnn.ir.layouts import reshaped, serves_as
from tridnn.ir.nodes.node import Node
from tridnn.ops.pointwise.problem import PointwiseProblem
from tridnn.ops.quantize.problem import QuantizeProblem


class Value(NamedTuple):
    """An operand of a step."""

    key: Hashable  # a tensor's uid, a string that names a temporary in the workspace, or a Constant
    spec: TensorSpec


@dataclass(frozen=True)
class Constant:
    """An fp32 scalar that is not among the graph's tensors."""

    number: float

    @property
    def value(self) -> Value:
        return Value(self, TensorSpec.dense((1,), torch.float32))


@dataclass(frozen=True)
class Step:
    nodes: tuple[Node, ...]  # empty for a copy
    problem: Problem
    reads: tuple[Hashable, ...]  # the keys of the problem's inputs
    writes: tuple[Hashable, ...]
    scalars: Mapping[str, int] = field(default_factory=dict)  # the uids of those that its launches take, by name

    @property
    def keys(self) -> tuple[Hashable, ...]:
        return self.reads + self.writes

    def __str__(self) -> str:
        if self.nodes:
            return " with ".join(map(str, self.nodes))
        return f"a copy of the tensor with uid {next(key for key in self.keys if isinstance(key, int))}"


class StepList:
    """Collects steps in running order, with the copies that fit tensors to their problems."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers = itertools.count()

    def add(
        self,
        nodes: Sequence[Node],
        problem: Problem,
        values: Mapping[str, Value],
        scalars: Mapping[str, int] | None = None,
    ) -> dict[str, Value]:
        """Takes the problem's operands by name, and returns its outputs. One that `values` lacks is a temporary."""
        operands, copies = dict[str, Value](), list[tuple[Value, Value]]()
        for name, spec in {**problem.inputs, **problem.outputs}.items():
            value = values.get(name)
            if value and serves_as(value.spec, spec):
                operands[name] = Value(value.key, spec)
                continue
            operands[name] = temporary = Value(f"temporary {next(self._numbers)}", spec)
            if value and value.spec.shape != spec.shape:
                temporary = Value(temporary.key, reshaped(spec, value.spec.shape))
            if value and name in problem.inputs:
                self._copy(value, temporary)
            elif value:
                copies.append((temporary, value))
        reads, writes = (tuple(operands[name].key for name in names) for names in (problem.inputs, problem.outputs))
        self.steps.append(Step(tuple(nodes), problem, reads, writes, scalars or {}))
        for source, destination in copies:
            self._copy(source, destination)
        return {name: operands[name] for name in problem.outputs}

    def _copy(self, source: Value, destination: Value) -> None:
        if destination.spec.dtype in EIGHT_BIT_NAMES:  # the two lie alike, with no gaps
            rounding = QuantizeProblem(
                TensorSpec.dense((source.spec.numel,), source.spec.dtype), destination.spec.dtype
            )
            self.steps.append(Step((), rounding, (source.key, Constant(1.0)), (destination.key,)))
        else:
            problem = PointwiseProblem("forward", IDENTITY, (source.spec,), destination.spec)
            self.steps.append(Step((), problem, (source.key,), (destination.key,)))
