"""Layer norm and RMS norm on rows of any length. Parameter gradients are summed in splits, with no atomics."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from triton import JITFunction

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Scalar, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.kernels.indexing import Strided, hinted, needs_int64_index, strided
from tridnn.kernels.merging import widest_vector
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.layer_norm import kernels
from tridnn.ops.layer_norm.problem import EPS, LayerNormProblem

_MAX_BLOCK_N = 8192
_LONG_BLOCK_N = 4096  # for rows that fit no tile
_MIN_TILE = 2048  # elements
_WARP_WIDTH = 256  # elements: one vector of 8 for each thread
_RESIDENT = 2**20  # elements of all splits' tiles: about what a large GPU holds, and no device's own, to fix the sums
_MAX_SPLITS = 384  # the registers of a multiprocessor hold three programs of the smallest tile
_PREFETCH_BYTES = 2**16


@dataclass(frozen=True)
class RowsConfig:
    block_m: int
    block_n: int
    warps: int
    stages: int = 1

    @property
    def folded_n(self) -> int:
        return min(self.block_n, self.warps * _WARP_WIDTH)


_REDUCE_MANY, _REDUCE_FEW = RowsConfig(block_m=128, block_n=16, warps=4), RowsConfig(block_m=4, block_n=512, warps=4)


class Rows:
    """Any layer norm. A row that fits a tile is read once, in either direction."""

    name = "rows"
    version = 1

    def refusal(self, problem: LayerNormProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: LayerNormProblem, target: Target) -> list[RowsConfig]:
        length = problem.x.shape[1]
        fits = length * accumulator_dtype(problem.x.dtype).itemsize <= _MAX_BLOCK_N * 4
        block_n = power_of_two(length, 16) if fits else _LONG_BLOCK_N
        tile = max(block_n, _MIN_TILE)
        if problem.direction == "forward":
            return [RowsConfig(tile // block_n, block_n, tile // per_warp) for per_warp in (1024, 512)]
        tile_bytes = tile * (problem.x.dtype.itemsize + problem.inputs["dy"].dtype.itemsize)
        stages = 1 + min(_PREFETCH_BYTES // tile_bytes, 2) if target.is_nvidia else 1
        return [RowsConfig(tile // block_n, block_n, tile // 512, each) for each in range(stages, 0, -1)]

    def schedule(self, problem: LayerNormProblem, target: Target, config: RowsConfig) -> Schedule:
        builder = _Builder(problem, target)
        (builder.forward if problem.direction == "forward" else builder.backward)(config)
        return Schedule(builder.launches, (config.block_m, config.block_n, config.folded_n), builder.scratch)


class _Builder:
    def __init__(self, problem: LayerNormProblem, target: Target) -> None:
        self._target, self._dtype = target, accumulator_dtype(problem.x.dtype)
        self._views = {name: problem.view(name) for name in (*problem.inputs, *problem.outputs)}
        self._rows, self._length = problem.x.shape
        self._int64_index = needs_int64_index(self._views.values())
        self._vector = widest_vector(self._length)
        self.launches: list[Launch] = []
        self.scratch: list[View] = []

    def forward(self, config: RowsConfig) -> None:
        operands = {name: self._operand(name) for name in ("x", "weight", "bias", "y", "mean", "rstd")}
        programs = cdiv(self._rows, config.block_m)
        self._launch(kernels.layer_norm_forward, programs, config, self._rows, eps=Scalar.pair("eps", EPS), **operands)

    def backward(self, config: RowsConfig) -> None:
        inputs, row_sums = kernels.Inputs._make(map(self._operand, kernels.Inputs._fields)), None
        row_tiles, column_tiles = cdiv(self._rows, config.block_m), cdiv(self._length, config.block_n)
        if column_tiles > 1:
            row_sums = Strided(self._new_scratch("row_sums", self._rows, 2), (Constant(2), Constant(1)))
            self._launch(kernels.layer_norm_row_sums, row_tiles, config, self._rows, inputs=inputs, row_sums=row_sums)
        most_splits = min(cdiv(_RESIDENT, config.block_m * config.block_n * column_tiles), _MAX_SPLITS)
        splits = cdiv(row_tiles, cdiv(row_tiles, most_splits))
        totals = {name: self._views[name] for name in ("dweight", "dbias") if name in self._views}
        partials = {
            name: self._strided(
                self._new_scratch(f"{name}_partials", splits, self._length) if splits > 1 else total.unsqueeze(0)
            )
            for name, total in totals.items()
        }
        outputs = {"dx": self._operand("dx"), "dweight": None, "dbias": None} | partials
        arguments = {"inputs": inputs, "row_sums": row_sums, "splits": self._integer(splits), "STAGES": config.stages}
        self._launch(kernels.layer_norm_backward, splits * column_tiles, config, self._rows, **arguments, **outputs)
        if totals and splits > 1:
            sums = {"partials": tuple(partials.values()), "totals": tuple(map(self._operand, totals))}
            tile = _REDUCE_FEW if splits <= 16 else _REDUCE_MANY
            self._launch(kernels.layer_norm_reduce, cdiv(self._length, tile.block_n), tile, splits, **sums)

    def _operand(self, name: str) -> Strided | None:
        return self._strided(self._views[name]) if name in self._views else None

    def _strided(self, view: View) -> Strided:
        """A batch of one row shares the binary of any other."""
        if view.shape == (1,):
            return Strided(view, (Constant(1),))
        return strided(view, self._int64_index, self._vector)

    def _integer(self, value: int) -> Integer:
        return Integer(value, int64_index=self._int64_index)

    def _new_scratch(self, name: str, *shape: int) -> View:
        self.scratch.append(View.scratch(name, shape, self._dtype))
        return self.scratch[-1]

    def _launch(self, kernel: JITFunction, programs: int, config: RowsConfig, rows: int, **arguments: object) -> None:
        pdl = supports_pdl(self._target)
        arguments["params"] = kernels.RowParams(
            rows=self._integer(rows),
            length=hinted(self._length, self._vector, self._int64_index),
            BLOCK_M=Constant(config.block_m),
            BLOCK_N=Constant(config.block_n),
            FOLDED_N=Constant(config.folded_n),
            SINGLE_PASS=Constant(self._length <= config.block_n),
            DOUBLE=Constant(self._dtype == torch.float64),
            PDL=Constant(pdl),
        )
        launch = Launch(kernel, (programs,), arguments, config.warps, pdl=pdl)
        self.launches += chunked(launch, self._target, self._int64_index)


SOLVERS = dict.fromkeys(("forward", "backward"), (Rows(),))
