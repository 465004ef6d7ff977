"""Each type of node alone, from JSON with the keys that hipDNN writes."""

import json
import math

import pytest
import torch
from torch.nn import functional

import tridnn
from support.graphs import assert_runs_like_pytorch, buffers
from support.hipdnn_reference import REDUCTIONS
from tridnn import Graph

CPU = torch.device("cpu")
IMAGE, CHANNEL, POOLED, PLANE, ROWS = [2, 4, 5, 6], [1, 4, 1, 1], [2, 4, 3, 3], [1, 1, 5, 6], [2, 4, 1, 1]
NO_PEERS = {"peer_stats": []}
WINDOW = {"pre_padding": [1, 0], "post_padding": [1, 1], "stride": [2, 2], "window": [3, 3]}
MAX = {**WINDOW, "resample_mode": "maxpool", "padding_mode": "zero_pad"}
AVERAGE = {**WINDOW, "resample_mode": "avgpool_exclude_padding", "padding_mode": "padding_not_set"}
UPDATES = {f"{when}_running_{what}": CHANNEL for when in ("prev", "next") for what in ("mean", "variance")}
OUTPUTS = ("y", "dx", "dscale", "dbias", "c", "next_running_mean", "next_running_variance")

# A type, its operands, and its other keys. An operand is its dims, a scalar's value, or null.
NODES = {
    "training": (
        "BatchnormAttributes",
        {"x": IMAGE, "scale": CHANNEL, "bias": CHANNEL, "epsilon": 0.125, "momentum": 0.25, "y": IMAGE}
        | {"mean": CHANNEL, "inv_variance": CHANNEL, **UPDATES, **NO_PEERS},
        {},
    ),
    "bare training": (
        "BatchnormAttributes",
        {"x": IMAGE, "scale": CHANNEL, "bias": CHANNEL, "epsilon": 0.125, "y": IMAGE, **NO_PEERS}
        | dict.fromkeys(("momentum", "mean", "inv_variance", *UPDATES)),
        {},
    ),
    **{
        name: (
            "BatchnormBackwardAttributes",
            {"dy": IMAGE, "x": IMAGE, "mean": saved, "inv_variance": saved, "scale": CHANNEL, **NO_PEERS}
            | {"dx": IMAGE, "dscale": CHANNEL, "dbias": CHANNEL},
            {},
        )
        for name, saved in (("backward", CHANNEL), ("bare backward", None))
    },
    "layer": (
        "LayernormAttributes",
        {"x": IMAGE, "scale": PLANE, "bias": PLANE, "epsilon": 0.125, "y": IMAGE, "mean": ROWS, "inv_variance": None},
        {"normalized_dim_count": 2, "forward_phase": 2},
    ),
    "layer backward": (
        "LayernormBackwardAttributes",
        {"dy": IMAGE, "x": IMAGE, "scale": [5, 6], "mean": [2, 4], "inv_variance": [2, 4]}
        | {"dx": IMAGE, "dscale": [5, 6], "dbias": [5, 6]},
        {"normalized_dim_count": 2},
    ),
    "rms": (
        "RMSNormAttributes",
        {"x": IMAGE, "scale": [1, 4, 5, 6], "epsilon": 0.125, "y": IMAGE, "inv_rms": [2, 1, 1, 1]},
        {"forward_phase": "TRAINING"},
    ),
    "rms backward": (
        "RMSNormBackwardAttributes",
        {"dy": IMAGE, "x": IMAGE, "scale": PLANE, "inv_rms": ROWS, "dx": IMAGE, "dscale": PLANE},
        {},
    ),
    "max": ("ResampleFwdAttributes", {"x": IMAGE, "y": POOLED, "index": POOLED}, {**MAX, "generate_index": True}),
    "average": ("ResampleFwdAttributes", {"x": IMAGE, "y": POOLED}, AVERAGE),
    "max backward": ("ResampleBwdAttributes", {"dy": POOLED, "dx": IMAGE, "index": POOLED}, MAX),
    "average backward": ("ResampleBwdAttributes", {"dy": POOLED, "dx": IMAGE}, AVERAGE),
    "matmul": ("MatmulAttributes", {"a": IMAGE, "b": [1, 2, 6, 3], "c": [2, 4, 5, 3]}, {}),
    "linear": ("MatmulAttributes", {"a": IMAGE, "b": [1, 1, 6, 3], "c": [2, 4, 5, 3]}, {}),
    **{
        f"reduce {mode}": (
            "ReductionAttributes",
            {"in": IMAGE, "out": [2, 1, 5, 1]},
            {"mode": mode, "is_deterministic": False},
        )
        for mode in REDUCTIONS
    },
}


def document(name, types=("half", "float"), channels_last=False, compute="float", **changes):
    """`types` are those of the inputs and of the outputs. `changes` replace operands or other keys."""
    kind, operands, settings = NODES[name]
    settings = {key: changes.pop(key, value) for key, value in settings.items()}
    node, tensors = {"name": "it", "type": kind, "compute_data_type": compute, **settings}, []
    for role, given in (operands | changes).items():
        is_output = role in (*OUTPUTS, "out") or (role in ("mean", "inv_variance", "inv_rms") and "y" in operands)
        is_flat = kind.startswith(("Resample", "Reduction"))
        owner = node if is_flat else node.setdefault("outputs" if is_output else "inputs", {})
        owner[f"{role}_tensor_uid"] = len(tensors) if given and role != "peer_stats" else given
        tensor = {"uid": len(tensors), "name": role, "virtual": False}
        if isinstance(given, float):
            scalar = {"data_type": "double", "value_type": "Float64Value", "value": given}
            tensors.append(tensor | {"dims": [1], "strides": [1], **scalar})
        elif given and role != "peer_stats":
            strides = [math.prod(given[dim + 1 :]) for dim in range(len(given))]
            if channels_last and len(given) == 4:
                strides = [strides[0], 1, given[3] * given[1], given[1]]
            data_type = "int32" if role == "index" else types[is_output]
            tensors.append(tensor | {"dims": given, "strides": strides, "data_type": data_type})
    header = dict.fromkeys(("compute_data_type", "io_data_type", "intermediate_data_type"), "float")
    return {"name": "", **header, "tensors": tensors, "nodes": [node]}


def read(*arguments, **changes):
    return Graph.from_json(json.dumps(document(*arguments, **changes)))


@pytest.mark.parametrize("name", NODES)
def test_it_is_written_back_as_it_was_read(name):
    assert json.loads(read(name).to_json()) == document(name)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"types": ("half", "float"), "channels_last": True}, 2e-6),
        ({"types": ("float", "bfloat16")}, 2**-8),
        ({"types": ("half", "double"), "compute": "double"}, 1e-13),
    ],
)
@pytest.mark.parametrize("name", [name for name in NODES if name != "max backward"])
def test_it_matches_float64_in_any_types_and_layout(name, settings, tolerance):
    assert_runs_like_pytorch(read(name, **settings), CPU, tolerance)


@pytest.mark.parametrize("name", NODES)
def test_tensors_that_suit_a_kernel_are_not_copied(name):
    assert all(step.nodes == ("it",) for step in read(name, ("float", "float")).explain("sm_90"))


@pytest.mark.interpreter
@pytest.mark.parametrize("padding_mode", ["neg_inf_pad", "zero_pad", "padding_not_set"])
def test_max_pooling_and_its_gradient_in_each_padding_mode(padding_mode):
    graph, settings = Graph(), {"stride": 1, "padding": [(1, 0)], "padding_mode": padding_mode}
    x = graph.tensor((1, 1, 3))
    y, index = map(graph.output, graph.resample("maxpool", x, 2, generate_index=True, **settings))
    dx = graph.output(graph.resample_backward("maxpool", y, 2, (1, 1, 3), index=index, **settings))
    given = buffers(graph, CPU) | {x: torch.tensor([[[-1.0, -3.0, 2.0]]])}
    graph.build(CPU).execute(given)
    found = [given[uid].flatten().tolist() for uid in (y, index, dx)]
    is_zero = padding_mode != "neg_inf_pad"
    assert found == ([[0, -1, 2], [-1, 0, 2], [-1, 0, 2]] if is_zero else [[-1, -1, 2], [0, 0, 2], [-2, 0, 2]])


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_layer_norm_and_its_gradient_agree_with_autograd(name):
    graph = Graph()
    x, dy, scale, bias = (graph.tensor(dims, torch.float64) for dims in (IMAGE, IMAGE, (5, 6), (5, 6)))
    y, *saved = getattr(graph, name)(x, scale, bias, 0.5)
    outputs = [*map(graph.output, (y, *getattr(graph, f"{name}_backward")(dy, x, scale, *saved)))]
    given = buffers(graph, CPU)
    Graph.from_json(graph.to_json()).build(CPU).execute(given)
    leaves = [given[uid].requires_grad_() for uid in (x, scale, bias)]
    expected = getattr(functional, name)(leaves[0], (5, 6), leaves[1], eps=0.5) + leaves[2]
    gradients = torch.autograd.grad(expected, leaves, given[dy])
    torch.testing.assert_close([given[uid] for uid in outputs], [expected, *gradients], rtol=1e-12, atol=1e-12)


def mlp(b_dims):
    graph = Graph()
    x, w, bias = (graph.tensor(dims, torch.float16) for dims in ((2, 24, 32), b_dims, (32,)))
    z = graph.pointwise("mul", graph.matmul(x, w, name="matmul"), graph.scalar(0.25), name="scale")
    z = graph.pointwise("add", graph.pointwise("add", x, z, name="skip"), bias, name="bias")
    z = graph.pointwise("gelu", z, name="gelu")
    graph.output(graph.layer_norm(z, bias, bias, 0.5, name="norm")[0])
    return graph


@pytest.mark.parametrize("b_dims", [(32, 32), (2, 32, 32)])
def test_a_matmul_takes_an_epilogue_along_its_columns(b_dims, device):
    assert [step.nodes for step in mlp(b_dims).explain(device)] == [
        ("matmul", "scale", "skip", "bias", "gelu"),
        ("norm",),
    ]
    assert_runs_like_pytorch(mlp(b_dims), device, 2**-9)


@pytest.mark.interpreter
def test_a_widened_copy_keeps_its_layout_when_it_loses_its_batch():
    graph = Graph()
    graph.output(graph.matmul(graph.tensor((1, 2, 3), torch.float64), graph.tensor((1, 3, 5), strides=(15, 1, 3))))
    assert_runs_like_pytorch(graph, CPU, 1e-14)


def test_a_batch_of_one_matrix_runs_as_a_convolution_unless_batches_must_sum_alike():
    assert mlp((1, 32, 32)).explain("sm_90")[0].candidates[0].solver == "as_convolution"
    with tridnn.options(batch_invariant=True):
        assert mlp((1, 32, 32)).explain("sm_90")[0].candidates[0].solver == "batched_gemm"


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("training", {"peer_stats": [0]}, "peer_stats_tensor_uid must be empty"),
        ("training", {"momentum": None}, "come together"),
        ("training", {"next_running_mean": None}, "come together"),
        ("training", {"epsilon": [1]}, "epsilon must be a scalar"),
        ("training", {"mean": [1, 5, 1, 1]}, "'mean' .* must have shape"),
        ("training", {"x": CHANNEL, "y": CHANNEL}, "more than one value"),
        ("backward", {"mean": None}, "come together"),
        ("backward", {"dbias": None}, "dbias_tensor_uid is not set"),
        ("backward", {"bias": CHANNEL}, "no 'bias_tensor_uid' among its inputs"),
        ("layer", {"normalized_dim_count": 0}, "must be from 1 to 4"),
        ("layer", {"normalized_dim_count": None}, "normalized_dim_count: Expected `int`"),
        ("layer", {"bias": [1, 1, 6, 5]}, r"'bias' .* must have dims \(1, 1, 5, 6\)"),
        ("layer", {"mean": [4, 2]}, r"'mean' .* must have dims \(2, 4, 1, 1\)"),
        ("layer", {"epsilon": -1.0}, "at least 0"),
        ("rms", {"scale": CHANNEL}, "'scale' .* must have dims"),
        ("max", {"resample_mode": "bilinear"}, "resample_mode must be one of"),
        ("max", {"window": [3]}, "one entry for each"),
        ("max", {"post_padding": [3, 1]}, "less than the window"),
        ("max", {"y": IMAGE}, "must have shape"),
        ("max", {"scale": CHANNEL}, "does not take 'scale_tensor_uid'"),
        ("max backward", {"index": None}, "needs the indices"),
        ("matmul", {"b": [1, 3, 6, 3]}, "do not broadcast"),
        ("reduce add", {"mode": "not_set"}, "the mode must be"),
        ("reduce add", {"out": [2, 2, 5, 1]}, "with 1 where they are reduced"),
    ],
)
def test_a_bad_node_is_named_with_the_cause(name, changes, cause):
    with pytest.raises(tridnn.TridnnError, match=f"node 'it': .*{cause}"):
        read(name, **changes)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda g: g.batch_norm_training(0, 1, 1, 1), "come together"),
        (lambda g: g.batch_norm_training(0, 1, 1, eps="small"), "must be a number"),
        (lambda g: g.batch_norm_backward(None, 0, 1), "no tensor has uid None"),
        (lambda g: g.layer_norm(0, 1, 1), "must have dims"),
        (lambda g: g.reduction("add", 0, 4), "do not have the axes"),
        (lambda g: g.resample("maxpool", 0, 9), "does not fit"),
        (lambda g: g.resample("maxpool", 0, (2, 2, 2)), "one entry for each"),
        (lambda g: g.resample_backward("avgpool_include_padding", 0, 2), "give them"),
        (lambda g: g.matmul(0, 0), "are not matrices"),
        (lambda g: g.pointwise("gen_index", 0, axis=-5), "needs an axis"),
        (lambda g: g.scalar(0.5, torch.int32), "in the range of torch.int32"),
    ],
)
def test_a_bad_call_names_the_cause_and_changes_nothing(call, cause):
    graph = read("bare training")
    with pytest.raises(tridnn.TridnnError, match=cause):
        call(graph)
    assert graph.to_json() == read("bare training").to_json()
