"""`convert` fuses the layers that a block's own `forward` calls, and only where no one could tell."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tridnn
from tridnn.bindings import launch

pytestmark = pytest.mark.usefixtures("fresh_start")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1, bias=False)
        self.bn1, self.bn2, self.gn = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)
        self.relu, self.same, self.downsample = nn.ReLU(inplace=True), nn.Identity(), None
        self.halve = Halve()


class Halve(nn.Module):
    def forward(self, x):
        return x.mul_(0.5)


class Residual(Layers):
    def forward(self, x):
        identity = x
        out = self.relu(self.same(self.bn1(self.conv1(x))))
        out = self.bn2(self.conv2(out))
        if self.downsample is not None:
            identity = self.downsample(x)
        out += identity
        return self.relu(out)


def block_of(forward):
    return type("Block", (Layers,), {"forward": forward})()


def randomized(model, device):
    model = model.to(device, torch.float64)
    for tensor in model.state_dict().values():
        tensor.add_(torch.rand(tensor.shape).to(tensor))
    return model


def outcome(model, x):
    x = x.clone().requires_grad_(torch.is_grad_enabled())
    y = model(x * 1)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], allow_unused=True) if y.grad_fn else ()
    return y, y.stride(), gradients, model.state_dict()


def fusions_beside_pytorch(model, device, converted=None, layout=torch.contiguous_format):
    """Checks the result, the gradients and the running statistics, and gives the refusal of each pattern."""
    converted = converted or tridnn.convert(copy.deepcopy(randomized(model, device)))
    x = torch.randn(2, 4, 3, 3, device=device, dtype=torch.float64).to(memory_format=layout)
    with tridnn.options(strict=True):
        assert_close(outcome(converted, x), outcome(model, x))
    return {row.pattern.partition(": ")[2]: row.refusal for row in tridnn.report(reset=True).fusions}


@pytest.mark.parametrize("downsamples", [False, True])
def test_a_residual_block_in_training_frozen_and_in_inference(device, downsamples):
    model = Residual()
    model.downsample = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) if downsamples else None
    converted = tridnn.convert(copy.deepcopy(randomized(model, device)))
    norms = {"bn1 + same + relu": None, "bn2 + add + relu": None}
    whole = ["conv1 + bn1 + same + relu", "conv2 + bn2 + add + relu", *["convolution + norm"] * downsamples]
    assert fusions_beside_pytorch(model, device, converted) == dict.fromkeys(whole)
    model.eval(), converted.eval()
    assert fusions_beside_pytorch(model, device, converted) == norms | dict.fromkeys(whole, "gradients are recorded")
    with torch.no_grad():
        assert fusions_beside_pytorch(model, device, converted) == dict.fromkeys(whole)
        converted(torch.ones(1, 4, 2, 2).to(model.conv1.weight))
    assert [row.layer.split()[0] for row in tridnn.report().served] == ["conv"] * (2 + downsamples)


def test_a_block_may_change_after_it_was_converted(device):
    model = randomized(Residual(), device)
    converted, seen = tridnn.convert(copy.deepcopy(model)), []
    fusions_beside_pytorch(model, device, converted)
    for each in (model, converted):
        each.downsample, each.relu = nn.Tanh(), nn.SiLU()
        each.bn1.register_forward_hook(lambda module, inputs, output: seen.append(output.clone()))
    assert fusions_beside_pytorch(model, device, converted) == {
        "conv2 + bn2": "the norm gains more by waiting for its residual, and the convolution cannot wait",
        "bn2 + add + relu": None,
    }
    assert_close(*seen)


def by_functions(self, x):
    y = functional.leaky_relu(self.gn(x), 0.2 if self.training else 0.5)
    return torch.nn.functional.gelu(x + self.bn1(self.conv1(y).relu()), approximate="tanh")


def read_twice(self, x):
    y = self.bn1(x)
    return functional.relu(y) * y


def changed_between(self, x):
    y = self.conv1(x)
    return self.bn1(y) + self.halve(y)


def added_to_the_other(self, x):
    y = z = x.sin()
    y += self.bn1(x)
    return y * z


def residual_changed_later(self, x):
    y = x.sin()
    return (self.bn1(x) + y) * self.halve(y)


def one_norm_twice(self, x):
    y = self.bn1(self.conv1(x))
    y += self.bn1(self.conv2(x))
    return y


def two_norms(self, x):
    return self.relu(self.bn2(self.bn1(self.conv1(x))))


def broadcast(self, x):
    y = self.conv1(x[:1])
    return self.relu(self.bn1(x) + y)


def promoted(self, x):
    y = self.conv2(x).float().relu() + self.conv1(x).float()
    return self.relu(self.bn1(x) + y)


def other_layout(self, x):
    y = self.conv1(x.contiguous())
    return y + self.bn1(x)


CASES = {
    by_functions: {"gn + leaky_relu": None, "conv1 + relu": "gradients", "bn1 + add + gelu": None},
    read_twice: {"bn1 + relu": "another reader"},
    added_to_the_other: {},
    residual_changed_later: {"bn1 + add": "could change later"},
    one_norm_twice: {"conv1 + bn1": "cannot wait", "conv2 + bn1": None, "bn1 + add": "between them"},
    broadcast: {"bn1 + add + relu": "another shape"},
    promoted: {"bn1 + add + relu": "shape or dtype"},
    other_layout: {"bn1 + add": None},
}


@pytest.mark.parametrize("forward", CASES)
def test_what_fuses_and_what_must_not(device, forward):
    found = fusions_beside_pytorch(block_of(forward), device, layout=torch.channels_last)
    for pattern, refusal in CASES[forward].items():
        assert refusal in found[pattern] if refusal else found[pattern] is None, found
    assert {pattern for pattern in found if not found[pattern]} <= CASES[forward].keys()


@torch.no_grad()
def test_an_input_that_changes_in_between_is_read_in_time(device):
    found = fusions_beside_pytorch(block_of(changed_between).eval(), device)
    assert "between them" in found["bn1 + add"]


@pytest.mark.parametrize("records", [False, True])
def test_two_frozen_norms_in_a_row(device, records):
    with torch.set_grad_enabled(records):
        found = fusions_beside_pytorch(block_of(two_norms).eval(), device)
    assert found["bn2 + relu"] is None and "one norm" in found["conv1 + bn1 + bn2 + relu"]


def test_a_residual_that_autocast_left_wide_is_added_apart(device):
    model = Residual().to(device).eval()
    converted, x = tridnn.convert(copy.deepcopy(model)), torch.randn(2, 4, 3, 3, device=device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert_close(converted(x), model(x), atol=0.03, rtol=0.03)
    assert {row.pattern: row.refusal for row in tridnn.report().fusions}["Residual: conv2 + bn2 + add + relu"]


STATEMENTS = [
    *[f"{{new}} = self.{layer}({{a}})" for layer in ("conv1", "conv2", "bn1", "bn2", "gn")] * 2,
    *[f"{{new}} = self.{layer}({{a}})" for layer in ("relu", "same", "halve")],
    *["{new} = {a} + {b}", "{new} = {b} + {a}", "{a} += {b}", "{b} += {a}; {new} = {b}"],
    *["{new} = functional.silu({a})", "{new} = {a}.sin()", "{a} *= 0.5"],
]


def random_forward(draw):
    names, lines = ["x"], ["def forward(self, x):"]
    for place in range(draw.randint(3, 8)):
        statement, a = draw.choice(STATEMENTS), names[-1] if draw.random() < 0.7 else draw.choice(names)
        lines.append(statement.format(new=f"v{place}", a=a, b=draw.choice(names)))
        names.append(f"v{place}" if "{new}" in statement else a)
    return "\n    ".join([*lines, f"return {names[-1]} * {draw.choice([names[-1], *names])}.cos()"])


@pytest.mark.interpreter
def test_random_blocks_that_write_in_place(monkeypatch):
    """It tests the rewriting, so each Op's definition stands in for its kernels."""

    monkeypatch.setattr(launch, "_launch", torch.no_grad()(lambda op, *call: op.eager_as_inferred(*call)))
    draw, fused = random.Random(0), 0
    for _ in range(400):
        exec(source := random_forward(draw), namespace := {"functional": functional})
        model = randomized(block_of(namespace["forward"]), "cpu").train(draw.random() < 0.5)
        converted, x = tridnn.convert(copy.deepcopy(model)), torch.randn(2, 4, 3, 3, dtype=torch.float64)
        with torch.set_grad_enabled(draw.random() < 0.5):
            try:
                expected = outcome(model, x)
            except RuntimeError:  # it overwrites what autograd saved
                continue
            assert_close(outcome(converted, x), expected, msg=source)
        fused += any(row.refusal is None for row in tridnn.report(reset=True).fusions)
    assert fused > 50


def counts(self, x):
    self.calls = 1
    return self.relu(self.bn1(x))


def draws(self, x):
    return self.relu(self.bn1(x)) * torch.rand(())


def asks_for_a_type(self, x):
    return self.relu(self.bn1(x)) if isinstance(x, torch.Tensor) else x


def asks_for_none(self, x):
    y = self.same(self.downsample)
    return self.relu(self.bn1(x)) if y is None else x


def calls_a_method(self, x):
    return self.relu(self.bn1(x)) if self.extra_repr() else x


def branches_on_data(self, x):
    return self.relu(self.bn1(x)) if x.sum() > -99 else x


def reads_a_layer(self, x):
    return self.relu(self.bn1(x)) * self.bn1.eps


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (counts, "STORE_ATTR"),
        (draws, "`torch`"),
        (asks_for_a_type, "`isinstance`"),
        (asks_for_none, "with None"),
        (calls_a_method, "`self.extra_repr`"),
        (branches_on_data, "cannot be traced"),
        (reads_a_layer, "an attribute of a layer"),
    ],
)
def test_a_forward_that_a_graph_cannot_stand_for_runs_as_written(forward, cause):
    model, x = block_of(forward), torch.randn(2, 4, 3, 3)
    results = []
    for each in (tridnn.convert(copy.deepcopy(model)), model):
        torch.manual_seed(1)
        results.append(each(x))
    assert_close(*results)
    (row,) = tridnn.report().fusions
    assert row.pattern == "Block" and cause in row.refusal and cause in repr(tridnn.report())


@pytest.mark.interpreter
def test_a_norm_with_two_names_keeps_the_order_of_its_updates():
    model = Residual()
    model.downsample = nn.Sequential(nn.Tanh(), model.bn2)
    assert "two names" in fusions_beside_pytorch(model, "cpu")[""]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tool",
    [
        saved_and_loaded,
        torch.fx.symbolic_trace,
        torch.jit.script,
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model: lambda x: model(x=x),
    ],
    ids=["save", "fx", "script", "compile", "keyword"],
)
def test_a_converted_block_keeps_pytorchs_features(tool):
    model, x = Residual(), torch.randn(2, 4, 3, 3)
    converted = tridnn.convert(copy.deepcopy(model))
    assert isinstance(converted, Residual) and converted.state_dict().keys() == model.state_dict().keys()
    assert_close(tool(converted)(x), model(x))


@pytest.mark.interpreter
def test_training_follows_pytorchs_loss_curve():
    model, x = randomized(Residual(), "cpu"), torch.randn(4, 4, 2, 2, dtype=torch.float64)

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(4):
            optimizer.zero_grad()
            (loss := (model(x) - 1).square().mean()).backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(tridnn.convert(copy.deepcopy(model)))) == pytest.approx(list(losses(model)), rel=1e-9)
