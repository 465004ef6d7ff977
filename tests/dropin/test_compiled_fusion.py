"""`enable()` with plain `torch.compile`: what is fused, and that the results are those of float64."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tridnn
from tridnn.bindings import launch
from tridnn.bindings.fallback import pytorch_operators
from tridnn.core.options import current_env
from tridnn.runtime import stats


@pytest.fixture(autouse=True)
def compiling(fresh_start):
    """A cached graph would run no pass. Without vector code, the C++ compiler is quicker."""
    with config.patch({"fx_graph_cache": False, "cpp.simdlen": 1}):
        tridnn.enable()
        yield


@pytest.fixture
def by_definition(monkeypatch):
    """For tests of the passes alone: each call is validated, and its definition then stands in for its kernels."""

    def run(op, tensors, attrs):
        stats.count_served((str(problem), "") for problem in launch.describe(op, tensors, attrs, current_env())[1])
        with torch.no_grad(), pytorch_operators():
            return op.eager_as_inferred(tensors, attrs)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(launch, "_launch", run)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 1), norm(outputs)
        self.relu, self.downsample = nn.ReLU(inplace=True), nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs))

    def forward(self, x):
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


def resnet(width=16):
    stem = nn.Conv2d(3, width, 3, padding=1), nn.GroupNorm(4, width), nn.Hardswish(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, Block(width, width), Block(width, 2 * width, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def outcome(model, run, x):
    x = x.clone().requires_grad_(torch.is_grad_enabled())
    y = run(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], allow_unused=True) if y.grad_fn else ()
    return y, gradients, copy.deepcopy(model.state_dict())


def check(model, *inputs, **options):
    """Against PyTorch in float64, on each input in turn. Gives the refusal of each pattern."""
    reference = copy.deepcopy(model).to("cpu", torch.float64)  # on a GPU, PyTorch's hardswish has an fp32 sixth
    compiled = torch.compile(model.to(inputs[0].device, torch.float64), fullgraph=True, **options)
    for x in inputs:
        with pytorch_operators(), torch.autograd.set_multithreading_enabled(False):
            expected = outcome(reference, reference, x.cpu().double())
        found = outcome(model, compiled, x.double())
        assert_close(found, expected, check_device=False)
        assert found[0].dim_order() == expected[0].dim_order()
    assert not tridnn.report().fallbacks
    return {row.pattern.partition(": ")[2]: row.refusal for row in tridnn.report().fusions}


def served():
    return [row.layer for row in tridnn.report().served]


def test_a_resnet_in_training_and_in_inference(device):
    model, x = resnet(), torch.randn(2, 3, 8, 8, device=device)
    assert check(model, x, x) == {
        "group_norm + hardswish": None,
        "batch_norm + relu": None,
        "batch_norm + iadd + relu": None,
        "convolution + norm": None,
        "convolution_backward + norm_backward": None,
        "convolution_backward + add + norm_backward": None,
        "convolution_backward + add": None,
    }
    is_decomposed = torch.ops.aten.max_pool2d_with_indices_backward.default in select_decomp_table()
    assert any(layer.startswith("pool backward") for layer in served()) != is_decomposed
    assert sum("x=2x16x4x4:last" in layer and "masked=yes" in layer for layer in served()) == 2
    tridnn.report(reset=True)
    with torch.no_grad():
        check(model.eval(), x)
    assert [layer.split()[0] for layer in served()] == ["conv_norm", *["conv"] * 5]


class Layers(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv1, self.conv2, self.function = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, padding=1), forward
        self.bn, self.gn = nn.BatchNorm2d(16), nn.GroupNorm(2, 16)

    def forward(self, x):
        return self.function(self, x)


def one_norm_twice(self, x):
    return self.conv1(self.bn(self.conv1(x)).add_(self.bn(self.conv2(x))).relu_())


@torch.no_grad()
def input_changed_between(self, x):
    y = self.conv1(x)
    return self.gn(y) + y.mul_(2)


def residual_changed_later(self, x):
    y = self.conv2(x)
    return functional.silu(self.gn(self.conv1(x)) + y) * y.mul_(2)


def residual_from_the_result(self, x):
    y = self.conv1(x)
    return functional.relu(y.sin() + self.bn(y))


def gated(self, x):
    y = functional.silu(self.bn(self.conv1(x)))
    return y * y.mean((2, 3), keepdim=True)


def reads_strides(self, x):
    return self.gn(self.conv1(x)).as_strided((2, 40), (3, 2)) * 2


def gives_a_view(self, x):
    return self.gn(self.conv1(x))[:, 1:]


@torch.no_grad()
def input_dies_at_the_peak(self, x):
    return self.gn(self.conv2(self.conv1(x)))


@torch.no_grad()
def input_dies_below_the_peak(self, x):
    return self.gn(self.conv2(self.conv1(x.repeat(1, 1, 2, 2))[:, :, :1].sin()))


def checkpointed(self, x):
    def block(x):
        return functional.relu(self.bn(self.conv1(x)) + x)

    # An eager recomputation would update the running statistics again.
    return self.conv2(checkpoint(block, x, use_reentrant=False) if torch.compiler.is_compiling() else block(x))


CASES = {
    one_norm_twice: ("batch_norm + add_", "could change an operand"),
    input_changed_between: ("group_norm + add", "could change an operand"),
    residual_changed_later: ("group_norm + add + silu", None),
    residual_from_the_result: ("convolution + norm", "another reader"),
    gated: ("batch_norm + silu", "Inductor merges it"),
    reads_strides: ("convolution + norm", None),
    gives_a_view: ("convolution + norm", None),
    input_dies_at_the_peak: ("convolution + norm", "peak memory"),
    input_dies_below_the_peak: ("convolution + norm", None),
    checkpointed: ("batch_norm + add + relu", None),
}


@pytest.mark.parametrize("forward", CASES)
def test_what_fuses_and_what_must_not(by_definition, forward):
    pattern, refusal = CASES[forward]
    found = check(Layers(forward), torch.randn(2, 16, 3, 3))
    assert refusal in found[pattern] if refusal else found[pattern] is None, found


def test_interpolation_stays_channels_last_and_its_gradient_is_a_gather(by_definition):
    def upsampled(self, x):
        return self.conv2(functional.interpolate(self.conv1(x), scale_factor=1.5, mode="bilinear"))

    check(Layers(upsampled), torch.randn(2, 16, 3, 4))
    assert [":last" in layer for layer in served() if layer.startswith("interpolate")] == [True, True]


def test_dynamic_shapes_compile_once(by_definition):
    counters.clear()
    found = check(Block(16, 32, 2), torch.randn(2, 16, 5, 7), torch.randn(3, 16, 9, 6), dynamic=True)
    assert found["convolution + norm"] is None and counters["stats"]["unique_graphs"] == 1


def test_distributed_data_parallel_splits_the_graph_into_buckets(by_definition, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, x = nn.Sequential(Block(128, 128), Block(128, 128)).double(), torch.randn(2, 128, 3, 3).double()
    reference = copy.deepcopy(model)
    with pytorch_operators():
        reference(x).sin().sum().backward()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        counters.clear()
        torch.compile(nn.parallel.DistributedDataParallel(model))(x).sin().sum().backward()
    finally:
        distributed.destroy_process_group()
    assert counters["aot_autograd"]["total"] > 1 and any("masked=yes" in layer for layer in served())
    assert_close(*([each.grad for each in m.parameters()] + list(m.buffers()) for m in (model, reference)))


class Counting(CustomGraphPass):
    convolutions = 0

    def __call__(self, graph):
        Counting.convolutions += len(graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default))

    def uuid(self):
        return "counting"


@torch.no_grad()
def test_the_passes_live_beside_the_users_are_in_the_cache_key_and_go_with_disable(
    by_definition, monkeypatch, tmp_path
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = nn.Conv2d(8, 8, 1, bias=False), torch.randn(1, 8, 2, 2)

    def run():
        torch.compiler.reset()
        with config.patch(fx_graph_cache=True, post_grad_custom_post_pass=(theirs := Counting())):
            y = torch.compile(lambda x: model(x) + x)(x)
            assert config.post_grad_custom_post_pass is theirs
        return y

    expected = run()
    counters.clear()
    run()
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert all("residual" in layer for layer in served()) and served()
    tridnn.disable()
    tridnn.report(reset=True)
    before = Counting.convolutions
    assert_close(run(), expected)
    assert Counting.convolutions == before + 1 and not served()


def test_after_disable_a_compiled_model_runs_on_pytorch(by_definition):
    model, x = Block(16, 16).double(), torch.randn(2, 16, 3, 3).double()
    reference, compiled = copy.deepcopy(model), torch.compile(model)
    outcome(model, compiled, x), outcome(reference, reference, x)
    tridnn.disable()
    tridnn.report(reset=True)
    assert_close(outcome(model, compiled, x), outcome(reference, reference, x))
    assert not served()


def losses(model, run, steps=20):
    """The labels can be learnt and the steps are short, so that training does not magnify rounding."""
    labels, found = torch.arange(32, device="cuda") % 4, []
    x = torch.randn(32, 3, 64, 64, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
    x = (x + functional.one_hot(labels)[:, :3, None, None]).to(next(model.parameters()).dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=x.dtype != torch.float64):
            loss = functional.cross_entropy(run(x), labels)
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["default", "reduce-overhead", "convert"])
def test_training_under_autocast_follows_the_loss_curve_of_float64(way):
    model = resnet(64).cuda()
    reference = copy.deepcopy(model).double()
    run = (
        tridnn.convert(model.to(memory_format=torch.channels_last))
        if way == "convert"
        else torch.compile(model, mode=way)
    )
    found = losses(model, run)
    assert (
        "tma_epilogue" in {row.solver for row in tridnn.report().served} or torch.cuda.get_device_capability()[0] != 9
    )
    tridnn.disable()
    expected = losses(reference, reference)
    assert expected[-1] < 0.8 * expected[0]
    assert_close(found, expected, rtol=0.01, atol=0)
    assert_close(
        [*map(torch.Tensor.double, model.buffers())],
        [*map(torch.Tensor.double, reference.buffers())],
        rtol=0.03,
        atol=0.01,
    )


@pytest.mark.gpu
def test_deterministic_training_repeats_its_bits():
    model = resnet(64).cuda()
    start, compiled, runs = copy.deepcopy(model.state_dict()), torch.compile(model), []
    with tridnn.options(deterministic=True):
        for _ in range(2):
            model.load_state_dict(start)
            losses(model, compiled, steps=3)
            runs.append(copy.deepcopy(model.state_dict()))
    assert_close(*runs, rtol=0, atol=0)
