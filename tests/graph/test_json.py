import json
import sys

import numpy as np
import pytest
import torch

import tridnn
from support.graphs import assert_runs_like_pytorch, conv_bias_relu
from tridnn import Graph
from tridnn.formats.hipdnn import MAX_JSON_BYTES
from tridnn.ir.validation import MAX_NODES


def document():
    return json.loads(conv_bias_relu().to_json())


def edited(changes):
    """Keys are paths such as `nodes.1.inputs.operation`, and a value of ... removes its key."""
    found = document()
    for path, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        owner = found
        for key in parents:
            owner = owner[key]
        if value is ...:
            del owner[last]
        else:
            owner[last] = value
    return json.dumps(found)


def test_what_is_written():
    written = document()
    assert (written["name"], written["io_data_type"], written["compute_data_type"]) == ("layer", "half", "float")
    x = {"uid": 0, "name": "x", "data_type": "half", "dims": [2, 8, 5, 5], "strides": [200, 1, 40, 8], "virtual": False}
    assert written["tensors"][0] == x
    conv, _, relu = written["nodes"]
    assert (conv["type"], conv["inputs"]) == ("ConvolutionFwdAttributes", {"x_tensor_uid": 0, "w_tensor_uid": 1})
    unused = "in_1_tensor_uid in_2_tensor_uid axis_tensor_uid relu_lower_clip relu_upper_clip relu_lower_clip_slope"
    nulls = dict.fromkeys([*unused.split(), "swish_beta", "elu_alpha", "softplus_beta"])
    assert relu["inputs"] == {"operation": "relu_fwd", "in_0_tensor_uid": 4, **nulls}


def test_a_round_trip_keeps_everything_even_keys_that_we_do_not_know():
    known = {"nodes.2.inputs.relu_lower_clip": 0.0, "nodes.0.parameters.conv_mode": "CONVOLUTION"}
    text = edited({"preferred_engine_id": 7, "tensors.0.note": [1], "nodes.0.note": "", **known})
    assert json.loads(Graph.from_json(text).to_json()) == json.loads(text)


def test_a_scalar_is_written_with_its_value():
    graph = Graph()
    graph.output(graph.pointwise("mul", graph.tensor([3]), graph.scalar(0.1, torch.float64)))
    scalar = json.loads(Graph.from_json(graph.to_json()).to_json())["tensors"][1]
    assert (scalar["value_type"], scalar["value"]) == ("Float64Value", 0.1)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: ("\n\n" + text).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda _: edited({"nodes.2.inputs": {"operation": "relu_fwd", "in_0_tensor_uid": 4}}),
        lambda _: edited({"nodes.2.inputs.a_later_setting": None, "nodes.2.parameters": {}}),
        lambda _: edited({"tensors.0.data_type": "unset", "tensors.3.data_type": ..., "tensors.1.virtual": ...}),
    ],
)
def test_files_as_they_are_really_saved(saved):
    text = conv_bias_relu().to_json()
    assert Graph.from_json(saved(text)).to_json() == text


@pytest.mark.interpreter
def test_a_node_that_asks_for_double_arithmetic_gets_it():
    wide = {"compute_data_type": "double", "nodes.0.compute_data_type": "unset", "tensors.5.data_type": "double"}
    assert_runs_like_pytorch(Graph.from_json(edited(wide)), torch.device("cpu"), 1e-13)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes.1.inputs.in_1_tensor_uid": 5}, "cycle: node 'add_bias' -> node 'relu' -> node 'add_bias'"),
        ({"nodes.2.inputs.in_0_tensor_uid": 5}, "cycle: node 'relu' -> node 'relu'"),
        ({"tensors.1.uid": 0}, r"'w' \(uid 0\): its uid is repeated"),
        ({"nodes.0.inputs.w_tensor_uid": 9}, "node 'conv': an operand is missing: no tensor has uid 9"),
        ({"nodes.0.inputs.w_tensor_uid": ...}, "node 'conv': an operand is missing: w_tensor_uid"),
        ({"nodes.0.inputs.w_tensor_uid": "1"}, "node 'conv': w_tensor_uid: Expected `int`"),
        ({"nodes.2.outputs": {}, "nodes.2.name": ""}, "node 2: an operand is missing: out_0_tensor_uid"),
        ({"tensors.1.virtual": True}, "node 'conv': an operand is missing: no node writes the virtual tensor 'w'"),
        ({"nodes.2.outputs.out_0_tensor_uid": 3}, "node 'relu': it writes .* and so does node 'conv'"),
        ({"tensors.5.virtual": True}, "no output"),
        ({"nodes": []}, "no output"),
        ({"tensors.3.dims": [2, 16, 4, 4]}, r"node 'conv': .* \(2, 16, 5, 5\), not \(2, 16, 4, 4\)"),
        ({"tensors.2.dims": [1, 15, 1, 1]}, "node 'add_bias': dims .* do not broadcast"),
        ({"tensors.5.dims": [2, 16, 5, 4]}, "node 'relu': the result must have dims"),
        ({"tensors.1.dims": [16, 3, 3, 3]}, "node 'conv': the channels"),
        ({"tensors.5.strides": [1, 1, 1, 1]}, "node 'relu': .* overlap"),
        ({"tensors.0.strides": [1]}, "'x' .* 4 dims and 1 strides"),
        ({"tensors.2.strides": [2**70, 1, 1, 1]}, "'bias' .* reach past"),
        ({"tensors.0.dims": [2**40, 8, 2**40, 5]}, "'x' .* larger than any memory"),
        ({"tensors.0.dims": ...}, "'x' .* missing required field `dims`"),
        ({"tensors.2.value": 1.0}, "'bias' .* one element"),
        ({"nodes.2.inputs.operation": "add"}, "node 'relu': 'add' is a binary operation, not an activation"),
        ({"nodes.2.inputs.operation": "relu_bwd"}, "node 'relu': 'relu_bwd' is a binary operation"),
        ({"nodes.1.inputs.operation": "relu_fwd"}, "node 'add_bias': 'relu_fwd' is a unary operation"),
        ({"nodes.1.inputs.in_2_tensor_uid": 2}, "node 'add_bias': .* was given 3"),
        ({"nodes.2.inputs.operation": "cube"}, "node 'relu': tridnn has no operation 'cube'"),
        ({"nodes.2.inputs.operation": "gen_index"}, "node 'relu': gen_index needs an axis from 0 to 3"),
        ({"nodes.2.inputs.axis_tensor_uid": 1}, "node 'relu': relu_fwd takes no axis"),
        ({"nodes.1.inputs.in_1_tensor_uid": None, "nodes.1.inputs.in_2_tensor_uid": 2}, "'add_bias': .* in_1 is not"),
        ({"nodes.2.inputs.operation": ...}, "node 'relu': operation: Expected `str`"),
        ({"nodes.2.inputs.swish_beta": 2}, "node 'relu': relu_fwd takes no parameter swish_beta"),
        ({"nodes.2.inputs.upper_clip": 6}, "node 'relu': .* no 'upper_clip' among its inputs"),
        ({"nodes.2.parameters": {"relu_upper_clip": 6}}, "node 'relu': .* no 'relu_upper_clip' among its parameters"),
        ({"nodes.2.outputs.out_1_tensor_uid": 2}, "node 'relu': .* no 'out_1_tensor_uid' among its outputs"),
        ({"nodes.0.inputs.bias_tensor_uid": 2}, "node 'conv': .* no 'bias_tensor_uid' among its inputs"),
        ({"nodes.0.parameters.mode": "CONVOLUTION"}, "node 'conv': .* no 'mode' among its parameters"),
        ({"nodes.2.inputs.relu_upper_clip": -1}, "node 'relu': .* above its upper clip"),
        ({"nodes.1.type": "SdpaAttributes"}, "node 'add_bias': tridnn has no node of type 'SdpaAttributes'"),
        ({"nodes.1.type": "CustomOpAttributes"}, "node 'add_bias': tridnn has no node of type 'CustomOpAttributes'"),
        ({"tensors.1.data_type": "int32"}, "node 'conv': it takes floating-point tensors.* and tensor 'w'"),
        ({"tensors.0.data_type": "uint8"}, "'x' .* tridnn has no data type 'uint8'"),
        ({"nodes.0.compute_data_type": "int32"}, "node 'conv': it computes in floating point"),
        ({"nodes.0.parameters.stride": [1]}, "node 'conv': stride .* one entry for each"),
        ({"nodes.0.parameters.dilation": [2**70, 1]}, "node 'conv': dilation .* at most"),
        ({"nodes.0.parameters.pre_padding": [-1, 1]}, "node 'conv': padding must be at least 0"),
        ({"nodes.0.parameters.conv_mode": "FFT"}, "node 'conv': conv_mode must be"),
        ({"nodes.0.parameters": ...}, "node 'conv': .* missing required field"),
        ({"tensors": ...}, "missing required field `tensors`"),
        ({"nodes": [{}] * (MAX_NODES + 1)}, f"at most {MAX_NODES} nodes"),
    ],
)
def test_validation_names_the_culprit_and_the_cause(changes, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        Graph.from_json(edited(changes))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: "", "not valid JSON"),
        (lambda: conv_bias_relu().to_json()[:-40], "not valid JSON"),
        (lambda: b"\xff\x00\xfe", "not valid JSON"),
        (lambda: "[" * 100_000, "not valid JSON"),
        (document, "text of its JSON, not from a dict"),
        (lambda: "[]", "Expected `object`"),
        (lambda: " " * (MAX_JSON_BYTES + 1), f"at most {MAX_JSON_BYTES} bytes"),
    ],
)
def test_text_that_is_no_graph(make, cause):
    with pytest.raises(tridnn.TridnnError, match=cause):
        Graph.from_json(make())


def test_a_chain_deeper_than_pythons_stack_is_planned_from_its_far_end(monkeypatch):
    limit = sys.getrecursionlimit() + 1
    monkeypatch.setattr("tridnn.ir.validation.MAX_NODES", limit)
    graph = Graph()
    result = graph.tensor([64])
    for _ in range(limit):
        result = graph.pointwise("neg", result)
    graph.output(result)
    with pytest.raises(tridnn.TridnnError, match=f"at most {limit} nodes"):
        graph.pointwise("neg", result)
    backwards = json.loads(graph.to_json())
    backwards["nodes"].reverse()
    assert Graph.from_json(json.dumps(backwards)).workspace_bytes("sm_90") == 512


def test_numpy_numbers_and_a_misaligned_view_are_written_as_they_are():
    graph = Graph()
    x, view = graph.tensor(np.array([2, 3])), graph.tensor_like(torch.ones(4)[1:])
    graph.output(graph.pointwise("elu", graph.pointwise("add", x, view), elu_alpha=np.float32(0.5)))
    (problem,) = Graph.from_json(graph.to_json()).problems()
    assert str(problem) == "pointwise forward fp32 add(x0,x1);elu,alpha:0.5(t0) x0=2x3 x1=3:misaligned"
