"""The graph that users build, ask about and compile."""

from __future__ import annotations

from collections import Counter

import torch

from tridnn.core.errors import InvalidArgumentError, NoSolverError
from tridnn.core.problem import Problem
from tridnn.formats import hipdnn
from tridnn.graph.builders.layers import LayerBuilder
from tridnn.graph.builders.norms import NormBuilder
from tridnn.graph.explanation import Explanation, choose_step, explain_step
from tridnn.graph.lowering import lower
from tridnn.graph.places import Place, device_of, device_refusal, resolve_place
from tridnn.graph.plan import AbsentTargetPlan, GraphPlan
from tridnn.graph.scalars import narrow_scalars
from tridnn.graph.workspace import PlacedStep, place
from tridnn.ir.blame import blamed_on
from tridnn.ir.layouts import serves_as
from tridnn.ir.nodes.batch_norm import TrainingNode
from tridnn.ir.nodes.node import Node
from tridnn.ir.validation import check_node, running_order
from tridnn.planner.finding import Finding
from tridnn.planner.plans import find


class Graph(LayerBuilder, NormBuilder):
    """hipDNN's nodes over tensors, which calls take and return by uid.

    A node's results are new virtual tensors, which `output` hands to the caller. `out` names a tensor for the first.
    """

    def __init__(self, name: str = "") -> None:
        super().__init__()
        self._header: dict[str, object] = {"name": name}

    @staticmethod
    def from_json(text: str | bytes) -> Graph:
        """Reads and validates hipDNN's JSON."""
        graph = Graph()
        graph._header, tensors, graph._nodes = hipdnn.read(text)
        for tensor in tensors:
            graph._declare(tensor)
        graph.validate()
        return graph

    def to_json(self) -> str:
        return hipdnn.write(self._header, list(self._tensors.values()), self._nodes)

    def validate(self) -> None:
        """Raises a TridnnError that names the node and the cause. Every stage below begins with this."""
        self._running_order()

    def problems(self) -> list[Problem]:
        """Lists the problems that are left after fusion, in running order."""
        return [placed.step.problem for placed in self._steps()]

    def refusal(self, target: Place = None, *, device: Place = None) -> str | None:
        """Why the graph cannot run under the current options, or None where it is supported. Compiles nothing.

        Every stage takes a target such as "sm_90", or a device. The default is the current GPU.
        """
        resolved = resolve_place(target, device)
        try:
            self.workspace_bytes(resolved)
        except (InvalidArgumentError, NoSolverError) as error:
            return str(error)
        return device_refusal(target, device)

    def is_supported(self, target: Place = None, *, device: Place = None) -> bool:
        return self.refusal(target, device=device) is None

    def explain(self, target: Place = None, *, device: Place = None) -> Explanation:
        """Each step with the nodes that were fused into it, its problem and its candidates. Compiles nothing."""
        resolved = resolve_place(target, device)
        return Explanation([explain_step(placed, resolved) for placed in self._steps()])

    def workspace_bytes(self, target: Place = None, *, device: Place = None) -> int:
        """What a plan that is built under the current options and records needs. Compiles nothing."""
        resolved = resolve_place(target, device)
        return max(placed.scratch_offset + choose_step(placed, resolved).workspace_bytes for placed in self._steps())

    def build(self, target: Place = None, *, device: Place = None) -> GraphPlan | AbsentTargetPlan:
        """Compiles under the current options. For a target that this machine lacks, the plan cannot execute."""
        steps, present = self._steps(), device_of(target, device)
        if present is None:
            return AbsentTargetPlan(steps, resolve_place(target, device))
        return GraphPlan(steps, narrow_scalars(self._nodes, self._tensors), self._updates_in_place(), present)

    def find(
        self, device: torch.device | str | int | None = None, *, budget: float | None = None
    ) -> list[list[Finding]]:
        """`tridnn.find` for each step, with `budget` seconds for each. Plans built afterwards use the quickest."""
        return [placed.within_limit(lambda problem: find(problem, device, budget=budget)) for placed in self._steps()]

    def __repr__(self) -> str:
        return f"<Graph {self._header.get('name', '')!r}: {len(self._nodes)} nodes, {len(self._tensors)} tensors>"

    def _running_order(self) -> list[Node]:
        for node in self._nodes:
            with blamed_on(node):
                check_node(node, self._tensors)
        return running_order(self._nodes, self._tensors)

    def _steps(self) -> list[PlacedStep]:
        order = self._running_order()
        outside = {uid for uid, tensor in self._tensors.items() if not (tensor.virtual or tensor.runtime)}
        return place(lower(order, narrow_scalars(order, self._tensors)), outside)

    def _updates_in_place(self) -> dict[int, int]:
        """The running statistics that their next values may overwrite, since no other node reads them."""
        reads = Counter(uid for node in self._nodes for uid in node.inputs.values())
        written = {uid for node in self._nodes for uid in node.outputs.values()}
        pairs = [
            (self._tensors[old], self._tensors[new])
            for node in self._nodes
            if isinstance(node, TrainingNode)
            for old, new in node.updates.items()
            if reads[old] == 1 and old not in written
        ]
        alike = [(old, new) for old, new in pairs if old.dims == new.dims and serves_as(new.spec, old.spec)]
        return {old.uid: new.uid for old, new in alike if old.is_buffer and new.is_buffer}
