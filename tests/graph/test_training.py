"""Batch norm in training, and its fusions with convolutions in both directions."""

import json

import pytest
import torch
from torch.nn import functional

import tridnn
from support.graphs import assert_runs_like_pytorch, buffers, step_names
from tridnn import Graph

CPU = torch.device("cpu")


class Block:
    """conv, norm, skip and relu; and the gradients of those, from that of a second convolution's result."""

    def __init__(self, dtype=torch.float64, channels=4, size=3, between=None, backward=True):
        self.graph = graph = Graph()
        dims, wide = (2, channels, size, size), torch.promote_types(dtype, torch.float32)
        image = torch.empty(dims, dtype=dtype, device="meta", memory_format=torch.channels_last)
        self.x, self.dy = graph.tensor_like(image), graph.tensor_like(image)
        self.w, self.w2 = (graph.tensor((channels, channels, 1, 1), dtype) for _ in range(2))
        self.scale, self.bias, *self.running = (graph.tensor((1, channels, 1, 1), wide) for _ in range(4))
        z = graph.tensor(dims, between or dtype, image.stride(), virtual=True)
        graph.conv_forward(self.x, self.w, name="conv", out=z)
        y, mean, invstd, *updated = graph.batch_norm_training(z, self.scale, self.bias, *self.running, name="norm")
        total = graph.pointwise("add", y, self.x, name="skip")
        self.y = graph.output(graph.pointwise("relu", total, name="relu"), dtype)
        self.updated = [*map(graph.output, updated)]
        if backward:
            grad = graph.conv_backward_data(self.dy, self.w2, dims, name="dgrad")
            grad = graph.pointwise("add", grad, self.dy, name="join")
            self.dskip = graph.output(graph.pointwise("relu_bwd", grad, total, name="drelu"), dtype)
            gradients = graph.batch_norm_backward(self.dskip, z, self.scale, mean, invstd, name="dnorm")
            self.dz, self.dscale, self.dbias = map(graph.output, gradients)


def norm_gradient(activation="relu_bwd", dtype=torch.float32, channels=4, size=3, convolves=False, other_mean=False):
    """hipDNN's own pattern, in which an inference norm gives the activation's input again."""
    graph, dims = Graph(), (2, channels, size, size)
    image = torch.empty(dims, dtype=dtype, device="meta", memory_format=torch.channels_last)
    x, dy = graph.tensor_like(image), graph.tensor_like(image)
    scale, bias, mean, invstd, other = (graph.tensor((1, channels, 1, 1)) for _ in range(5))
    if convolves:
        dy = graph.conv_backward_data(dy, graph.tensor((channels, channels, 1, 1), dtype), dims, name="dgrad")
    z = graph.batch_norm(x, other if other_mean else mean, invstd, scale, bias, None, name="again")
    dz = graph.pointwise(activation, dy, z, name="dact")
    for uid in graph.batch_norm_backward(dz, x, scale, mean, invstd, name="dnorm"):
        graph.output(uid)
    return graph


@pytest.mark.interpreter
def test_a_whole_block_is_two_steps_and_agrees_with_autograd():
    block = Block()
    assert step_names(block.graph) == ["conv norm skip relu", "dgrad join drelu dnorm"]
    given = buffers(block.graph, CPU)
    block.graph.build(CPU).execute(given)
    x, scale, bias = (given[uid].clone().requires_grad_() for uid in (block.x, block.scale, block.bias))
    running = [given[uid].clone() for uid in block.running]
    z = functional.conv2d(given[block.x], given[block.w]).requires_grad_()
    y = (functional.batch_norm(z, *map(torch.flatten, (*running, scale, bias)), training=True) + x).relu()
    gradients = torch.autograd.grad(functional.conv2d(y, given[block.w2]) + y, (z, x, scale, bias), given[block.dy])
    outputs = (block.y, *block.updated, block.dz, block.dskip, block.dscale, block.dbias)
    torch.testing.assert_close([given[uid] for uid in outputs], [y, *running, *gradients], rtol=1e-11, atol=1e-11)


@pytest.mark.interpreter
@pytest.mark.parametrize("convolves", [False, True])
@pytest.mark.parametrize("activation", ["relu_bwd", "gelu_bwd"])
def test_the_activations_gradient_joins_the_norms(activation, convolves, fresh_start):
    graph = norm_gradient(activation, convolves=convolves)
    assert step_names(graph) == ["dgrad " * convolves + "again dact dnorm"]
    assert_runs_like_pytorch(graph, CPU, 1e-5)


def test_another_norms_activation_stays_apart():
    assert step_names(norm_gradient(other_mean=True)) == ["again", "dact", "dnorm"]


@pytest.mark.interpreter
def test_a_step_does_not_wait_for_a_reader_of_its_own_results():
    graph = Graph()
    x, scale, bias = (graph.tensor(dims) for dims in ((2, 4, 3), (1, 4, 1), (1, 4, 1)))
    y, mean, _ = graph.batch_norm_training(x, scale, bias, name="norm")
    graph.output(graph.pointwise("add", y, graph.pointwise("sub", x, mean, name="centre"), name="add"))
    assert step_names(graph) == ["norm", "centre add"]
    assert_runs_like_pytorch(graph, CPU, 1e-6)


@pytest.mark.interpreter
def test_a_data_gradient_may_come_before_a_forward_norm():
    graph = Graph()
    dy, w, scale = (graph.tensor(dims, torch.float64) for dims in ((2, 4, 3), (4, 4, 2), (4,)))
    z = graph.conv_backward_data(dy, w, (2, 4, 7), stride=2, name="dgrad")
    graph.output(graph.batch_norm_training(z, scale, scale, name="norm")[0])
    assert step_names(graph) == ["dgrad norm"]
    assert_runs_like_pytorch(graph, CPU, 1e-12)


def test_hopper_takes_the_sums_in_its_epilogues():
    layer = {"dtype": torch.bfloat16, "channels": 64, "size": 56}
    (forward,) = Block(**layer, backward=False).graph.explain("sm_90")
    (backward,) = norm_gradient(**layer, convolves=True).explain("sm_90")
    assert forward.kernels == ["tma_fprop_moments", "merge_moments", "norm_forward_apply"]
    assert "tma_dgrad_sums" in backward.kernels and "norm_backward_partials" not in backward.kernels
    assert "launches: 3 (tma_fprop_moments, merge_moments, norm_forward_apply)" in str(forward)


@pytest.mark.interpreter
def test_running_statistics_may_be_updated_in_place():
    block = Block(backward=False)
    plan, apart = block.graph.build(CPU), buffers(block.graph, CPU)
    shared = {old: apart[old].clone() for old in block.running}
    plan.execute(apart)
    plan.execute(apart | shared | dict(zip(block.updated, shared.values(), strict=True)))
    assert all(torch.equal(shared[old], apart[new]) for old, new in zip(block.running, block.updated, strict=True))
    block.graph.output(block.graph.pointwise("abs", block.running[0]))
    given = buffers(block.graph, CPU)
    with pytest.raises(tridnn.TridnnError, match="shares memory"):
        block.graph.build(CPU).execute(given | {block.updated[0]: given[block.running[0]]})


@pytest.mark.interpreter
def test_epsilon_and_momentum_may_be_given_at_execution():
    block = Block(backward=False)
    document = json.loads(block.graph.to_json())
    eps, momentum = scalars = [each for each in document["tensors"] if "value" in each]
    eps["value"], momentum["value"] = values = 0.3, 0.7
    constant = Graph.from_json(json.dumps(document))
    for each in scalars:
        each |= {"value": None, "is_runtime_pass_by_value": True}
    assert_runs_like_pytorch(constant, CPU, 1e-12)
    expected = buffers(constant, CPU)
    found = {uid: tensor.clone() for uid, tensor in expected.items()}
    constant.build(CPU).execute(expected)
    Graph.from_json(json.dumps(document)).build(CPU).execute(
        found | {eps["uid"]: values[0], momentum["uid"]: values[1]}
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("between", [torch.bfloat16, torch.float32])
def test_a_fused_block_is_right_and_can_be_captured(between):
    block = Block(torch.bfloat16, 64, 56, between, backward=False)
    assert_runs_like_pytorch(block.graph, torch.device("cuda", 0), 2**-6)
    plan, given, capture = block.graph.build(), buffers(block.graph, "cuda"), torch.cuda.CUDAGraph()
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(capture):
        plan.execute(given, workspace)
    capture.replay()
    replayed = given[block.y].clone()
    plan.execute(given)
    assert torch.equal(replayed, given[block.y]) and replayed.any()
