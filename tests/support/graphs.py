"""Graphs for tests, and a check of one against the plain evaluation of its JSON."""

import json

import torch

from support.hipdnn_reference import evaluate, outputs_of
from tridnn import Graph
from tridnn.tuning.redzones import RedzoneAllocator


def conv_bias_relu(dtype=torch.float16):
    """Its uids are x 0, w 1, bias 2, the virtual 3 and 4, and y 5."""
    graph = Graph("layer")
    x = graph.tensor((2, 8, 5, 5), dtype, (200, 1, 40, 8), name="x")
    w = graph.tensor((16, 8, 3, 3), dtype, (72, 1, 24, 8), name="w")
    bias = graph.tensor((1, 16, 1, 1), dtype, name="bias")
    convolved = graph.conv_forward(x, w, padding=1, name="conv")
    graph.output(graph.pointwise("relu", graph.pointwise("add", convolved, bias, name="add_bias"), name="relu"))
    return graph


def step_names(graph):
    return [" ".join(step.nodes) for step in graph.explain("sm_90")]


def written_uids(graph):
    return [uid for node in json.loads(graph.to_json())["nodes"] for uid in outputs_of(node).values()]


def buffers(graph, device):
    """Random inputs and poisoned outputs, by uid."""
    written, found = written_uids(graph), {}
    for uid, each in graph.tensors.items():
        if not each.virtual and each.value is None:
            values = torch.full(each.dims, torch.nan) if uid in written else torch.randn(each.dims) / 2
            if not each.dtype.is_floating_point:
                values = torch.full(each.dims, -7) if uid in written else torch.randint(2, each.dims)
            found[uid] = each.empty(device).copy_(values)
    return found


def assert_runs_like_pytorch(graph, device, tolerance):
    """Runs it in a poisoned workspace of exactly the size that it asked for, between redzones."""
    tensors, allocator = buffers(graph, device), RedzoneAllocator(device, 4096)
    expected = evaluate(graph.to_json(), tensors)
    graph.build(device).execute(tensors, allocator.allocate(graph.workspace_bytes(device)).fill_(0xFF))
    assert not allocator.check()
    outputs = expected.keys() & tensors.keys()
    assert outputs
    for uid in outputs:
        size = expected[uid].abs().max().item()
        torch.testing.assert_close(tensors[uid].double().cpu(), expected[uid], rtol=0, atol=tolerance * (1 + size))
