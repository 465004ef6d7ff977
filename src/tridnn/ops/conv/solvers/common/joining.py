"""Joins the schedules of one layer's gradients into one, which shares their layout transforms and their workspace."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from tridnn.core.integers import round_up
from tridnn.core.schedule import SCRATCH_ALIGNMENT, Schedule, View
from tridnn.core.target import Target
from tridnn.ops.conv.solvers.common import transform_kernel


def joined(schedules: Sequence[Schedule], target: Target, workspace_limit: int | None = None) -> Schedule:
    """Runs the schedules in turn, with the bits that each gives alone. None may write an operand that another reads.

    A layout transform that several of them make, such as dy to NHWC, runs once, and its result lies at the start of the
    workspace. After those, each schedule's own scratch overlays that of the others.
    """
    schedules = [_renamed(schedule, f"{place}.") for place, schedule in enumerate(schedules)]
    sharing = _concatenated(schedules, _repeated_transforms(schedules), target)
    fits = workspace_limit is None or sharing.workspace_bytes <= workspace_limit
    return sharing if fits else _concatenated(schedules, {}, target)  # that needs no more than the largest alone


def _concatenated(schedules: Sequence[Schedule], repeats: Mapping[str, str], target: Target) -> Schedule:
    shared = [view for schedule in schedules for view in schedule.scratch if view.buffer in repeats.values()]
    scratch, offsets, launches = list(shared), _packed(shared, 0), []
    start = sum(round_up(view.nbytes, SCRATCH_ALIGNMENT) for view in shared)
    for schedule in schedules:
        own = [view for view in schedule.scratch if view.buffer not in repeats and view not in shared]
        scratch += own
        offsets += _packed(own, start)
        needed = (each for launch in schedule.launches for each in transform_kernel.without(launch, repeats, target))
        launches += [launch.renamed(repeats) for launch in needed]
    addends = max((schedule.atomic_addends for schedule in schedules), default=1)
    return Schedule(launches, tuple(schedule.order for schedule in schedules), scratch, addends, offsets)


def _renamed(schedule: Schedule, prefix: str) -> Schedule:
    """Solvers give their scratch the same names, so each schedule's gets a prefix."""
    return schedule.renamed({view.buffer: prefix + view.buffer for view in schedule.scratch})


def _repeated_transforms(schedules: Sequence[Schedule]) -> dict[str, str]:
    """Maps each scratch buffer whose contents an earlier transform has already made to that transform's buffer."""
    first: dict[Hashable, str] = {}
    repeats = {}
    for schedule in schedules:
        scratch = {view.buffer for view in schedule.scratch}
        for launch in schedule.launches:
            for buffer, contents in transform_kernel.contents(launch).items():
                if buffer in scratch and (earlier := first.setdefault(contents, buffer)) != buffer:
                    repeats[buffer] = earlier
    return repeats


def _packed(views: Sequence[View], start: int) -> list[int]:
    return [start + offset for _, offset in Schedule((), None, views).scratch_offsets()]
