"""Times one problem on tridnn and on the vendor library, and works out its roofline floor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.fallback import pytorch_operators
from tridnn.core import registry
from tridnn.core.options import current_options
from tridnn.core.problem import Problem
from tridnn.core.tensors import DTYPES, EIGHT_BIT_DTYPES
from tridnn.runtime.plan import Plan
from tridnn.tuning.timing import host_us, input_sets, replay_us
from tridnn.tuning.verification import Verifier

_MOST_INPUT_SETS = 160
_PROBE_BYTES = 2**28


class Row(NamedTuple):
    """One problem's line in the table of `tridnn bench`."""

    problem: str
    calls: int
    correct: bool | None = None  # None where it could not be checked
    solver: str | None = None
    time_us: float | None = None
    tflops: float | None = None
    floor_share: float | None = None
    vendor_us: float | None = None
    speedup: float | None = None
    failure: str | None = None


class Times(NamedTuple):
    ours_us: float
    vendor_us: float | None  # None where PyTorch has no such operator, refuses the problem, or there is no GPU


def checked_times(plan: Plan) -> Times:
    """Verifies the plan and then times it. A wrong plan raises VerificationError."""
    verifier = Verifier(plan.problem, plan.device, repeats=1)
    verifier.check(plan)
    inputs = verifier.real_inputs
    del verifier
    return times(plan, inputs)


def times(plan: Plan, inputs: Sequence[Tensor]) -> Times:
    """Measures device time on cold inputs. The vendor library first searches for its own best algorithm."""

    def ours(inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = plan.new_outputs()
        plan.execute(inputs, outputs)
        return outputs

    if plan.device.type != "cuda":
        return Times(host_us(lambda: ours(inputs)), None)
    sets = input_sets(plan.problem, inputs, plan.device, _MOST_INPUT_SETS)
    return Times(replay_us([functools.partial(ours, each) for each in sets]), _vendor_us(plan.problem, sets))


def vendor_name() -> str:
    return "MIOpen" if torch.version.hip else "cuDNN"


def floor_us(problem: Problem) -> float:
    """Gives the roofline time: the longer of the FLOPs at this GPU's peak rate and the bytes at its peak bandwidth."""
    return max(problem.flops / peak_flops(problem.precision), problem.least_traffic / peak_bandwidth()) * 1e6


@functools.cache
def peak_flops(precision: str) -> float:
    """Measures FLOP/s on a large GEMM of zeros, which draws too little power to slow the clock."""
    if precision in EIGHT_BIT_DTYPES:  # `torch.mm` takes none of them
        return 2 * peak_flops("bf16")
    dtype = DTYPES.get(precision, torch.float32)
    size = 8192 if dtype.itemsize == 2 else 4096
    left, right, product = (torch.zeros(size, size, dtype=dtype, device="cuda") for _ in range(3))
    with vendor_settings(precision):
        return 2 * size**3 / _quickest_us(lambda: torch.mm(left, right.T, out=product)) * 1e6


@functools.cache
def peak_bandwidth() -> float:
    """Measures bytes per second on a large vector addition."""
    left, right, total = (torch.zeros(_PROBE_BYTES // 4, device="cuda") for _ in range(3))
    return 3 * _PROBE_BYTES / _quickest_us(lambda: torch.add(left, right, out=total)) * 1e6


def _quickest_us(call: Callable[[], object]) -> float:
    call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3


def _vendor_us(problem: Problem, sets: Sequence[Sequence[Tensor]]) -> float | None:
    with vendor_settings(problem.precision):
        try:
            calls = [call for inputs in sets if (call := registry.vendor_call(problem, inputs))]
            return replay_us(calls) if calls else None
        except RuntimeError:
            return None


@contextmanager
def vendor_settings(precision: str) -> Iterator[None]:
    tf32, matmul = precision == "tf32", torch.backends.cuda.matmul
    outer, matmul.allow_tf32 = matmul.allow_tf32, tf32
    flags = torch.backends.cudnn.flags(
        enabled=True, benchmark=True, deterministic=current_options().deterministic, allow_tf32=tf32
    )
    try:
        with flags, pytorch_operators():
            yield
    finally:
        matmul.allow_tf32 = outer
