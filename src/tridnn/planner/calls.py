"""The path of a call: a cheap key finds a cached Plan, and only a miss describes the problem and chooses."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import current_options
from tridnn.core.problem import Problem, check_is_problem
from tridnn.core.tensors import ALIGNMENT
from tridnn.planner.choice import choose
from tridnn.planner.finding import Finding, needs_search, search_and_record, search_lock
from tridnn.planner.ledger import count_served
from tridnn.planner.watching import is_capturing, new_plan
from tridnn.runtime.devices import common_device, resolve_device, runs_kernels, target_of
from tridnn.runtime.plan import Plan

MAX_PLANS = 4096

_plans: dict[Hashable, Plan] = {}
_plans_lock = threading.Lock()


def plan(problem: Problem, device: torch.device | str | int | None = None) -> Plan:
    """The Plan that the current options choose, compiled for `device`: by default, the current GPU."""
    check_is_problem(problem)
    device, options = _kernel_device(device), current_options()
    key = (problem, device, options)
    if found := _plans.get(key):
        return found
    if options.tune and options.records and not is_capturing(device):
        with search_lock:
            if needs_search(problem, device, options):
                find(problem, device)
    return _remember(key, new_plan(problem, choose(problem, target_of(device), options), device, options))


def find(
    problem: Problem, device: torch.device | str | int | None = None, *, budget: float | None = None
) -> list[Finding]:
    """Verifies and times the candidates that the current options allow, and records them for later calls.

    The verified come first, quickest first, with `.time_us`. The rest have their `.outcome`, such as "rejected", and
    the reason in `.refusal`. After `budget` seconds no further candidate is begun.
    """
    check_is_problem(problem)
    device = _kernel_device(device)
    if is_capturing(device):
        raise InvalidArgumentError("find cannot search while a graph is being captured: call it before")
    try:
        return search_and_record(problem, device, current_options(), budget)
    finally:
        forget_plans(problem)


def call(describe: Callable[..., Problem], settings: Hashable, *tensors: Tensor | None) -> Sequence[Tensor]:
    """Computes `describe(settings, *tensors)` and returns its outputs.

    The problem must follow from `settings` and from the tensors' shapes, strides, dtypes, alignment and device.
    Its inputs are the first of the tensors that are not None; any further ones only lend it their layout.
    """
    found = plan_for(describe, settings, *tensors)
    outputs = found.new_outputs()
    found.execute([tensor for tensor in tensors if tensor is not None][: found.input_count], outputs)
    count_served(found)
    return outputs


def plan_for(describe: Callable[..., Problem], settings: Hashable, *tensors: Tensor | None) -> Plan:
    """The Plan that `call` would run, for a caller that brings outputs of its own."""
    parts = [describe, settings, current_options()]
    for tensor in tensors:  # a plain loop and a flat key: this is most of a warm call's host time
        if tensor is None:
            parts.append(None)
        else:
            parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), not tensor.data_ptr() % ALIGNMENT
    found = _plans.get(key := tuple(parts))
    if found is None:
        device = common_device(tensors)
        found = _remember(key, plan(describe(settings, *tensors), device))
    return found


def forget_plans(like: Problem | None = None) -> None:
    """All of them, or those whose problem shares a tuning record with `like`."""
    with _plans_lock:
        for key, found in list(_plans.items()):
            if like is None or found.problem.record_key == like.record_key:
                del _plans[key]


def _kernel_device(given: torch.device | str | int | None) -> torch.device:
    device = resolve_device(given)
    if not runs_kernels(device):
        raise InvalidArgumentError(f"kernels run on a GPU, or on the CPU with TRITON_INTERPRET=1; not on {device}")
    return device


def _remember(key: Hashable, found: Plan) -> Plan:
    if current_options().tune and is_capturing(found.device):
        return found  # its search is still to come
    with _plans_lock:
        if len(_plans) >= MAX_PLANS:
            del _plans[next(iter(_plans))]  # the oldest: its binaries stay, so it is cheap to make again
        _plans[key] = found
    return found
