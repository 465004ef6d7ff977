"""A promise that was asked for is kept, in every thread and pass, or its loss is an error."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tridnn
from support.models import Model, sample
from support.solving import run_python
from tridnn.bindings import launch
from tridnn.core.options import Options, current_options, from_environment


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.fixture
def planned(monkeypatch):
    """The options of each backward plan."""
    seen, plan_call = [], launch.plans.plan_call

    def watched(problems, device, options, *rest):
        seen.extend(options for problem in problems if "backward" in problem.direction)
        return plan_call(problems, device, options, *rest)

    monkeypatch.setattr(launch.plans, "plan_call", watched)
    return seen


def test_a_block_reaches_the_threads_that_work_for_it():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(current_options).result() == Options()
        with tridnn.options(deterministic=True, strict=True):
            assert pool.submit(current_options).result() == Options(deterministic=True, strict=True)
        assert pool.submit(current_options).result() == Options()


def test_a_serving_threads_block_lends_its_determinism_and_nothing_else():
    def serve():
        with tridnn.options(batch_invariant=True, solver="atomic"):
            return on_a_thread(current_options)

    assert on_a_thread(serve) == Options(deterministic=True, batch_invariant=True)


def test_two_threads_own_blocks_do_not_mix(device, planned):
    tridnn.enable()
    model, meeting = Model("conv").to(device), threading.Barrier(2)

    def work(changes):
        with tridnn.options(**changes):
            meeting.wait()
            model(sample(device, samples=2 + len(changes))).sum().backward()
            found = current_options()
            meeting.wait()
            return found

    own = [{"deterministic": True}, {"workspace_limit": 2**30, "strict": True}]
    with tridnn.options(records=False), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, own)) == [Options(**each) for each in own]
    assert set(planned) == {Options(**each) for each in own}


FORWARDS = {
    "eager": lambda model, x: model(x),
    "in a worker": lambda model, x: on_a_thread(lambda: model(x)),
    "checkpointed": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager")(x),
}


@pytest.mark.parametrize("backward_in_a_worker", [False, True])
@pytest.mark.parametrize("forward", FORWARDS)
def test_a_backward_pass_after_the_block_keeps_its_options(device, planned, forward, backward_in_a_worker):
    tridnn.enable()
    model, x = Model("conv").to(device), sample(device)
    with tridnn.options(deterministic=True):
        inside = FORWARDS[forward](model, x).sum()
    outside = FORWARDS[forward](model, x).sum()
    for loss in (outside, inside):
        planned.clear()
        on_a_thread(loss.backward) if backward_in_a_worker else loss.backward()
        assert {options.deterministic for options in planned} == {loss is inside}


def test_a_block_leaves_autograds_threads_on():
    with tridnn.options(deterministic=True):
        assert torch._C._is_multithreading_enabled()


def test_blocks_that_end_out_of_order_leave_nothing_behind():
    first, second = tridnn.options(strict=True), tridnn.options(tune=True)
    first.__enter__(), second.__enter__(), first.__exit__()
    assert current_options() == Options(tune=True)
    second.__exit__()
    assert current_options() == Options()


def test_enable_sets_options_for_the_process_and_the_report_shows_them():
    assert "not enabled; options: the defaults" in str(tridnn.report())
    tridnn.enable(deterministic=True)
    with tridnn.enable(workspace_limit=1e9):
        assert on_a_thread(current_options) == Options(deterministic=True, workspace_limit=10**9)
    report = tridnn.report()
    assert (report.enabled, report.options) == (True, Options(deterministic=True))
    assert "\nenabled; options: deterministic=True;" in str(report)
    tridnn.disable()
    assert current_options() == Options()


def test_options_without_with_are_an_error():
    with pytest.raises(tridnn.TridnnError, match=r"only in a `with` statement; tridnn.enable"):
        tridnn.options(deterministic=True)
    with pytest.warns(RuntimeWarning, match="only in a `with` statement"):
        unused = tridnn.options(deterministic=True)
        del unused


@pytest.mark.parametrize("variable", ["TRIDNN_DETERMINSTIC", "tridnn_deterministic", "TRIDNN_DETERMINISM"])
def test_a_misspelt_variable_is_an_error(variable):
    with pytest.raises(tridnn.TridnnError, match=f"{variable} is no variable .* did you mean TRIDNN_DETERMINISTIC"):
        from_environment({variable: "1"})


def test_an_unrelated_variable_is_named_and_stops_nothing():
    with pytest.warns(UserWarning, match="TRIDNN_SERVICE_HOST is ignored"):
        assert from_environment({"TRIDNN_SERVICE_HOST": "x", "TRIDNN_WORKSPACE_LIMIT": "1e9"}).workspace_limit == 10**9


def test_cudnns_switch_is_no_leave_for_a_pooling_gradient_with_atomics():
    x = torch.randn(1, 2, 4, 4, 4, requires_grad=True)
    with tridnn.enable(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        functional.avg_pool3d(x, 2).sum().backward()  # on the CPU PyTorch's repeats, and we have promised nothing
    with torch.backends.cudnn.flags(enabled=True, deterministic=True), tridnn.options(deterministic=True):
        tridnn.conv3d(x, x).sum().backward()
        with pytest.raises(tridnn.TridnnError, match="use_deterministic_algorithms"):
            tridnn.avg_pool3d(x, 2).sum().backward()


@pytest.mark.gpu
def test_cudnns_switch_alone_keeps_atomics_off_the_gpu():
    x = torch.randn(1, 2, 4, 4, device="cuda", requires_grad=True)
    with (
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(tridnn.TridnnError, match="use_deterministic_algorithms"),
    ):
        tridnn.adaptive_avg_pool2d(x, 3)


def precisions(device):
    tridnn.report(reset=True)
    tridnn.conv1d(torch.ones(1, 2, 2, device=device), torch.ones(2, 2, 1, device=device))
    tridnn.nn.RNN(2, 2, device=device)(torch.ones(1, 2, device=device))
    return [row.layer.split()[2] for row in tridnn.report().served]


def test_without_cudnn_tf32_follows_the_matmul_switch(device):
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert precisions(device) == ["fp32"] * 2
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
            assert precisions(device) == ["tf32"] * 2
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_nvidias_variable_switches_tf32_off(device, monkeypatch):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert precisions(device) == ["tf32"] * 2
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert precisions(device) == ["fp32"] * 2


def test_check_numerics_covers_a_fallback():
    with tridnn.options(check_numerics=True), pytest.raises(tridnn.TridnnError, match=r"left to PyTorch.* a NaN"):
        tridnn.softmax(torch.full((2,), torch.nan), 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tridnn.enable(nn.Linear(1, 1)), r"use model = tridnn.convert\(model\)"),
        (lambda: tridnn.enable(determinstic=True), "'determinstic' is no option"),
        (lambda: tridnn.conv2d(np.ones((1, 1, 2, 2)), torch.ones(1, 1, 1, 1)), "input must be a tensor, not ndarray"),
        (lambda: tridnn.conv2d(torch.ones(1, 1, 2, 2), np.ones((1, 1, 1, 1))), "weight must be a tensor.*as_tensor"),
        (lambda: tridnn.group_norm(torch.ones(1, 2, 2), 1, bias=[0, 0]), "bias must be a tensor, not list"),
        (lambda: tridnn.relu(None), "input must be a tensor, not NoneType"),
    ],
)
def test_a_mistaken_call_names_the_right_one(call, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        call()
    assert not tridnn.report().enabled


@pytest.mark.offline
def test_a_late_thread_and_an_exit_handler_can_compile():
    program = """
import atexit, threading, tridnn
from tridnn.core.target import Target
from tridnn.runtime.compiler import compile_launches

def compile_two(dtype):
    problem = tridnn.ConvProblem.parse(f"conv backward_bias {dtype} x=64x4x4096 w=4x4x1")
    print(len(compile_launches(tridnn.explain(problem, "sm_80")[0].schedule.launches, Target.named("sm_80"))))

threading.Thread(target=lambda: (threading.main_thread().join(), compile_two("fp32"))).start()
atexit.register(compile_two, "fp64")
"""
    assert run_python("-c", program).split() == ["2", "2"]


@pytest.mark.parametrize("forward", ["checkpointed", "compiled"])
def test_a_workers_block_reaches_the_backward_pass_of_an_opaque_region(device, planned, forward):
    tridnn.enable()

    def work():
        with tridnn.options(deterministic=True):
            loss = FORWARDS[forward](Model("conv").to(device), sample(device)).sum()
        loss.backward()

    on_a_thread(work)
    assert set(planned) == {Options(deterministic=True)}


def test_a_workers_block_stays_out_of_the_main_threads_backward_pass(device, planned):
    entered, done = threading.Event(), threading.Event()

    def hold():
        with tridnn.options(batch_invariant=True):
            entered.set()
            done.wait(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold), entered.wait(60)
        tridnn.convert(Model("conv").to(device))(sample(device)).sum().backward()
        done.set()
    assert set(planned) == {Options()}


def test_blocks_and_the_switch_do_not_wait_for_each_other():
    def blocks():
        for _ in range(300):
            with tridnn.options(deterministic=True):
                pass

    (thread := threading.Thread(target=blocks, daemon=True)).start()
    for _ in range(5):
        tridnn.enable(), tridnn.disable()
    thread.join(60)
    assert not thread.is_alive()
