"""Keeps tridnn enabled in every process of a `tridnn run`, and gathers their calls into one report.

Each child leaves its counts in the job's folder as it ends, and the root process adds them up. A child that outlives
the root finds no folder, and reports and saves for itself.
"""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from tridnn.cli import fingerprints, saved_layers
from tridnn.cli.exit_hook import ExitHook
from tridnn.cli.terminal import counted, notice, say
from tridnn.core.errors import TridnnError
from tridnn.core.files import write_atomically
from tridnn.core.options import current_options
from tridnn.dropin import enable, report
from tridnn.dropin.reporting import Fallback, Served
from tridnn.runtime.stats import FURTHER_LAYERS

_VARIABLE = "_TRIDNN_JOB"  # startup/sitecustomize.py looks for it too
_STARTUP = Path(__file__).with_name("startup")
_CHILDREN_SECONDS = 2.0  # how long a terminated root waits for children, which were usually terminated with it

Row = TypeVar("Row", Served, Fallback)

_hook: ExitHook | None = None


class _Counts(msgspec.Struct):
    """What one process ran."""

    served: tuple[Served, ...]
    fallbacks: tuple[Fallback, ...]
    options: str


class Job(msgspec.Struct):
    root: int  # the id of the process that runs the script
    started: float
    folder: str
    save: str | None
    layers: list[Served] = []  # once the root has reported: those of all processes

    @staticmethod
    def start(save: Path | None) -> Job:
        """Makes this process the root of a job, which the Python processes that it starts will join."""
        started = time.time() - time.thread_time()  # another rank may have ended while this one was importing
        job = Job(os.getpid(), started, tempfile.mkdtemp(prefix="tridnn-run-"), str(save) if save else None)
        os.environ[_VARIABLE] = msgspec.json.encode(job).decode()
        paths = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = f"{_STARTUP}{os.pathsep}{paths}" if paths else str(_STARTUP)
        job.join()
        return job

    def join(self) -> None:
        global _hook
        enable()
        if _hook is None:
            os.register_at_fork(after_in_child=lambda: report(reset=True))  # the parent counts its own calls
            _hook = ExitHook(self._finish)
            fingerprints.record_if_asked()
        _hook.finish = self._finish  # a `tridnn run` inside another starts a job of its own

    def _finish(self, is_terminated: bool) -> None:
        own = report()
        counts = _Counts(own.served, own.fallbacks, saved_layers.options_text(current_options()))
        if os.getpid() == self.root:
            if is_terminated:
                _wait_for_children()
            self._conclude([counts, *self._collect()])
        elif counts.served or counts.fallbacks:
            try:
                write_atomically(Path(self.folder, f"{time.time_ns()}-{os.getpid()}.json"), msgspec.json.encode(counts))
            except OSError:
                self._conclude([counts])

    def _collect(self) -> list[_Counts]:
        """Takes the children's counts. The folder is renamed first, so that each child is either in time or knows."""
        try:
            folder = Path(self.folder).rename(f"{self.folder}.closed")
        except OSError:
            return []
        counts = [msgspec.json.decode(file.read_bytes(), type=_Counts) for file in sorted(folder.glob("*.json"))]
        shutil.rmtree(folder, ignore_errors=True)
        return counts

    def _conclude(self, processes: list[_Counts]) -> None:
        served = _summed(row for counts in processes for row in counts.served)
        fallbacks = _summed(row for counts in processes for row in counts.fallbacks)
        self.layers = [row for row in served if row.layer != FURTHER_LAYERS]
        # The streams may be closed, or in the middle of the write that a signal interrupted.
        with suppress(OSError, ValueError, RuntimeError):
            sys.stdout.flush()
        try:
            say(f"\n{dataclasses.replace(report(), served=served, fallbacks=fallbacks)}", err=True)
        finally:
            if self.save:
                self._save(Path(self.save), processes)

    def _save(self, path: Path, processes: list[_Counts]) -> None:
        layers: saved_layers.Layers = Counter()
        for counts in processes:
            for row in counts.served:
                if row.layer != FURTHER_LAYERS:
                    layers[row.layer, counts.options] += row.calls
        if not layers:
            notice(f"No layer ran on our kernels, so {path} is not written.")
            return
        try:
            problems = counted(saved_layers.save(path, layers, self.started), "problem")
        except (TridnnError, OSError) as error:
            say(f"\nError: the layers are not saved: {error}", err=True)
            os._exit(1)  # an exit handler has no other way to set the status
        say(f"\nSaved {problems}. To search for quicker kernels: tridnn tune {path}", err=True)


def join(description: str) -> None:
    """Joins the job that a parent process described in the environment."""
    msgspec.json.decode(description, type=Job).join()


def _summed(rows: Iterable[Row]) -> tuple[Row, ...]:
    totals: dict[Row, int] = Counter()
    for row in rows:
        totals[row._replace(calls=0)] += row.calls
    return tuple(row._replace(calls=calls) for row, calls in totals.items())


def _wait_for_children() -> None:
    deadline = time.monotonic() + _CHILDREN_SECONDS
    for child in multiprocessing.active_children():
        child.join(max(deadline - time.monotonic(), 0))
