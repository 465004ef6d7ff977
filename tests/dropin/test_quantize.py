"""`quantize`: which layers run in 8 bits, what passes between them, and how close the results stay."""

import copy
import dataclasses
import io
import math

import pytest
import torch
from torch import nn

import tridnn
from tridnn.core.problem import Problem
from tridnn.dropin.quantization.calibration import Histogram

pytestmark = pytest.mark.usefixtures("fresh_start")


def conv_norm(inputs, outputs, size):
    norm = nn.BatchNorm2d(outputs)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, padding=size // 2), norm)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.idle = conv_norm(32, 32, 1), conv_norm(32, 32, 1), nn.Dropout()

    def forward(self, x):
        y = self.second(self.idle(self.first(x).relu()))
        y += x
        return y.relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = conv_norm(3, 32, 3), nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(32, 10))

    def features(self, x):
        return self.blocks(self.stem(x).relu())

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


def batches(channels=3, count=2):
    return [torch.randn(2, channels, 4, 4) for _ in range(count)]


def distance(quantized, model, x):
    with torch.no_grad():
        expected = model.eval()(x.clone())
        return float((quantized(x.clone()) - expected).norm() / expected.norm())


def dtypes(quantized):
    return {row.name: row.dtype for row in quantized.report().layers}


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.int8, 0.02), (torch.float8_e4m3fn, 0.06), (torch.float8_e5m2, 0.12)]
)
def test_results_follow_the_model_and_it_stays_as_it_was(dtype, bound):
    model = Net()
    before = copy.deepcopy(model.state_dict())
    quantized = tridnn.quantize(model, iter(batches()), dtype=dtype)
    assert model.training and all(map(torch.equal, before.values(), model.state_dict().values()))
    assert 0 < distance(quantized, model, batches()[0]) < bound
    stem, *others = quantized.report().layers
    assert (stem.name, stem.dtype, stem.error) == ("stem.0", torch.float32, None)
    assert len(others) == 4 and all(row.dtype == dtype and 0 < row.error < bound for row in others)
    assert "4 of 5 convolutions run in 8 bits" in str(quantized.report())


def test_8_bits_pass_from_block_to_block(device, monkeypatch):
    model = Net().eval().to(device, torch.bfloat16, memory_format=torch.channels_last)
    x = batches()[0].to(device, torch.bfloat16, memory_format=torch.channels_last)
    with monkeypatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)  # PyTorch calibrates sooner
        quantized = tridnn.quantize(model, [x])
    tridnn.report(reset=True)
    with tridnn.options(strict=True):
        assert distance(quantized, model, x) < 0.03
    served = [Problem.parse(row.layer) for row in tridnn.report().served for _ in range(row.calls)]
    results = sorted(f"{each.primitive} {each.precision} {each.outputs['y'].dtype}" for each in served)
    assert results == [
        "conv bf16 torch.bfloat16",
        "conv int8 torch.bfloat16",
        *["conv int8 torch.int8"] * 3,
        "quantize bf16 torch.int8",
    ]


def test_a_state_dict_restores_it_and_no_other_type_takes_that():
    saved, x = tridnn.quantize(Net(), batches()), batches()[0]
    torch.save(saved.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    loaded = tridnn.quantize(Net(), [torch.zeros(1, 3, 4, 4)])
    loaded.load_state_dict(state)
    assert torch.equal(loaded(x), saved(x)) and torch.equal(copy.deepcopy(saved)(x), saved(x))
    assert loaded.report() == saved.report()
    with pytest.raises(RuntimeError, match="weight_e4m3"):
        tridnn.quantize(Net(), [x], torch.float8_e4m3fn).load_state_dict(state)


def sensitive_net():
    """One huge input channel, which its reader ignores, leaves the others no steps. The logits share an offset."""
    model = Net()
    with torch.no_grad():
        model.blocks[0].first[1].bias[0] = 1e4
        model.blocks[0].second[0].weight *= 10
        model.blocks[0].second[0].weight[:, 0] = 0
        model.head[1].bias += 1e3
    return model


def test_a_layer_that_would_spoil_the_outputs_stays_wide():
    model, calibration = sensitive_net(), batches()
    careful, careless = (tridnn.quantize(model, calibration, **given) for given in ({}, {"tolerance": math.inf}))
    assert careful.report().error < 0.02 and careless.report().error > 0.1
    assert [row.name for row in careful.report().layers if row.refusal and "`tolerance`" in row.refusal] == [
        "blocks.0.first.0",
        "blocks.0.second.0",
    ]
    assert "2 of 5" in str(careful.report()) and "4 of 5" in str(careless.report())


@pytest.mark.parametrize(("saver", "loader"), [(sensitive_net, Net), (Net, sensitive_net)])
def test_a_state_dict_brings_its_own_choice_of_layers(saver, loader):
    saved, loaded, x = tridnn.quantize(saver(), batches()), tridnn.quantize(loader(), batches()), batches()[0]
    assert dtypes(loaded) != dtypes(saved)
    nn.Sequential(loaded).load_state_dict(nn.Sequential(saved).state_dict())
    assert dtypes(loaded) == dtypes(saved) and torch.equal(loaded(x), saved(x))


@pytest.mark.interpreter
def test_it_compiles_whole(monkeypatch):
    x = batches(32)[0]
    with monkeypatch.context() as patch:
        patch.delenv("TRITON_INTERPRET")
        quantized = tridnn.quantize(Block(), [x])
    with tridnn.options(strict=True):
        assert torch.equal(torch.compile(quantized, backend="aot_eager", fullgraph=True)(x), quantized(x))


class Written(nn.Module):
    """Two wide convolutions, and any `forward`."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
        self.norm, self.function = nn.GroupNorm(4, 32), function

    def forward(self, x):
        return self.function(self, x)


def changes_its_input(self, x):
    y = self.a(x)
    x *= 2
    return y * self.b(x)


@pytest.mark.parametrize(
    "function",
    [
        changes_its_input,
        lambda self, x: self.b(self.a(x) + x.mean((2, 3), keepdim=True)),
        lambda self, x: self.b(self.norm(self.a(x)).relu()),
        lambda self, x: (y := self.a(x)) + self.b(y) * y,
        lambda self, x: self.b(self.a(self.a(x))),
        lambda self, x: self.b(self.a(x)) if x.dim() == 4 else x,
        lambda self, x: self.b(self.a(x)) * (2 if isinstance(x, torch.Tensor) else 1),
    ],
    ids=["in place", "broadcast", "group norm", "wide reader", "twice", "untraceable", "traced wrongly"],
)
@pytest.mark.filterwarnings("ignore:the model's trace")
def test_awkward_models(function):
    model = Written(function)
    quantized = tridnn.quantize(model, batches(32))
    assert dtypes(quantized) == {"a": torch.int8, "b": torch.int8}
    assert distance(quantized, model, batches(32)[0]) < 0.04


@pytest.mark.parametrize("conv", [nn.Conv1d(64, 64, 3, groups=2), nn.Conv3d(32, 32, 3, padding="same", bias=False)])
def test_the_error_of_a_bare_layer_is_the_one_reported(conv):
    x = torch.randn(4, conv.in_channels, *[4] * (conv.weight.dim() - 2))
    quantized = tridnn.quantize(conv, x)
    (row,), y = quantized.report().layers, conv(x).detach()
    assert 0 < distance(quantized, conv, x) == pytest.approx(row.error, rel=1e-3)
    against_spread = row.error * float(y.square().mean().sqrt() / y.std(correction=0))
    assert [row.effect, quantized.report().error] == pytest.approx([against_spread] * 2, rel=1e-3)
    assert quantized.report().error < 0.02


def test_the_layers_that_stay_wide():
    assert set(dtypes(tridnn.quantize(Net(), batches(), keep=["blocks.0"])).items()) == {
        *((name, torch.float32) for name in ("stem.0", "blocks.0.first.0", "blocks.0.second.0")),
        *((name, torch.int8) for name in ("blocks.1.first.0", "blocks.1.second.0")),
    }
    (lone,) = tridnn.quantize(nn.Conv2d(32, 32, 1), batches(32)).report().layers
    assert "lone 1x1" in lone.refusal
    _, unused = (
        tridnn.quantize(Written(lambda self, x: self.a(x) if len(x) else self.b(x)), batches(32)).report().layers
    )
    assert "no calibration batch" in unused.refusal


def test_keep_may_be_a_generator_and_a_dict_one_batch():
    quantized = tridnn.quantize(Written(lambda self, x: self.b(self.a(x))), {"x": batches(32)[0]}, keep=iter("a"))
    assert dtypes(quantized) == {"a": torch.float32, "b": torch.int8}


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_cast_spares_the_scales(dtype):
    x = batches(32)[0]
    quantized = tridnn.quantize(Written(lambda self, x: self.b(self.a(x))), [x], dtype)
    expected = quantized(x)
    assert quantized.half()(x.half()).dtype == torch.half
    assert torch.equal(quantized.float()(x), expected)


def test_a_layer_that_is_called_twice_shares_no_memory_in_the_state():
    state = tridnn.quantize(Written(lambda self, x: self.a(self.a(x))), batches(32), tolerance=0).state_dict()
    assert len({tensor.data_ptr() for tensor in state.values()}) == len(state)


@pytest.mark.filterwarnings("ignore:.*(weight_norm|jit.script)")
def test_layers_with_weight_norm_or_a_script_are_left_as_they_are():
    first, second, third = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
    model = nn.Sequential(nn.utils.weight_norm(first), torch.jit.script(second), third)
    quantized = tridnn.quantize(model, batches(32))
    assert dtypes(quantized) == {"2": torch.int8} and distance(quantized, model, batches(32)[0]) < 0.02


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


def test_the_tolerance_holds_for_any_outputs_or_there_is_a_warning():
    masked = Written(lambda self, x: Output(self.a(x).masked_fill(x > 1, -math.inf)))
    assert dtypes(tridnn.quantize(masked, batches(32), tolerance=1e-4)) == {"a": torch.float32}
    with pytest.warns(UserWarning, match="no floating-point outputs"):
        tridnn.quantize(Written(lambda self, x: self.a(x).argmax(1)), batches(32))


def test_steps_in_the_wrong_order_and_labels_are_named():
    model, (x, labels) = nn.Conv2d(32, 32, 3), batches(32)
    with pytest.raises(tridnn.TridnnError, match="already quantised"):
        tridnn.quantize(tridnn.quantize(model, x), x)
    with pytest.raises(tridnn.TridnnError, match="quantize it first"):
        tridnn.quantize(torch.compile(model, backend="eager"), x)
    with pytest.raises(TypeError, match="no labels"):
        tridnn.quantize(model, [(x, labels)])


def test_int8_clips_an_outlier_and_fp8_does_not():
    histogram = Histogram()
    histogram.add(torch.cat([torch.randn(10**6), torch.tensor([-32.0])]))
    assert 4 < histogram.scale(torch.int8) * 127 < 24
    assert histogram.scale(torch.float8_e4m3fn) * 448 >= 32


def test_the_bias_undoes_the_shift_of_rounded_weights():
    conv, x = nn.Conv2d(32, 32, 3), torch.ones(1, 32, 3, 3)
    assert distance(tridnn.quantize(conv, x, torch.float8_e5m2), conv, x) < 1e-5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": torch.relu}, "takes a torch.nn.Module"),
        ({"dtype": torch.uint8}, "dtype must be one of"),
        ({"calibration_batches": []}, "at least one calibration batch"),
        ({"calibration_batches": [torch.full((1, 32, 4, 4), torch.nan)]}, "a NaN or an infinity to 'a'"),
        ({"tolerance": math.nan}, "tolerance must be a number"),
        ({"keep": ["c"]}, "no such layer"),
        ({"calibration_batches": None}, "calibration_batches must be a list"),
        ({"model": nn.Conv2d(32, 32, 3, device="meta")}, "'weight' is on the meta device"),
        ({"model": nn.Conv2d(32, 32, 3).double()}, "'weight' is float64"),
        (
            {"model": Written(lambda self, x: self.a(x) * self.a.out_channels if len(x) else x)},
            "name that layer in `keep`",
        ),
    ],
)
def test_a_bad_call_names_its_cause(change, cause):
    given = {"model": Written(lambda self, x: self.a(x)), "calibration_batches": batches(32)}
    with pytest.raises(tridnn.TridnnError, match=cause):
        tridnn.quantize(**given | change)
