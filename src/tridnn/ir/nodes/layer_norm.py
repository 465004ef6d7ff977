"""Layer norm and RMS norm over a tensor's last dims, and their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tridnn.core.errors import InvalidArgumentError
from tridnn.ir.layouts import flattened, widened
from tridnn.ir.nodes.node import Node
from tridnn.ir.tensors import Tensors
from tridnn.ops.layer_norm.problem import LayerNormProblem

_MATRICES, _STATISTICS = ("x", "y", "dy", "dx"), ("mean", "rstd")


def dims_spanned(scale: Sequence[int], x: Sequence[int]) -> int:
    """hipDNN's rule for an RMS norm: the last dims on which the scale matches x, but never the batch."""
    matching = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(scale[::-1], x[:0:-1], strict=False))
    return max(len(list(matching)), 1)


@dataclass(frozen=True, kw_only=True, eq=False)
class LayerNormNode(Node):
    direction: str
    rms: bool
    normalized_dim_count: int | None = None  # by default, those that the scale spans

    @property
    def operands(self) -> dict[str, int]:
        return {"rstd" if name == "invstd" else name: uid for name, uid in super().operands.items()}

    def problem(self, tensors: Tensors) -> LayerNormProblem:
        specs, count = self.specs(tensors), self.normalized_dim_count
        dims = specs["x"].shape
        count = dims_spanned(specs["weight"].shape, dims) if count is None else count
        if not 1 <= count <= len(dims):
            raise InvalidArgumentError(f"normalized_dim_count must be from 1 to {len(dims)}, not {count}")
        if self.constants(tensors).get("eps", 0) < 0:
            raise InvalidArgumentError("epsilon must be at least 0")
        for name, spec in specs.items():
            if expected := _mismatch(name, spec.shape, dims, count):
                tensor = tensors[self.operands[name]]
                raise InvalidArgumentError(f"{tensor} must have dims {expected}, not {spec.shape}")
        given = {
            name: flattened(spec, len(dims) - count) if name in _MATRICES else flattened(spec)
            for name, spec in specs.items()
            if name not in _STATISTICS
        }
        dx = given.pop("dx", given["x"])  # which is written in the dtype of x
        given["x"] = widened(given["x"], dx.dtype, *self.least_dtypes(tensors))
        return LayerNormProblem.of(self.direction, self.rms, **given)


def _mismatch(name: str, own: tuple[int, ...], x: tuple[int, ...], count: int) -> tuple[int, ...] | None:
    """The dims that the operand should have. It may lack sizes of 1, or have more, on the side that it repeats."""
    if name in _MATRICES:
        return None if own == x else x
    rows, columns = x[:-count], x[-count:]
    if name in _STATISTICS:
        return None if _stripped(own[::-1]) == _stripped(rows[::-1]) else rows + (1,) * count
    return None if _stripped(own) == _stripped(columns) else (1,) * len(rows) + columns


def _stripped(dims: Sequence[int]) -> list[int]:
    return list(itertools.dropwhile(lambda size: size == 1, dims))
