"""The path of a call: a cheap key finds a cached Plan, and only a miss describes the problem and chooses."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import current_options
from tridnn.core.problem import Problem
from tridnn.core.tensors import ALIGNMENT
from tridnn.planner.choice import choose
from tridnn.planner.ledger import count_served
from tridnn.runtime.devices import common_device, resolve_device, runs_kernels, target_of
from tridnn.runtime.plan import Plan

MAX_PLANS = 4096

_plans: dict[Hashable, Plan] = {}
_plans_lock = threading.Lock()


def plan(problem: Problem, device: torch.device | str | int | None = None) -> Plan:
    """The Plan that the current options choose, compiled for `device`: by default, the current GPU."""
    device = resolve_device(device)
    if not runs_kernels(device):
        raise InvalidArgumentError(f"kernels run on a GPU, or on the CPU with TRITON_INTERPRET=1; not on {device}")
    options = current_options()
    key = (problem, device, options)
    return _plans.get(key) or _remember(key, Plan(problem, choose(problem, target_of(device), options), device))


def call(describe: Callable[..., Problem], settings: Hashable, *tensors: Tensor | None) -> Sequence[Tensor]:
    """Computes `describe(settings, *tensors)` and returns its outputs.

    The problem must follow from `settings` and from the tensors' shapes, strides, dtypes, alignment and device.
    Its inputs are the first of the tensors that are not None; any further ones only lend it their layout.
    """
    given = [tensor for tensor in tensors if tensor is not None]
    key = (describe, settings, current_options(), *map(_key_of, tensors))
    found = _plans.get(key)
    if found is None:
        device = common_device(given)
        found = _remember(key, plan(describe(settings, *tensors), device))
    outputs = found.new_outputs()
    found.execute(given[: found.input_count], outputs)
    count_served(found)
    return outputs


def forget_plans() -> None:
    _plans.clear()


def _key_of(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, not tensor.data_ptr() % ALIGNMENT


def _remember(key: Hashable, found: Plan) -> Plan:
    with _plans_lock:
        if len(_plans) >= MAX_PLANS:
            del _plans[next(iter(_plans))]  # the oldest: its binaries stay, so it is cheap to make again
        _plans[key] = found
    return found
