"""A process with no kernels on disk: what is compiled when, and what runs meanwhile."""

import contextlib
import copy
import gc
import random
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tridnn
from support.models import calls
from tridnn.bindings import deferring
from tridnn.core.problem import Problem
from tridnn.planner import background, workers
from tridnn.planner.workers import pool
from tridnn.runtime.signature import Signature

pytestmark = pytest.mark.usefixtures("fresh_start")


class Restless(nn.Module):
    """It changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Softmax(2))
        self.register_buffer("last", torch.zeros(()))
        self.steps = 0

    def forward(self, x):
        self.steps, self.last, self.drawn = self.steps + 1, x.sum(), random.random()
        return {"out": self.layers(x.mul_(2))}


@pytest.fixture
def queued(monkeypatch):
    """The requests that reach the workers, which never finish one unless the test says so."""

    class Idle:
        def __init__(self):
            self.pending, self.orders, self.kill = {}, workers.SimpleQueue(), lambda: None

    monkeypatch.setattr(workers, "_Server", Idle)
    monkeypatch.setenv("TRIDNN_BACKGROUND", "1")
    return lambda: [problem for request in pool.outcomes for problem in request.problems]


@pytest.mark.stored_plans
def test_prepare_compiles_both_passes_and_changes_nothing(nvidia, empty_store):
    model, x = Restless().to(nvidia), torch.randn(2, 4, 8, device=nvidia)

    def state():
        generators = torch.get_rng_state(), torch.cuda.get_rng_state() if x.is_cuda else 0, random.getstate()[1]
        return copy.deepcopy([model.state_dict(), model.steps, hasattr(model, "drawn"), x, *generators])

    tridnn.enable(strict=True)
    before = state()
    tridnn.prepare(model, x)
    assert_close(state(), before, rtol=0, atol=0)
    assert not pool.pending() and all(each.grad is None for each in model.parameters())
    tridnn.report(reset=True)
    model(x)["out"].square().sum().backward()
    assert calls() == 4 and not empty_store


@pytest.mark.parametrize(
    ("model", "cause"), [(print, "takes a torch.nn.Module"), (nn.LazyBatchNorm1d(), "lazy layers")]
)
def test_prepare_names_what_it_cannot_take(model, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.prepare(model, torch.ones(2, 3))


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 8, 3),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "frozen batch norm": lambda: nn.BatchNorm2d(4).eval(),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "max pool": lambda: nn.MaxPool2d(2),
    "average pool": lambda: nn.AvgPool2d(2),
    "softmax": lambda: nn.Softmax(1),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_forward_call_foresees_its_backward_call(nvidia, empty_store, queued, monkeypatch, name, layout):
    if (name, layout, nvidia.type) == ("frozen batch norm", torch.channels_last, "cpu"):
        pytest.skip("its gradient has other strides on the CPU, for which nothing is compiled")
    monkeypatch.setattr("tridnn.dropin.preparing.wait", lambda: None)
    monkeypatch.setattr("tridnn.dropin.preparing._show_progress", lambda: None)
    layer = LAYERS[name]().to(nvidia, memory_format=layout)
    tridnn.enable()
    tridnn.prepare(layer, torch.randn(2, 4, 6, 6, device=nvidia).to(memory_format=layout).requires_grad_())
    assert len(pool.outcomes) == 2, queued()


def test_a_norms_gradient_has_the_same_kernels_with_and_without_its_bias():
    problems = (Problem.parse(f"norm backward bf16 batch x=8x64x9x9 weight=64 {bias}") for bias in ("", "bias=64"))
    first, second = (list(map(Signature.of, tridnn.explain(each, "sm_90")[0].schedule.launches)) for each in problems)
    assert first == second


def test_while_a_call_waits_the_workers_take_the_backward_kernels(nvidia, empty_store, queued):
    x, y = (torch.randn(4, size, device=nvidia, requires_grad=True) for size in (8, 300))
    tridnn.softmax(x, 1)
    assert [problem.direction for problem in queued()] == ["backward"] and calls() == 1
    with torch.no_grad():
        tridnn.softmax(y, 1)
    assert len(queued()) == 1
    tridnn.softmax(y, 1).backward(y.detach())  # its forward plan was made for inference
    assert [problem.x.shape for problem in queued()] == [x.shape, y.shape]


def fallbacks():
    rows = tridnn.report().fallbacks
    return Counter((row.layer.split()[1], row.reason) for row in rows for _ in range(row.calls))


COMPILING = "its kernels were still being compiled"


@pytest.mark.stored_plans
def test_pytorch_serves_until_the_workers_are_done(nvidia, empty_store, monkeypatch):
    monkeypatch.setenv("TRIDNN_BACKGROUND", "1")
    model = nn.Sequential(nn.Conv1d(4, 4, 1, groups=4), nn.Softmax(2)).to(nvidia)
    x = torch.randn(2, 4, 8, device=nvidia)

    def step():
        y = model(x)
        return y, torch.autograd.grad(y, model.parameters(), x)

    expected = step()
    tridnn.enable()
    assert_close(step(), expected)
    assert calls() == 0 and sum(fallbacks().values()) == 5 and {reason for _, reason in fallbacks()} == {COMPILING}
    tridnn.wait()
    tridnn.report(reset=True)
    monkeypatch.setattr("tridnn.planner.requests.Request.plan", None)
    found = step()
    assert calls() == 5 and not fallbacks() and not empty_store
    if x.is_cuda:
        assert_close(found, expected)


@pytest.mark.stored_plans
@pytest.mark.parametrize("in_background", ["0", "1"])
def test_a_first_step_is_freed_without_the_garbage_collector(nvidia, empty_store, queued, monkeypatch, in_background):
    """Otherwise it doubles the peak memory, and what is left of its autograd graph breaks a later graph capture."""

    def step():
        y = torch.randn(4, 8, device=nvidia, requires_grad=True).softmax(1)
        y.backward(y.detach())
        return weakref.ref(y)

    monkeypatch.setenv("TRIDNN_BACKGROUND", in_background)
    tridnn.enable()
    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


class WaitedError(Exception):
    pass


@pytest.fixture
def waits(nvidia, empty_store, queued, monkeypatch):
    """Says whether a function comes to wait for the compiler, and spares it that."""

    def compile_now(request, upcoming):
        raise WaitedError

    def waits(function, *arguments, **keywords):
        try:
            function(*arguments, **keywords)
        except WaitedError:
            return True
        return False

    monkeypatch.setattr(background, "compile_now", compile_now)
    return waits


@contextlib.contextmanager
def pytorch_determinism():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def patched(*target):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*target)
        yield


PROMISES = {
    **{
        name: lambda name=name: tridnn.options(**{name: True})
        for name in ("deterministic", "batch_invariant", "strict")
    },
    "solver": lambda: tridnn.options(solver="implicit_gemm"),
    "workspace_limit": lambda: tridnn.options(workspace_limit=0),
    "cudnn.deterministic": lambda: torch.backends.cudnn.flags(enabled=True, deterministic=True),
    "use_deterministic_algorithms": pytorch_determinism,
    "capture": lambda: patched(deferring, "is_capturing", lambda device: True),
    "size": lambda: patched(deferring, "PYTORCH_MAX_ELEMENTS", 2 * 4 * 8),
    "switch": lambda: patched(background, "is_on", lambda: False),
}


@pytest.fixture(params=["enable", "convert"])
def layer(request, nvidia):
    layer = nn.Conv1d(4, 4, 3).to(nvidia)
    return tridnn.convert(layer) if request.param == "convert" else (tridnn.enable(), layer)[1]


@pytest.mark.parametrize("promise", PROMISES)
def test_a_call_waits_where_a_stand_in_would_break_a_promise(nvidia, waits, layer, promise):
    x = torch.randn(2, 4, 8, device=nvidia)
    assert not waits(layer, x)
    with PROMISES[promise]():
        assert waits(layer, x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_region_waits(nvidia, waits, layer, use_reentrant):
    x = torch.randn(2, 4, 8, device=nvidia, requires_grad=True)
    assert waits(checkpoint, layer, x, use_reentrant=use_reentrant)


def test_our_own_functions_wait(nvidia, waits):
    x = torch.randn(2, 4, 8, device=nvidia)
    tridnn.enable()
    assert not waits(x.softmax, 1) and waits(tridnn.softmax, x, 1)


def test_a_backward_call_stands_in_only_if_its_forward_call_did(nvidia, waits):
    x = torch.randn(2, 4, 8, device=nvidia, requires_grad=True)
    before = x.softmax(1)
    tridnn.enable()
    assert not waits(x.softmax(1).backward, x) and waits(before.backward, x)
    assert fallbacks() == {("forward", COMPILING): 1, ("backward", COMPILING): 1}


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_a_call_that_pytorch_fails_waits_and_no_stand_in_searches(nvidia, waits, error):
    x, searching = torch.randn(2, 4, 8, device=nvidia), []

    def pytorch():
        searching.append(torch.backends.cudnn.benchmark)
        raise error

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert waits(deferring.ours_or_stand_in, lambda: tridnn.softmax(x, 1), pytorch)
        assert searching == [False] and torch.backends.cudnn.benchmark and not fallbacks()


@pytest.mark.parametrize("training", [False, True])
def test_fused_layers_stand_in_whole(nvidia, waits, queued, training):
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU()).to(nvidia).train(training)
    x, twin = torch.randn(2, 4, 8, device=nvidia), tridnn.convert(copy.deepcopy(model))
    with torch.set_grad_enabled(training):
        assert_close((twin(x), twin.state_dict()), (model(x), model.state_dict()))
        assert [problem.direction for problem in queued()].count("forward") == 1
        assert {problem.primitive for problem in queued()} == ({"conv_norm", "norm", "conv"} if training else {"conv"})
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            assert waits(twin, x) == training


def test_pytorch_keeps_a_layer_whose_compiler_crashed(nvidia, waits):
    x = torch.randn(2, 4, 8, device=nvidia)
    tridnn.enable()
    x.softmax(1)
    (outcome,) = pool.pending()
    outcome.set_result("it crashed")
    assert not waits(x.softmax, 1) and fallbacks() == {("forward", COMPILING): 1, ("forward", "it crashed"): 1}
