"""Layer norm and RMS norm: the solver against float64, and the functions and overrides against PyTorch's."""

from math import inf, nan
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import tridnn
from support.conformance import check_non_finite_values_stay_put, compile_each_solver, verify_each_solver
from support.parity import assert_matches, results_and_gradients
from tridnn.core.problem import Problem
from tridnn.formats.miopen import problems_in
from tridnn.ops.layer_norm.functional import _aten_rms_norm, _aten_rms_norm_backward

pytestmark = pytest.mark.usefixtures("fresh_start")

PROBLEMS = [
    "forward bf16 plain x=37x100 weight=100:fp32 bias=100:fp32 y=37x100:fp32",
    "backward bf16 plain x=37x100 weight=100:fp32 dy=37x100:fp32 dweight=100:fp32 dbias=100:fp32",
    "forward fp32 plain x=2x9001:misaligned bias=9001",
    "backward fp32 plain x=1x9001:misaligned dbias=9001",
    "forward fp64 rms x=1x4100 weight=4100",
    "backward fp64 rms x=5x7:9,1 weight=7 dweight=7",
]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_solver(problem, device):
    verify_each_solver(f"layer_norm {problem}", device)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["bf16 plain x=5000x768", "fp32 rms x=700x8192", "fp16 plain x=300x20000"])
def test_programs_that_loop_over_rows(layer):
    length = layer.rpartition("x")[2]
    verify_each_solver(f"layer_norm forward {layer} weight={length}", torch.device("cuda", 0))
    verify_each_solver(
        f"layer_norm backward {layer} weight={length} dweight={length} dbias={length}", torch.device("cuda", 0)
    )


@pytest.mark.interpreter
def test_few_splits_of_many_tiles(monkeypatch):
    monkeypatch.setattr("tridnn.ops.layer_norm.solvers._MAX_SPLITS", 2)
    verify_each_solver("layer_norm backward fp32 plain x=300x20 weight=20 dweight=20 dbias=20", torch.device("cpu"))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_non_finite_value_stays_in_its_row(direction, device):
    name = "x" if direction == "forward" else "dy"
    check_non_finite_values_stay_put(
        f"layer_norm {direction} fp32 rms x=4x20", {(name, (0, 0)): inf, (name, (2, 19)): nan}, device
    )


@pytest.mark.offline
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_solver_compiles(arch):
    assert all(compile_each_solver(f"layer_norm {problem}", arch) for problem in PROBLEMS[:2])


def test_the_benchmark_plans():
    lines = Path(__file__).parents[2].joinpath("benchmarks/layer_norm.txt").read_text().splitlines()[2:]
    assert all(tridnn.explain(Problem.parse(line.partition("#")[0]), "sm_90")[0].deterministic for line in lines)


@pytest.mark.parametrize(("name", "parameters"), [("layer_norm", 2), ("layer_norm", 0), ("rms_norm", 1)])
def test_the_functions(name, parameters, device):
    def call(library):
        return lambda x, *others: getattr(library, name)(x, (3, 5), *others, eps=0.1)

    x, others = torch.randn(5, 2, 3, device=device).permute(1, 2, 0), torch.randn(parameters, 3, 5, device=device)
    assert assert_matches(call(tridnn), call(functional), x, *others).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_enable_takes_them(name, dtype, device):
    layer, x = (
        getattr(torch.nn, name)(24, device=device, dtype=dtype),
        torch.randn(2, 3, 24, device=device, dtype=dtype),
    )

    def step():
        return results_and_gradients(
            lambda x, weight: torch.func.functional_call(layer, {"weight": weight}, x), [x, layer.weight]
        )

    expected = step()
    with tridnn.enable(strict=True):
        for _ in range(3):  # the later ones may be native replays
            torch.testing.assert_close(step(), expected, **{"rtol": 0.02, "atol": 0.05} if dtype.itemsize == 2 else {})
    assert [row.calls for row in tridnn.report().served] == [3, 3] * (x.is_cuda or name == "LayerNorm")


@pytest.mark.interpreter
def test_the_overrides_that_only_a_gpu_reaches():
    x, weight = torch.randn(2, 3, 8) * 1e-3, torch.randn(8)
    expected = results_and_gradients(lambda x, weight: functional.rms_norm(x, (8,), weight), [x, weight])
    dy = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    with tridnn.options(deterministic=True):
        y, rstd = _aten_rms_norm(x, [8], weight, None)
        gradients = _aten_rms_norm_backward(dy, x, [8], rstd, weight, [True, True])
    assert rstd.shape == (2, 3, 1)
    torch.testing.assert_close([y, *gradients], expected, rtol=1e-4, atol=1e-4)


def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(device):
    x = torch.randn(40 * 72 + 1, device=device)[1:].view(40, 72)

    def step(x):
        y = tridnn.layer_norm(x := x.detach().requires_grad_(), 72)
        return torch.stack([y, *torch.autograd.grad(y, x, x.detach().sin())])

    assert torch.equal(step(x)[:, 33:34], step(x[33:34].clone()))


@pytest.mark.interpreter
def test_second_derivatives_and_transforms():
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), 3))
    assert torch.autograd.gradgradcheck(lambda x, w: tridnn.layer_norm(x, (3,), w, w), [x, weight], fast_mode=True)
    torch.testing.assert_close(*(torch.vmap(lambda x, of=of: of.rms_norm(x, (3,)))(x) for of in (tridnn, functional)))


@pytest.mark.gpu
def test_torch_compile():
    x = torch.randn(2, 3, device="cuda")
    compiled = torch.compile(
        lambda x: tridnn.layer_norm(x, x.shape[1:]), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_matches(compiled, lambda x: functional.layer_norm(x, (3,)), x)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_autocast(name):
    x, weight = torch.randn(5, 64, device="cuda", dtype=torch.bfloat16), torch.randn(64, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(*(getattr(of, name)(x, (64,), weight) for of in (tridnn, functional)))


@pytest.mark.gpu
def test_past_2_31_elements():
    x = torch.zeros(2**21 + 8, 1024, device="cuda", dtype=torch.float16)
    x[-8:].normal_()
    weight = torch.randn(1024, device="cuda", dtype=torch.float16)

    def step(x):
        leaves = [each.detach().requires_grad_() for each in (x, weight)]
        y = tridnn.layer_norm(leaves[0], 1024, leaves[1])
        dx, dweight = torch.autograd.grad(y, leaves, x)
        return y[-8:].clone(), dx[-8:].clone(), dweight

    torch.testing.assert_close(step(x), step(x[-8:]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: tridnn.layer_norm(x, (2,)), r"must end in normalized_shape, \(2,\)"),
        (lambda x: tridnn.layer_norm(x, ()), "must end in normalized_shape"),
        (lambda x: tridnn.rms_norm(x, (3,), x), r"weight must have shape \(3,\)"),
        (lambda x: tridnn.layer_norm(x, (3,), eps=nan), "eps must be finite"),
        (lambda x: Problem.parse("layer_norm forward fp32 rms x=2x3 dbias=3"), "forward direction has no dbias"),
        (lambda x: problems_in("MIOpenDriver layernorm -X 2x3"), "--normalized_dim must be from 0 to 1"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        call(torch.ones(2, 3))


def test_an_epsilon_below_the_range_of_fp32_is_not_lost(device):
    x = torch.zeros(1, 3, dtype=torch.float64, device=device)
    assert torch.equal(tridnn.rms_norm(x, (3,), eps=1e-60), x)
    with tridnn.enable():
        assert torch.equal(functional.layer_norm(x, (3,), eps=1e-60), x)


def test_an_empty_batch(device):
    assert tridnn.layer_norm(torch.ones(0, 3, device=device), 3).shape == (0, 3)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MIOpenDriver layernorm -F 1 -X 2x3x4x5 -o 2 -m 1", "forward fp32 plain x=6x20 weight=20 bias=20"),
        ("t5layernormbfp16 -F 2 --input 2x3x8 -m 6 -e 1e-6", "backward bf16 rms x=6x8 weight=8 dweight=8"),
    ],
)
def test_driver_lines(line, expected):
    assert [*map(str, problems_in(line))] == [f"layer_norm {expected}"]


def test_a_problem_from_tensors():
    x, weight = torch.empty(4, 8, device="meta"), torch.empty(8, device="meta")
    problem = tridnn.LayerNormProblem.from_tensors(x, weight, direction="backward", rms=True)
    assert str(problem) == "layer_norm backward fp32 rms x=4x8 weight=8 dweight=8"
