"""Larger layers: a team of programs holds the recurrent weights between them, one program to a multiprocessor.

Members wait for each other, so all must run at once. A launch therefore has no more programs than the device has
multiprocessors, and is cooperative: the driver starts all of it or none. Further teams go in further launches.
"""

from __future__ import annotations

import itertools

import torch

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, View
from tridnn.core.target import KIB, Target
from tridnn.primitives.rnn.problem import RnnProblem
from tridnn.primitives.rnn.solvers import elementwise
from tridnn.primitives.rnn.solvers.stack import Config, StackSolver, group_count, shape_of, uses_matrix_units
from tridnn.primitives.rnn.solvers.sweep import Backward, Forward
from tridnn.primitives.rnn.solvers.team_kernels import EMPTY, TeamShape, team_backward, team_forward

_FORWARD_SLOTS = 32
_WORDS_PER_THREAD = 128  # that a member reads at one step


def _team_shape(problem: RnnProblem, target: Target, config: Config) -> TeamShape:
    hidden = problem.network.hidden_size
    padded = round_up(hidden, max(config.units, 64 if hidden <= 384 else 128))
    piece = min(padded & -padded, 256 if target.is_hopper else 128)
    piece = max(piece, config.units)
    slots = 2 if problem.is_backward else _FORWARD_SLOTS
    return TeamShape(
        cdiv(hidden, config.units),
        power_of_two(problem.network.gates),
        padded // piece,
        piece,
        slots,
        32 * config.warps,
    )


def _words_read(problem: RnnProblem, config: Config) -> int:
    """By one member at one step."""
    values = round_up(problem.network.hidden_size, config.units) * config.sequences
    return values if problem.is_backward else values * problem.dtype.itemsize // 4


def _fits(problem: RnnProblem, target: Target, config: Config) -> bool:
    team, size = _team_shape(problem, target, config), problem.dtype.itemsize
    rows = team.LANES * config.units
    weights = rows * team.PIECES * team.PIECE * size
    passing = config.sequences * (team.PIECE * (4 if problem.is_backward else size) + rows * 4)
    if target.is_hopper:  # its matrix instruction reads the weights from shared memory
        has_room = weights + passing + KIB <= target.shared_memory
    else:
        has_room = weights <= 512 * 32 * config.warps and weights + passing + KIB <= target.shared_memory
    threads = 32 * config.warps
    return (
        has_room
        and target.multiprocessors >= team.MEMBERS
        and _words_read(problem, config) <= _WORDS_PER_THREAD * threads
    )


def _teams_at_once(problem: RnnProblem, target: Target, config: Config) -> int:
    members = cdiv(problem.network.hidden_size, config.units)
    return min(target.multiprocessors // members, group_count(problem, config.sequences))


def _microseconds(problem: RnnProblem, target: Target, config: Config) -> float:
    """Per step."""
    waves = cdiv(group_count(problem, config.sequences), _teams_at_once(problem, target, config))
    weights = power_of_two(problem.network.gates) * config.units * problem.network.hidden_size * problem.dtype.itemsize
    return waves * (1.0 + _words_read(problem, config) / 10e3 + weights / 250e3)


class Team(StackSolver):
    name = "team"

    def refusal(self, problem: RnnProblem, target: Target) -> str | None:
        if target.capability < 80:
            return f"it relies on how NVIDIA GPUs from sm_80 on order memory, and the target is {target.arch}"
        if not uses_matrix_units(problem, target):
            return "it needs the matrix units, and so fp16, bf16 or TF32"
        if not self.tilings(problem, target):
            return f"the recurrent weights do not fit the device's {target.multiprocessors} multiprocessors"
        return None

    def tilings(self, problem: RnnProblem, target: Target) -> list[Config]:
        lanes = power_of_two(problem.network.gates)
        tilings = [
            Config(sequences, rows // lanes, warps)
            for sequences, (rows, warps) in itertools.product((16, 32, 64), ((64, 4), (64, 8), (128, 8), (256, 8)))
        ]
        fitting = [config for config in tilings if _fits(problem, target, config)]
        return sorted(fitting, key=lambda config: _microseconds(problem, target, config))[:6]

    def scratch(self, problem: RnnProblem, target: Target, config: Config) -> list[View]:
        team = _team_shape(problem, target, config)
        slot = _words_read(problem, config) * (team.MEMBERS if problem.is_backward else 1)
        return [View.scratch("ring", (_teams_at_once(problem, target, config), team.SLOTS, slot), torch.int32)]

    def sweep(self, problem: RnnProblem, target: Target, config: Config, job: Forward | Backward) -> list[Launch]:
        (ring,), team = self.scratch(problem, target, config), _team_shape(problem, target, config)
        kernel, groups = team_backward if problem.is_backward else team_forward, group_count(problem, config.sequences)
        arguments = {
            "job": job,
            "ring": ring,
            "S": shape_of(problem, target, config),
            "T": TeamShape(*map(Constant, team)),
        }
        launches = []
        for first in range(0, groups, ring.shape[0]):
            programs = min(ring.shape[0], groups - first) * team.MEMBERS
            launch = Launch(kernel, (programs,), arguments | {"first_group": first}, config.warps, cooperative=True)
            launches += [*elementwise.fill(ring, EMPTY, target), launch]
        return launches
