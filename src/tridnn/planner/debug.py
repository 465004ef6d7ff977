"""Programs that write each call to TRIDNN_LOG, or check what it made. A plain Program pays nothing for either."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tridnn.core.errors import NumericsError, OptionError
from tridnn.core.options import SWITCH_WORDS, Options
from tridnn.core.tensors import is_fp8
from tridnn.runtime.devices import is_capturing
from tridnn.runtime.program import NewProgram, Program

Log = Callable[[str], object]
_checked_calls = itertools.count(1)


def program_type(options: Options) -> NewProgram:
    log = _log(os.environ.get("TRIDNN_LOG", ""))
    return functools.partial(_DebugProgram, log, options.check_numerics) if log or options.check_numerics else Program


class _DebugProgram(Program):
    def __init__(self, log: Log | None, check_numerics: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._log, self._check_numerics, self.is_replayable = log, check_numerics, False

    def run(
        self, tensors: Sequence[Tensor | None], scalars: Sequence[float] = (), workspace: Tensor | None = None
    ) -> Sequence[Tensor]:
        if self._log:  # first, so that the last line of a job that crashed is the call that did it
            self._log("".join(f"{problem}\n" for problem in self.solved))
        if not self._check_numerics or is_capturing(self.device):  # a capture cannot wait for a result
            return super().run(tensors, scalars, workspace)
        # Inputs are checked before the launch, which may overwrite some, such as running statistics.
        number, given = next(_checked_calls), [self._first_not_finite(each.inputs, tensors) for each in self.solved]
        outputs = super().run(tensors, scalars, workspace)
        for (problem, solver), bad_input in zip(self.solved.items(), given, strict=True):
            if made := self._first_not_finite(problem.outputs, (*tensors, *outputs)):
                origin = (
                    f"it was given {bad_input}, so the cause lies before it" if bad_input else "its inputs are finite"
                )
                raise NumericsError(f"checked call {number}, `{problem}` by {solver}, made {made}; {origin}")
        return outputs

    def _first_not_finite(self, names: Iterable[str], sources: Sequence[Tensor | None]) -> str | None:
        return first_not_finite((name, sources[self.interface.places[name].source]) for name in names)


def first_not_finite(named: Iterable[tuple[str, Tensor | None]]) -> str | None:
    for name, tensor in named:
        if tensor is not None and not (tensor.half() if is_fp8(tensor.dtype) else tensor).isfinite().all():
            return f"{'a NaN' if tensor.isnan().any() else 'an infinity'} in {name}"
    return None


def _log(destination: str) -> Log | None:
    match SWITCH_WORDS.get(destination.lower() or "off"):
        case False:
            return None
        case True:
            return lambda line: sys.stderr.write(line)
    return functools.partial(_append, Path(destination).absolute())


def _append(path: Path, line: str) -> None:
    """Opens the file for each call, so that processes can share it."""
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(line)
    except OSError as error:
        raise OptionError(f"TRIDNN_LOG must be 1 or a file that can be written: {error}") from None
