"""Finds a primitive's solvers and test support from its problem class, so that a problem imports neither.

A primitive is a package with three modules: `problem`, `solvers` and `testing`. Defining the Problem subclass
registers it. The other two are imported on first use, which keeps Triton out of `import tridnn`.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from tridnn.core.problem import Problem, Solver
from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.core.test_inputs import TestInputs

P = TypeVar("P", bound=Problem)


@functools.cache
def _module(kind: type[Problem], name: str) -> ModuleType:
    package = kind.__module__.rpartition(".")[0]
    return importlib.import_module(f"{package}.{name}")


def solvers_by_direction(kind: type[Problem]) -> Mapping[str, Sequence[Solver]]:
    """`solvers.SOLVERS`: each direction's solvers, in order of preference."""
    return _module(kind, "solvers").SOLVERS


def solvers(problem: Problem) -> Sequence[Solver]:
    """The solvers of the problem's direction, in order of preference."""
    return solvers_by_direction(type(problem))[problem.direction]


def ranked(problem: Problem, solvers: Sequence[Solver], target: Target) -> Sequence[Solver]:
    """The solvers in the heuristic's order. A primitive defines `solvers.ranked` if that depends on the problem."""
    rank = getattr(_module(type(problem), "solvers"), "ranked", None)
    return rank(problem, solvers, target) if rank else solvers


def first_solver(problem: Problem, target: Target) -> Solver:
    """The heuristic's choice, whatever the options."""
    return next(each for each in ranked(problem, solvers(problem), target) if each.refusal(problem, target) is None)


def joined(kind: type[Problem], schedules: Sequence[Schedule], target: Target, workspace_limit: int | None) -> Schedule:
    """One schedule for the problems of one call. A primitive whose calls have several defines `solvers.joined`."""
    return schedules[0] if len(schedules) == 1 else _module(kind, "solvers").joined(schedules, target, workspace_limit)


def reference(problem: Problem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs in float64, from PyTorch's plain operators. It shares no code with any solver."""
    return _module(type(problem), "testing").reference(problem, inputs)


def test_inputs(problem: Problem, generator: torch.Generator) -> Iterator[TestInputs]:
    """The inputs that solvers are verified on, made on the generator's device.

    The last set holds real data, because it also checks that bits repeat, and integers sum alike in any order.
    """
    return _module(type(problem), "testing").test_inputs(problem, generator)


def vendor_call(problem: Problem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    """The same work by PyTorch's own operator, for benchmarks to time; None where PyTorch has none."""
    return _module(type(problem), "testing").vendor_call(problem, inputs)


def samples(kind: type[P]) -> Sequence[P]:
    """Tiny problems, among which every solver finds one that it serves. `tridnn doctor` runs them."""
    return _module(kind, "testing").samples()
