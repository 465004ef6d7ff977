"""Reductions of any length with no atomics: each pass leaves one partial for each split, which the next reduces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype, dense_strides
from tridnn.kernels.indexing import hinted, needs_int64_index, strided, vector_length
from tridnn.kernels.merging import merged
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.reduction.kernels import Reducer, reduce
from tridnn.ops.reduction.problem import ReductionProblem

_TILE_ELEMENTS = 2048
_ACROSS_BLOCK_N = 32  # where neighbours in memory belong to different rows
_MAX_STEPS = 16  # tiles in a split. It is no device's own, so that it fixes the sums.
_REDUCERS = {
    "add": Reducer(None, "add", None, 0.0),
    "avg": Reducer(None, "add", "mean", 0.0),
    "norm1": Reducer("abs", "add", None, 0.0),
    "norm2": Reducer("square", "add", "sqrt", 0.0),
    "mul": Reducer(None, "mul", None, 1.0),
    "mul_no_zeros": Reducer("skip_zeros", "mul", None, 1.0),
    "min": Reducer(None, "min", None, math.inf),
    "max": Reducer(None, "max", None, -math.inf),
    "amax": Reducer("abs", "max", None, 0.0),
}


@dataclass(frozen=True)
class ReductionConfig:
    max_block_n: int


class SplitTree:
    name = "split_tree"
    version = 1

    def refusal(self, problem: ReductionProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: ReductionProblem, target: Target) -> list[ReductionConfig]:
        return [ReductionConfig(_TILE_ELEMENTS if _reduces_innermost(problem) else _ACROSS_BLOCK_N)]

    def schedule(self, problem: ReductionProblem, target: Target, config: ReductionConfig) -> Schedule:
        x, y = _rows_then_columns(problem)
        reducer, launches, scratch = _REDUCERS[problem.mode], list[Launch](), list[View]()
        while (splits := cdiv(x.numel // y.numel, config.max_block_n * _MAX_STEPS)) > 1:
            partials = _partials(f"partials{len(scratch)}", problem, y.shape, splits)
            launches += _one_pass(problem, target, config, x, partials, reducer._replace(FINISH=None))
            x, reducer = partials, reducer._replace(MAP=None)
            scratch.append(partials)
        launches += _one_pass(problem, target, config, x, y.unsqueeze(len(y.shape)), reducer)
        return Schedule(launches, config, scratch)


def _outermost_first(problem: ReductionProblem) -> list[int]:
    """The dimensions of x that have several elements. One that only repeats them counts as outermost."""
    x = problem.x
    return sorted((dim for dim, size in enumerate(x.shape) if size > 1), key=lambda dim: -(x.strides[dim] or math.inf))


def _reduces_innermost(problem: ReductionProblem) -> bool:
    return any(dim in problem.axes for dim in _outermost_first(problem)[-1:])


def _rows_then_columns(problem: ReductionProblem) -> tuple[View, View]:
    """x with its kept dimensions before its reduced ones, and y with the former. Each group is merged into few."""
    dims, x, y = _outermost_first(problem), problem.view("x"), problem.view("y")
    kept, reduced = ([dim for dim in dims if (dim in problem.axes) == is_reduced] for is_reduced in (False, True))
    (rows, y), (columns,) = merged([x.permute(*kept), y.permute(*kept)], 0), merged([x.permute(*reduced)], 0)
    return replace(x, shape=rows.shape + columns.shape, strides=rows.strides + columns.strides), y


def _partials(name: str, problem: ReductionProblem, rows: Sequence[int], splits: int) -> View:
    """Contiguous along the same side as x, so that the same tile suits them."""
    partials = View.scratch(name, (*rows, splits), accumulator_dtype(problem.x.dtype))
    if _reduces_innermost(problem):
        return partials
    return replace(partials, strides=(*dense_strides(rows), math.prod(rows)))


def _one_pass(
    problem: ReductionProblem, target: Target, config: ReductionConfig, x: View, y: View, reducer: Reducer
) -> list[Launch]:
    """The last dimension of `y` counts the splits."""
    *row_shape, splits = y.shape
    column_shape = x.shape[len(row_shape) :]
    rows, columns = math.prod(row_shape), math.prod(column_shape)
    block_n = power_of_two(columns, 1, config.max_block_n)
    block_m = power_of_two(rows, 1, _TILE_ELEMENTS // block_n)
    steps = cdiv(cdiv(columns, block_n), splits)
    int64_index, pdl = needs_int64_index([x, y], splits * steps * block_n), supports_pdl(target)

    def sizes(shape: Sequence[int], is_contiguous: bool) -> tuple[Integer, ...]:
        last = hinted(shape[-1], vector_length(x) if is_contiguous else 1, int64_index)
        return (*(Integer(size, int64_index=int64_index) for size in shape[:-1]), last)

    arguments = {
        "x": strided(x, int64_index),
        "y": strided(y, int64_index, 1),
        "reducer": Reducer(*map(Constant, reducer)),
        "row_shape": sizes(row_shape, not _reduces_innermost(problem)),
        "column_shape": sizes(column_shape, _reduces_innermost(problem)),
        "steps": steps,
        "splits": splits,
        "count": problem.x.numel // problem.y.numel,
        "DOUBLE": x.dtype == torch.float64,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "PDL": pdl,
    }
    return chunked(Launch(reduce, (cdiv(rows, block_m) * splits,), arguments, pdl=pdl), target, int64_index)


SOLVERS = {"forward": (SplitTree(),)}
