"""The native replay: the same launches as Python's, and no Python in a warm call. With no GPU, it is recorded."""

import copy
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tridnn
from support.layers import LAYERS, make, step
from support.models import calls
from support.recording import RecordingDriver
from tridnn.bindings.fallback import pytorch_operators
from tridnn.core.target import Target
from tridnn.dropin import fronts
from tridnn.planner import plans
from tridnn.runtime import native
from tridnn.runtime.plan import Plan

pytestmark = [pytest.mark.xdist_group("native"), pytest.mark.usefixtures("fresh_start")]


@pytest.fixture(scope="module")
def library():
    native.start()
    native.wait()
    assert native.status() == "native"
    yield native.module
    if not torch.cuda.is_available():
        native.module = None


@pytest.fixture
def driver(library, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(fronts, "NATIVE_BACKEND", "CPU")
        return RecordingDriver(monkeypatch)
    return None


@pytest.fixture
def entered(driver, monkeypatch):
    """Enables tridnn, and lists the operators whose Python override is entered."""
    seen, serve = [], fronts.Site.serve
    monkeypatch.setattr(
        fronts.Site,
        "serve",
        lambda site, *rest: seen.append(site.route.operator.removeprefix("aten::")) or serve(site, *rest),
    )
    tridnn.enable()
    return seen


@pytest.mark.parametrize(
    "line",
    [
        "conv backward_weights fp16 x=8x64x14x14 w=128x64x3x3 padding=1",
        "norm forward bf16 batch x=64x64x56x56:last running_mean=64:fp32 running_var=64:fp32 eps=0.003",
        "rnn inference fp64 lstm steps=3 batch=2 input=8 hidden=600",
    ],
)
def test_both_replays_make_the_same_launches(library, monkeypatch, line):
    driver, problem = RecordingDriver(monkeypatch, interprets=False), tridnn.ConvProblem.parse(line)
    plan = Plan(problem, tridnn.explain(problem, Target.named("sm_90"))[0], torch.device("cpu"))
    for _ in range(2):
        tensors = [spec.empty("cpu") for spec in (*problem.inputs.values(), *problem.outputs.values())]
        workspace = torch.empty(plan.workspace_bytes + 1, dtype=torch.uint8)
        assert plan.program.native().run(tensors, (), workspace) == []
        natively, driver.log = driver.log, []
        with monkeypatch.context() as patch:
            patch.setattr(plan.program, "_native", None)
            patch.setattr(native, "module", None)
            plan.program.run(tensors, (), workspace)
        assert driver.log == natively
        assert len(natively) == plan.candidate.schedule.launch_count
        driver.log = []


@pytest.mark.parametrize("name", [name for name in LAYERS if "lstm" not in name and name != "gru"])
def test_a_warm_step_enters_no_python_and_is_counted(device, entered, name):
    layer, x = make(name, device)
    twin = copy.deepcopy(layer)
    step(layer, x.cos())
    per_step, _ = calls(), entered.clear()
    found = step(layer, x)
    assert (entered, calls()) == ([], 2 * per_step)
    tridnn.disable()
    step(twin, x.cos())
    assert_close(found, step(twin, x), check_stride=True)


def test_a_warm_call_that_is_left_to_pytorch_enters_no_python_and_is_counted(device, entered, monkeypatch):
    monkeypatch.setattr(Target, "is_untimed", True)
    layer, x = make("conv", device)
    step(layer, x.cos())
    once, _ = tridnn.report().fallbacks, entered.clear()
    found = step(layer, x)
    assert once and not entered and not calls()
    assert tridnn.report().fallbacks == tuple(row._replace(calls=2) for row in once)
    with tridnn.options(strict=True):
        assert_close(step(layer, x), found)
    assert calls()


@torch.no_grad()
def test_recurrent_inference_is_replayed_on_the_parameters_where_they_lie(device, entered):
    layer, x = nn.LSTM(4, 4, device=device), torch.randn(2, 2, 4, device=device)
    layer(x)
    entered.clear()
    layer.weight_hh_l0.data = torch.randn_like(layer.weight_hh_l0)
    found = layer(x)
    assert not entered
    tridnn.disable()
    assert_close(found, layer(x), rtol=1e-4, atol=1e-5)


def test_momentum_and_epsilon_are_patched_and_miss_nothing(device, entered):
    x = torch.randn(6, 3, device=device, dtype=torch.float64)
    ours, theirs = ([x.new_zeros(3), x.new_ones(3)] for _ in range(2))
    settings = [(0.1, 1e-5), (1 / 3, 0.3), (0.9, 1e-9)]
    found = [functional.batch_norm(x, *ours, None, None, True, *each) for each in settings]
    assert len(entered) == 1
    tridnn.disable()
    expected = [functional.batch_norm(x, *theirs, None, None, True, *each) for each in settings]
    assert_close((found, ours), (expected, theirs), rtol=1e-12, atol=1e-12)


def test_an_epsilon_that_fp32_would_lose_is_a_fallback_in_a_warm_call_too(device, entered):
    x = torch.zeros(6, 3, device=device, dtype=torch.float64)
    found = [functional.batch_norm(x, None, None, training=True, eps=eps) for eps in (1e-5, 1e-60)]
    assert_close(found, [x, x])
    assert calls() == 1 and "eps" in tridnn.report().fallbacks[0].reason


def test_all_that_a_plan_depends_on_is_in_the_key(device, entered):
    x, w = torch.randn(2, 4, 6, device=device), torch.randn(4, 4, 1, device=device)
    shifted = torch.empty(49, device=device)[1:].view_as(x).copy_(x)

    def under(context):
        with context:
            return functional.conv1d(x, w)

    changes = [
        lambda: functional.conv1d(x, w),
        lambda: functional.conv1d(shifted, w),
        lambda: functional.conv1d(x.mT.contiguous().mT, w),
        lambda: functional.conv1d(x.double(), w.double()),
        lambda: functional.conv1d(x, w, x[0, 0, :4]),
        lambda: functional.conv1d(x, w, stride=2),
        lambda: under(torch.backends.cudnn.flags(enabled=True, allow_tf32=True)),
        lambda: under(torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True)),
        lambda: under(torch.backends.cudnn.flags(enabled=False, allow_tf32=False)),
        lambda: functional.avg_pool2d(x, 2),
        lambda: functional.avg_pool2d(x, 2, divisor_override=-1),
    ]
    first = [change() for change in changes]
    assert len(entered) == len(changes)
    assert_close([change() for change in changes], first, rtol=0, atol=0, check_stride=True)
    assert len(entered) == len(changes)


def test_options_reach_a_warm_call_in_every_thread_and_pass(device, entered):
    layer, x = make("conv", device)

    def solvers():
        return {row.solver for row in tridnn.report(reset=True).served if "backward_weights" in row.layer}

    def on_a_thread(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    for forward in (lambda: layer(x).sum(), lambda: on_a_thread(lambda: layer(x).sum())) * 2:
        plain = forward()
        with tridnn.options(solver="atomic"):
            forced = forward()
        later = forward()
        for loss in (plain, forced, later):
            tridnn.report(reset=True)
            loss.backward()
            assert (solvers() == {"atomic"}) == (loss is forced)
    with tridnn.options(solver="atomic"):
        layer(x).sum().backward()
        entered.clear()
        layer(x).sum().backward()
    assert not entered
    assert solvers() == {"atomic"}


def test_checked_calls_and_fallbacks_never_skip_python(device, entered):
    x = torch.randn(2, 4, device=device)
    x.softmax(1)
    with tridnn.options(check_numerics=True):
        x.softmax(1)
        with pytest.raises(tridnn.TridnnError, match="NaN"):
            (x * torch.nan).softmax(1)
    before = calls()
    with pytorch_operators():
        x.softmax(1)
    assert calls() == before


def test_trouble_is_named_by_python(device, entered, driver):
    x, w = torch.randn(2, 4, 6, device=device), torch.randn(4, 4, 1, device=device)
    functional.conv1d(x, w)
    if driver:
        driver.status = 701
        with pytest.raises(tridnn.TridnnError, match="CUDA error 701 while launching"):
            functional.conv1d(x, w)
    w.untyped_storage().resize_(0)
    with pytest.raises(tridnn.TridnnError, match="its storage was freed"):
        functional.conv1d(x, w)


def test_the_cache_is_bounded_and_loses_no_count(library, device, entered, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    for rows in [*range(1, 9)] * 2:
        for _ in range(2):
            torch.ones(rows, 4, device=device).softmax(1)
    assert library.size() == 4
    assert [row.calls for row in tridnn.report().served] == [4] * 8


def test_threads_share_a_replay(device, entered):
    inputs, repeats = torch.randn(4, 2, 8, device=device), 2 if device.type == "cpu" else 500
    start = threading.Barrier(len(inputs))

    def work(x):
        start.wait()
        return [x.softmax(1) for _ in range(repeats)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        found = list(pool.map(work, inputs))
    assert calls() == len(inputs) * repeats
    tridnn.disable()
    assert_close(found, [[x.softmax(1)] * repeats for x in inputs])


def test_disable_leaves_the_dispatcher_as_it_was(device, driver):
    before = torch._C._dispatch_dump("aten::convolution")
    with tridnn.enable(), tridnn.options(strict=True):
        assert "front.cpp" in torch._C._dispatch_dump("aten::convolution")
    assert torch._C._dispatch_dump("aten::convolution") == before


@pytest.mark.gpu
def test_the_profiler_sees_the_operator_and_its_kernel(library):
    x = torch.randn(8, 100, device="cuda")
    with tridnn.enable():
        x.softmax(1)
        with torch.profiler.profile() as profile:
            x.softmax(1)
            torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert "aten::_softmax" in [event.name for event in profile.events()]
    assert any("softmax" in name and "at::" not in name for name in on_gpu)


@pytest.fixture
def unstarted(monkeypatch, tmp_path):
    for name, value in {"module": None, "_started": threading.Lock(), "_builder": None, "_absence": ""}.items():
        monkeypatch.setattr(native, name, value)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "there is no C.. compiler `no-such-compiler`"),
        ("TRIDNN_NATIVE", "0", "TRIDNN_NATIVE is off"),
        ("TORCH_EXTENSIONS_DIR", f"{os.devnull}/folder", "could not be built: .*Not a directory"),
    ],
)
def test_the_report_says_why_python_replays(unstarted, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    native.start()
    tridnn.wait()
    assert re.search(reason, str(tridnn.report()))


def test_a_damaged_library_is_removed_and_never_run(unstarted, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    native.library_path().parent.mkdir()
    native.library_path().write_bytes(b"not a library")
    native.start()
    assert native.module is None
    assert not native.library_path().exists()


def test_a_process_that_waited_for_another_builds_nothing(library):
    built = native.library_path().stat().st_mtime_ns
    subprocess.run(native.build_command(), check=True, env=os.environ | {"CXX": "no-such-compiler"})
    assert native.library_path().stat().st_mtime_ns == built
