"""The worker processes: what they see, how they fail, and when they end."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support.absent_gpu import H100
from tridnn.core.options import Options
from tridnn.core.problem import Problem
from tridnn.planner import requests, workers
from tridnn.planner.requests import Request
from tridnn.planner.workers import pool

pytestmark = pytest.mark.offline

# The fault goes by the dtype: fp16 crashes, bf16 hangs, and fp64 crashes once.
FAULTY = """
import os, pathlib, time
from tridnn.planner.compile_server import compiler, main

def compile_to_store(signature, target):
    mark = pathlib.Path(os.environ["TRITON_CACHE_DIR"]).with_name("crashed")
    if "fp16" in repr(signature) or ("fp64" in repr(signature) and not mark.exists()):
        "fp64" in repr(signature) and mark.touch()
        os.kill(os.getpid(), 9)
    time.sleep(60 * ("bf16" in repr(signature)))

compiler.compile_to_store = compile_to_store
main{}
"""


def bias(dtype, batch=2):
    return Request((Problem.parse(f"conv backward_bias {dtype} x={batch}x4x8 w=4x4x1"),), H100, Options())


def test_a_crash_or_a_hang_costs_one_message_and_no_other_kernel(empty_store, monkeypatch, caplog):
    monkeypatch.setattr(workers, "_PROGRAM", FAULTY)
    monkeypatch.setattr(workers, "KERNEL_SECONDS", 1.0)
    crashed, again, hung, retried = (
        pool.submit(request)
        for request in (bias("fp16"), bias("fp16")._replace(options=Options(records=False)), bias("bf16"), bias("fp64"))
    )
    pool.wait()
    assert "crashed twice" in crashed.result() and again.result() == crashed.result()
    assert "more than 1 s" in hung.result() and retried.result() is None
    assert len(caplog.messages) == 2


@pytest.mark.parametrize(
    ("program", "message"),
    [("raise SystemExit('no luck') # {}", "died: no luck"), ("import time; time.sleep(60) # {}", "does not answer")],
)
def test_a_lost_server_costs_one_message(empty_store, monkeypatch, caplog, program, message):
    monkeypatch.setattr(workers, "_PROGRAM", program)
    if "answer" in message:
        monkeypatch.setattr(workers, "KERNEL_SECONDS", 0.1)
        monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.1)
    assert pool.submit(bias("fp32")).result(60) is None and pool.submit(bias("fp64")).done()
    assert len(caplog.messages) == 1 and message in caplog.messages[0]


def test_a_worker_goes_on_to_further_kernels(empty_store, monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda: 1)
    wanted = [bias("fp32"), bias("fp16")]
    assert [pool.submit(request).result(120) for request in wanted] == [None, None]
    assert all(requests.has_binaries(request.plan(), H100) for request in wanted)
    assert len(living_members(pool.server.process.pid)) == 2


def test_ranks_share_the_cores(monkeypatch):
    alone = workers.worker_count()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert workers.worker_count() == 1 <= alone <= len(os.sched_getaffinity(0))


def living_members(group):
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, its_group = stat.read_text().rpartition(")")[2].split()[:3]
            members += [stat] * (int(its_group) == group and state != "Z")
    return members


def test_workers_see_no_gpu_run_no_script_and_die_with_their_parent(empty_store, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import sys, tridnn
from tridnn.core.options import Options
from tridnn.core.target import Target
from tridnn.planner import requests, workers
open(__file__ + ".runs", "a").write("once")
workers._PROGRAM = {FAULTY!r}
problem = tridnn.ConvProblem.parse("{bias("bf16").problems[0]}")
workers.pool.submit(requests.Request((problem,), Target.named("sm_90"), Options()))
print(workers.pool.server.process.pid, flush=True)
sys.stdin.read()
""")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as parent:
        server, deadline = int(parent.stdout.readline()), time.monotonic() + 120
        while len(living_members(server)) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        assert b"CUDA_VISIBLE_DEVICES=" in Path(f"/proc/{server}/environ").read_bytes().split(b"\0")
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 20
    while living_members(server) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not living_members(server) and (tmp_path / "script.py.runs").read_text() == "once"
