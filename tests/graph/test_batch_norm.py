import json

import pytest
import torch
from torch.nn import functional

import tridnn
from support.graphs import buffers
from tridnn.fusion.batch_norm import BatchNorm, fold, inverse_std

IMAGE, CHANNEL = (2, 8, 4, 4), (1, 8, 1, 1)


def block(convolves, dtype=torch.float32):
    """Its uids are x 0, w 1, the convolution's bias 2, and the norm's operands 3 to 6."""
    graph = tridnn.Graph()
    x, w, bias = graph.tensor(IMAGE, dtype), graph.tensor((8, 8, 1, 1), dtype), graph.tensor(CHANNEL)
    operands = [graph.tensor(dims) for dims in (CHANNEL, CHANNEL, (8,), (8,))]
    z = graph.pointwise("add", graph.conv_forward(x, w, name="conv"), bias, name="bias") if convolves else x
    z = graph.pointwise("add", graph.batch_norm(z, *operands, 0.01, name="norm"), x, name="skip")
    return graph, graph.output(graph.pointwise("relu", z, name="relu"))


def with_inverse_deviation(graph):
    document = json.loads(graph.to_json())
    (node,) = (node for node in document["nodes"] if node["name"] == "norm")
    node["type"], inputs = "BatchnormInferenceAttributes", node["inputs"]
    inputs["inv_variance_tensor_uid"] = inputs.pop("variance_tensor_uid")
    del inputs["epsilon_tensor_uid"]
    return tridnn.Graph.from_json(json.dumps(document))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("convolves", [False, True])
def test_it_fuses_and_runs_like_pytorch(convolves, inverse, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    graph, y = block(convolves)
    graph = with_inverse_deviation(graph) if inverse else graph
    assert tridnn.Graph.from_json(graph.to_json()).problems() == graph.problems()
    *small, last = graph.explain(device)
    assert last.nodes == ("conv", "bias", "norm", "skip", "relu")[0 if convolves else 2 :]
    assert all(step.problem.result.shape == (8,) for step in small)

    given = buffers(graph, device)
    x, w, bias, mean, variance, scale, shift = (given[uid].double() for uid in range(7))
    variance = variance.abs()
    given[4].copy_((variance + 0.01).rsqrt() if inverse else variance)
    graph.build(device).execute(given)
    z = functional.conv2d(x, w) + bias if convolves else x
    expected = (functional.batch_norm(z, mean.flatten(), variance.flatten(), scale, shift, eps=0.01) + x).relu()
    torch.testing.assert_close(given[y], expected.float(), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("before", [(), ("bias",), ("scale", "bias")])
def test_folding_by_pytorchs_operators(affine, before):
    def apply(operation, *operands):
        return getattr(torch, operation)(*operands)

    z, (mean, variance, weight, bias) = torch.randn(2, 8, dtype=torch.float64), torch.rand(4, 8, dtype=torch.float64)
    weight, bias = (weight, bias) if affine else (None, None)
    epilogue = {name: torch.randn(8, dtype=torch.float64) for name in before}
    scale, shift = fold(apply, BatchNorm(mean, inverse_std(apply, variance, 0.01), weight, bias), **epilogue)
    x = z * epilogue.get("scale", 1) + epilogue.get("bias", 0)
    torch.testing.assert_close(z * scale + shift, functional.batch_norm(x, mean, variance, weight, bias, eps=0.01))


def test_it_does_not_fold_through_an_activation():
    graph = tridnn.Graph()
    z = graph.conv_forward(graph.tensor(IMAGE, torch.float16), graph.tensor((8, 8, 1, 1), torch.float16), name="conv")
    y = graph.output(graph.batch_norm(graph.pointwise("relu", z, name="relu"), *[graph.tensor((8,))] * 4, name="norm"))
    assert [step.nodes for step in graph.explain("sm_90")] == [("conv", "relu"), ("norm",)]
    assert graph.tensors[y].dtype == torch.float16


@pytest.mark.parametrize(("dims", "cause"), [((7,), "must have shape"), (IMAGE, "one value per channel")])
def test_a_bad_operand_is_named_and_leaves_the_graph_alone(dims, cause):
    graph = tridnn.Graph()
    x, vector = graph.tensor(IMAGE), graph.tensor(dims)
    with pytest.raises(tridnn.TridnnError, match=f"node 'norm'.*{cause}"):
        graph.batch_norm(x, *[vector] * 4, name="norm")
    assert len(graph.tensors) == 2
