"""Each solver in both directions: inside redzones, on poisoned memory, against float64."""

from math import inf, nan
from pathlib import Path

import pytest
import torch

from support.conformance import check_non_finite_values_stay_put, compile_each_solver, verify_each_solver
from support.solving import runnable
from tridnn.core.problem import Problem
from tridnn.kernels import indexing

LAYERS = [
    "bf16 trilinear x=1x8x2x3x2:last y=1x8x4x6x4:last:fp32",
    "fp16 bilinear x=2x5x3x4:last y=2x5x7x3 align_corners=yes",
    "fp32 bilinear x=2x3x1x1 size=9,20",
    "fp64 bicubic x=1x2x5x4:50,25,5,1:misaligned scale_factor=1.7,0.6",
    "fp32 bicubic x=1x3x19x4 size=4,6 antialias=yes",
    "fp32 bilinear x=1x2x9x3 size=4 antialias=yes",
    "bf16 nearest x=2x4x26x2:last size=22,5",
    "fp32 nearest-exact x=1x2x14 size=46",
]
BENCHMARKS = [
    line
    for line in (Path(__file__).parents[2] / "benchmarks/interpolate.txt").read_text().splitlines()
    if line.startswith("interpolate")
]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_solver(layer, direction, device):
    verify_each_solver(f"interpolate {direction} {layer}", device)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_wide_indices_on_a_small_tensor(direction, device, monkeypatch):
    monkeypatch.setattr(indexing, "INT32_INDEX_LIMIT", 0)
    verify_each_solver(f"interpolate {direction} fp32 linear x=2x3x5 size=12", device)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_non_finite_value_stays_in_its_footprint(direction, device):
    name = "x" if direction == "forward" else "dy"
    planted = {(name, (0, 0, 3)): inf, (name, (1, 2, -1)): nan}
    check_non_finite_values_stay_put(f"interpolate {direction} fp32 linear x=2x3x6 size=12", planted, device)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", ["fp32 nearest x=1x1x3000001 size=7000003", "fp32 linear x=1x1x4000001 size=8400003"])
def test_a_long_axis(layer, direction):
    verify_each_solver(f"interpolate {direction} {layer}", torch.device("cuda", 0))


def test_the_benchmarks_plan():
    assert all(runnable(Problem.parse(line), "sm_90") for line in BENCHMARKS)


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=pytest.mark.smoke), "gfx942"])
def test_the_kernels_compile(arch):
    assert compile_each_solver("interpolate forward bf16 bilinear x=2x8x4x4:last size=8", arch)
    assert compile_each_solver("interpolate backward fp32 bilinear x=2x1x1x1 size=9,15", arch)
