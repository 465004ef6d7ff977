"""`enable`, `disable` and `report`: what is routed, what is left to PyTorch, and which errors are whose."""

import contextlib
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tridnn
from support.models import EVERY_CONVOLUTION, Model, assert_near, calls, sample, served, step
from tridnn.bindings.entries import ROUTES
from tridnn.core import registry
from tridnn.core.errors import InvalidArgumentError, NoSolverError
from tridnn.runtime import stats


@pytest.mark.smoke
def test_models_built_before_and_after_are_routed_until_disable(device):
    before, x = Model("conv").to(device), sample(device)
    expected = step(before, x)
    with warnings.catch_warnings(action="error"):
        tridnn.enable()
    assert_near(step(before, x), expected)
    Model("conv").to(device)(x)
    assert served() == EVERY_CONVOLUTION
    assert calls() == 5
    tridnn.disable()
    assert_near(step(before, x), expected)
    assert calls() == 5


def test_disable_leaves_the_dispatcher_as_it_was():
    def registrations():
        return [torch._C._dispatch_dump(route.operator) for route in ROUTES]

    before = registrations()
    tridnn.enable()
    tridnn.enable()
    assert registrations() != before
    tridnn.disable()
    tridnn.disable()
    assert registrations() == before


def test_blocks_nest_and_survive_an_exception(device):
    model, x = Model("conv").to(device), sample(device)
    with pytest.raises(KeyError), tridnn.enable():
        with tridnn.enable():
            model(x)
        model(x)
        raise KeyError
    model(x)
    assert calls() == 2


def test_backward_may_come_after_the_switch(device):
    model, x = Model("conv").to(device), sample(device)
    expected = step(model, x)[1][0]
    with tridnn.enable():
        ours = model(x)
    theirs = model(x)
    assert_near(torch.autograd.grad(ours.square().sum(), x)[0], expected)
    with tridnn.enable():
        assert_near(torch.autograd.grad(theirs.square().sum(), x)[0], expected)


LAYERS = {
    "same, even filter": lambda: (nn.Conv2d(4, 6, 2, padding="same"), (2, 4, 5, 5)),
    "reflect": lambda: (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect", bias=False), (2, 4, 5, 5)),
    "depthwise": lambda: (nn.Conv2d(4, 4, 3, stride=2, groups=4), (2, 4, 5, 5)),
    "unbatched": lambda: (nn.Conv1d(4, 6, 3, dilation=2), (4, 9)),
    "volume": lambda: (nn.Conv3d(2, 3, 2), (1, 2, 3, 4, 3)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1), (2, 4, 3, 3)),
    "empty batch": lambda: (nn.Conv2d(4, 6, 3), (0, 4, 5, 5)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("way", ["enable", "convert"])
@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_layer(device, strictly, name, way):
    layer, shape = LAYERS[name]()
    layer, x = layer.to(device), torch.randn(shape, device=device, requires_grad=True)
    expected = step(layer, x)
    tridnn.enable() if way == "enable" else tridnn.convert(layer)
    assert_near(step(layer, x), expected)
    assert served() >= EVERY_CONVOLUTION - {"conv backward_bias"}


@pytest.mark.parametrize("formats", [(False, False), (True, False), (False, True), (True, True)], ids=str)
def test_results_have_pytorchs_strides(device, formats):
    x, w = (
        torch.randn(shape, device=device)
        .contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)
        .requires_grad_()
        for shape, last in zip([(2, 4, 5, 5), (6, 4, 3, 3)], formats, strict=True)
    )

    def results():
        y = functional.conv2d(x, w)
        return [each.stride() for each in (y, *torch.autograd.grad(y.sum(), (x, w)))]

    expected = results()
    with tridnn.enable():
        assert results() == expected
    assert calls() == 3


def test_complex_numbers_are_served_through_their_parts(device, strictly):
    x, w = (torch.randn(shape, device=device, dtype=torch.complex64) for shape in [(2, 4, 5), (6, 4, 3)])
    expected = functional.conv1d(x, w)
    with tridnn.enable():
        assert_near(functional.conv1d(x, w), expected)
    assert served() == {"conv forward"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_trace_is_routed(device):
    model, x = Model("conv").to(device), sample(device)
    traced, expected = torch.jit.trace(model, x), model(x)
    with tridnn.enable():
        assert_near(traced(x), expected)
    assert calls() == 1


def test_the_cpu_is_left_to_pytorch_and_counted_once():
    model, x = Model("conv"), sample("cpu")
    expected = step(model, x)
    with tridnn.enable():
        assert_close(step(model, x), expected, rtol=0, atol=0)
        tridnn.conv1d(x, model.layer.weight, model.layer.bias, padding=1)
    report = tridnn.report()
    assert not report.served
    assert [(row.layer.split()[1], row.calls) for row in report.fallbacks] == [
        ("forward", 2),
        ("backward_data", 1),
        ("backward_weights", 1),
        ("backward_bias", 1),
    ]
    assert all("the tensors are on cpu" in row.reason for row in report.fallbacks)


@pytest.mark.interpreter
@pytest.mark.parametrize("way", ["enable", "convert"])
def test_a_dtype_that_we_lack_is_left_to_pytorch(way):
    layer, x = nn.Conv1d(4, 6, 3, bias=False), torch.randint(9, (2, 4, 5))
    layer.weight = nn.Parameter(torch.randint(9, (6, 4, 3)), requires_grad=False)
    expected = layer(x)
    tridnn.enable() if way == "enable" else tridnn.convert(layer)
    assert torch.equal(layer(x), expected)
    with tridnn.options(strict=True), pytest.raises(NoSolverError, match=r"strict forbids: .*int64"):
        layer(x)
    (row,) = tridnn.report().fallbacks
    assert "int64 2x4x5 6x4x3" in row.layer
    assert "torch.int64" in row.reason
    assert row.calls == 1


@pytest.mark.parametrize(
    ("option", "objection"),
    [("strict", "strict forbids"), ("batch_invariant", "invariant")],
)
def test_options_that_a_fallback_cannot_keep(option, objection):
    with tridnn.enable(), tridnn.options(**{option: True}), pytest.raises(NoSolverError, match=objection):
        Model("conv")(sample("cpu"))
    assert not tridnn.report().fallbacks


def test_deterministic_allows_a_fallback_only_where_pytorch_is_asked_too():
    with tridnn.options(deterministic=True):
        with pytest.raises(NoSolverError, match="use_deterministic_algorithms"):
            tridnn.convert(Model("conv"))(sample("cpu"))
        with tridnn.enable():
            Model("conv")(sample("cpu"))
    assert len(tridnn.report().fallbacks) == 1


def test_pytorchs_own_promise_of_determinism_allows_a_fallback():
    torch.use_deterministic_algorithms(True)
    try:
        with tridnn.enable():
            Model("conv")(sample("cpu"))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(tridnn.report().fallbacks) == 1


def outcome(call):
    try:
        return call()
    except RuntimeError as error:
        return type(error), str(error)


INVALID = {
    "channels": lambda layer, x: layer(x[:, :3]),
    "too short": lambda layer, x: layer(x[:, :, :0]),
    "rank": lambda layer, x: layer(x[None]),
    "dtype": lambda layer, x: layer(x.double()),
    "bias dtype": lambda layer, x: torch.func.functional_call(layer, {"bias": layer.bias.double()}, x),
    "bias length": lambda layer, x: torch.func.functional_call(layer, {"bias": layer.bias[:2]}, x),
}


@pytest.mark.parametrize("way", ["enable", "convert"])
@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_call_gives_pytorchs_message(device, strictly, name, way):
    layer, x = Model("conv").layer.to(device), sample(device)
    expected = outcome(lambda: INVALID[name](layer, x))
    assert expected[0] is RuntimeError
    tridnn.enable() if way == "enable" else tridnn.convert(layer)
    assert outcome(lambda: INVALID[name](layer, x)) == expected
    assert not tridnn.report().fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["enable", "convert"])
@pytest.mark.parametrize(("model_on", "input_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_mixed_devices_give_pytorchs_message(model_on, input_on, way):
    model, x = Model("conv").to(model_on), sample(input_on)
    expected = outcome(lambda: model(x))
    tridnn.enable() if way == "enable" else tridnn.convert(model)
    assert outcome(lambda: model(x)) == expected


@pytest.mark.interpreter
@settings(max_examples=150)
@given(st.randoms(use_true_random=False))
def test_any_call_ends_as_it_does_in_pytorch(random):
    def sizes(count, usual, odd):
        return [random.choice(odd) if random.random() < 0.04 else random.choice(usual) for _ in range(count)]

    rank, transposed, (groups,) = random.choice([1, 2]), random.random() < 0.4, sizes(1, [1, 2], [0, 3])
    x = torch.randn(*sizes(1, [1, 2], [0]), *sizes(1, [2], [1]), *sizes(rank, [3, 4], [0, 1]), dtype=torch.float64)
    w = torch.randn(2, 1 if groups == 2 else 2, *sizes(rank, [1, 2], [5]), dtype=torch.float64)
    bias = torch.randn(sizes(1, [2], [3]), dtype=torch.float64) if random.random() < 0.5 else None
    stride, padding, dilation, extra = (
        sizes(*sizes(1, [1, rank], [3]), usual, [-1, 3]) for usual in ([1, 2], [0, 1], [1, 2], [0])
    )

    def call():
        return torch.convolution(x, w, bias, stride, padding, dilation, transposed, extra, groups)

    expected = outcome(call)
    with tridnn.enable():
        found = outcome(call)
    if isinstance(expected, tuple):
        assert found == expected
    else:
        assert_close(found, expected)


@pytest.mark.parametrize("way", ["enable", "convert"])
def test_our_own_exceptions_are_never_swallowed(device, monkeypatch, way):
    model, x = Model("conv").to(device), sample(device)
    tridnn.enable() if way == "enable" else tridnn.convert(model)
    with tridnn.options(solver="nonesuch"), pytest.raises(NoSolverError, match="no solver 'nonesuch'"):
        model(x)
    y = model(x)
    for fault in (InvalidArgumentError, NoSolverError, ZeroDivisionError):

        def fail(*_, fault=fault):
            raise fault("a fault of ours")

        monkeypatch.setattr(registry, "solvers", fail)
        with pytest.raises(NoSolverError if fault is InvalidArgumentError else fault, match="a fault of ours"):
            model(x[:1])
        with pytest.raises(NoSolverError if fault is InvalidArgumentError else fault, match="a fault of ours"):
            y.sum().backward(retain_graph=True)
    assert not tridnn.report().fallbacks


def test_options_reach_the_backward_pass(device):
    model, x = Model("conv").to(device), sample(device)
    with tridnn.enable():
        loss = model(x).sum()
        with tridnn.options(solver="nonesuch"), pytest.raises(NoSolverError, match="nonesuch"):
            loss.backward()


@pytest.mark.interpreter
def test_the_report_as_text():
    model, x = Model("conv"), sample("cpu")
    assert str(tridnn.report()).startswith("tridnn: 0 calls on its kernels, 0 fallbacks to PyTorch\n")
    with tridnn.enable():
        for _ in range(3):
            model(x)
        functional.conv1d(x.long(), model.layer.weight.long())
    report = tridnn.report(reset=True)
    solver = report.served[0].solver
    assert [" ".join(line.split()) for line in str(report).splitlines()] == [
        "tridnn: 3 calls on its kernels, 1 fallback to PyTorch",
        f"not enabled; options: the defaults; replay: {report.replay}",
        "",
        "calls solver layer",
        f"3 {solver} conv forward fp32 x=2x4x5 w=6x4x3 bias=6 padding=1",
        "",
        "Left to PyTorch, because x has dtype torch.int64; convolution takes fp16, bf16, fp32, fp64",
        "calls layer",
        "1 convolution int64 2x4x5 6x4x3",
    ]
    assert tridnn.report().served == tridnn.report().fallbacks == ()


def test_the_report_is_bounded_and_loses_no_count(device, monkeypatch):
    monkeypatch.setattr(stats, "MAX_LAYERS", 2)
    model = Model("conv").to(device)
    with tridnn.enable():
        for length in (3, 4, 5, 6, 3):
            model(sample(device, length=length))
    assert [row.calls for row in tridnn.report().served] == [2, 1, 2]
    assert tridnn.report().served[-1].layer == stats.FURTHER_LAYERS


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["enable", "convert"])
def test_a_trace_that_is_made_on_our_kernels_holds_the_layers(device, way):
    model = nn.Sequential(nn.Conv1d(4, 6, 3), nn.GroupNorm(2, 6), nn.MaxPool1d(2)).to(device)
    example, x = sample(device), sample(device, length=8)
    expected = step(model, x)
    with tridnn.enable() if way == "enable" else contextlib.nullcontext():
        model = tridnn.convert(model) if way == "convert" else model
        model(example)
        traced = torch.jit.trace(model, example)
    assert_near(step(traced, x), expected)
