"""Where a graph is to run: a device of this machine, or a target that need not be here."""

from __future__ import annotations

import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.target import Target
from tridnn.runtime.devices import resolve_device, resolve_target, runs_kernels, target_of

Place = Target | torch.device | str | int | None


def _one_of(target: Place, device: Place) -> Target | torch.device:
    if target is not None and device is not None:
        raise InvalidArgumentError("give a target or a device, not both")
    given = device if target is None else target
    if isinstance(given, Target) or (isinstance(given, str) and given.partition(":")[0] not in ("cpu", "cuda")):
        return resolve_target(given)
    return resolve_device(given)


def resolve_place(target: Place, device: Place) -> Target:
    found = _one_of(target, device)
    return found if isinstance(found, Target) else target_of(found)


def obstacle(target: Place, device: Place) -> str | None:
    """Why no graph at all can run there."""
    found = _one_of(target, device)
    if isinstance(found, Target) or runs_kernels(found):
        return None
    return f"kernels run on a GPU, or on the CPU with TRITON_INTERPRET=1; not on {found}"


def device_of(target: Place, device: Place) -> torch.device | None:
    """For a target, a device of its architecture if there is one: the current GPU before any other."""
    found = _one_of(target, device)
    if not isinstance(found, Target):
        return found
    present = [resolve_device(), *map(resolve_device, range(torch.cuda.device_count())), torch.device("cpu")]
    return next((each for each in present if target_of(each).arch == found.arch), None)
