"""`tridnn run --check-determinism`."""

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.optim import optimizer

from tridnn.cli import fingerprints, main
from tridnn.cli.determinism import first_difference
from tridnn.core.options import defaults

SCRIPT = """
import os, sys, torch
class Noisy(torch.nn.Module):
    def forward(self, x):
        return x + os.getpid()
assert sys.argv[1:] == ["--steps", "1"] and torch.are_deterministic_algorithms_enabled()
assert "torch._inductor.config" not in sys.modules  # which takes seconds
torch.manual_seed(0)
torch.nn.Sequential(torch.nn.Linear(2, 2), Noisy(), torch.nn.Tanh())(torch.ones(2))
"""


class Drift(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        y = x * 1
        y = y.view_as(y)
        if self.fault == "backward":
            y.grad_fn.register_hook(lambda grads, _: (grads[0].nextafter(grads[0] + 1),))
        return y + (self.fault == "forward") * 1e-6


@pytest.fixture
def record(monkeypatch, tmp_path):
    def run(script):
        (path := tmp_path / "fingerprints").write_text("")
        monkeypatch.setenv(fingerprints.VARIABLE, str(path))
        hooks = torch.nn.modules.module
        fingerprints.record_if_asked()
        try:
            script()
        finally:
            for table in (hooks._global_forward_pre_hooks, hooks._global_forward_hooks):
                table.popitem()
            hooks._global_forward_hooks_with_kwargs.popitem()
            optimizer._global_optimizer_post_hooks.popitem()
        return fingerprints.read(path)

    return run


@pytest.fixture
def train(record, device):
    def script(fault):
        torch.manual_seed(fault == "seed")
        model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), Drift(None), nn.Linear(4, 1)).to(device)
        descent = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2 + (fault == "longer")):
            model[2].fault = fault if step else None
            model(torch.randn(5, 3, device=device) + (fault == "data")).sum().backward()
            descent.step()

    return lambda fault=None: record(lambda: script(fault))


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("seed", "the initial value of Sequential.0.weight, in step 1"),
        ("data", "the input of Sequential, in step 1"),
        ("forward", "the output of Sequential.2 (Drift), in step 2"),
        ("backward", "the input gradient of Sequential.2 (Drift), in step 2"),
        ("longer", "only run 2 has the input of Sequential, in step 3"),
    ],
)
def test_the_first_difference_is_named(train, fault, place):
    assert first_difference(train(), train()) is None
    assert place in first_difference(train(), train(fault))


def test_an_input_by_keyword_is_an_input(record):
    runs = [record(lambda: nn.Tanh()(input=torch.randn(2))) for _ in range(2)]
    assert "first differ in the keyword input of Tanh" in first_difference(*runs)


def test_a_parameter_keeps_its_name_when_its_tensor_is_swapped(record):
    def script():
        (layer := nn.Linear(1, 1, bias=False))(torch.ones(1))
        torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.ones(1, 1)))
        torch.optim.SGD(layer.parameters()).step()

    assert record(script)[-1][2:4] == ("updated value", "Linear.weight")


def test_the_command(tmp_path, monkeypatch):
    for variable in ("TRIDNN_DETERMINISTIC", "TRITON_INTERPRET"):  # which the command sets
        monkeypatch.setenv(variable, "0")
    monkeypatch.syspath_prepend(tmp_path)
    defaults()  # read before the command sets a variable
    (script := tmp_path / "train.py").write_text(SCRIPT)
    ended = CliRunner().invoke(main, ["run", "--check-determinism", "--deterministic", str(script), "--steps", "1"])
    assert ended.exit_code == 1
    assert "The bits first differ in the output of Sequential.1 (Noisy), in step 1." in ended.stderr
    assert CliRunner().invoke(main, ["run", "--check-determinism", "--compare", str(script)]).exit_code == 2
