"""A graph, compiled for one device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import current_options
from tridnn.core.target import Target
from tridnn.graph.explanation import choose_step
from tridnn.graph.scalars import constant, launch_value, runtime_value
from tridnn.graph.steps import Constant
from tridnn.graph.workspace import PlacedStep
from tridnn.ir.tensors import Tensors
from tridnn.planner.debug import program_type
from tridnn.planner.plans import plan
from tridnn.runtime.operands import Operand, check_operands
from tridnn.runtime.program import Program
from tridnn.runtime.stats import count_served


class GraphPlan:
    """The programs of a graph's steps. It holds no tensor but constant scalars, and threads may share it."""

    def __init__(
        self, steps: Sequence[PlacedStep], tensors: Tensors, updates: Mapping[int, int], device: torch.device
    ) -> None:
        """`updates` pairs inputs with the outputs that may overwrite them."""
        self.device, self._tensors, self._updates = device, dict(tensors), updates
        self._steps = [(placed, _program(placed, device)) for placed in steps]
        self.workspace_bytes = max(placed.scratch_offset + program.workspace_bytes for placed, program in self._steps)
        written = {key for placed in steps for key in placed.step.writes}
        used = {key for placed in steps for key in placed.step.keys}
        self._operands = {
            uid: Operand(str(tensor), tensor.spec, uid in written)
            for uid, tensor in tensors.items()
            if uid in used and tensor.is_buffer
        }
        scalars = [tensor for uid, tensor in tensors.items() if uid in used and tensor.is_scalar]
        self._constants: dict[Hashable, Tensor] = {
            **{s.uid: constant(s.value, s.dtype, device) for s in scalars if s.value is not None and not s.runtime},
            **{key: constant(key.number, torch.float32, device) for key in used if isinstance(key, Constant)},
        }
        offsets = {key: offset for placed in steps for key, offset in placed.offsets.items()}
        self._runtime_scalars = [(scalar, offsets[scalar.uid]) for scalar in scalars if scalar.runtime]
        self._launch_scalars = {uid: tensors[uid] for placed in steps for uid in placed.step.scalars.values()}

    def execute(self, tensors: Mapping[int, Tensor | float], workspace: Tensor | None = None) -> None:
        """Checks the tensors, which are the graph's inputs and outputs by uid, and launches on the current stream.

        A runtime scalar takes a number. Given a `workspace` of at least `workspace_bytes`, it allocates nothing.
        """
        self._check_uids(tensors)
        buffers = {uid: cast(Tensor, tensors[uid]) for uid in self._operands}
        in_place = [old for old, new in self._updates.items() if buffers[old] is buffers[new]]
        pairs = ((operand, buffers[uid]) for uid, operand in self._operands.items() if uid not in in_place)
        check_operands(pairs, workspace, self.workspace_bytes, self.device)
        values = [runtime_value(scalar, tensors.get(scalar.uid), self.device) for scalar, _ in self._runtime_scalars]
        numbers = {uid: launch_value(each, tensors.get(uid), self.device) for uid, each in self._launch_scalars.items()}
        if workspace is None and self.workspace_bytes:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
        memory = workspace.view(-1).view(torch.uint8) if workspace is not None and self.workspace_bytes else None
        for (scalar, offset), value in zip(self._runtime_scalars, values, strict=True):
            assert memory is not None
            memory[offset : offset + scalar.dtype.itemsize].view(scalar.dtype).fill_(value)
        # As after any write in place, autograd must not trust a copy of an output that it saved.
        increment_version([buffers[uid] for uid, operand in self._operands.items() if operand.written])
        outside = self._constants | buffers
        for placed, program in self._steps:
            scratch = memory[placed.scratch_offset :] if memory is not None and program.workspace_bytes else None
            scalars = tuple(numbers[uid] for uid in placed.step.scalars.values())
            program.run(tuple(placed.operands(outside, memory)), scalars, scratch)
            count_served(program.labels)

    def _check_uids(self, tensors: Mapping[int, object]) -> None:
        for uid in tensors.keys() - self._operands.keys():
            if uid not in self._tensors:
                raise InvalidArgumentError(f"the graph has no tensor with uid {uid!r}")
            if not (self._tensors[uid].is_buffer or self._tensors[uid].runtime):
                raise InvalidArgumentError(f"{self._tensors[uid]} is virtual or has a value, and takes no buffer")
        for uid, operand in self._operands.items():
            if uid not in tensors:
                raise InvalidArgumentError(f"{operand.name} is missing")


def _program(placed: PlacedStep, device: torch.device) -> Program:
    """A problem's plan has fixed scalars, so a step that sets them binds the same schedule anew."""
    found = placed.within_limit(lambda problem: plan(problem, device))
    if not placed.step.scalars:
        return found.program
    assert found.candidate.schedule is not None
    interface = found.program.interface._replace(scalars=tuple(placed.step.scalars))
    return program_type(current_options())(found.program.solved, found.candidate.schedule, interface, device)


class AbsentTargetPlan:
    """A graph compiled for a GPU that this machine lacks. Building it proves that it compiles, and fills the cache."""

    def __init__(self, steps: Sequence[PlacedStep], target: Target) -> None:
        chosen = [(placed, choose_step(placed, target)) for placed in steps]
        self.target = target
        self.workspace_bytes = max(placed.scratch_offset + candidate.workspace_bytes for placed, candidate in chosen)

        from tridnn.runtime.compiler import find_or_compile
        from tridnn.runtime.signature import Signature

        for _, candidate in chosen:
            for launch in candidate.schedule.launches if candidate.schedule else ():
                find_or_compile(Signature.of(launch), target)

    def execute(self, tensors: Mapping[int, Tensor | float], workspace: Tensor | None = None) -> None:
        raise InvalidArgumentError(f"this plan was built for {self.target.arch}, and this machine has no such GPU")
