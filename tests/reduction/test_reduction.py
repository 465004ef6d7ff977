import math

import pytest
import torch

import tridnn
from support.compiling import ARCHITECTURES
from support.conformance import check_non_finite_values_stay_put, compile_each_solver, verify_each_solver
from tridnn.core.problem import Problem
from tridnn.ops.reduction.problem import MODES


def run(x, mode, axes):
    return tridnn.plan(tridnn.ReductionProblem.from_tensors(x, mode, axes), x.device).run(x)


@pytest.mark.interpreter
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tensors", ["x=3x5x7 y=1x5x1", "x=600x3:fp16 y=1x3"])
def test_each_mode_in_one_pass_and_in_two(mode, tensors):
    verify_each_solver(f"reduction forward fp32 {mode} {tensors}", torch.device("cpu"))


@pytest.mark.parametrize(
    "line",
    [
        "bf16 avg x=4x72x13x13:last y=1x72x1x1:fp32",
        "fp64 norm2 x=2x40000:misaligned y=2x1:3,1",
        "fp16 max x=3x4x5x6:1,18,0,3 y=3x1x5x1:1,1,6,1:bf16",
        "fp32 mul x=1x1 y=1x1",
    ],
)
def test_any_layout(line, device):
    verify_each_solver(f"reduction forward {line}", device)


@pytest.mark.interpreter
def test_a_long_reduction_is_a_tree_of_passes():
    problem = Problem.parse("reduction forward fp32 norm2 x=262145x2 y=1x2")
    assert [launch.grid for launch in tridnn.explain(problem)[0].schedule.launches] == [(513,), (2,), (1,)]


@pytest.mark.interpreter
@pytest.mark.parametrize("mode", MODES)
def test_a_nan_stays_in_its_own_result(mode):
    planted = {("x", (1, 2)): math.nan}
    check_non_finite_values_stay_put(f"reduction forward fp32 {mode} x=3x5 y=3x1", planted, torch.device("cpu"))


def test_the_bits_follow_neither_the_batch_nor_alignment_nor_gaps(device):
    x = torch.randn(5, 40, 8, device=device)
    gaps = torch.empty(5, 41, 9, device=device)[:, 1:, 1:].copy_(x)
    for axes in (1, (1, 2)):
        assert torch.equal(run(x, "add", axes), run(gaps, "add", axes))
        assert torch.equal(run(x, "add", axes)[:1], run(x[:1], "add", axes))


@pytest.mark.parametrize(
    ("line", "cause"),
    [("sum x=4 y=1", "the mode must be"), ("add x=4x4 y=2x1", "must be the input's"), ("add x=4", "needs x and y")],
)
def test_invalid_problems_name_the_cause(line, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        Problem.parse(f"reduction forward fp32 {line}")


@pytest.mark.offline
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_compiles_for_every_target(arch):
    for line in ("bf16 avg x=67108864x64 y=67108864x1", "fp64 amax x=8x4 y=1x4"):
        assert compile_each_solver(f"reduction forward {line}", arch)


@pytest.mark.interpreter
def test_offsets_past_32_bits():
    storage = torch.empty(2**31 + 8, dtype=torch.float16)  # never touched, so never backed by memory
    x = storage.as_strided((3, 4), (2**30, 1)).copy_(torch.randn(3, 4))
    assert all(torch.equal(run(x, "max", axis), x.amax(axis, keepdim=True)) for axis in (0, 1))


@pytest.mark.gpu
def test_a_sum_of_more_than_two_billion_elements():
    x = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device="cuda")
    x[0], x[2**31 - 1], x[-1] = 1, 2, 4
    assert run(x, "add", 0).item() == 7
