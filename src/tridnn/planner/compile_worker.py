"""A fork of the compile server, which compiles one kernel after another into the kernel store."""

from __future__ import annotations

import multiprocessing
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import msgspec

from tridnn.core.errors import TridnnError
from tridnn.planner.workers import Order
from tridnn.runtime import compiler, kernel_store
from tridnn.runtime.signature import Signature

IS_CLAIMED = 75  # the status of a kernel that another process is compiling


class Task(NamedTuple):
    """A signature cannot be sent, so the worker plans the order again and finds it by its key."""

    order: Order
    key: str
    name: str
    was_claimed: bool = False
    has_crashed: bool = False


class Worker:
    """It is kept for further kernels, since in a sandboxed container a fork can cost more than a compilation."""

    def __init__(self, seconds: float, inherited: Connection) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = (theirs, seconds, inherited, self.connection)
            self._process = multiprocessing.get_context("fork").Process(target=_work, args=arguments)
            self._process.start()

    def begin(self, task: Task) -> None:
        self.task = task
        with suppress(ConnectionError):  # it died while idle, which `finish` finds
            self.connection.send_bytes(msgspec.msgpack.encode(task))

    def finish(self) -> int:
        """0, IS_CLAIMED, or the status with which the worker died."""
        try:
            return self.connection.recv_bytes()[0]
        except (EOFError, ConnectionError):
            self._process.join()
            self.connection.close()
            return self._process.exitcode or 1


def _work(connection: Connection, seconds: float, *inherited: Connection) -> None:
    for other in inherited:
        other.close()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends a hang in C++ too
    with suppress(EOFError, ConnectionError):
        while True:
            task = msgspec.msgpack.decode(connection.recv_bytes(), type=Task)
            connection.send_bytes(bytes([_compile(task, seconds)]))


def _compile(task: Task, seconds: float) -> int:
    with kernel_store.claimed(task.key, seconds / 2 if task.was_claimed else 0) as is_ours:
        if not (is_ours or task.was_claimed):
            return IS_CLAIMED
        with suppress(TridnnError):  # the parent meets the same error, and raises it
            request = task.order.request()
            for signature in map(Signature.of, request.plan().schedule.launches):
                if compiler.store_key(signature, request.target) == task.key:
                    signal.setitimer(signal.ITIMER_REAL, seconds)
                    compiler.compile_to_store(signature, request.target)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return 0
