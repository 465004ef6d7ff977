"""The solver on every kind of row: inside redzones, on poisoned memory, against float64."""

import pytest

from support.compiling import ARCHITECTURES
from support.conformance import compile_each_solver, verify_each_solver

LAYERS = [
    "bf16 plain x=37x100",
    "fp32 log x=2x9001:misaligned",
    "fp16 plain x=3x21x5x8:last y=3x21x5x8:fp32 dim=1",
    "fp64 plain x=300x3x4:40,9,2 dim=0",
    "fp32 log x=7",
]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_solver(layer, direction, device):
    verify_each_solver(f"softmax {direction} {layer}", device)


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param(a, marks=[pytest.mark.smoke] * (a == "sm_90")) for a in ARCHITECTURES])
def test_the_solver_compiles(arch):
    assert compile_each_solver(f"softmax forward {LAYERS[1]}", arch)
    assert compile_each_solver(f"softmax backward {LAYERS[0]}", arch)
