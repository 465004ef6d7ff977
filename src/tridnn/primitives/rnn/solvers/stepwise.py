"""Any size on any target: one launch per step, which streams the recurrent weights from memory.

Each program counts its own steps in scratch. So every step is the same Launch, and a long sequence plans as quickly
as a short one.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.limits import chunked
from tridnn.core.schedule import Launch, View
from tridnn.core.target import Target
from tridnn.primitives.rnn.problem import RnnProblem
from tridnn.primitives.rnn.solvers import cells, elementwise, sweep
from tridnn.primitives.rnn.solvers.stack import Config, StackSolver, group_count, shape_of, uses_matrix_units
from tridnn.primitives.rnn.solvers.sweep import Backward, Forward, Shape
from tridnn.tiles.overlap import await_predecessor, can_start_early
from tridnn.tiles.sums import multiply_add


@triton.jit
def _begin(job: tl.tuple, counts: tl.tensor, program: tl.tensor, S: Shape, EARLY_START: tl.constexpr) -> Any:
    """The program's place, and how many steps it has taken."""
    TILES: tl.constexpr = (S.H + S.UNITS - 1) // S.UNITS
    await_predecessor(EARLY_START)
    place = sweep.place_of(job.sequences, program // TILES, (program % TILES).to(tl.int32), S)
    return place, tl.atomic_add(counts + program, 1, sem="relaxed")


@triton.jit
def forward_step(
    job: Forward,
    relay: tl.tensor,
    counts: tl.tensor,
    first_program: tl.tensor,
    S: Shape,
    DEPTH: tl.constexpr,
    EARLY_START: tl.constexpr,
) -> None:
    """One program advances one tile by one step. `relay` [2, D, batch, H] holds the old h and the new."""
    place, count = _begin(job, counts, first_program + tl.program_id(0), S, EARLY_START)
    step = sweep.step_at(job.sequences, place, count, False)
    half = job.sequences.batch.to(tl.int64) * (S.D * S.H)
    h, c = sweep.load_states(job, place, S)
    inputs = sweep.load_inputs(job, place, step, S)
    totals = cells.seeds(inputs, sweep.load_biases(job, place, S), S.CELL)
    for start in range(0, S.H, DEPTH):
        k = start + tl.arange(0, DEPTH)
        sources, is_source = sweep.state_pointers(relay + count % 2 * half, job.sequences, place, k[None, :], S)
        weights = sweep.load_gate_weights(job, place, place.u, k[:, None], S)
        totals = sweep.add_products(totals, tl.load(sources, is_source, 0.0), weights, S)
    h, c, results = sweep.advance(place, step, totals, inputs, h, c, S)
    pointers, mask = sweep.state_pointers(relay + (1 - count % 2) * half, job.sequences, place, place.u, S)
    tl.store(pointers, h.to(relay.dtype.element_ty), mask)
    sweep.store_states(job, place, h, c, S)
    sweep.record_forward(job, place, step, results, S)


@triton.jit
def backward_step(
    job: Backward, counts: tl.tensor, first_program: tl.tensor, S: Shape, DEPTH: tl.constexpr, EARLY_START: tl.constexpr
) -> None:
    """One program adds the last launch's share to the gradient of UNITS units, and takes them back one step."""
    place, count = _begin(job, counts, first_program + tl.program_id(0), S, EARLY_START)
    last, step = sweep.step_at(job.sequences, place, count - 1, True), sweep.step_at(job.sequences, place, count, True)
    dh, dc = sweep.load_states(job, place, S)
    saved = sweep.load_saved(job, place, step, S)
    WIDTH: tl.constexpr = S.G * S.H
    weights = job.weights + place.d.to(tl.int64) * (WIDTH * S.H) + place.u
    for start in range(0, WIDTH, DEPTH):
        k = start + tl.arange(0, DEPTH)
        pointers = sweep.row_pointers(job.drecurrent, place, last.row, k[None, :], WIDTH, S)
        gradients = tl.load(pointers, last.live & (k < WIDTH)[None, :], 0.0)
        rows = tl.load(weights + k.to(tl.int64)[:, None] * S.H, (k < WIDTH)[:, None] & (place.u < S.H), 0.0)
        dh = multiply_add(gradients, rows, dh, S.TF32)
    dgates, dh, dc = sweep.retreat(step, saved, dh, dc, S)
    sweep.store_states(job, place, dh, dc, S)
    sweep.record_backward(job, place, step, dgates, S)


def _programs(problem: RnnProblem, config: Config) -> int:
    return group_count(problem, config.sequences) * cdiv(problem.network.hidden_size, config.units)


def _depth(problem: RnnProblem, target: Target) -> int:
    if not uses_matrix_units(problem, target):
        return 16
    return (256 if problem.is_backward or problem.network.gates == 1 else 128) // problem.dtype.itemsize


class Stepwise(StackSolver):
    name = "stepwise"

    def tilings(self, problem: RnnProblem, target: Target) -> list[Config]:
        tilings = [Config(32, 32, 4, 3), Config(32, 16, 4, 4), Config(16, 16, 2, 5)]
        if uses_matrix_units(problem, target):
            tilings = [Config(64, 64, 8, 3), Config(64, 32, 4, 4), Config(64, 16, 4, 5), *tilings[1:]]
        # The largest tile reads the least. It must be over half full, and give most multiprocessors a program.
        enough = 3 * target.multiprocessors // 4
        fitting = [c for c in tilings if c.sequences < 2 * problem.batch and _programs(problem, c) >= enough]
        return list(dict.fromkeys([*fitting, *reversed(tilings)]))[:4]

    def scratch(self, problem: RnnProblem, target: Target, config: Config) -> list[View]:
        counts = View.scratch("counts", (_programs(problem, config),), torch.int32)
        relay = View.scratch("relay", (2, problem.batch * problem.network.output_size), problem.dtype)
        return [counts] if problem.is_backward else [counts, relay]

    def sweep(self, problem: RnnProblem, target: Target, config: Config, job: Forward | Backward) -> list[Launch]:
        counts, *relay = self.scratch(problem, target, config)
        early_start, setup = can_start_early(target), elementwise.fill(counts, 0, target)
        arguments: dict[str, Any] = {"job": job, "counts": counts, "S": shape_of(problem, target, config)}
        arguments |= {"DEPTH": _depth(problem, target), "EARLY_START": early_start}
        if problem.is_backward:  # one launch more, for the gradient of the initial state
            kernel, repeats = backward_step, job.sequences.steps + 1
        else:
            kernel, repeats, arguments["relay"] = forward_step, job.sequences.steps, relay[0]
            setup += elementwise.convert([job.h], relay, target)
        launch = Launch(kernel, counts.shape, arguments, config.warps, config.stages, early_start=early_start)
        return setup + chunked(launch, target) * repeats
