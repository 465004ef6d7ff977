import json

import pytest
import torch

from support.graphs import assert_runs_like_pytorch, buffers, step_names
from support.hipdnn_reference import ACTIVATIONS, BINARY, COMPARISONS, OTHERS, UNARY, evaluate
from tridnn import Graph
from tridnn.ir.nodes.pointwise import OPERATIONS
from tridnn.ops.pointwise.expression import MAX_OPERANDS, MAX_TERMS

MODES = [*BINARY, *UNARY, *OTHERS, "gen_index", *(f"{name}_{way}" for name in ACTIVATIONS for way in ("fwd", "bwd"))]
TWO_OPERANDS = {*BINARY, *COMPARISONS, "add_square", "logical_and", "logical_or"}
CPU = torch.device("cpu")


def test_it_has_hipdnns_47_modes():
    assert sorted(OPERATIONS) == sorted(MODES) and len(MODES) == 47


@pytest.mark.interpreter
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_alone(mode):
    graph = Graph()
    count = 3 if mode == "binary_select" else 2 if mode in TWO_OPERANDS or mode.endswith("_bwd") else 1
    operands = [graph.tensor(dims) for dims in [(2, 5, 9), (5, 1), (9,)][:count]]
    y = graph.output(graph.pointwise(mode, *operands, axis=1 if mode == "gen_index" else None))
    graph = Graph.from_json(graph.to_json())
    tensors = buffers(graph, CPU)
    for uid in operands:
        tensors[uid].mul_(4).round_().div_(2)  # with ties and zeros
    graph.build(CPU).execute(tensors)
    expected = evaluate(graph.to_json(), tensors)[y]
    torch.testing.assert_close(tensors[y].double(), expected, rtol=2e-6, atol=2e-6, equal_nan=True)


def causal_mask():
    graph = Graph()
    scores = graph.pointwise("mul", graph.tensor((2, 6, 6), torch.float16), graph.scalar(0.125), name="scale")
    row, column = (graph.pointwise("gen_index", scores, axis=axis, name=f"axis{axis}") for axis in (1, -1))
    is_past = graph.pointwise("cmp_ge", row, column, name="compare")
    graph.output(graph.pointwise("binary_select", scores, graph.scalar(-4.0), is_past, name="select"))
    return graph


def test_forks_and_joins_are_one_launch_with_no_workspace(device):
    (step,) = causal_mask().explain(device)
    assert (step.nodes, step.kernels) == (("scale", "axis1", "axis-1", "compare", "select"), ["pointwise"])
    assert (step.workspace_bytes, step.problem.precision) == (0, "fp32")
    assert_runs_like_pytorch(causal_mask(), device, 2**-11)


def test_a_result_that_is_needed_elsewhere_ends_its_expression():
    graph = Graph()
    kept = graph.output(graph.pointwise("exp", graph.pointwise("neg", graph.tensor((4, 4)), name="neg"), name="exp"))
    shared = graph.pointwise("sqrt", kept, name="sqrt")
    graph.output(graph.pointwise("div", shared, graph.reduction("add", shared, 1, name="sum"), name="div"))
    assert step_names(graph) == ["neg exp", "sqrt", "sum", "div"]


@pytest.mark.interpreter
def test_a_long_chain_is_cut_at_the_limits():
    long, wide = Graph(), Graph()
    x, y = long.tensor((3,)), wide.tensor((3,))
    for _ in range(MAX_TERMS + 1):
        x = long.pointwise("sin", x)
    for _ in range(MAX_OPERANDS):
        y = wide.pointwise("add", y, wide.tensor((3,)))
    for graph, result in ((long, x), (wide, y)):
        graph.output(result)
        assert len(graph.problems()) == 2
        assert_runs_like_pytorch(graph, CPU, 1e-6)


@pytest.mark.interpreter
@pytest.mark.parametrize(("dtype", "expected"), [(torch.int32, [-1, 0, 2]), (torch.bool, [1, 1, 1])])
def test_a_virtual_tensor_of_integers_or_booleans_converts(dtype, expected):
    graph = Graph()
    x, between = graph.tensor((3,)), graph.tensor((3,), dtype, virtual=True)
    y = graph.output(graph.pointwise("identity", graph.pointwise("identity", x, out=between)), torch.float32)
    graph.build(CPU).execute({x: torch.tensor([-1.5, 0.5, 2.75]), y: (found := torch.empty(3))})
    assert found.tolist() == expected


@pytest.mark.interpreter
def test_arithmetic_on_indices_is_exact_past_the_digits_of_fp32():
    graph = Graph()
    index = graph.pointwise("gen_index", graph.tensor((4100,)), axis=0)
    graph.output(graph.pointwise("mul", index, index))
    assert len(graph.problems()) == 1
    assert_runs_like_pytorch(graph, CPU, 0)


@pytest.mark.interpreter
def test_integer_and_boolean_scalars_are_written_as_such():
    graph = Graph()
    total = graph.pointwise("add", graph.tensor((3,), torch.int64), graph.scalar(2**30 + 1, torch.int32))
    graph.output(graph.pointwise("mul", total, graph.scalar(True, torch.bool)), torch.int32)
    scalars = [each for each in json.loads(graph.to_json())["tensors"] if "value" in each]
    assert [f"{each['value_type']} {each['value']}" for each in scalars] == ["Int32Value 1073741825", "BoolValue True"]
    assert_runs_like_pytorch(Graph.from_json(graph.to_json()), CPU, 0)


@pytest.mark.interpreter
def test_an_expression_can_be_searched():
    assert [step[0].outcome for step in causal_mask().find()] == ["verified"]
