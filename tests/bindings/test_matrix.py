"""Every operation, by every way in, under every transform and tool of PyTorch's: the results are PyTorch's own."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tridnn
from support.layers import LAYERS, WAYS, make, step, switched
from support.models import calls

pytestmark = [pytest.mark.usefixtures("fresh_start"), pytest.mark.filterwarnings("ignore")]


class Annotated(torch.Tensor):
    """As the tensors of MONAI and torchvision, which carry their class through every function."""


def larger(x):
    """Another batch size and, where the layer allows, another length."""
    x = torch.cat([x, x.cos()[:1]])
    return torch.cat([x, x.sin()[..., :1]], -1) if x.shape[1] == 4 else x


def loss_of(model):
    def loss(parameters, x):
        buffers = {name: each.clone() for name, each in model.named_buffers()}
        return functional_call(model, (parameters, buffers), x).square().sum()

    return loss


def inference_mode(model, x):
    with torch.inference_mode():
        return model(x.clone())


def gradient_penalty(model, x):
    tensors = [x.detach().requires_grad_(), *model.parameters()]
    first = torch.autograd.grad(model(tensors[0]).square().sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), tensors)


def forward_mode(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def per_sample_gradients(model, x):
    return vmap(grad(loss_of(model), (0, 1)), (None, 0))(dict(model.named_parameters()), torch.stack([x, x.cos()]))


def ensemble(model, x):
    stacked = {name: torch.stack([each, -each]) for name, each in model.named_parameters()}
    return vmap(loss_of(model))(stacked, torch.stack([x, x.cos()]))


def gradient_of_gradient(model, x):
    return grad(lambda x: grad(loss_of(model), 1)({}, x).square().sum())(x)


def hessian_times_vector(model, x):
    return jvp(lambda x: grad(loss_of(model), 1)({}, x), (x,), (x.cos(),))


def batched_backward(model, x):
    y = model(x := x.detach().requires_grad_())
    return torch.autograd.grad(y, x, torch.stack([y, y.cos()]).detach(), is_grads_batched=True)


def checkpointed(model, x):
    return step(model, x, lambda x: checkpoint(model, x, use_reentrant=False))


def compiled(model, x):
    torch.compiler.reset()
    whole = not isinstance(model.layer, nn.RNNBase)  # PyTorch breaks the graph at its own recurrent layers
    return step(model, x, torch.compile(model, backend="aot_eager", fullgraph=whole, dynamic=True))


def exported(model, x):
    return torch.export.export(model, (x,)).module()(x.cos())


def made_fx(model, x):
    return make_fx(model)(x)(x.cos())


def symbolically_traced(model, x):
    return torch.fx.symbolic_trace(model)(x)


def jit_traced(model, x):
    traced = torch.jit.trace(model, x, check_trace=False)
    return step(model, larger(x), traced)


def faked(model, x):
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        y = functional_call(
            model, {name: mode.from_tensor(each) for name, each in model.state_dict().items()}, mode.from_tensor(x)
        )
    return torch.tensor(y.shape), model(x)


def subclassed(model, x):
    y = model(x.as_subclass(Annotated))
    return y.as_subclass(torch.Tensor), torch.tensor(type(y) is Annotated)


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x.detach().requires_grad_()).sum().backward()
    # PyTorch's own count of a recurrent layer depends on its backend. Ours is held to the arithmetic, below.
    return torch.tensor(0 if model.is_recurrent else counter.get_total_flops())


# With each tool: whether some operation needs a counted fallback.
TOOLS = {
    step: False,
    inference_mode: False,
    gradient_penalty: True,
    forward_mode: True,
    per_sample_gradients: True,
    ensemble: True,
    gradient_of_gradient: True,
    hessian_times_vector: True,
    batched_backward: False,
    checkpointed: False,
    compiled: False,
    exported: False,
    made_fx: False,
    symbolically_traced: False,
    jit_traced: False,
    faked: False,
    subclassed: False,
    flops: False,
}


def on_pytorch(tool, model, x):
    """PyTorch's recurrent layers lack most transforms, so there the definition stands in: its cells, step by step."""
    if not (model.is_recurrent and (TOOLS[tool] or tool in (batched_backward, made_fx))):
        return tool(copy.deepcopy(model), x)
    model = copy.deepcopy(model)
    model.function = by_definition
    return tool(model, x)


def by_definition(layer, x):
    x, outputs = x.transpose(0, 1) if layer.batch_first else x, []
    h, c = x.new_zeros(x.shape[1], layer.proj_size or 4), x.new_zeros(x.shape[1], 4)
    for row in x:
        inputs, recurrent = row @ layer.weight_ih_l0.T + layer.bias_ih_l0, h @ layer.weight_hh_l0.T + layer.bias_hh_l0
        if layer.mode == "GRU":
            r, z = (inputs + recurrent)[:, :8].sigmoid().chunk(2, 1)
            h = z * h + (1 - z) * (inputs[:, 8:] + r * recurrent[:, 8:]).tanh()
        else:
            i, f, g, o = (inputs + recurrent).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            h = h @ layer.weight_hr_l0.T if layer.proj_size else h
        outputs.append(h)
    return (torch.stack(outputs, int(layer.batch_first)),)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("name", LAYERS)
def test_every_way_in(device, name, tool):
    model, x = make(name, device)
    if name == "batch norm" and tool in (per_sample_gradients, ensemble):
        torch.func.replace_all_batch_norm_modules_(model)  # as PyTorch asks: vmap cannot update running statistics
    expected = on_pytorch(tool, model, x)
    # The compiler is slow, and sees the same call after `convert` as through our functions.
    for way in WAYS[:2] if tool is compiled else WAYS:
        tridnn.disable()
        tridnn.report(reset=True)
        # On a GPU, PyTorch's recurrent module asks for its weights' addresses for cuDNN's sake, and vmap has none.
        with torch.backends.cudnn.flags(enabled=not (model.is_recurrent and tool in (per_sample_gradients, ensemble))):
            found = tool(switched(model, name, way), x)
        assert_close(found, expected, rtol=1e-6, atol=1e-7, msg=lambda text, way=way: f"{way}: {text}")
        fallbacks = tridnn.report().fallbacks
        assert not fallbacks or (TOOLS[tool] and "conv" not in name), way
        assert calls() or fallbacks or (way == "enable" and tool in (compiled, exported, made_fx)), way


@pytest.mark.parametrize("way", WAYS)
def test_flops_are_those_of_the_arithmetic(device, way):
    conv, lstm = nn.Conv2d(2, 4, 3, device=device), nn.LSTM(3, 4, device=device)
    if way == "enable":
        tridnn.enable()
    conv, lstm = (layer if way == "enable" else tridnn.convert(layer) for layer in (conv, lstm))
    for layer, shape, expected in ((conv, (1, 2, 5, 5), 1296), (lstm, (3, 2, 3), 1344)):
        with tridnn.options(strict=True), FlopCounterMode(display=False) as counter:
            y = layer(torch.randn(shape, device=device, requires_grad=True))
            assert counter.get_total_flops() == expected
            y[0].sum().backward()
        assert counter.get_total_flops() == 3 * expected


@pytest.mark.parametrize("way", WAYS)
def test_a_gradient_penalty_with_cudnn_switched_off(device, way):
    model, x = make("lstm", device)
    with torch.backends.cudnn.flags(enabled=False):
        expected = gradient_penalty(model, x)
        assert_close(gradient_penalty(switched(model, "lstm", way), x), expected)


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, data, batch_sizes):
        y, (h, _) = self.layer(PackedSequence(data, batch_sizes))
        return y.data, h


@pytest.mark.parametrize("proj_size", [0, 2])
def test_a_trace_of_packed_sequences_serves_other_lengths(device, proj_size):
    model = Packed(nn.LSTM(3, 4, proj_size=proj_size, device=device, dtype=torch.float64))
    x = torch.randn(4, 3, 3, device=device, dtype=torch.float64)
    example, other = pack_padded_sequence(x[:, :2], [3, 2])[:2], pack_padded_sequence(x, [4, 2, 1])[:2]
    expected = model(*other)
    assert_close(torch.jit.trace(tridnn.convert(model), example)(*other), expected)


def test_second_derivatives_of_packed_bidirectional_layers(device):
    model = Packed(nn.LSTM(2, 3, 2, bidirectional=True, dtype=torch.float64))
    data, batch_sizes = pack_padded_sequence(torch.randn(2, 2, 2, dtype=torch.float64), [2, 1])[:2]

    def penalty(model, data):
        (first,) = torch.autograd.grad(model(data, batch_sizes)[0].sin().sum(), data, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [data, *model.parameters()])

    expected = penalty(model, data.requires_grad_())
    assert_close(penalty(tridnn.convert(model).to(device), data.to(device)), expected, check_device=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("layers", [None, {nn.LSTM, nn.GRU}], ids=["default", "named"])
def test_dynamic_quantisation_finds_a_converted_layer(kind, layers):
    model, x = nn.Sequential(kind(3, 4)), torch.randn(2, 2, 3)
    expected = torch.ao.quantization.quantize_dynamic(model, layers)
    found = torch.ao.quantization.quantize_dynamic(tridnn.convert(model), layers)
    assert type(found[0]) is type(expected[0]) is not kind
    assert_close(found(x), expected(x))


def test_tools_that_look_up_a_layer_by_its_type():
    model = tridnn.convert(nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU())).eval()
    x = torch.randn(2, 2, 3)
    assert_close(torch.ao.quantization.fuse_modules(model, [["0", "1"]])(x), model(x))
    assert isinstance(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))[1], nn.SyncBatchNorm)


def test_torchscript_compiles_a_converted_model_as_the_original(device):
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.Softmax(1)).to(device)
    x, file = torch.randn(2, 2, 4, device=device), io.BytesIO()
    expected = model(x)
    torch.jit.save(scripted := torch.jit.script(tridnn.convert(model)), file)
    assert_close(scripted(x), expected)
    assert_close(model(x), expected)
    assert calls() == 3  # the convolution, the norm and the ReLU are one


def test_a_trace_keeps_no_setting_that_came_from_a_size(device):
    def layers(library, x):
        return library.avg_pool2d(x, x.shape[1:])

    traced = torch.jit.trace(lambda x: layers(tridnn, x), torch.randn(1, 2, 4, device=device))
    x = torch.randn(2, 3, 8, device=device)
    assert_close(traced(x), layers(nn.functional, x))


@pytest.mark.parametrize("name", ["gru", "adaptive pool"])
def test_a_fallback_is_traced_for_any_size(name):
    model, x = make(name, "cpu")
    other = torch.cat([x, x.cos()], -2)
    assert_close(torch.jit.trace(switched(model, name, "convert"), x)(other), model(other))


@pytest.mark.interpreter
def test_a_fallback_inside_a_mode_does_not_come_back_to_the_override():
    layer, x = nn.RNN(2, 2, dtype=torch.complex64), torch.randn(2, 1, 2, dtype=torch.complex64)
    expected = layer(x)
    with tridnn.enable(), FlopCounterMode(display=False):
        assert_close(layer(x), expected)


@pytest.mark.interpreter
def test_the_input_of_a_global_average_may_change_in_place():
    h = torch.randn(1, 2, 2, 2, requires_grad=True) * 1
    y = tridnn.adaptive_avg_pool2d(h, 1)
    assert torch.equal(torch.autograd.grad(y.sum(), h, retain_graph=True)[0], torch.full_like(h, 0.25))
    h.relu_()
    y.sum().backward()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["conv", "gru"])
def test_a_fallback_frees_its_tensors_without_the_garbage_collector(name, way):
    model, x = make(name, "cpu")
    model, alive = switched(model, name, way), weakref.ref(x)
    model(x.cos())
    gc.disable()
    try:
        model(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
