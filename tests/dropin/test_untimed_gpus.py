"""On a GPU where nothing was measured, `enable()` leaves dense convolutions to PyTorch."""

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.nn import functional

import tridnn
from support.models import calls
from tridnn.bindings import yielding
from tridnn.core.target import TARGETS, Target

UNTIMED = {name for name, target in TARGETS.items() if target.is_untimed}  # before a fixture changes it


@pytest.fixture(autouse=True)
def untimed(isolated, fresh_start, monkeypatch):
    monkeypatch.setattr(Target, "is_untimed", True)
    tridnn.enable()


def test_only_hopper_has_been_timed():
    assert TARGETS.keys() - UNTIMED == {"sm_90", "interpreter"}


def test_dense_layers_are_counted_as_fallbacks_and_the_others_stay(device):
    model = nn.Sequential(nn.Conv1d(2, 4, 1, bias=False), nn.Conv1d(4, 4, 3, groups=4), nn.BatchNorm1d(4)).to(device)
    model(torch.randn(2, 2, 5, device=device)).sin().sum().backward()
    report = tridnn.report()
    assert [row.layer.split()[1] for row in report.fallbacks] == ["forward", "backward_weights"]
    assert all("w=4x2x1" in row.layer and "not been timed" in row.reason for row in report.fallbacks)
    assert len(report.served) == 6


@pytest.mark.parametrize("options", [{"strict": True}, {"deterministic": True}, {"solver": "implicit_gemm"}])
def test_an_option_asks_for_ours(device, options):
    with tridnn.options(**options):
        functional.conv1d(torch.randn(1, 2, 3, device=device), torch.randn(2, 2, 1, device=device))
    assert calls() == 1 and not tridnn.report().fallbacks


def test_so_do_our_own_functions_and_a_result_too_large_for_pytorch(device, monkeypatch):
    x, w = torch.randn(1, 2, 3, device=device), torch.randn(4, 2, 1, device=device)
    tridnn.conv1d(x, w)
    monkeypatch.setattr(yielding, "PYTORCH_MAX_ELEMENTS", 12)
    functional.conv1d(x, w)
    assert calls() == 2 and not tridnn.report().fallbacks


def test_the_compiler_fuses_nothing(device):
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU()).to(device).eval()
    x = torch.randn(2, 2, 5, device=device)
    with torch.no_grad(), config.patch({"cpp.simdlen": 1}):
        torch.testing.assert_close(torch.compile(model)(x), model(x))
    assert not tridnn.report().fusions and [row.layer.split()[0] for row in tridnn.report().served] == ["norm"]
