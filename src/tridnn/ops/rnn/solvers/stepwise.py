"""A GEMM with the cell as its epilogue, launched once per step. It serves any size on any target.

With split-K, the last CTA to arrive at a tile adds the partials in a fixed order, and applies the cell. A tile's
arrival counter also tells it its time step, so every step is the same Launch, and a long sequence plans as quickly as
a short one.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Launch, View
from tridnn.core.target import Target
from tridnn.core.tensors import ALIGNMENT, accumulator_dtype
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.kernels.precision import round_to_tf32
from tridnn.kernels.sums import accumulator_type, mma
from tridnn.ops.rnn.problem import RnnProblem
from tridnn.ops.rnn.solvers import cells, elementwise, recurrence
from tridnn.ops.rnn.solvers.base import RnnConfig, RnnSolver, group_count, uses_matrix_units, uses_tf32, vector_length
from tridnn.ops.rnn.solvers.recurrence import BackwardArgs, ForwardArgs, RnnShape

_BLOCK_K_BYTES = 128
_STEPS_WORTH_A_COPY = 8  # a copy of the weights moves as many bytes as two steps do


class SplitK(NamedTuple):
    """How K is split among CTAs, and where they meet."""

    arrivals: Any  # [tiles]
    partials: Any  # [tiles, SPLIT_K, BLOCK_B, columns]
    SPLIT_K: Any
    K_PER_SPLIT: Any
    BLOCK_K: Any
    PDL: Any


@triton.jit
def _prologue(args: tl.tuple, split: SplitK, program: tl.tensor, S: RnnShape) -> Any:
    """Returns the CTA's tile, the start of its split of K, and how many steps the tile has taken."""
    UNIT_BLOCKS: tl.constexpr = (S.H + S.BLOCK_H - 1) // S.BLOCK_H
    tile = program // split.SPLIT_K
    pdl_wait(split.PDL)
    cta = recurrence.cta_tile(args.sequences, tile // UNIT_BLOCKS, (tile % UNIT_BLOCKS).to(tl.int32), S)
    i = tl.load(split.arrivals + tile, volatile=True) // split.SPLIT_K
    return cta, (program % split.SPLIT_K).to(tl.int32) * split.K_PER_SPLIT, i.to(tl.int32)


@triton.jit
def _splitk_reduce(split: SplitK, program: tl.tensor, acc: tl.tensor) -> Any:
    """Counts the CTA in. Returns whether it is the last of its tile, and if so the sum of all the partials."""
    tile = program // split.SPLIT_K
    element = tl.arange(0, acc.shape[0])[:, None] * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    if split.SPLIT_K > 1:
        tl.store(split.partials + program.to(tl.int64) * acc.numel + element, acc)
    tl.debug_barrier()
    arrival = tl.atomic_add(split.arrivals + tile, 1, sem="acq_rel" if split.SPLIT_K > 1 else "relaxed")
    is_last = arrival % split.SPLIT_K == split.SPLIT_K - 1
    if split.SPLIT_K > 1:
        first, acc = split.partials + tile.to(tl.int64) * (split.SPLIT_K * acc.numel) + element, tl.zeros_like(acc)
        for n in tl.static_range(split.SPLIT_K):
            acc += tl.load(first + n * acc.numel, is_last, 0.0, volatile=True)
    return is_last, acc


@triton.jit
def stepwise_forward(
    args: ForwardArgs, h_buffers: tl.tensor, split: SplitK, first_program: tl.tensor, S: RnnShape
) -> None:
    """Takes one step: h @ weight_hh.T, then the cell. One CTA owns one split of K of one tile.

    `h_buffers` [2, D, batch, H] double-buffers h in the MMA's input type.
    """
    PADDED_G: tl.constexpr = cells.padded_gates(S.G)
    program = first_program + tl.program_id(0)
    cta, k_start, i = _prologue(args, split, program, S)
    buffer_size = args.sequences.batch.to(tl.int64) * (S.D * S.H)
    column = tl.arange(0, PADDED_G * S.BLOCK_H)[None, :]
    unit = (program // split.SPLIT_K % tl.cdiv(S.H, S.BLOCK_H)).to(tl.int32) * S.BLOCK_H + column // PADDED_G
    acc = tl.zeros((S.BLOCK_B, PADDED_G * S.BLOCK_H), accumulator_type(h_buffers.dtype.element_ty))
    for start in range(0, split.K_PER_SPLIT, split.BLOCK_K):
        k = k_start + start + tl.arange(0, split.BLOCK_K)
        old_h = h_buffers + i % 2 * buffer_size
        sources, is_source = recurrence.state_pointers(old_h, args.sequences, cta, k[None, :], S)
        weights = recurrence.load_weights(args, cta, column % PADDED_G, unit, k[:, None], S)
        acc = mma(tl.load(sources, is_source, 0.0), weights, acc, S.TF32)
    is_last, acc = _splitk_reduce(split, program, acc)
    if is_last:
        step = recurrence.step_at(args.sequences, cta, i, False)
        h, c = recurrence.load_states(args, cta, S)
        inputs = recurrence.load_inputs(args, cta, step, S)
        initial = cells.initial_accs(inputs, recurrence.load_biases(args, cta, S), S.CELL)
        tl.debug_barrier()  # other threads may overwrite what was just loaded
        accs = cells.add_tiles(initial, cells.split_gates(acc, S.G))
        h, c, results = recurrence.cell_forward(cta, step, accs, inputs, h, c, S)
        pointers, mask = recurrence.state_pointers(h_buffers + (1 - i % 2) * buffer_size, args.sequences, cta, cta.u, S)
        tl.store(pointers, recurrence.as_operand(h, args, S), mask)
        recurrence.store_states(args, cta, h, c, S)
        recurrence.store_forward_step(args, cta, step, results, S)


@triton.jit
def stepwise_backward(args: BackwardArgs, split: SplitK, first_program: tl.tensor, S: RnnShape) -> None:
    """Takes one step back: dh += the last launch's dgates @ weight_hh, then the cell. CTAs are as going forward."""
    WIDTH: tl.constexpr = S.G * S.H
    program = first_program + tl.program_id(0)
    cta, k_start, i = _prologue(args, split, program, S)
    last = recurrence.step_at(args.sequences, cta, i - 1, True)
    weights = recurrence.of_direction(args.weights, cta, S) + cta.u
    acc = tl.zeros((S.BLOCK_B, S.BLOCK_H), accumulator_type(args.weights[0].dtype.element_ty))
    for start in range(0, split.K_PER_SPLIT, split.BLOCK_K):
        k = k_start + start + tl.arange(0, split.BLOCK_K)
        pointers = recurrence.row_pointers(args.drecurrent, cta, last.row, k[None, :], WIDTH, S)
        gradients = tl.load(pointers, last.live & (k < WIDTH)[None, :], 0.0)
        rows = tl.load(weights + k.to(tl.int64)[:, None] * S.H, (k < WIDTH)[:, None] & (cta.u < S.H), 0.0)
        acc = mma(gradients, round_to_tf32(rows) if S.ROUND_WEIGHTS else rows, acc, S.TF32)
    is_last, acc = _splitk_reduce(split, program, acc)
    if is_last:
        step = recurrence.step_at(args.sequences, cta, i, True)
        dh, dc = recurrence.load_states(args, cta, S)
        saved = recurrence.load_saved(args, cta, step, S)
        tl.debug_barrier()  # other threads may overwrite what was just loaded
        dgates, dh, dc = recurrence.cell_backward(step, saved, dh + acc, dc, S)
        recurrence.store_states(args, cta, dh, dc, S)
        recurrence.store_backward_step(args, cta, step, dgates, S)


@dataclass(frozen=True)
class StepwiseConfig(RnnConfig):
    split_k: int = 1


def _tile_count(problem: RnnProblem, config: RnnConfig) -> int:
    return group_count(problem, config.block_b) * cdiv(problem.network.hidden_size, config.block_h)


def _columns_per_unit(problem: RnnProblem) -> int:
    return 1 if problem.is_backward else power_of_two(problem.network.gates)


def _k_per_split(problem: RnnProblem, config: StepwiseConfig) -> int:
    k = problem.network.hidden_size * (problem.network.gates if problem.is_backward else 1)
    return round_up(cdiv(k, config.split_k), _BLOCK_K_BYTES // problem.dtype.itemsize)


class Stepwise(RnnSolver[StepwiseConfig]):
    name = "stepwise"

    def tilings(self, problem: RnnProblem, target: Target) -> list[StepwiseConfig]:
        tiles = [(16, 32, 2), (16, 64, 4), (32, 64, 4), (64, 64, 8)]  # block_b, block_n, warps
        if uses_matrix_units(problem, target):
            tiles = [(16, 64, 4), (32, 32, 4), (32, 64, 4), (32, 128, 4)]
            # WGMMA takes 64 rows or more, and cannot transpose TF32 weights.
            if not (problem.tf32 and problem.is_backward and target.is_hopper):
                tiles += [(64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 128, 8)]
        configs = [
            StepwiseConfig(block_b, block_n // _columns_per_unit(problem), warps, stages=5, split_k=split_k)
            for (block_b, block_n, warps), split_k in itertools.product(tiles, (1, 2, 4, 8))
        ]
        return sorted(configs, key=lambda config: self.microseconds(problem, target, config))[:5]

    def microseconds(self, problem: RnnProblem, target: Target, config: StepwiseConfig) -> float:
        """Estimates a step, which takes about as long as a multiprocessor takes to read its operands."""
        columns, size = config.block_h * _columns_per_unit(problem), problem.dtype.itemsize
        rows = (config.block_b + min(config.block_b, problem.batch)) / 2
        narrow_loads = (ALIGNMENT / size / vector_length(problem)) ** 0.5
        read = (rows + columns) * _k_per_split(problem, config) * size * narrow_loads
        if not uses_matrix_units(problem, target):
            read *= config.block_b / 4
        elif target.is_hopper and config.block_b >= 64:  # WGMMA takes its operands straight from shared memory
            read *= 0.6
        finish = config.block_b * (config.split_k * columns * 4 + 3 * problem.network.gates * config.block_h * size)
        waves = cdiv(_tile_count(problem, config) * config.split_k, target.multiprocessors)
        return 2.5 + (config.split_k > 1) + waves * (read + finish) / 50e3

    def takes_rounded_weights(self, problem: RnnProblem, config: RnnConfig) -> bool:
        """Rounding inside the kernel would take the weights through registers at every step."""
        return problem.steps >= _STEPS_WORTH_A_COPY

    def scratch(self, problem: RnnProblem, target: Target, config: StepwiseConfig) -> list[View]:
        tiles, tile = _tile_count(problem, config), config.block_b * config.block_h * _columns_per_unit(problem)
        scratch = [View.scratch("arrivals", (tiles,), torch.int64)]
        if config.split_k > 1:
            scratch.append(View.scratch("partials", (tiles, config.split_k, tile), accumulator_dtype(problem.dtype)))
        if not problem.is_backward:
            scratch.append(View.scratch("h_buffers", (2, problem.batch * problem.network.output_size), problem.dtype))
        return scratch

    def recurrence_launches(
        self, problem: RnnProblem, target: Target, config: StepwiseConfig, args: ForwardArgs | BackwardArgs
    ) -> list[Launch]:
        scratch = {view.buffer: view for view in self.scratch(problem, target, config)}
        pdl, setup = supports_pdl(target), elementwise.fill(scratch["arrivals"], 0, target)
        sizes = (config.split_k, _k_per_split(problem, config), _BLOCK_K_BYTES // problem.dtype.itemsize, pdl)
        split = SplitK(scratch["arrivals"], scratch.get("partials"), *map(Constant, sizes))
        arguments: dict[str, object] = {"args": args, "split": split, "S": self.shape(problem, target, config)}
        if problem.is_backward:  # one launch more, for the gradient of the initial state
            kernel, repeats = stepwise_backward, args.sequences.steps + 1
        else:
            kernel, repeats, arguments["h_buffers"] = stepwise_forward, args.sequences.steps, scratch["h_buffers"]
            setup += elementwise.copy([(args.h, scratch["h_buffers"])], target, uses_tf32(problem, target))
        grid = (_tile_count(problem, config) * config.split_k,)
        launch = Launch(kernel, grid, arguments, config.warps, config.stages, pdl=pdl)
        step = chunked(launch, target)
        return setup + ([replace(step[0], repeats=repeats)] if len(step) == 1 else step * repeats)
