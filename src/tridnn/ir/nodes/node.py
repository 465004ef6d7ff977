"""What every node has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.problem import Problem
from tridnn.core.tensors import TensorSpec
from tridnn.ir.tensors import Tensors

MAX_STEP = 2**31 - 1  # of a stride, a dilation, a window or padding
SCALARS = ("eps", "momentum")  # operands that reach a kernel as numbers
# What the problems call an operand, where hipDNN has another name for it.
_OPERAND_NAMES = {
    "scale": "weight",
    "dscale": "dweight",
    "inv_variance": "invstd",
    "inv_rms": "invstd",
    "prev_running_mean": "running_mean",
    "prev_running_variance": "running_var",
    "next_running_mean": "new_running_mean",
    "next_running_variance": "new_running_var",
    "epsilon": "eps",
    "index": "indices",
    "in": "x",
    "out": "y",
}


def node_label(name: str, position: int) -> str:
    return f"node {name!r}" if name else f"node {position}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Node(ABC):
    name: str
    position: int  # among the graph's nodes
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    compute_dtype: torch.dtype | None = None  # a floor: the arithmetic is never narrower than fp32 or than an input
    other_keys: Mapping[str, object] = field(default_factory=dict, repr=False)  # of its JSON

    def __str__(self) -> str:
        return node_label(self.name, self.position)

    @property
    def result(self) -> int:
        """Its first output, which an epilogue could go on with."""
        return next(iter(self.outputs.values()))

    @property
    def operands(self) -> dict[str, int]:
        """Its inputs and outputs, by the names that its problem has for them."""
        return {_OPERAND_NAMES.get(role, role): uid for role, uid in {**self.inputs, **self.outputs}.items()}

    def specs(self, tensors: Tensors) -> dict[str, TensorSpec]:
        return {name: tensors[uid].spec for name, uid in self.operands.items() if name not in SCALARS}

    def arithmetic_dtype(self, tensors: Tensors) -> torch.dtype:
        """fp32 or fp64. The dtype of an epsilon or a momentum does not count."""
        dtypes = [tensors[uid].dtype for role, uid in self.inputs.items() if role not in ("epsilon", "momentum")]
        return torch.float64 if torch.float64 in (self.compute_dtype, *dtypes) else torch.float32

    def least_dtypes(self, tensors: Tensors) -> list[torch.dtype]:
        """A kernel computes in fp64 only if its input is, so this is what `widened` must be told."""
        return [torch.float64] if self.arithmetic_dtype(tensors) == torch.float64 else []

    def constants(self, tensors: Tensors) -> dict[str, float]:
        """Its epsilon and its momentum, unless they are given at execution."""
        scalars = {name: tensors[uid] for name, uid in self.operands.items() if name in SCALARS}
        for name, scalar in scalars.items():
            if not scalar.is_scalar:
                role = "epsilon" if name == "eps" else name
                raise InvalidArgumentError(f"{role} must be a scalar with a value, or with is_runtime_pass_by_value")
        return {name: each.value for name, each in scalars.items() if each.value is not None and not each.runtime}

    def check_dtypes(self, tensors: Tensors) -> None:
        if self.compute_dtype and not self.compute_dtype.is_floating_point:
            raise InvalidArgumentError(f"it computes in floating point, not in {self.compute_dtype}")
        for name, uid in self.operands.items():
            if name != "indices" and not (tensor := tensors[uid]).is_float:
                raise InvalidArgumentError(
                    f"it takes floating-point tensors of 16 bits or more, and {tensor} is {tensor.dtype}"
                )

    @abstractmethod
    def problem(self, tensors: Tensors) -> Problem:
        """The problem that the node poses. Raises where the tensors do not suit it.

        An operand has its tensor's elements in the same order. With another dtype or other addresses, it is a copy.
        """


def check_per_axis(rank: int, **settings: tuple[int, ...]) -> None:
    for name, values in settings.items():
        if len(values) != rank:
            raise InvalidArgumentError(f"{name} {values} must have one entry for each of the {rank} spatial dims")
        if max(values, default=0) > MAX_STEP:
            raise InvalidArgumentError(f"{name} {values} must be at most {MAX_STEP}")
