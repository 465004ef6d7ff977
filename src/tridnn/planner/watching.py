"""Plans that write each call to TRIDNN_LOG, or check what it made. A plain Plan pays nothing for either."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, TridnnError
from tridnn.core.options import Options
from tridnn.core.problem import Candidate, Problem
from tridnn.runtime.plan import Plan

_checked_calls = itertools.count(1)


class NumericsError(TridnnError):
    """Under `check_numerics`, a call's output holds a NaN or an infinity."""


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def new_plan(problem: Problem, candidate: Candidate, device: torch.device, options: Options) -> Plan:
    log = _log(os.environ.get("TRIDNN_LOG", ""))
    if log is None and not options.check_numerics:
        return Plan(problem, candidate, device)
    return _WatchedPlan(problem, candidate, device, log, options.check_numerics)


class _WatchedPlan(Plan):
    def __init__(
        self,
        problem: Problem,
        candidate: Candidate,
        device: torch.device,
        log: Callable[[str], object] | None,
        check_numerics: bool,
    ) -> None:
        super().__init__(problem, candidate, device)
        self._log, self._line, self._check_numerics = log, f"{problem}\n", check_numerics

    def execute(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor | None = None) -> None:
        if self._log:
            self._log(self._line)  # first, so that the last line of a job that crashed is the call that did it
        if not self._check_numerics or is_capturing(self.device):  # a capture cannot wait for a result
            super().execute(inputs, outputs, workspace)
            return
        # Inputs come first, since a call may overwrite some, such as running statistics.
        number, given = next(_checked_calls), _first_not_finite(self.problem.inputs, inputs)
        super().execute(inputs, outputs, workspace)
        if made := _first_not_finite(self.problem.outputs, outputs):
            origin = f"it was given {given}, so the cause lies before it" if given else "its inputs are finite"
            raise NumericsError(
                f"checked call {number}, `{self.problem}` by {self.candidate.solver}, made {made}; {origin}"
            )


def _first_not_finite(names: Iterable[str], tensors: Sequence[Tensor]) -> str | None:
    for name, tensor in zip(names, tensors, strict=True):
        if not tensor.isfinite().all():
            return f"{'a NaN' if tensor.isnan().any() else 'an infinity'} in {name}"
    return None


def _log(destination: str) -> Callable[[str], object] | None:
    if destination.lower() in ("", "0", "false", "no", "off"):
        return None
    if destination.lower() in ("1", "true", "yes", "on"):
        return lambda line: sys.stderr.write(line)
    return functools.partial(_append, Path(destination).absolute())


def _append(path: Path, line: str) -> None:
    """A line at a time, so that processes can share the file."""
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(line)
    except OSError as error:
        raise InvalidArgumentError(f"TRIDNN_LOG must be 1 or a file that can be written: {error}") from None
