"""The GEMMs around a recurrence. Each is a 1x1 convolution over rows, so the convolution solvers serve it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import torch

from tridnn.core import registry
from tridnn.core.epilogue import Epilogue
from tridnn.core.schedule import Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.core.tensors import TensorSpec
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.problem import ConvProblem
from tridnn.runtime.signature import map_leaves

_PER_ROW = ("forward", "backward_data")
_TYPICAL_ROWS = 2**15


@dataclass
class Gemms:
    """Makes the launches of one schedule's GEMMs. They run one after another, and so share a workspace."""

    target: Target
    tf32: bool
    scratch_bytes: int = 0
    orders: set[Hashable] = field(default_factory=set)

    @property
    def scratch(self) -> list[View]:
        return [View.scratch("gemm_workspace", (self.scratch_bytes,), torch.uint8)] if self.scratch_bytes else []

    def __call__(self, direction: str, x: View, w: View, y: View, bias: View | None = None) -> list[Launch]:
        """Computes one direction of `y = x @ w.T + bias`. Where `x` is wider than `w`, it is a grouped GEMM."""
        x, w, y = (view.unsqueeze(2) for view in (x, w, y))
        geometry, epilogue = Geometry.of(w.shape, groups=x.shape[1] // w.shape[1]), Epilogue(bias=bias and _spec(bias))
        problem = ConvProblem(direction, _spec(x), _spec(w), _spec(y), geometry, self.tf32, epilogue)
        schedule = _schedule(problem, self.target)
        if direction in _PER_ROW:  # a weight gradient's order follows from the problem, and differs by batch
            self.orders.add(schedule.order)
        self.scratch_bytes = max(self.scratch_bytes, schedule.workspace_bytes)
        places = {view.buffer: ("gemm_workspace", offset) for view, offset in schedule.scratch_offsets()}
        operands = {"x": x, "dx": x, "w": w, "dw": w, "y": y, "dy": y, "bias": bias, "db": w}
        places |= {name: (view.buffer, view.byte_offset) for name, view in operands.items() if view}
        return [_rebased(launch, places) for launch in schedule.launches]

    def weight_gradient(self, x: View, dw: View, dy: View) -> list[Launch]:
        """Computes wgrad. In TF32 on Hopper it transposes its operands, so two halves need less workspace."""
        if not (self.tf32 and self.target.is_hopper) or dy.shape[1] % 2:
            return self("backward_weights", x, dw, dy)
        half, columns = dy.shape[1] // 2, dw.shape[1]
        sources = (x.narrow(1, 0, columns), x.narrow(1, x.shape[1] - columns, columns))  # the same, or one group each
        halves = [(sources[i], dw.narrow(0, i * half, half), dy.narrow(1, i * half, half)) for i in range(2)]
        return [launch for operands in halves for launch in self("backward_weights", *operands)]

    def column_sums(self, matrix: View, result: View) -> list[Launch]:
        """Sums the rows of a matrix, as the bias gradient of a GEMM whose input and weight are one column wide."""
        return self(
            "backward_bias", matrix.narrow(1, 0, 1), replace(result, shape=(result.numel, 1), strides=(1, 1)), matrix
        )


def _spec(view: View) -> TensorSpec:
    return TensorSpec(view.shape, view.strides, view.dtype, view.aligned)


@functools.lru_cache(maxsize=256)
def _schedule(problem: ConvProblem, target: Target) -> Schedule:
    """Schedules a GEMM as for a typical row count on the nominal device, so a row's bits depend only on the row."""
    typical = problem.with_batch(_TYPICAL_ROWS if problem.direction in _PER_ROW else problem.x.shape[0])
    solvers = registry.ranked(typical, registry.solvers(problem), target.nominal())
    solver = next(s for s in solvers if not (s.refusal(typical, target.nominal()) or s.refusal(problem, target)))
    return solver.schedule(problem, target, _config(solver.name, typical, target.nominal()))


@functools.lru_cache(maxsize=256)
def _config(name: str, problem: ConvProblem, target: Target) -> Hashable:
    """The named solver's first deterministic config."""
    solver = next(solver for solver in registry.solvers(problem) if solver.name == name)
    configs = solver.configs(problem, target)
    return next(config for config in configs if solver.schedule(problem, target, config).deterministic)


def _rebased(launch: Launch, places: Mapping[str, tuple[str, int]]) -> Launch:
    """Rebases each buffer of a launch onto a byte offset into another buffer."""

    def rebase(view: View) -> View:
        buffer, offset = places[view.buffer]
        return replace(view, buffer=buffer, offset=view.offset + offset // view.dtype.itemsize)

    def move(leaf: object) -> object:
        if isinstance(leaf, TensorMap):
            return replace(leaf, view=rebase(leaf.view))
        return rebase(leaf) if isinstance(leaf, View) else leaf

    return replace(launch, arguments={name: map_leaves(move, value) for name, value in launch.arguments.items()})
