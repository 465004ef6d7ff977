"""Every solver on every kind of window: inside redzones, on poisoned memory, against float64."""

from math import inf, nan

import pytest
import torch

from support.compiling import ARCHITECTURES
from support.conformance import check_non_finite_values_stay_put, compile_each_solver, verify_each_solver

LAYERS = [
    "bf16 max x=2x24x11x13:last size=3 stride=2 padding=1",
    "fp16 max x=2x3x5x6x7 size=2 ceil_mode=yes",
    "fp32 max x=3x5x40:300,50,1:misaligned size=4 stride=3 padding=2 dilation=2 ceil_mode=yes",
    "fp64 max x=1x2x9x9 size=6,5 stride=1,2 padding=2 y=1x2x8x5:last",
    "fp32 average x=2x5x10x11 size=3 stride=2 padding=1 ceil_mode=yes",
    "bf16 average x=2x8x4x7x6:last size=2,3,3 stride=1,2,3 padding=1 ceil_mode=yes count_include_pad=no",
    "fp16 average x=2x3x15x14 size=7 stride=4 padding=3 divisor=5",
    "fp32 adaptive x=2x3x10x3 size=4,7",
    "bf16 adaptive x=2x72x8x8:last size=1",
    "fp32 adaptive x=2x3x40x30 size=1",
    "fp16 adaptive x=1x72x17x18:last size=1",
    "fp64 adaptive x=1x2x300 size=2",
    "fp32 adaptive x=2x3x5x17x19 size=2,3,2",
    "bf16 average x=2x8x4x4x6:last y=2x8x2x2x3 size=2",
]
UNEVEN = [
    "fp32 max x=2x3x6x7 size=3,2 stride=2,1 padding=2,0 post_padding=0,1 zero_padding=yes argmax=2x3x3x7:int32",
    "fp32 average x=2x3x6x6 size=6 stride=4 post_padding=4,5 count_include_pad=no",
    "fp16 average x=2x8x7:last size=3 stride=2 padding=2 post_padding=1",
]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_solver(layer, direction, device):
    verify_each_solver(f"pool {direction} {layer}", device)


@pytest.mark.interpreter
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", UNEVEN)
def test_padding_that_pytorch_lacks(layer, direction):
    verify_each_solver(f"pool {direction} {layer}", torch.device("cpu"))


@pytest.mark.offline
@pytest.mark.parametrize(("direction", "arch"), [("forward", "sm_90"), ("forward", "gfx942"), ("backward", "sm_90")])
def test_zero_padding_and_narrow_indices_compile(direction, arch):
    assert compile_each_solver(f"pool {direction} {UNEVEN[0]}", arch)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "layer",
    [
        "fp16 max x=2x3x7x8:last size=3 stride=2 padding=1",
        "fp32 max x=2x3x7x8 size=2 stride=1 dilation=2",
        "fp32 average x=2x3x7x8 size=3 stride=2 padding=1 ceil_mode=yes",
        "fp32 average x=2x3x7x13 size=6 stride=7",
        "bf16 adaptive x=2x3x7x8:last size=3,5",
        "fp32 adaptive x=2x3x7x8 size=1",
    ],
)
def test_a_non_finite_value_stays_in_its_windows(layer, direction, device):
    name = "x" if direction == "forward" else "dy"
    planted = {(name, (0, 0, 0, 0)): inf, (name, (0, 2, -1, -1)): nan, (name, (1, 1, 0, -1)): -inf}
    check_non_finite_values_stay_put(f"pool {direction} {layer}", planted, device)


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param(a, marks=[pytest.mark.smoke] * (a == "sm_90")) for a in ARCHITECTURES])
def test_each_solver_compiles(arch):
    assert len(compile_each_solver("pool forward fp16 adaptive x=90000x32x37x37:last size=2", arch)) == 2
    assert len(compile_each_solver("pool backward bf16 max x=2x4x12x12 size=3 stride=2 padding=1", arch)) == 2
