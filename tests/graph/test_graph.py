import pytest
import torch

import tridnn
from support.graphs import assert_runs_like_pytorch, buffers, conv_bias_relu, step_names
from tridnn import Graph
from tridnn.core.problem import Problem
from tridnn.runtime.compiler import compile_kernel

IMAGE = (2, 4, 6, 6)
IMAGE_BYTES = 1280  # in fp32, rounded up to the workspace's alignment


def layer(graph, x, name="conv"):
    w = graph.tensor((4, 4, 3, 3), graph.tensors[x].dtype)
    return graph.conv_forward(x, w, padding=1, name=name)


def after_a_convolution(*nodes, dtype=torch.float32):
    """Each node is an operation's name, with the dims of its other operand if it has one."""
    graph = Graph()
    result = layer(graph, graph.tensor(IMAGE, dtype))
    for node in nodes:
        name, *others = [node] if isinstance(node, str) else node
        result = graph.pointwise(name, result, *(graph.tensor(dims, dtype) for dims in others), name=name)
    graph.output(result)
    return graph


def residual_block(dtype=torch.float32):
    graph = Graph()
    x = graph.tensor(IMAGE, dtype)
    inner = layer(graph, graph.pointwise("relu", layer(graph, x, "first"), name="relu"), "second")
    graph.output(graph.pointwise("gelu", graph.pointwise("add", x, inner, name="skip"), name="gelu"))
    return graph


CHANNEL = (1, 4, 1, 1)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (["relu"], ["conv relu"]),
        ([("add", CHANNEL), "swish"], ["conv add swish"]),
        ([("mul", CHANNEL), ("add", (4, 1, 1)), ("add", IMAGE), "abs"], ["conv mul add add abs"]),
        ([("add", IMAGE), "identity", ("add", (1,))], ["conv add identity add"]),
        ([("add", CHANNEL), ("mul", CHANNEL)], ["conv add", "mul"]),
        ([("mul", IMAGE)], ["conv", "mul"]),
        ([("sub", CHANNEL)], ["conv", "sub"]),
        (["relu", ("add", CHANNEL)], ["conv relu", "add"]),
        (["tanh", "relu"], ["conv tanh", "relu"]),
        ([("relu_bwd", IMAGE)], ["conv", "relu_bwd"]),
        ([("add", (3, 1, 1, 1, 1))], ["conv", "add"]),
    ],
)
def test_what_is_fused(nodes, expected):
    assert step_names(after_a_convolution(*nodes)) == expected


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_bias_and_activation_cost_no_launch_and_no_workspace(target):
    (fused,) = conv_bias_relu().explain(target)
    plain = tridnn.explain(Problem.parse("conv forward fp16 x=2x8x5x5:last w=16x8x3x3:last padding=1"), target)[0]
    assert (fused.launches, fused.workspace_bytes) == (len(plain.schedule.launches), plain.workspace_bytes)
    assert "conv + add_bias + relu (fused)" in str(conv_bias_relu().explain(target))


def test_a_result_that_another_reads_is_not_fused_away():
    forked, kept = after_a_convolution("relu"), after_a_convolution("relu")
    forked.output(forked.pointwise("add", 2, 2, name="double"))
    kept.output(2)
    assert (step_names(forked), step_names(kept)) == (["conv", "relu", "double"], ["conv", "relu"])


def test_double_arithmetic_is_not_fused_into_a_narrower_sum():
    graph = after_a_convolution("identity")
    result = graph.pointwise("add", layer(graph, 0, "other"), graph.tensor(CHANNEL, torch.float64), name="add")
    graph.output(result)
    assert step_names(graph)[1:] == ["other", "add"]


def test_a_layer_in_half_precision(device):
    assert_runs_like_pytorch(conv_bias_relu(), device, 2**-10)


def test_a_residual_block_is_two_steps(device):
    assert step_names(residual_block()) == ["first relu", "second skip gelu"]
    assert_runs_like_pytorch(residual_block(torch.bfloat16), device, 2**-6)


def test_a_data_gradient_takes_an_epilogue_too(device):
    graph = Graph()
    dy, w = graph.tensor((1, 4, 3, 2), torch.float64), graph.tensor((4, 2, 3, 2), torch.float64)
    dx = graph.conv_backward_data(dy, w, (1, 4, 7, 7), stride=(2, 3), padding=[(1, 0), (0, 0)], name="gradient")
    graph.output(graph.pointwise("elu", graph.pointwise("add", graph.scalar(0.5), dx, name="add"), name="elu"))
    assert step_names(graph) == ["gradient add elu"]
    assert_runs_like_pytorch(graph, device, 1e-12)


def chain(length, step=lambda graph, x: graph.pointwise("tanh", x)):
    graph = Graph()
    result = graph.tensor(IMAGE)
    for _ in range(length):
        result = step(graph, result)
    graph.output(result)
    return graph


def test_virtual_tensors_share_the_workspace(device):
    def pool(graph, x):
        return graph.resample("maxpool", x, 3, stride=1, padding=1)

    assert [chain(length, pool).workspace_bytes("sm_90") // IMAGE_BYTES for length in (1, 2, 3, 30)] == [0, 1, 2, 2]
    assert_runs_like_pytorch(chain(5, pool), device, 0)


def test_the_first_two_stages_compile_nothing():
    graph, before = residual_block(), compile_kernel.cache_info()
    assert graph.is_supported("sm_100") and graph.refusal(target="gfx942") is None
    assert graph.workspace_bytes("sm_100") == graph.explain("sm_100").workspace_bytes >= IMAGE_BYTES
    assert compile_kernel.cache_info() == before


def test_an_unsupported_graph_says_why():
    graph = Graph()
    graph.pointwise("abs", graph.tensor(IMAGE))
    assert "has no output" in graph.refusal("sm_90") and not graph.is_supported("sm_90")
    assert "TRITON_INTERPRET" in chain(1).refusal(device="cpu")
    with pytest.raises(tridnn.TridnnError, match="unknown target"):
        graph.refusal("sm_1")


def weight_gradient_of_a_virtual_tensor():
    graph = Graph()
    x, dy = graph.tensor((64, 4, 32, 32)), graph.tensor((64, 4, 32, 32))
    graph.output(graph.conv_backward_weights(graph.pointwise("abs", x), dy, (4, 4, 3, 3), padding=1, name="gradient"))
    return graph, 64 * 4 * 32 * 32 * 4


def test_the_workspace_limit_covers_tensors_and_scratch_together():
    graph, tensor_bytes = weight_gradient_of_a_virtual_tensor()
    assert graph.workspace_bytes("sm_90") > tensor_bytes
    with tridnn.options(workspace_limit=tensor_bytes):
        assert graph.workspace_bytes("sm_90") == tensor_bytes
    with tridnn.options(workspace_limit=tensor_bytes - 1):
        assert f"need {tensor_bytes} bytes" in graph.refusal("sm_90")
        assert "refused" in str(graph.explain("sm_90"))
        with pytest.raises(tridnn.TridnnError, match="node 'abs_0'"):
            graph.build("sm_90")


def test_deterministic_mode_keeps_its_order_or_refuses():
    graph, tensor_bytes = weight_gradient_of_a_virtual_tensor()
    with tridnn.options(deterministic=True):
        assert all(step.candidates[0].deterministic for step in graph.explain("sm_90"))
        with tridnn.options(workspace_limit=tensor_bytes):
            assert "node 'gradient'" in graph.refusal("sm_90")


@pytest.mark.offline
def test_it_builds_for_a_target_that_is_absent():
    plan = residual_block(torch.float16).build("gfx1100")
    assert plan.workspace_bytes == residual_block(torch.float16).workspace_bytes("gfx1100")
    with pytest.raises(tridnn.TridnnError, match="built for gfx1100"):
        plan.execute({})


def room(size):
    return torch.empty(size, dtype=torch.uint8)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda t: t.pop(1), "uid 1 is missing"),
        (lambda t: t.update({99: t[0]}), "no tensor with uid 99"),
        (lambda t: t.update({2: t[0]}), r"'first' \(uid 2\) is virtual"),
        (lambda t: t.update({0: t[0][:1]}), "uid 0 has shape"),
        (lambda t: t.update({0: t[0].half()}), "uid 0 has dtype"),
        (lambda t: t.update({0: t[0].mT}), "uid 0 has strides"),
        (lambda t: t.update({0: t[0].to("meta")}), "uid 0 is on meta"),
        (lambda t: t.update({0: t[0].numpy()}), "uid 0 must be a tensor"),
        (lambda t: t.update({0: torch.empty(289)[1:].view(IMAGE)}), "not aligned"),
        (lambda t: t.update({0: t[7]}), "shares memory with tensor with uid 0"),
        (lambda t: t.update(workspace=room(100)), "workspace has 100 bytes"),
        (lambda t: t.update(workspace=room(2**20)[1:]), "aligned"),
        (lambda t: t.update(workspace=room(2**20)[::2]), "contiguous"),
        (
            lambda t: t.update(workspace=(w := torch.empty(2**18))) or t.update({0: w[:288].view(IMAGE)}),
            "shares memory",
        ),
    ],
)
def test_execute_checks_everything_before_it_launches(spoil, cause):
    graph = residual_block()
    tensors = buffers(graph, "cpu")
    output = tensors[7]
    spoil(tensors)
    workspace = tensors.pop("workspace", None)
    with pytest.raises(tridnn.TridnnError, match=cause):
        graph.build("cpu").execute(tensors, workspace)
    assert output.isnan().all()


def test_given_a_workspace_it_allocates_nothing(device):
    graph = residual_block()
    plan, tensors = graph.build(device=device), buffers(graph, device)
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)

    def allocations(*arguments):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            plan.execute(tensors, *arguments)
        return sum("empty" in event.name for event in profile.events())

    assert (allocations(workspace), allocations()) == (0, 1)


@pytest.mark.interpreter
def test_a_plan_outlives_changes_to_its_graph():
    graph = chain(2)
    plan, tensors = graph.build(), buffers(graph, "cpu")
    graph.output(1, torch.float16)
    plan.execute(tensors)
    torch.testing.assert_close(tensors[2], tensors[0].tanh().tanh())


@pytest.mark.interpreter
def test_autograd_notices_an_output_that_it_had_saved():
    graph = chain(1)
    tensors = buffers(graph, "cpu")
    loss = (torch.ones((), requires_grad=True) * tensors[1]).sum()
    graph.build().execute(tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_it_can_be_captured_and_replayed():
    graph = residual_block(torch.bfloat16)
    graph.output(graph.pointwise("mul", 7, graph.scalar(3)))
    plan, tensors = graph.build(), buffers(graph, "cuda")
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        plan.execute(tensors, workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    tensors[0].normal_()
    captured.replay()
    replayed = tensors[9].clone()
    tensors[9].zero_()
    plan.execute(tensors)
    assert torch.equal(replayed, tensors[9]) and torch.equal(replayed, tensors[7] * 3) and replayed.any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda g: g.pointwise("add", 0, name="lonely"), "node 'lonely': 'add' is a binary operation"),
        (lambda g: g.pointwise("add"), "an operand is missing"),
        (lambda g: g.pointwise("add", 0, 42), "no tensor has uid 42"),
        (lambda g: g.pointwise("add", 0, torch.ones(1)), "no tensor has uid"),
        (lambda g: g.pointwise("add", 0, 1), "do not broadcast"),
        (lambda g: g.pointwise("relu", 0, elu_alpha=2), "takes no parameter elu_alpha"),
        (lambda g: g.pointwise("relu", 0, relu_upper_clip="six"), "must be a number"),
        (lambda g: g.pointwise("relu", 0, out=1), "must have dims"),
        (lambda g: g.conv_forward(0, 1, stride=0), "stride must be at least 1"),
        (lambda g: g.conv_forward(0, 2), "no multiple"),
        (lambda g: g.conv_backward_data(3, 1), "give them"),
        (lambda g: g.conv_backward_weights(0, 3, (16, 8, 2, 2)), "must have shape"),
        (lambda g: g.tensor(IMAGE, uid=0), "uid is repeated"),
        (lambda g: g.tensor(IMAGE, torch.uint8), "no type torch.uint8"),
        (lambda g: g.tensor(IMAGE, name=None), "its name must be a string"),
        (lambda g: g.pointwise("abs", 0, name=5), "its name must be a string"),
        (lambda g: g.tensor_like([1.0]), "takes a tensor, not list"),
        (lambda g: g.scalar("half"), "value must be a number"),
        (lambda g: g.tensor((2, 0)), "must be positive"),
        (lambda g: g.scalar(float("nan")), "finite value"),
        (lambda g: g.scalar(1e5, torch.float16), "range of torch.float16"),
        (lambda g: g.output(4, strides=(0, 0, 0, 0)), "overlap"),
    ],
)
def test_a_bad_call_names_the_cause_and_changes_nothing(call, cause):
    graph = conv_bias_relu()
    with pytest.raises(tridnn.TridnnError, match=cause):
        call(graph)
    assert graph.to_json() == conv_bias_relu().to_json()


@pytest.mark.interpreter
def test_find_searches_each_step_within_the_limit_and_the_plan_takes_the_quickest():
    graph = Graph()
    x = graph.pointwise("abs", graph.tensor((2, 4, 4, 4)))
    graph.output(graph.conv_backward_weights(x, graph.tensor((2, 4, 4, 4)), (4, 4, 1, 1)))
    with tridnn.options(workspace_limit=512):
        found = graph.find()
        assert [step[0].outcome for step in found] == ["verified"] * 2
        assert all(each.workspace_bytes == 0 for step in found for each in step)
        assert [step.candidates[0].config for step in graph.explain()] == [step[0].config for step in found]
        assert graph.build().workspace_bytes == 512


@pytest.mark.interpreter
def test_check_numerics_names_the_step():
    graph = Graph()
    graph.output(graph.pointwise("abs", graph.pointwise("div", graph.tensor([4]), graph.scalar(0))))
    with tridnn.options(check_numerics=True), pytest.raises(tridnn.TridnnError, match="pointwise forward fp32 div"):
        graph.build().execute(buffers(graph, "cpu"))
