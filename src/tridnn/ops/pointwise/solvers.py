"""The pointwise solver. Its columns are the result's innermost dimension, and the other dimensions index its rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import TensorSpec
from tridnn.kernels.activations import device_activation
from tridnn.kernels.indexing import Strided, hinted, needs_int64_index, strided, vector_length
from tridnn.kernels.merging import merged
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.pointwise.kernels import DeviceTerm, pointwise
from tridnn.ops.pointwise.problem import PointwiseProblem, expanded

_TILE_ELEMENTS = 2048
_MAX_VECTOR = 8  # elements
_COUNTER = "counter"  # stands for the buffer of a view whose offsets are its values
_TRANSPOSING_BLOCK_N = 64  # This leaves enough rows to coalesce an operand that is contiguous along them.


@dataclass(frozen=True)
class PointwiseConfig:
    block_m: int
    block_n: int


class Elementwise:
    name = "elementwise"
    version = 1

    def refusal(self, problem: PointwiseProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: PointwiseProblem, target: Target) -> list[PointwiseConfig]:
        *operands, result = _coalesced_views(problem)
        transposes = any(view.strides[-2] == 1 < view.strides[-1] for view in operands)
        block_n = power_of_two(result.shape[-1], 1, _TRANSPOSING_BLOCK_N if transposes else _TILE_ELEMENTS)
        return [PointwiseConfig(_TILE_ELEMENTS // block_n, block_n)]

    def schedule(self, problem: PointwiseProblem, target: Target, config: PointwiseConfig) -> Schedule:
        *operands, result = views = _coalesced_views(problem)
        *outer, rows, columns = result.shape
        int64_index, pdl = needs_int64_index(views), supports_pdl(target)
        vector = max(map(_vector, views))
        # Only an axis that is contiguous gains from a hint, and each hint may cost another binary.
        row_vector = vector if any(view.strides[-2] == 1 for view in views) else 1
        arguments = {
            "operands": tuple(_argument(view, int64_index) for view in operands),
            "result": _argument(result, int64_index),
            "terms": _device_terms(problem),
            "row_shape": (
                *(Integer(size, int64_index=int64_index) for size in outer),
                hinted(rows, row_vector, int64_index),
            ),
            "columns": hinted(columns, vector, int64_index),
            "TERMS": len(problem.expression.terms),
            "DOUBLE": problem.precision == "fp64",
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "PDL": pdl,
        }
        programs = cdiv(math.prod(outer) * rows, config.block_m) * cdiv(columns, config.block_n)
        launch = Launch(pointwise, (programs,), arguments, pdl=pdl)
        return Schedule(chunked(launch, target, int64_index), order=None)


def _vector(view: View) -> int:
    return min(vector_length(view), _MAX_VECTOR)


def _argument(view: View, int64_index: bool) -> Strided:
    found = strided(replace(view, dtype=torch.uint8) if view.dtype == torch.bool else view, int64_index, _vector(view))
    return found._replace(base=0) if view.buffer == _COUNTER else found


def _device_terms(problem: PointwiseProblem) -> tuple[DeviceTerm, ...]:
    """Counters come between the operands and the terms, and an `index` term passes its own on."""
    loaded, counters, found = len(problem.operands), list(problem.indexed_shapes), []
    for place, (function, arguments, _) in enumerate(problem.expression.terms):
        arguments = tuple(each if each < loaded else each + len(counters) for each in arguments)
        if place in counters:
            function, arguments = Activation(), (loaded + counters.index(place),)
        operation = function if isinstance(function, str) else ("activation", "gradient")[len(arguments) - 1]
        activation = device_activation(Activation() if isinstance(function, str) else function)
        found.append(DeviceTerm(Constant(operation), tuple(map(Constant, arguments)), activation))
    return tuple(found)


def _counters(problem: PointwiseProblem) -> list[View]:
    found = []
    for place, shape in problem.indexed_shapes.items():
        axis = problem.expression.terms[place].axis
        counter = TensorSpec(shape, tuple(int(dim == axis) for dim in range(-len(shape), 0)), torch.float64)
        found.append(View.whole(_COUNTER, expanded(counter, problem.result.shape)))
    return found


def _coalesced_views(problem: PointwiseProblem) -> list[View]:
    """The operands, the counters and the result, broadcast to one shape and merged into two dimensions or more.

    The result's smallest stride comes last. If an operand has another layout, its contiguous dimension comes before.
    """
    (result,) = map(problem.view, problem.outputs)
    operands = [View.whole(name, expanded(spec, result.shape)) for name, spec in problem.inputs.items()]
    views = [*operands, *_counters(problem), result]
    dims = sorted(range(len(result.shape)), key=lambda dim: -result.strides[dim])
    views = merged([view.permute(*dims) for view in views], first=0)
    views = [view.unsqueeze(0, max(2 - len(view.shape), 0)) for view in views]
    *outer, last = range(len(views[0].shape))
    outer.sort(key=lambda dim: _is_contiguous_along(dim, views))
    return [view.permute(*outer, last) for view in views]


def _is_contiguous_along(dim: int, views: Sequence[View]) -> bool:
    return any(view.strides[dim] == 1 < view.strides[-1] for view in views)


SOLVERS = dict.fromkeys(("forward", "backward"), (Elementwise(),))
