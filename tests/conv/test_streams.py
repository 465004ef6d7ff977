"""Launches follow PyTorch's current stream, from any thread, and can be captured in a graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tridnn
from support.conv_cases import DIRECTIONS, problem_of
from support.solving import plan_of_each_solver, real_inputs

pytestmark = pytest.mark.gpu

LAYER = "bf16 x=64x64x14x14:last w=64x64x3x3:last padding=1"


def operands():
    return real_inputs(problem_of(LAYER, "forward"), "cuda")


def step(x, w):
    """All three directions, the gradients on autograd's own thread."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    with tridnn.options(deterministic=True):
        y = tridnn.conv2d(x, w, padding=1)
        return y.detach(), *torch.autograd.grad(y, (x, w), y)


def all_equal(found, expected):
    return all(torch.equal(one, other) for one, other in zip(found, expected, strict=True))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_solver_replays_on_new_data(direction):
    problem = problem_of(LAYER, direction)
    inputs = real_inputs(problem, "cuda")
    for plan in plan_of_each_solver(problem, deterministic=True):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = plan.run(*inputs)
        for _ in range(2):
            # This call points the same plan at other addresses, which the graph must not follow.
            expected = plan.run(*[tensor.normal_().clone() for tensor in inputs])
            graph.replay()
            assert torch.equal(captured, expected), plan


def test_a_first_call_can_be_captured():
    x, w = operands()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(x, w)
    x.normal_()
    graph.replay()
    assert all_equal(captured, step(x, w))


def test_a_side_stream_orders_the_launches():
    x, w = operands()
    expected, late, stream = step(x, w), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would read the zeros
        found = step(late.copy_(x), w)
    stream.synchronize()
    assert all_equal(found, expected)


def test_a_thread_that_has_never_used_the_gpu_can_launch():
    x, w = operands()
    plan = tridnn.plan(problem_of(LAYER, "forward"))
    expected = plan.run(x, w)
    out, workspace = torch.zeros_like(expected), torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plan.run, x, w, out=out, workspace=workspace).result()
    assert torch.equal(out, expected)


def test_threads_share_plans_on_their_own_streams():
    x, w = operands()
    batches = [torch.randn_like(x) for _ in range(4)]
    expected = [step(batch, w) for batch in batches]
    torch.cuda.synchronize()

    def repeat(batch, results):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(all_equal(found, results) for found in [step(batch, w) for _ in range(30)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, batches, expected))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_with_an_output_and_a_workspace_nothing_is_allocated(direction):
    problem = problem_of(LAYER, direction)
    plan, inputs = tridnn.plan(problem), real_inputs(problem, "cuda")
    out, workspace = plan.run(*inputs), torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    plan.run(*inputs, out=out, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_its_tensors_device():
    x, w = operands()
    assert all_equal([each.to(x.device) for each in step(x.to("cuda:1"), w.to("cuda:1"))], step(x, w))
    assert torch.cuda.current_device() == 0
