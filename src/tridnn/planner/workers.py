"""Has other processes compile requests into the kernel store. They start on demand, and end when idle or orphaned."""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import msgspec

from tridnn.core.options import Options
from tridnn.core.problem import Problem
from tridnn.core.target import Target
from tridnn.planner.requests import Request

KERNEL_SECONDS = 120.0  # after which a worker counts as hung
_IDLE_SECONDS = 30.0
_MAX_WORKERS, _MAX_REMEMBERED = 32, 16_384
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_PROGRAM = "import os; os.nice(5); from tridnn.planner.compile_server import main; main{}"

# Its result says why the compiler crashed or hung. With None, the caller goes on as if it had never asked.
Outcome = Future[str | None]


class Order(NamedTuple):
    number: int
    problems: list[str]
    target: Target
    options: Options

    def request(self) -> Request:
        return Request(tuple(map(Problem.parse, self.problems)), self.target, self.options)


class Answer(NamedTuple):
    number: int | None  # None is only a sign of life
    failure: str | None


def worker_count() -> int:
    """This process's share of the cores that the machine, its container and its affinity allow."""
    cores = os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    ranks = next((int(text) for name in _RANK_COUNTS if (text := os.environ.get(name, "")).isdecimal()), 1)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(min(cores // max(ranks, 1), allowed, _MAX_WORKERS), 1)


def _server_environment() -> dict[str, str]:
    """No GPU and no threads. Options come with each order, and the server is no part of a `tridnn run`."""
    ours = ("TRIDNN_", "_TRIDNN_", "TRITON_INTERPRET")
    kept = {name: text for name, text in os.environ.items() if name == "TRIDNN_CACHE_DIR" or not name.startswith(ours)}
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    return kept | threads | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}


class _Server:
    """One compile_server.py, and the two threads that talk to it. No caller ever waits on its pipe."""

    def __init__(self) -> None:
        if getattr(sys, "frozen", False):
            raise OSError("this program is frozen, and has no Python but itself")
        self.pending: dict[int, Outcome] = {}
        self.orders: SimpleQueue[Order | None] = SimpleQueue()
        self.connection, theirs = multiprocessing.Pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - `_listen` closes it
        with theirs:
            program = _PROGRAM.format((theirs.fileno(), os.getpid(), worker_count(), KERNEL_SECONDS))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                env=_server_environment(),
                start_new_session=True,
            )
        self._sender = threading.Thread(target=self._send, name="tridnn-orders", daemon=True)
        self._sender.start()
        threading.Thread(target=self._listen, name="tridnn-answers", daemon=True).start()

    def _send(self) -> None:
        with suppress(OSError):
            for order in iter(self.orders.get, None):
                self.connection.send_bytes(msgspec.msgpack.encode(order))

    def kill(self) -> None:
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def _listen(self) -> None:
        try:
            trouble = self._take_answers()
        except (EOFError, OSError):
            self._errors.seek(0)
            last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
            trouble = ": ".join(["the compiling process died", *last_words])
        with pool.lock:
            if pool.server is self:  # else it was idle, or was told to stop
                pool.give_up(trouble)
        self.kill()
        self.orders.put(None)
        self._sender.join()
        self.process.wait()
        self.connection.close()
        self._errors.close()
        for outcome in self.pending.values():
            outcome.set_result(None)

    def _take_answers(self) -> str:
        """Returns when the server is no longer needed, or no longer answers."""
        silence = 0.0
        while silence < 2 * KERNEL_SECONDS + _IDLE_SECONDS:
            if self.connection.poll(_IDLE_SECONDS):
                silence, (number, failure) = 0, msgspec.msgpack.decode(self.connection.recv_bytes(), type=Answer)
                if failure:
                    pool.tell(f"{failure}, so the layers that need this kernel stay uncompiled")
                if number is not None:
                    self.pending.pop(number).set_result(failure)
                continue
            silence += _IDLE_SECONDS
            with pool.lock:
                if not self.pending and pool.server is self:
                    pool.server = None
                    break
        return "the compiling process does not answer"


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.server: _Server | None = None
        self.outcomes: dict[Request, Outcome] = {}
        self.has_given_up = False
        self._numbers, self._told = itertools.count(), set[str]()

    def submit(self, request: Request) -> Outcome:
        """Queues the request, unless that was done before."""
        with self.lock:
            if request in self.outcomes:
                return self.outcomes[request]
            if len(self.outcomes) >= _MAX_REMEMBERED:
                self.outcomes = {key: each for key, each in self.outcomes.items() if not each.done() or each.result()}
            if not (self.server or self.has_given_up):
                try:
                    self.server = _Server()
                except (OSError, RuntimeError) as error:
                    self.give_up(f"no compiling process could be started: {error}")
            self.outcomes[request] = outcome = Outcome()
            if self.server:
                order = Order(next(self._numbers), [*map(str, request.problems)], request.target, request.options)
                self.server.pending[order.number] = outcome
                self.server.orders.put(order)
            else:
                outcome.set_result(None)
            return outcome

    def pending(self) -> list[Outcome]:
        with self.lock:
            return [outcome for outcome in self.outcomes.values() if not outcome.done()]

    def wait(self) -> None:
        while pending := self.pending():
            concurrent.futures.wait(pending)

    def stop(self) -> None:
        """Ends the server and forgets all requests. The next server has the environment of its own time."""
        with self.lock:
            if self.server:
                self.server.kill()
            self.server, self.outcomes, self.has_given_up = None, {}, False

    def give_up(self, trouble: str) -> None:
        self.server, self.has_given_up = None, True
        self.tell(f"{trouble}. From now on this process compiles its own kernels")

    def tell(self, message: str) -> None:
        """By logging, since a filter could make a warning an exception."""
        if message not in self._told:
            self._told.add(message)
            logging.getLogger("tridnn").warning("tridnn: %s", message)


def _leave_to_parent() -> None:
    """A forked child has none of the threads, and must not keep the server alive."""
    if pool.server:
        pool.server.connection.close()
    pool.__init__()  # type: ignore[misc]


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
