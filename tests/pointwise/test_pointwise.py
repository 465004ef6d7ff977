import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tridnn
from support.compiling import ARCHITECTURES, compile_schedule
from support.definitions import ACTIVATIONS
from tridnn.core.epilogue import Activation
from tridnn.core.problem import Problem
from tridnn.core.tensors import DTYPES, TensorSpec
from tridnn.ops.pointwise.expression import ARITY
from tridnn.ops.pointwise.problem import PointwiseProblem
from tridnn.ops.pointwise.testing import ARITHMETIC
from tridnn.tuning.verification import verify

LAYOUTS = [
    "forward fp16 add a=2x24x5x7:last b=24x1x1",
    "forward bf16 mul a=2x24x7x7 b=1x24x1x1:fp32",
    "forward fp32 sub a=3x1x5 b=4x1 result=3x4x5:1,3,12:bf16",
    "forward fp16 div a=2x70x9x9 b=2x70x9x9:last",
    "forward fp32 min a=5000:misaligned b=1",
    "forward fp64 max a=3x4:9,2 b=3x4:0,1:fp16 result=3x4:16,3:misaligned",
    "forward fp16 identity x=2x3x2x3x2x3:1,2,6,12,36,72 result=2x3x2x3x2x3:fp64",
    "forward fp64 exp x=1x1 result=1x1:bf16",
    "forward fp32 neg x=0x3",
    "backward bf16 gelu dy=2x8x3x3:0,0,0,0 x=2x8x3x3:last",
    "forward fp16 mul(x0,x1);relu,upper:6.0(t0);silu(x1,t0);sub(t1,t2) x0=2x24x5x7:last x1=24x1x1:fp32",
    "forward fp32 index:-1(x0);index:-2(x0);cmp_ge(t0,t1);logical_and(t2,x1) x0=9x9 x1=3x1x9:bool result=3x9x9:bool",
    "forward fp32 index:-1(x0);binary_select(t0,x1,x0) x0=3x1:bool x1=3x4:int64 result=3x4:int32",
    "forward fp32 tanh x=9 result=9:fp64 precision=fp64",
]
EVERY_FUNCTION = ";".join(
    f"{name}({','.join([f't{place - 1}' if place else 'x0', 'x1', 'x0'][:count])})"
    for place, (name, count) in enumerate(ARITY.items())
)


def run(function, *operands, direction="forward"):
    problem = PointwiseProblem.from_tensors(function, *operands, direction=direction)
    return tridnn.plan(problem, operands[0].device).run(*operands)


def sweep(dtype, device):
    """From tiny to far past saturation, with the clips themselves."""
    sizes = torch.cat([torch.logspace(-12, 1.9, 400, dtype=torch.float64), torch.tensor([0, 0.1, 0.25, 0.5, 6, 1e3])])
    return torch.cat([sizes, -sizes]).to(device, dtype)


@pytest.mark.parametrize("line", LAYOUTS)
def test_every_layout_is_right_inside_redzones(line, device):
    problem = Problem.parse(f"pointwise {line}")
    assert str(problem) == f"pointwise {line}"
    verify(problem, tridnn.explain(problem, "interpreter" if device.type == "cpu" else None)[0], device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_and_gradients_match_pytorch(activation, dtype, tolerance, device):
    x = sweep(dtype, device)
    dy, wide = torch.rand_like(x) + 1, x.double().requires_grad_()
    expected = ACTIVATIONS[activation](wide.cpu()).to(device)  # PyTorch's GPU hardswish has an fp32 sixth
    # Only where a formula subtracts near-equal numbers, as PyTorch's also does, may a small result be inexact.
    floor = tolerance if activation.startswith("gelu") else tolerance**2
    torch.testing.assert_close(run(activation, x).double(), expected, rtol=tolerance, atol=floor)
    (slope,) = torch.autograd.grad(expected, wide, dy.double())
    found = run(activation, dy, x, direction="backward")
    torch.testing.assert_close(found.double(), slope, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_keep_nan_and_reach_their_limits(activation, device):
    x = sweep(torch.float32, device)
    x[:5] = torch.tensor([math.nan, 3e38, -3e38, 1e20, -1e20])
    expected = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(run(activation, x), expected, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_second_derivatives_match_pytorch(activation):
    x = sweep(torch.float64, "cpu")
    x = x[x != 0]
    slope = torch.func.grad(lambda x: ACTIVATIONS[activation](x).sum())
    expected = torch.func.grad(lambda x: slope(x).sum())(x)
    torch.testing.assert_close(Activation.parse(activation).second_derivative(x), expected, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_follows_ieee_on_special_values(name, device):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -3.0], device=device)
    operands = (values, values[:, None], values[:, None, None])[: ARITY[name]]
    torch.testing.assert_close(run(name, *operands), ARITHMETIC[name](*operands).float(), equal_nan=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("name", ["log", "erf", "sin", "tan"])
def test_transcendental_functions_keep_their_digits(name, dtype, tolerance, device):
    x = sweep(dtype, device)
    expected = ARITHMETIC[name](x.double())
    torch.testing.assert_close(run(name, x).double(), expected, rtol=tolerance, atol=0, equal_nan=True)


def test_integers_are_exact_past_the_digits_of_fp32(device):
    a = torch.tensor([2**30 + 1, -7], dtype=torch.int32, device=device)
    assert run("add(x0,x1);div(t0,x1)", a, a.new_tensor([1, 2])).tolist() == [2**30 + 2, -2]
    assert Problem.parse(f"pointwise forward fp16 index:-1(x0) x0={2**24 + 1}").precision == "fp64"


def test_a_clipped_gradient_is_zero_even_where_dy_is_not_finite(device):
    dy, x = torch.tensor([[math.inf, math.nan, 2.0], [-1.0, 7.0, 1.0]], device=device)
    assert run("relu,upper:6", dy, x, direction="backward").tolist() == [0, 0, 2]


@st.composite
def specs(draw, shape):
    order, step, strides = draw(st.permutations(range(len(shape)))), 1, [0] * len(shape)
    for dim in order:
        strides[dim] = step * draw(st.sampled_from([1, 1, 1, 2]))
        step = strides[dim] * shape[dim]
    return TensorSpec(tuple(shape), tuple(strides), draw(st.sampled_from(list(DTYPES.values()))), draw(st.booleans()))


@pytest.mark.interpreter
@settings(max_examples=60)
@given(data=st.data(), shape=st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_random_strides_and_broadcasts(data, shape):
    repeating = [data.draw(st.sampled_from([size, 1])) for size in shape][data.draw(st.integers(0, len(shape) - 1)) :]
    operands = data.draw(st.permutations([data.draw(specs(shape)), data.draw(specs(repeating))]))
    problem = PointwiseProblem("forward", "sub", tuple(operands), data.draw(specs(shape)))
    assert Problem.parse(str(problem)) == problem
    verify(problem, tridnn.explain(problem, "interpreter")[0], "cpu")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("forward fp32 add a=2x3 b=4", "do not broadcast"),
        ("forward fp32 add a=2x3", "takes a, b"),
        ("forward fp32 relu x=2x3 result=3x2", "must have dims"),
        ("forward fp32 relu x=2x3 result=2x3:0,1", "overlap"),
        ("backward fp32 add dy=2 x=2", "no backward pointwise function"),
        ("sideways fp32 relu x=2", "direction"),
        ("forward fp32 cube x=2", "no activation"),
        ("forward fp32 add(x0) x0=2", "no function add of 1"),
        ("forward fp32 neg(t0) x0=2", "does not precede"),
        ("forward fp32 neg(x1) x0=2 x1=2", "must read every operand"),
        ("forward fp32 neg(neg(x0)) x0=2", "is no term"),
        ("forward fp32 index:-2(x0) x0=2", "no axis -2"),
        ("forward int8 relu x=2", "one of fp16"),
    ],
)
def test_invalid_problems_name_the_cause(line, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        Problem.parse(f"pointwise {line}")


@pytest.mark.offline
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_compiles_for_every_target(arch):
    for line in (LAYOUTS[3], LAYOUTS[7], "backward fp64 gelu dy=64 x=64", "forward bf16 relu,upper:6 x=4294967296"):
        assert compile_schedule(tridnn.explain(Problem.parse(f"pointwise {line}"), arch)[0].schedule, arch)


@pytest.mark.offline
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_every_function_compiles_for_both_vendors(arch):
    last = len(ARITY) - 1
    expression = f"{EVERY_FUNCTION};index:-1(x1);add(t{last},t{last + 1})"
    problem = Problem.parse(f"pointwise forward fp32 {expression} x0=2048 x1=2048:bool result=2048:bool")
    assert compile_schedule(tridnn.explain(problem, arch)[0].schedule, arch)


@pytest.mark.offline
@pytest.mark.smoke
def test_dense_operands_move_in_whole_vectors():
    problem = Problem.parse("pointwise forward bf16 add a=8x64x14x14:last b=64x1x1")
    (assembly,) = compile_schedule(tridnn.explain(problem, "sm_90")[0].schedule, "sm_90")
    moves = [line for line in assembly.splitlines() if "ld.global" in line or "st.global" in line]
    assert moves and all(".v4." in line for line in moves)


@pytest.mark.interpreter
def test_offsets_past_32_bits():
    storage = torch.empty(2**31 + 8, dtype=torch.float16)  # never touched, so never backed by memory
    x = storage.as_strided((3, 4), (2**30, 1)).copy_(torch.randn(3, 4))
    assert torch.equal(run("abs", x), x.abs())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**31 + 5,), (2**25 + 3, 64)])
def test_more_than_two_billion_elements(shape):
    a = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
    b = torch.randn(shape[1:] or 1, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(run("add", a, b), a.add_(b))
