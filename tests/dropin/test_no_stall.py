"""The bounds on waiting that need no clock. benchmarks/host.py measures the rest."""

import subprocess
import sys

import pytest
import torch

import tridnn
from support.conv_cases import DIRECTIONS
from support.models import Model, assert_near, sample
from support.solving import run_python
from tridnn.core.options import Options
from tridnn.core.problem import Problem
from tridnn.core.target import Target
from tridnn.planner import plans
from tridnn.planner.choice import choose
from tridnn.runtime.signature import Signature

MOST_KERNELS = 8


def test_importing_and_enabling_start_nothing_heavy():
    script = """
import sys, torch
before = set(sys.modules)
import tridnn
tridnn.enable()
heavy = {"triton", "torch._dynamo", "sympy", "rich", "click", "matplotlib"} & (set(sys.modules) - before)
print(sorted(heavy), torch.cuda.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[] False"


def test_a_first_step_imports_neither_sympy_nor_dynamo(tmp_path):
    script = """
import sys, pytest, torch, tridnn
from torch import nn
from support.absent_gpu import pretend
pretend(pytest.MonkeyPatch())
model = nn.Sequential(nn.GroupNorm(2, 4), nn.Softmax(1), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
tridnn.enable()
model(torch.ones(2, 4, 4, 4)).sum().backward()
print(len(tridnn.report().fallbacks), {"sympy", "torch._dynamo"} & set(sys.modules))
"""
    assert run_python("-c", script, TRIDNN_BACKGROUND="1", TRITON_CACHE_DIR=str(tmp_path)).split() == ["12", "set()"]


def meta(shape, dtype, channels_last):
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


# The weight, the settings, and the input for each of 200 steps.
SWEEPS = {
    "lengths": ((256, 256, 3), {"padding": 1}, lambda step: (8, 256, 50 + 7 * step)),
    "depthwise lengths": ((256, 1, 31), {"padding": 15, "groups": 256}, lambda step: (8, 256, 50 + 7 * step)),
    "strided lengths": ((512, 512, 3), {"padding": 1, "stride": 2}, lambda step: (2, 512, 93 + 7 * step)),
    "thin lengths": ((1, 32, 7), {"padding": 3}, lambda step: (1, 32, 930 + 70 * step)),
    "batch sizes": ((256, 256, 3, 3), {"padding": 1}, lambda step: (step, 256, 14, 14)),
    "wide batch sizes": ((512, 512, 3, 3), {"padding": 1}, lambda step: (step, 512, 7, 7)),
    "strided batch sizes": ((64, 3, 7, 7), {"padding": 3, "stride": 2}, lambda step: (step, 3, 224, 224)),
}


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
@pytest.mark.parametrize(
    ("dtype", "channels_last"),
    [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)],
    ids=["channels-first", "channels-last", "tf32"],
)
@pytest.mark.parametrize("sweep", SWEEPS)
def test_200_shapes_need_few_kernels(sweep, dtype, channels_last, direction):
    torch.backends.cudnn.allow_tf32 = True  # `fresh_start` turns it off, and restores it
    weight, settings, shape_at = SWEEPS[sweep]
    w, kernels = meta(weight, dtype, channels_last and len(weight) > 3), set()
    for step in range(1, 201):
        problem = tridnn.ConvProblem.from_tensors(meta(shape_at(step), dtype, channels_last), w, direction, **settings)
        kernels.update(map(Signature.of, choose(problem, Target.named("sm_90"), Options()).schedule.launches))
    assert len(kernels) <= MOST_KERNELS, sorted(signature.kernel.__name__ for signature in kernels)


def kernels_of(*lines):
    chosen = (choose(Problem.parse(line), Target.named("sm_90"), Options()) for line in lines)
    return {Signature.of(launch) for candidate in chosen for launch in candidate.schedule.launches}


# The weight, the settings, and the batch.
AUDIO_LAYERS = {
    "plain": ((256, 256, 3), {"padding": 1}, 8),
    "depthwise": ((256, 1, 31), {"padding": 15, "groups": 256}, 8),
    "strided": ((512, 512, 3), {"padding": 1, "stride": 2}, 2),
    "halving": ((512, 512, 2), {"stride": 2}, 4),
    "dilated": ((64, 64, 7), {"padding": 9, "dilation": 3}, 4),
    "transposed": ((256, 128, 16), {"padding": 4, "stride": 8, "transposed": True}, 2),
    "transposed, in a batch": ((256, 128, 16), {"padding": 4, "stride": 8, "transposed": True}, 16),
    "to a batch of waveforms": ((1, 32, 7), {"padding": 3}, 16),
    "from a waveform": ((512, 1, 10), {"stride": 5}, 4),
    "from a spectrogram": ((384, 80, 3), {"padding": 1}, 4),
    "to a waveform": ((1, 32, 7), {"padding": 3}, 1),
    "1x1": ((512, 256, 1), {}, 8),
    "thin 1x1": ((32, 16, 1), {}, 8),
}
LENGTHS = [int(50 * 320 ** (step / 59)) + step % 8 for step in range(60)]  # from 50 to 16,000
LENGTHS += [length // 8 * 8 for length in LENGTHS[::3]]


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
@pytest.mark.parametrize("layer", AUDIO_LAYERS)
def test_audio_of_any_length_needs_few_kernels(layer, direction):
    weight, settings, batch = AUDIO_LAYERS[layer]
    channels = weight[0] if settings.get("transposed") else weight[1] * settings.get("groups", 1)
    w, *inputs = (meta(shape, torch.bfloat16, False) for shape in (weight, *((batch, channels, n) for n in LENGTHS)))
    kernels = kernels_of(*(str(tridnn.ConvProblem.from_tensors(x, w, direction, **settings)) for x in inputs))
    assert len(kernels) <= MOST_KERNELS, sorted(signature.kernel.__name__ for signature in kernels)


def test_layers_that_differ_only_in_size_share_their_kernels():
    gates = [(wide, thin)[::order] for wide, thin in ((32, 8), (144, 6), (672, 28), (1152, 48)) for order in (1, -1)]
    assert len(kernels_of(*(f"conv {d} bf16 x=128x{c}x1x1 w={k}x{c}x1x1" for c, k in gates for d in DIRECTIONS))) == 6
    dense = (f"conv {d} bf16 x=64x{c}x14x14 w=128x{c}x1x1" for c in range(288, 1024, 64) for d in DIRECTIONS[:3])
    assert len(kernels_of(*dense)) == 4
    norms = (f"norm forward bf16 batch x=128x256x{size}x{size}:last" for size in (7, 14, 28, 56))
    assert len(kernels_of(*norms)) == 3
    depthwise = "bf16 x=128x240x28x28:last w=240x1x5x5 padding=2 groups=240"
    assert kernels_of(f"conv forward {depthwise}") == kernels_of(f"conv backward_data {depthwise}")


def test_the_plan_cache_is_bounded(device, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 4)
    model, inputs = Model("conv").to(device), [sample(device, length=length) for length in (3, 4, 5, 6, 7, 3)]
    expected = [model(x) for x in inputs]
    with tridnn.enable():
        assert_near([model(x) for x in inputs], expected)
    assert 0 < len(plans.programs) <= 4
