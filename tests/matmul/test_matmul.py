import math

import pytest
import torch

import tridnn
from support.compiling import ARCHITECTURES, uses_matrix_units
from support.conformance import check_non_finite_values_stay_put, compile_each_solver, verify_each_solver
from support.hopper import SMALL_HOPPER, emulate
from tridnn.core.problem import Problem
from tridnn.runtime.plan import Plan
from tridnn.tuning.verification import Verifier

BATCHED = "bf16 a=2x72x80 b=2x80x72:5760,1,80 scale=72:fp32 bias=72 residual=2x72x72 activation=gelu"


@pytest.mark.parametrize("line", [BATCHED, "fp16 a=3x40x72 b=72x88 bias=88 residual=3x40x88 activation=relu"])
def test_both_solvers_with_an_epilogue(line, device):
    verify_each_solver(f"matmul forward {line}", device)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "line",
    [
        "fp32 a=5x7:1,5 b=7x3:misaligned c=5x3:1,6:fp16",
        "fp64 a=1x1x5x7 b=7x3 residual=1x1x5x3:0,0,0,1",
        "tf32 a=2x3x2x5x7 b=7x3",
        "fp16 a=2x1x2x1x5x7 b=7x3",
        "fp64 a=2x6x5x20 b=4x3x20x3 c=4x6x5x3:1,4,24,120",
        "tf32 a=1x33 b=3x33x1",
    ],
)
def test_any_layout_and_broadcast(line):
    verify_each_solver(f"matmul forward {line}", torch.device("cpu"))


@pytest.mark.interpreter
def test_each_matrix_of_the_smaller_batch_serves_neighbours():
    a, b = torch.tensor([1.0, 2.0]).view(2, 1, 1), torch.ones(4, 1, 1)
    assert tridnn.plan(tridnn.MatmulProblem.from_tensors(a, b)).run(a, b).flatten().tolist() == [1, 1, 2, 2]


@pytest.mark.interpreter
def test_a_nan_stays_in_its_own_row_or_column():
    planted = {("a", (0, 1, 2)): math.nan, ("b", (1, 0, 2)): math.inf}
    check_non_finite_values_stay_put("matmul forward fp32 a=2x3x5 b=2x5x4", planted, torch.device("cpu"))


@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"batch_invariant": True}])
def test_one_right_matrix_runs_on_hoppers_convolution_kernel(options):
    with tridnn.options(**options):
        shared, batched = (
            tridnn.explain(Problem.parse(f"matmul forward bf16 a=8x512x768 b={b}"), "sm_90")[0]
            for b in ("768x3072:1,768", "8x768x512")
        )
    assert [launch.name for launch in shared.schedule.launches] == ["tma_fprop"] and shared.refusal is None
    assert (batched.solver, batched.refusal) == ("batched_gemm", None)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "line", ["a=70x72 b=72x80 scale=80:0 residual=70x80:0,1", "a=70x72:1,70 b=72x80:1,72 c=70x80:1,70"]
)
def test_matrices_suit_hoppers_index_arithmetic(line, monkeypatch):
    problem, device = Problem.parse(f"matmul forward bf16 {line}"), torch.device("cpu")
    emulate(monkeypatch)
    candidate = tridnn.explain(problem, SMALL_HOPPER)[0]
    assert "tma_fprop" in [launch.name for launch in candidate.schedule.launches]
    Verifier(problem, device, 0).check(Plan(problem, candidate, device))


def test_it_follows_pytorchs_tf32_switch_for_matmul():
    a = torch.empty(4, 4, device="meta")
    assert tridnn.MatmulProblem.from_tensors(a, a).precision == "fp32"
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert tridnn.MatmulProblem.from_tensors(a, a).precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a=4x5 b=4x5", "are not matrices"),
        ("a=2x4x4 b=3x4x4", "do not broadcast"),
        ("a=4x4 b=4x4:fp16", "one dtype"),
        ("a=4x4 b=4x4 bias=5", "bias must have shape"),
        ("a=4x4", "takes a, b"),
    ],
)
def test_invalid_problems_name_the_cause(line, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        Problem.parse(f"matmul forward fp32 {line}")


@pytest.mark.offline
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_compiles_for_every_target_and_uses_the_matrix_units(arch):
    (assembly,) = compile_each_solver("matmul forward bf16 a=1048576x64x64 b=1048576x64x32 bias=32", arch)
    assert uses_matrix_units(assembly)


@pytest.mark.interpreter
def test_offsets_past_32_bits():
    storage = torch.empty(2**31 + 8, dtype=torch.float16)  # never touched, so never backed by memory
    a = storage.as_strided((2, 2, 3), (2, 1, 2**30)).copy_(torch.randint(4, (2, 2, 3)))
    assert torch.equal(tridnn.plan(tridnn.MatmulProblem.from_tensors(a, a.mT)).run(a, a.mT), a @ a.mT)
