"""What a solver hands back: launches over named buffers. It describes work and never runs it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from tridnn.core.integers import round_up
from tridnn.core.tensors import ALIGNMENT, TensorSpec, dense_strides

SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class View(TensorSpec):
    """Part of a named buffer: an operand of the problem, or scratch. A kernel receives a pointer to its start."""

    buffer: str = ""
    offset: int = 0  # in elements

    @staticmethod
    def whole(buffer: str, spec: TensorSpec) -> View:
        return View(spec.shape, spec.strides, spec.dtype, spec.aligned, buffer)

    @staticmethod
    def scratch(buffer: str, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> View:
        return View(tuple(shape), dense_strides(shape, channels_last), dtype, buffer=buffer)

    @property
    def byte_offset(self) -> int:
        return self.offset * self.dtype.itemsize

    def renamed(self, names: Mapping[str, str]) -> View:
        return replace(self, buffer=names.get(self.buffer, self.buffer))

    def shifted(self, elements: int) -> View:
        aligned = self.aligned and elements * self.dtype.itemsize % ALIGNMENT == 0
        return replace(self, offset=self.offset + elements, aligned=aligned)

    def narrow(self, dim: int, start: int, length: int) -> View:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return replace(self, shape=shape).shifted(start * self.strides[dim])

    def flip(self, dim: int) -> View:
        strides = (*self.strides[:dim], -self.strides[dim], *self.strides[dim + 1 :])
        return replace(self, strides=strides).shifted((self.shape[dim] - 1) * self.strides[dim])


@dataclass(frozen=True)
class Constant:
    """A compile-time value inside a tuple. A kernel's own `tl.constexpr` parameters need no wrapping."""

    value: Any


@dataclass(frozen=True)
class Integer:
    """A run-time integer, and what the compiler may assume of it. Of a plain `int` it assumes nothing."""

    value: int
    multiple_of: int = 1
    int64_index: bool = False  # 64 bits even if 32 would hold it, because products of it may not fit


@dataclass(frozen=True)
class Scalar:
    """An fp32 argument that each call may set by name, such as epsilon. Two of them carry a double's worth of bits."""

    name: str
    default: float
    is_remainder: bool = False  # what rounding to fp32 leaves of the value

    @staticmethod
    def pair(name: str, default: float) -> tuple[Scalar, Scalar]:
        return Scalar(name, default), Scalar(name, default, is_remainder=True)

    def value(self, given: Mapping[str, float]) -> float:
        whole = given.get(self.name, self.default)
        return whole - ctypes.c_float(whole).value if self.is_remainder else whole


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor: copies boxes of `view`, whose last dimension is contiguous, to or from shared memory.

    The kernel sees each box as rows of the last dimension, so boxes of one volume share a binary.
    """

    view: View
    box: tuple[int, ...]
    steps: tuple[int, ...]  # the distance between the elements that a box takes, per dimension
    round_to_tf32: bool = False


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Arguments are numbers, None, the values above, or tuples of those, named or not."""

    kernel: Any  # a Triton or Gluon function
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    cooperative: bool = False  # every program is resident at once, or the launch fails
    pdl: bool = False  # may start while its predecessor ends: see kernels/pdl.py
    repeats: int = 1  # one after another, as a recurrence takes its steps

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def map_views(self, function: Callable[[View], View]) -> Launch:
        """The launch with `function` applied to every view among its arguments, those of tensor maps too."""

        def visit(value: object) -> object:
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(map(visit, value))
            if isinstance(value, TensorMap):
                return replace(value, view=function(value.view))
            return function(value) if isinstance(value, View) else value

        return replace(self, arguments={name: visit(value) for name, value in self.arguments.items()})

    def renamed(self, names: Mapping[str, str]) -> Launch:
        return self.map_views(lambda view: view.renamed(names))


@dataclass(frozen=True)
class Schedule:
    """Launches in stream order, with the scratch that they need."""

    launches: Sequence[Launch]
    order: Hashable  # names the summation order: schedules of one problem that share it give the same bits
    scratch: Sequence[View] = ()
    atomic_addends: int = 1  # how many sums meet on one zeroed element, in no fixed order
    offsets: Sequence[int] | None = None  # of each scratch buffer, in bytes, where some overlay others

    @property
    def deterministic(self) -> bool:
        return self.atomic_addends <= 2  # a + b is b + a

    @property
    def launch_count(self) -> int:
        return sum(launch.repeats for launch in self.launches)

    def renamed(self, names: Mapping[str, str]) -> Schedule:
        """The same work on other buffers. Those that `names` leaves out keep their names."""
        launches = [launch.renamed(names) for launch in self.launches]
        return replace(self, launches=launches, scratch=[view.renamed(names) for view in self.scratch])

    def scratch_offsets(self) -> Iterator[tuple[View, int]]:
        """Each scratch buffer with its place in the workspace, in bytes."""
        end_to_end = accumulate((round_up(view.nbytes, SCRATCH_ALIGNMENT) for view in self.scratch), initial=0)
        return zip(self.scratch, self.offsets or end_to_end, strict=False)

    @property
    def scratch_places(self) -> dict[str, int]:
        """The same offsets, by buffer."""
        return {view.buffer: offset for view, offset in self.scratch_offsets()}

    @property
    def workspace_bytes(self) -> int:
        return max((offset + view.nbytes for view, offset in self.scratch_offsets()), default=0)
