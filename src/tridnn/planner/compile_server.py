"""The process that compiles for another. It plans each request, and hands the missing kernels to forks of itself.

So PyTorch and Triton are imported once for all workers, and a crash or a hang costs only its own kernel. Results meet
the parent in the kernel store. The server runs no thread and sees no GPU, which makes it safe to fork.
"""

from __future__ import annotations

import gc
import os
import signal
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import msgspec
from triton.runtime.cache import triton_key

from tridnn.core.errors import TridnnError
from tridnn.core.target import Target
from tridnn.planner import requests
from tridnn.planner.compile_worker import IS_CLAIMED, Task, Worker
from tridnn.planner.requests import Planned
from tridnn.planner.workers import Answer, Order
from tridnn.runtime import compiler, kernel_store
from tridnn.runtime.signature import Signature


class _Job(NamedTuple):
    key: str
    planned: Planned
    target: Target
    missing: set[str]


class _Server:
    def __init__(self, connection: Connection, workers: int, seconds: float) -> None:
        self._connection, self._workers, self._seconds = connection, workers, seconds
        self._jobs: dict[int, _Job] = {}
        self._queue: deque[Task] = deque()
        self._idle: list[Worker] = []
        self._busy: dict[object, Worker] = {}  # by connection
        self._unfinished: set[str] = set()
        self._failures: dict[str, str] = {}

    def serve(self, parent: int) -> None:
        while os.getppid() == parent:
            while self._queue and len(self._busy) < self._workers:
                worker = self._idle.pop() if self._idle else Worker(self._seconds, self._connection)
                worker.begin(self._queue.popleft())
                self._busy[worker.connection] = worker
            for ready in wait([self._connection, *(worker.connection for worker in self._busy.values())], timeout=1):
                if ready in self._busy:
                    self._collect(self._busy.pop(ready))
                else:
                    self._accept(msgspec.msgpack.decode(self._connection.recv_bytes(), type=Order))

    def _answer(self, number: int | None = None, failure: str | None = None) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(Answer(number, failure)))

    def _accept(self, order: Order) -> None:
        try:
            request = order.request()
            plan_key, planned = request.key(), request.plan()
            signatures = [Signature.of(launch) for launch in planned.schedule.launches]
        except TridnnError:  # the parent meets the same error, and raises it
            self._answer(order.number)
            return
        self._jobs[order.number] = job = _Job(plan_key, planned, order.target, set())
        for signature in signatures:
            key = compiler.store_key(signature, order.target)
            if key not in self._unfinished and not kernel_store.find_binary(key):
                self._unfinished.add(key)
                self._queue.append(Task(order, key, signature.kernel.__name__))
            if key in self._unfinished:
                job.missing.add(key)
        self._conclude(order.number)

    def _collect(self, worker: Worker) -> None:
        status, task = worker.finish(), worker.task
        if not worker.connection.closed:
            self._idle.append(worker)
        self._answer()
        if status == -signal.SIGALRM:
            self._failures[task.key] = f"the compiler took more than {self._seconds:g} s over {task.name}"
        elif status == IS_CLAIMED:  # ranks ask in the same order, so each goes on to a kernel that none has begun
            self._queue.append(task._replace(was_claimed=True))
        elif status and not task.has_crashed:  # memory may have been short
            self._queue.append(task._replace(has_crashed=True))
        elif status:
            self._failures[task.key] = f"the compiler crashed twice on {task.name}, with status {status}"
        else:
            self._unfinished.remove(task.key)
            for job in self._jobs.values():
                job.missing.discard(task.key)
        for number in list(self._jobs):
            self._conclude(number)

    def _conclude(self, number: int) -> None:
        job = self._jobs[number]
        failure = next((self._failures[key] for key in job.missing if key in self._failures), None)
        if failure or not job.missing:
            del self._jobs[number]
            if not failure and requests.has_binaries(job.planned, job.target):
                with suppress(TridnnError):
                    requests.compile_and_store(job.key, job.planned, job.target)
            self._answer(number, failure)


def main(descriptor: int, parent: int, workers: int, seconds: float) -> None:
    triton_key()  # a hash of all of Triton, made once for all workers
    gc.freeze()  # a worker's collector would touch, and so copy, every page of PyTorch's objects
    with suppress(EOFError, ConnectionError):
        _Server(Connection(descriptor), workers, seconds).serve(parent)
    os.killpg(os.getpid(), signal.SIGKILL)  # the group that this process leads: its workers and their assemblers
