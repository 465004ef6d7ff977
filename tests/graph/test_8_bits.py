"""8-bit convolutions in a graph. The data are small integers and the scales powers of two, so results are exact."""

import json

import pytest
import torch

from support.graphs import step_names, written_uids
from support.hipdnn_reference import evaluate
from tridnn import Graph, TridnnError
from tridnn.tuning.redzones import RedzoneAllocator

INT8, E4M3, E5M2 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2
IMAGE, VECTOR, FILTER, CHANNELS_LAST = (2, 8, 3, 3), (1, 8, 1, 1), (8, 8, 3, 3), (72, 1, 24, 8)


def conv(g, dtype=INT8, x=None, **settings):
    x = g.tensor(IMAGE, dtype, CHANNELS_LAST) if x is None else x
    return g.conv_forward(x, g.tensor(FILTER, dtype), padding=1, name="conv", **settings)


def scale(g, dims=(1, 1, 1, 1), dtype=torch.float32):
    return g.tensor(dims, dtype, name="scale")


def chain(g, y, *links):
    """Each link is an operation and its other operands."""
    for operation, *operands in links:
        y = g.pointwise(operation, y, *operands, name=operation)
    return y


def whole_epilogue(g, dtype=INT8):
    y = chain(g, conv(g, dtype), ("mul", scale(g)), ("mul", scale(g, VECTOR)), ("add", g.tensor(VECTOR)))
    residual = g.pointwise("mul", scale(g), g.tensor(IMAGE, dtype), name="residual")
    return g.output(chain(g, y, ("add", residual), ("relu",), ("div", g.scalar(1 / 64))), dtype)


def two_layers(g):
    """The image is rounded by a node of its own. Its 8 bits have two readers."""
    x, between = (g.tensor(IMAGE, INT8, CHANNELS_LAST, virtual=True) for _ in range(2))
    g.pointwise("mul", g.tensor(IMAGE, torch.bfloat16), g.scalar(1.5), name="round", out=x)
    g.pointwise("mul", chain(g, conv(g, x=x), ("relu",)), g.scalar(0.25), name="mul", out=between)
    g.output(chain(g, conv(g, x=between), ("add", x)))


def folded_norm(g):
    y = g.batch_norm(chain(g, conv(g), ("mul", scale(g))), *(scale(g, (8,)) for _ in range(4)), eps=None, name="norm")
    g.output(chain(g, y, ("relu",), ("mul", g.scalar(2, runtime=True))), INT8, (200, 20, 5, 1))


CASES = {
    "int8": (whole_epilogue, ["conv mul mul add residual add relu div"]),
    "e4m3": (lambda g: whole_epilogue(g, E4M3), ["conv mul mul add residual add relu div"]),
    "bare": (lambda g: g.output(conv(g, E5M2), E4M3), ["conv"]),
    "one scale": (lambda g: g.output(chain(g, conv(g), ("mul", scale(g)))), ["conv mul"]),
    "two layers": (two_layers, ["round", "", "conv relu mul", "conv add"]),
    "folded norm": (folded_norm, [*["norm"] * 3, "mul", "conv mul norm relu mul"]),
    "no room": (lambda g: g.output(chain(g, conv(g), ("neg",), ("mul", scale(g))), E5M2), ["conv", "neg mul", ""]),
    "wide operands": (
        lambda g: g.output(chain(g, conv(g, torch.float32), ("relu",)), INT8),
        ["conv", "relu", ""],
    ),
}


@pytest.mark.parametrize(("build", "steps"), CASES.values(), ids=CASES)
def test_a_graph_agrees_with_float64(build, steps, device):
    build(built := Graph())
    graph = Graph.from_json(text := built.to_json())
    assert graph.to_json() == text and step_names(graph) == steps
    if "fp8" in (graph.refusal(device) or ""):
        pytest.skip("needs fp8")
    tensors, allocator = {}, RedzoneAllocator(device, 4096)
    for uid, each in graph.tensors.items():
        values = 2.0 ** torch.randint(-3, 1, each.dims) if each.name == "scale" else torch.randint(-4, 5, each.dims)
        if each.is_buffer:
            tensors[uid] = each.empty(device).copy_(values.float())
    expected = evaluate(text, tensors)
    graph.build(device).execute(tensors, allocator.allocate(graph.workspace_bytes(device)).fill_(0xFF))
    (y,) = tensors.keys() & written_uids(graph)
    assert not allocator.check() and torch.equal(tensors[y].double().cpu(), expected[y])


def test_a_whole_epilogue_is_one_launch_of_the_problem_that_scaled_conv_poses():
    whole_epilogue(graph := Graph())
    (step,) = graph.explain("gfx942")
    scales = {"scale", "input_scale", "residual_scale", "output_scale"}
    assert step.problem.is_scaled and step.problem.inputs.keys() == {"x", "w", "bias", "residual", *scales}
    assert step.launches == 1


def test_json_takes_hipdnns_names_and_an_int32_sum():
    graph = Graph()
    graph.output(conv(graph), E4M3)
    document = json.loads(graph.to_json())
    assert [tensor["data_type"] for tensor in document["tensors"]] == ["int8", "int8", "fp8_e4m3"]
    document["nodes"][0]["compute_data_type"] = "int32"
    assert Graph.from_json(json.dumps(document)).problems() == graph.problems()
    document["tensors"].append({"uid": 9, "dims": [1], "strides": [1], "value_type": "Float8Value", "value": 56})
    with pytest.raises(TridnnError, match=r"uid 9.* cannot have 8 bits"):
        Graph.from_json(json.dumps(document))


def narrow(g, dtype=E4M3):
    return g.tensor(IMAGE, dtype, name="narrow")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g: conv(g, torch.half, narrow(g)), "'conv': x and w must both have 8 bits"),
        (lambda g: conv(g, INT8, narrow(g)), "'conv': where x is e4m3, w must be"),
        (lambda g: conv(g, out=g.tensor(IMAGE, torch.int32)), "'conv': .* y must be .* not torch.int32"),
        (lambda g: conv(g, torch.half, out=narrow(g)), "'conv': .* 16 bits or more, and tensor 'narrow'"),
        (lambda g: g.conv_backward_data(narrow(g), g.tensor(FILTER, E4M3), IMAGE, padding=1), "'conv_b.* 16 bits or"),
        (lambda g: g.matmul(narrow(g), narrow(g)), "'matmul_0': .* 16 bits or more"),
        (lambda g: g.resample("maxpool", narrow(g), 2), "'resample_0': .* 16 bits or more"),
        (lambda g: conv(g, torch.half, chain(g, narrow(g), ("mul", scale(g)))), "'mul': it reads tensor 'narrow'"),
        (lambda g: chain(g, conv(g, torch.half), ("add", narrow(g))), "'add': it reads tensor 'narrow'"),
        (lambda g: chain(g, conv(g, out=g.tensor(IMAGE, E4M3, virtual=True)), ("relu",)), "'relu': it reads"),
        (lambda g: g.pointwise("abs", scale(g, (3,)), out=g.tensor((3,), INT8, (2,))), "'abs_0': .* no gaps"),
        (lambda g: g.scalar(1, INT8), "a scalar cannot be torch.int8"),
        (lambda g: conv(g, E5M2), "'conv': .*fp8 needs sm_89"),
        (lambda g: conv(g, out=narrow(g)), "'conv': .*fp8 needs sm_89"),
    ],
)
def test_any_other_use_is_refused_by_name(build, cause):
    graph = Graph()
    with pytest.raises(TridnnError, match=f"(?s){cause}"):
        graph.output(build(graph))
        graph.workspace_bytes("sm_80")
