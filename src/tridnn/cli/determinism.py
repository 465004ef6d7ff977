"""`tridnn run --check-determinism`: two runs of a script, and the first place where their bits differ."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tridnn.cli import fingerprints
from tridnn.cli.fingerprints import Fingerprint, Kind
from tridnn.cli.terminal import counted, notice, say
from tridnn.core.options import current_options

_EARLIER = "The cause lies before this layer: in the data, a seed, or a function that is no module."
_CAUSES: dict[Kind, str] = {
    "initial value": "Seed the script, with torch.manual_seed, before it builds the model.",
    "input": _EARLIER,
    "keyword input": _EARLIER,
    "output": "Its input was the same, so the cause is in its forward pass, its buffers or its random numbers.",
    "output gradient": "The cause is in the backward pass of what follows this layer.",
    "input gradient": "The cause is in its backward pass, or in that of another reader of its input.",
    "gradient": "The cause is in the backward pass of the layer that uses it.",
    "updated value": "The cause is in the optimizer, or in what changes the gradients before it.",
}


def run_twice(arguments: Sequence[str]) -> int:
    """Takes the arguments of `tridnn run`, and returns the exit status."""
    runs = []
    with tempfile.TemporaryDirectory(prefix="tridnn-check-") as folder:
        for number in (1, 2):
            notice(f"Run {number} of 2")
            (path := Path(folder, str(number))).touch()
            # PyTorch would stand in for the kernels that only the first run has to compile.
            environment = os.environ | {fingerprints.VARIABLE: str(path), "TRIDNN_BACKGROUND": "0"}
            if status := subprocess.call([sys.executable, "-P", "-m", "tridnn", "run", *arguments], env=environment):
                say(f"\nRun {number} failed, so nothing is compared.", err=True)
                return status if status > 0 else 128 - status
            runs.append(fingerprints.read(path))
    if not any(runs):
        say("\nThe script called no torch.nn.Module and no optimizer, so nothing is compared.", err=True)
        return 1
    if difference := first_difference(*runs):
        say(f"\n{difference}", err=True)
        if not current_options().deterministic:
            notice("Unless the script asks for determinism by itself, add --deterministic.")
        return 1
    say(f"\nBoth runs have the same bits, in {counted(len(runs[0]), 'comparison')}.", err=True)
    return 0


def first_difference(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> str | None:
    ones, others = _by_call(first), _by_call(second)
    for key, found in (ones | others).items():
        place = f"the {found.kind} of {found.owner}, in step {found.step}"
        place += f", call {key[-1]}" * (key[-1] != 1) + f" ({found.process})" * bool(found.process)
        if key not in ones or key not in others:
            return f"The runs take different paths: only run {1 if key in ones else 2} has {place}."
        if ones[key] != others[key]:
            return f"The bits first differ in {place}.\n{_CAUSES[found.kind]}"
    return None


def _by_call(run: Sequence[Fingerprint]) -> dict[tuple[object, ...], Fingerprint]:
    """Keys that do not depend on how processes and threads took turns."""
    calls: Counter[tuple[object, ...]] = Counter()
    keyed: dict[tuple[object, ...], Fingerprint] = {}
    for each in run:
        calls[place := each[:-1]] += 1
        keyed[*place, calls[place]] = each
    return keyed
