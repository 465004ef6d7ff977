"""The CTC loss: its solver against float64, and its function against PyTorch's."""

from math import inf, nan

import pytest
import torch
from torch.nn import functional

import tridnn
from support.conformance import compile_each_solver, verify_each_solver
from support.parity import assert_matches, results_and_gradients
from tridnn.formats.miopen import problems_in

# A repeated label, an empty target, an impossible one, and an empty input.
TARGETS = torch.tensor([[1, 1, 3], [0, 0, 0], [3, 3, 3], [1, 3, 1]])
STEPS, LABELS = [7, 5, 4, 0], [3, 0, 3, 0]


def log_probs(device, *shape):
    return torch.randn(shape or (7, 4, 5)).log_softmax(-1).to(device)


def assert_matches_pytorch(x, *arguments, **settings):
    on_host = [each.cpu() if isinstance(each, torch.Tensor) else each for each in arguments]
    return assert_matches(
        lambda x: tridnn.ctc_loss(x, *arguments, **settings), lambda x: functional.ctc_loss(x, *on_host, **settings), x
    )


@pytest.mark.parametrize(
    "text",
    [
        "training fp64 plain x=10x2x4:4,40,1 labels=5 blank=3",
        "training bf16 zero_infinity x=7x2x300:misaligned labels=4 blank=7",
        "inference fp16 plain x=8x2x3 labels=2",
    ],
)
def test_the_solver(text, device):
    verify_each_solver(f"ctc {text}", device)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["x=1500x5x29 labels=600", "x=200x70x1024 labels=63"])
def test_the_solver_on_long_targets_and_many_classes(layer):
    verify_each_solver(f"ctc training fp32 plain {layer}", torch.device("cuda", 0))


def test_padded_targets_with_lengths_on_the_device(device):
    lengths = [torch.tensor(each, device=device) for each in (STEPS, LABELS)]
    loss = assert_matches_pytorch(log_probs(device), TARGETS.to(device), *lengths, blank=2, reduction="none")
    assert loss[2:].tolist() == [inf, 0]


def test_concatenated_targets_on_the_host_and_zero_infinity(device):
    targets = torch.tensor([1, 1, 3, 3, 3, 3], dtype=torch.int32)
    assert assert_matches_pytorch(log_probs(device), targets, STEPS, LABELS, zero_infinity=True).isfinite()


def test_labels_in_a_tensor_of_floats(device):
    assert_matches_pytorch(log_probs(device, 3, 1, 3), torch.tensor([[2.0, 1.0]]), [3], [2])


def test_a_target_of_more_labels_than_a_warp_has_threads(device):
    targets = torch.arange(34) % 3 + 1
    assert assert_matches_pytorch(log_probs(device, 38, 4), targets, [38], [34], reduction="none").shape == ()


def test_a_nan_or_a_label_that_is_no_class_stays_in_its_sample(device):
    x, targets = log_probs(device), torch.tensor([[1, 2], [1, 2**40], [-1, 2], [1, 2]])
    x[3, 0, 1], x[2, 3, 1] = nan, -inf
    loss, dx = results_and_gradients(lambda x: tridnn.ctc_loss(x, targets, [7] * 4, [2] * 4, 0, "none", True), [x])
    assert loss[:3].isnan().all() and dx[:, :3].isnan().all()
    torch.testing.assert_close(loss[3].cpu(), functional.ctc_loss(x[:, 3].cpu(), targets[3], [7], [2], reduction="sum"))
    assert dx[:, 3].isfinite().all() and dx[2, 3, 1] == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_lengths": [8, 1, 1, 1]}, "input_lengths must be from 0 to 7"),
        ({"target_lengths": [1, 1, -1, 1]}, "target_lengths must be from 0 to 3"),
        ({"target_lengths": [1]}, "each of 4 samples"),
        ({"targets": TARGETS.flatten()}, "add up to 6"),
        ({"target_lengths": torch.ones(4)}, "must hold integers"),
        ({"blank": 5}, "one of the 5 classes"),
        ({"reduction": "max"}, "reduction must be"),
    ],
)
def test_bad_input(changes, cause):
    arguments = {"targets": TARGETS, "input_lengths": STEPS, "target_lengths": LABELS} | changes
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.ctc_loss(log_probs("cpu"), **arguments)


def test_without_kernels_it_is_a_counted_fallback(fresh_start):
    arguments = (log_probs("cpu"), torch.tensor([1, 2, 3, 4, 1]), STEPS, [2, 1, 2, 0])
    assert torch.equal(tridnn.ctc_loss(*arguments), functional.ctc_loss(*arguments))
    assert tridnn.report().fallbacks


@pytest.mark.parametrize("as_lengths", [list, torch.tensor])
def test_enable_routes_it_in_deterministic_mode(as_lengths, device, fresh_start):
    def loss(x):
        return torch.nn.CTCLoss()(x, TARGETS[:1].to(device), as_lengths([6]), as_lengths([3]))

    x = log_probs(device, 6, 1, 5)
    expected = results_and_gradients(loss, [x])
    with tridnn.enable(deterministic=True, strict=True):
        torch.testing.assert_close(results_and_gradients(loss, [x]), expected)
    assert "ctc training" in str(tridnn.report())


@pytest.mark.interpreter
def test_vmap_cannot_read_lengths_and_a_wrong_one_gives_a_nan():
    def loss(x, steps):
        return tridnn.ctc_loss(x, torch.tensor([1, 2]), steps, torch.tensor([2]))

    x = log_probs("cpu", 2, 4, 1, 3)
    found, dx = results_and_gradients(lambda x: torch.vmap(loss)(x, torch.tensor([[4], [5]])), [x])
    torch.testing.assert_close(found[0], functional.ctc_loss(x[0], torch.tensor([1, 2]), [4], [2]))
    assert found[1].isnan() and dx[1].isnan().all() and dx[0].isfinite().all()


@pytest.mark.interpreter
def test_a_second_derivative_is_refused():
    x = log_probs("cpu", 3, 1, 3).requires_grad_()
    (dx,) = torch.autograd.grad(tridnn.ctc_loss(x, torch.tensor([1]), [3], [1]), x, create_graph=True)
    with pytest.raises(tridnn.TridnnError, match="no second derivative"):
        dx.sum().backward()


def test_a_driver_line():
    assert [*map(str, problems_in("MIOpenDriver ctc -n 2 -c 28 -k 50,70,90 -l 9,3 -b 99"))] == [
        "softmax forward fp32 log x=70x2x29 dim=2",
        "ctc training fp32 plain x=70x2x29 labels=9 blank=28",
    ]


@pytest.mark.offline
@pytest.mark.parametrize(("direction", "arch"), [("training", "sm_90"), ("inference", "gfx942")])
def test_the_solver_compiles(direction, arch):
    assert compile_each_solver(f"ctc {direction} bf16 plain x=500x32x29 labels=31", arch)


@pytest.mark.gpu
def test_a_samples_bits_do_not_follow_its_batch_or_a_cuda_graph():
    x, targets = log_probs("cuda", 300, 3, 29), torch.randint(1, 29, (3, 120), device="cuda")
    steps, labels = torch.tensor([[280, 300, 290], [20, 120, 70]], device="cuda")

    def run(count):
        leaf = x[:, :count].detach().requires_grad_()
        loss = tridnn.ctc_loss(leaf, targets[:count], steps[:count], labels[:count], reduction="none")
        return loss[0].detach(), torch.autograd.grad(loss.sum(), leaf)[0][:, 0]

    alone, together, graph = run(1), run(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(3)
    graph.replay()
    assert all(map(torch.equal, alone, together)) and all(map(torch.equal, alone, captured))


@pytest.mark.gpu
def test_past_2_31_elements():
    x = torch.empty(40, 1100, 50_000, dtype=torch.bfloat16, device="cuda").uniform_(-9, -1)
    targets = torch.randint(1, 50_000, (1100, 9), device="cuda")

    def run(x):
        count = x.shape[1]
        loss = tridnn.ctc_loss(x.requires_grad_(), targets[-count:], [40] * count, [9] * count, reduction="none")
        return loss[-1].detach(), torch.autograd.grad(loss.sum(), x)[0][:, -1]

    torch.testing.assert_close(run(x[:, -1:].clone()), run(x), rtol=0, atol=0)
