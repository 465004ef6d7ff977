"""Gets a call its compiled schedule: from the store, from this process, or later from the workers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tridnn.core.errors import StillCompilingError
from tridnn.core.options import is_switched_off
from tridnn.planner import requests
from tridnn.planner.requests import Compiled, Request
from tridnn.planner.workers import pool
from tridnn.runtime import kernel_store, native


def is_on() -> bool:
    return not is_switched_off("TRIDNN_BACKGROUND")


def compile_now(request: Request, upcoming: Iterable[Request]) -> Compiled:
    """Waits for the kernels that the store lacks. If there are any, the workers take what is `upcoming` meanwhile."""
    if stored := requests.load(key := request.key()):
        return stored
    planned = request.plan()
    if is_on() and request not in pool.outcomes and not requests.has_binaries(planned, request.target):
        native.start()
        for other in upcoming:
            pool.submit(other)
    return requests.compile_and_store(key, planned, request.target)


def compile_ahead(request: Request) -> None:
    """Gives the workers a call that is yet to be made."""
    if is_on() and request.is_storable and not requests.load(request.key()):
        native.start()
        pool.submit(request)


def compile_later(request: Request, gradients: Iterable[Request]) -> Compiled:
    """Raises StillCompilingError while the workers have the request, or its gradients, which it would then need."""
    if request in pool.outcomes:
        _leave_to_workers([request, *gradients])
    if stored := requests.load(key := request.key()):
        return stored
    # An empty store lacks every kernel, so a first step is spared the planning, and the import of Triton.
    planned = request.plan() if kernel_store.exists("kernels") else None
    if not (planned and requests.has_binaries(planned, request.target)):
        native.start()
        _leave_to_workers([request, *gradients])
    return requests.compile_and_store(key, planned or request.plan(), request.target)


def _leave_to_workers(wanted: Sequence[Request]) -> None:
    for outcome in [pool.submit(request) for request in wanted]:
        if reason := outcome.result() if outcome.done() else "its kernels were still being compiled":
            raise StillCompilingError(reason, wanted[0].problems)


def wait() -> None:
    """Returns when nothing is being compiled or built in the background, so that later calls run at full speed."""
    pool.wait()
    native.wait()
