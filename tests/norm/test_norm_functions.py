"""The public functions, against PyTorch's."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import tridnn
from support.parity import assert_matches, channels_last, results_and_gradients
from tridnn.formats.miopen import problems_in

LAYERS = {
    "batch": lambda of, x, w, b, **fused: of.batch_norm(x, None, None, w, b, True, **fused),
    "group": lambda of, x, w, b, **fused: of.group_norm(x, 2, w, b, **fused),
    "instance": lambda of, x, w, b, **fused: of.instance_norm(x, weight=w, bias=b, **fused),
    "inference": lambda of, x, w, b, **fused: of.batch_norm(x, *(torch.arange(1, 9).to(w),) * 2, w, b, **fused),
}


def operands(shape, device, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype), *torch.randn(2, 8, device=device)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("shape", "is_last"), [((3, 8, 16), True), ((3, 8, 4, 4), False), ((3, 8, 2, 2, 4), True)])
def test_16_bit_data_with_fp32_parameters(kind, shape, is_last, device):
    x, w, b = operands(shape, device, torch.bfloat16)
    x, layer = channels_last(x) if is_last else x, LAYERS[kind]
    y = assert_matches(lambda *t: layer(tridnn, *t), lambda *t: layer(functional, *t), x, w, b)
    assert y.dtype == x.dtype


@pytest.mark.parametrize("kind", LAYERS)
def test_a_fused_residual_and_activation(kind, device):
    x, w, b = operands((3, 8, 4, 4), device)
    assert_matches(
        lambda x, w, b, r: LAYERS[kind](tridnn, x, w, b, residual=r, activation="relu"),
        lambda x, w, b, r: (LAYERS[kind](functional, x, w, b) + r).relu(),
        *(x, w, b, torch.randn_like(x)),
    )


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_running_statistics_follow_pytorch(name, way, device):
    x, w, b = operands((3, 8, 4, 4), device)
    ours, theirs = ([torch.zeros(8, device=device), torch.ones(8, device=device)] for _ in range(2))
    function = getattr(tridnn, name)
    if way == "compiled":
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_matches(
        lambda x, w, b: function(x, *ours, w, b, True, 0.3),
        lambda x, w, b: getattr(functional, name)(x, None, None, w, b, True),
        *(x, w, b),
    )
    getattr(functional, name)(x, *theirs, w, b, True, 0.3)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("solver", ["single_pass", "split_reduction"])
def test_a_mean_far_from_zero_and_an_outlier(solver, device):
    x = torch.randn(4, 2, 30, 30, device=device) + 1e5
    x[0, 1, 0, 0] = 0
    mean, variance = torch.zeros(2, device=device), torch.zeros(2, device=device)
    with tridnn.options(solver=solver):
        tridnn.batch_norm(x, mean, variance, training=True, momentum=1.0)
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=1e-5, atol=0)
    torch.testing.assert_close(mean.double(), x.double().mean((0, 2, 3)), rtol=2e-7, atol=0)


def test_a_nan_stays_in_its_set(device):
    x = torch.randn(2, 8, 5, device=device)
    x[1, 2, 3] = torch.nan
    assert torch.equal(tridnn.group_norm(x, 2).isnan(), functional.group_norm(x, 2).isnan())


def test_bits_depend_on_neither_alignment_nor_batch(device):
    x, w, b = operands((3, 8, 40, 40), device)
    shifted = torch.empty(x.numel() + 1, device=device)[1:].view_as(x).copy_(x)
    with tridnn.options(batch_invariant=True):
        for kind in ("batch", "group"):
            first, second = (results_and_gradients(partial(LAYERS[kind], tridnn), (t, w, b)) for t in (x, shifted))
            assert all(map(torch.equal, first, second))
        assert torch.equal(tridnn.group_norm(x[1:2], 2, w, b), first[0][1:2])


@pytest.mark.interpreter
def test_second_derivatives_are_left_to_pytorch_and_counted():
    x = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    tridnn.report(reset=True)
    assert torch.autograd.gradgradcheck(lambda x: tridnn.group_norm(x, 2, residual=x), [x], fast_mode=True)
    assert {row.reason for row in tridnn.report().fallbacks} == {"a gradient is to be differentiated in turn"}


@pytest.mark.parametrize("kind", LAYERS)
def test_the_cpu_falls_back(kind):
    x, w, b = operands((3, 8, 5), "cpu")
    tridnn.report(reset=True)
    torch.testing.assert_close(
        LAYERS[kind](tridnn, x, w, b, activation="relu"), LAYERS[kind](functional, x, w, b).relu()
    )
    assert [row.calls for row in tridnn.report().fallbacks] == [1]
    with tridnn.options(strict=True), pytest.raises(tridnn.TridnnError, match="strict"):
        LAYERS[kind](tridnn, x, w, b)


def test_an_empty_batch(device):
    x, w, b = operands((0, 8, 5), device)
    with tridnn.options(strict=True):
        y, _, dw, _ = results_and_gradients(lambda *t: LAYERS["batch"](tridnn, *t), (x, w, b))
    assert y.shape == x.shape
    assert not dw.any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: tridnn.group_norm(x, 3), "3 groups do not divide 8"),
        (lambda x: tridnn.group_norm(x, 0), "0 groups"),
        (lambda x: tridnn.group_norm(x, 2.0), "num_groups must be an integer"),
        (lambda x: tridnn.batch_norm(x, None, None, training=True, eps=-1), "eps must be finite, and .* at least 0"),
        (lambda x: tridnn.instance_norm(x, momentum=None), "momentum must be a number"),
        (lambda x: tridnn.instance_norm(x, momentum=torch.nan), "momentum must be finite"),
        (lambda x: tridnn.group_norm(x, 2, torch.ones(7)), "weight must have shape"),
        (lambda x: tridnn.group_norm(x.int(), 2), "dtype"),
        (lambda x: tridnn.group_norm(x, 2, residual=x[:1]), "residual must have shape"),
        (lambda x: tridnn.group_norm(x, 2, activation="step"), "no activation"),
        (lambda x: tridnn.batch_norm(x, None, None), "inference needs them"),
        (lambda x: tridnn.batch_norm(x[:1, :, :1], None, None, training=True), "more than one value"),
        (lambda x: tridnn.batch_norm(x, *torch.ones(2, 8, requires_grad=True)), "no gradients"),
        (lambda x: tridnn.instance_norm(x[0]), "at least 3 dimensions"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        call(torch.randn(2, 8, 5))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bnormfp16 -n 8 -c 4 -H 7 -W 7 -m 1 --forw 1 -b 0 -s 1 -r 1", "forward fp16 batch x=8x4x7x7 weight=4:fp32"),
        ("bnorm -n 8 -c 4 -H 7 -W 7 -m 1 --forw 2 -L NHWC", "forward fp32 running x=8x4x7x7:last"),
        ("bnorm -n 8 -c 4 -D 2 -H 3 -W 3 -m 0 --forw 0 -b 1", "backward fp32 batch x=8x72 weight=72"),
    ],
)
def test_driver_lines(line, expected):
    (problem,) = problems_in(f"MIOpenDriver {line}")
    assert str(problem).startswith(f"norm {expected}")


@pytest.mark.interpreter
def test_find_verifies_both_solvers():
    found = tridnn.find(tridnn.NormProblem.from_tensors(torch.empty(2, 8, 5, device="meta"), "group", groups=2))
    assert {each.solver for each in found if each.refusal is None} == {"single_pass", "split_reduction"}


def test_a_mask_lets_the_residual_go(device):
    x, residual = torch.randn(2, 2, 3, 5, 16, device=device, dtype=torch.float64).movedim(-1, 2).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = tridnn.group_norm(x, 4, residual=residual, activation="relu6")
    expected = torch.nn.functional.relu6(torch.nn.functional.group_norm(x, 4) + residual)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), [x, residual]) for each in (y, expected)))
    assert sorted(each.nbytes for each in saved)[-2:] == [64, x.nbytes] and saved[-1].nbytes == x.numel() // 8
