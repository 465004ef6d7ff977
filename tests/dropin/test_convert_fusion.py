"""What `convert` does to norms, pooling and softmax, and to neighbours that can be fused."""

import copy
import io

import pytest
import torch
from torch import nn

import tridnn


@pytest.fixture
def pair(device):
    """A model, its converted copy, and an input."""
    model = nn.Sequential(
        *(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8, momentum=None), nn.ReLU6(inplace=True)),
        *(nn.MaxPool2d(2), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.Conv2d(8, 8, 1), nn.LeakyReLU(0.2), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2), nn.LogSoftmax(1)),
    ).to(device, torch.float64)
    for tensor in model[1].state_dict().values():
        tensor.add_(torch.rand(tensor.shape).to(tensor))
    tridnn.report(reset=True)
    return model, tridnn.convert(copy.deepcopy(model)), torch.randn(2, 4, 8, 8, device=device, dtype=torch.float64)


def forward_calls():
    layers = [row.layer.split() for row in tridnn.report().served if " forward " in row.layer]
    return [" ".join([words[0], *(word[11:] for word in words if word.startswith("activation="))]) for words in layers]


def test_training_fuses_each_norm_with_its_activation(pair):
    model, converted, x = pair
    with tridnn.options(strict=True):
        for each in (model, converted):
            each(x).square().sum().backward()
    relu6 = "relu,upper:6.0"
    assert forward_calls() == [f"conv_norm {relu6}", "pool", "norm silu", "conv", "pool", "pool", "softmax"]
    torch.testing.assert_close(converted.state_dict(), model.state_dict())
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (converted, model)))


@torch.no_grad()
def test_inference_folds_a_batch_norm_into_its_convolution(pair):
    model, converted, x = pair
    saved = io.BytesIO()
    torch.save(converted, saved)
    converted = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    torch.testing.assert_close(converted.eval()(x), model.eval()(x))
    assert forward_calls()[:4] == ["conv relu,upper:6.0", "pool", "norm silu", "conv relu,slope:0.2"]


@torch.no_grad()
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_hook_still_sees_its_layer(pair, place):
    seen = []
    for each in pair[:2]:
        each.eval()[place].register_forward_hook(lambda module, inputs, output: seen.append(output.clone()))
        each(pair[2])
    torch.testing.assert_close(*seen)


def test_an_invalid_call_gets_pytorchs_error_and_is_counted_once_by_the_norm(device):
    model = tridnn.convert(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())).to(device)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        model(torch.ones(1, 3, device=device))
    assert model[0].num_batches_tracked == 1


@pytest.mark.interpreter
@pytest.mark.parametrize("way", ["subclass", "fx", "compile"])
def test_a_converted_model_keeps_pytorchs_features(way):
    class Image(torch.Tensor):
        pass

    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Softmax(1))
    converted, x = tridnn.convert(copy.deepcopy(model)), torch.randn(2, 2, 4, 4)
    if way == "subclass":
        x = x.as_subclass(Image)
    elif way == "fx":
        converted = torch.fx.symbolic_trace(converted)
    else:
        converted = torch.compile(converted, backend="aot_eager", fullgraph=True)
    tridnn.report(reset=True)
    y = converted(x)
    assert type(y) is type(x)
    assert forward_calls() == ["conv", "norm", "pool", "softmax"]
    torch.testing.assert_close(y, model(x))


@pytest.mark.interpreter
def test_a_jacobian_in_one_backward_pass():
    model = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool1d(2), nn.Softmax(1))
    x = torch.randn(1, 4, 4)
    expected = torch.autograd.functional.jacobian(model, x)
    with tridnn.options(strict=True):
        found = torch.autograd.functional.jacobian(tridnn.convert(model), x, vectorize=True)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", [nn.LazyBatchNorm2d, nn.LazyInstanceNorm2d, nn.Softmax2d])
def test_further_kinds_of_layer(kind, device):
    theirs, ours, x = kind().to(device), tridnn.convert(kind().to(device)), torch.randn(2, 3, 4, 4, device=device)
    tridnn.report(reset=True)
    for _ in range(2):
        torch.testing.assert_close(ours(x), theirs(x))
    assert [row.calls for row in tridnn.report().served] == [2]


def test_a_relu6_keeps_the_bounds_that_it_was_given(device):
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU6()).to(device), torch.randn(9, 3, device=device)
    model[1].min_val, model[1].max_val = -0.5, 1.0
    expected = model(x)
    torch.testing.assert_close(tridnn.convert(model)(x), expected)


@torch.no_grad()
def test_a_batch_norm_of_other_channels_is_not_folded(device):
    model = tridnn.convert(nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(5))).to(device).eval()
    with pytest.raises(RuntimeError, match="running_mean should contain 4 elements"):
        model(torch.ones(1, 2, 3, device=device))


def test_a_convolution_with_its_norm_has_second_derivatives(device):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.SiLU()).to(device, torch.float64)
    x, results = torch.randn(2, 2, 4, device=device, dtype=torch.float64, requires_grad=True), []
    for each in (tridnn.convert(copy.deepcopy(model)), model):
        (gradient,) = torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(gradient.square().sum(), [x, *each.parameters()]))
    torch.testing.assert_close(*results)
    assert tridnn.report().served[0].layer.startswith("conv_norm")


def test_a_convolution_that_leaves_one_value_per_channel_gets_pytorchs_error(device):
    model = tridnn.convert(nn.Sequential(nn.Conv1d(2, 3, 4), nn.BatchNorm1d(3))).to(device)
    with pytest.raises(ValueError, match="Expected more than 1 value per channel"):
        model(torch.ones(1, 2, 4, device=device))
    assert model[1].num_batches_tracked == 1
