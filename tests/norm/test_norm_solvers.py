"""Every solver on every kind of layer: inside redzones, on poisoned memory, against float64."""

import re
from math import inf, nan

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tridnn
from support.compiling import ARCHITECTURES, compile_schedule
from support.conformance import (
    check_non_finite_values_stay_put,
    compile_each_solver,
    first_of_each_solver,
    run_candidate,
    sample_inputs,
    verify_each_solver,
)
from tridnn.core.problem import Problem

AFFINE = "weight=24:fp32 bias=24:fp32"
RUNNING = "running_mean=24:fp32 running_var=24:fp32"
LAYERS = [
    f"bf16 batch x=5x24x9x11:last {AFFINE} {RUNNING}",
    f"fp16 batch x=5x24x7x7 {AFFINE} residual=5x24x7x7:last activation=relu",
    "fp32 batch x=3x2x4x30x30 eps=0.01 parameter_gradients=no",
    "fp64 batch x=70x5 weight=5 running_mean=5 running_var=5 momentum=0.3",
    "fp32 batch x=3x4x5x6:400,90,14,2:misaligned bias=4:2 activation=silu",
    f"bf16 running x=3x24x50:last {AFFINE} {RUNNING} residual=3x24x50:last activation=relu,upper:6",
    f"fp32 running x=2x24x3x3 {RUNNING} parameter_gradients=no",
    f"bf16 group x=2x24x13x13:last {AFFINE} groups=3 result=2x24x13x13:last:fp32",
    f"fp16 group x=3x24x6x6 {AFFINE} groups=4 activation=gelu",
    "fp32 group x=2x3x3x40x40 weight=3 groups=3",
    f"bf16 batch x=33x24x3x5 {AFFINE} {RUNNING} activation=relu",
    "fp32 batch x=32x8x3x3:200,20,5,1 weight=8 parameter_gradients=no",
    f"fp16 running x=32x24x3 {AFFINE} {RUNNING}",
    "fp32 group x=1x600x3 groups=1",
    f"bf16 group x=2x24x10x10:last {AFFINE} groups=3 result=2x24x10x10 narrow_statistics=yes",
    f"fp16 running x=3x24x7x7:last {AFFINE} {RUNNING} result=3x24x7x7",
    "fp32 batch x=3x10x68:last weight=10 result=3x10x68",
]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_solver(layer, direction, device):
    verify_each_solver(f"norm {direction} {layer}", device)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("image", "layer"),
    [
        ("5x24x9x11:last", f"bf16 batch {AFFINE} {RUNNING} activation=relu"),
        ("3x24x5x7", f"fp16 group {AFFINE} groups=6 activation=relu,upper:1"),
        ("33x24x3:100,1,30", "fp32 group groups=4 activation=leaky_relu"),
    ],
)
def test_a_mask_stands_for_the_residual(image, layer, direction, device):
    residual = f"residual={image}" if direction == "forward" else ""
    verify_each_solver(f"norm {direction} {layer} x={image} {residual} masked=yes", device)


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param(a, marks=[pytest.mark.smoke] * (a == "sm_90")) for a in ARCHITECTURES])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_each_solver_compiles(direction, arch):
    assert len(compile_each_solver(f"norm {direction} {LAYERS[0]} activation=relu", arch)) == 2


@pytest.mark.offline
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_flat_indexing_with_int64_indices_compiles(direction):
    assert compile_each_solver(f"norm {direction} bf16 batch x=40000x24x55x55 {AFFINE}", "sm_90")


@pytest.mark.offline
@pytest.mark.parametrize(
    "layer", ["forward bf16 group x={}:last result={}:fp32", "backward bf16 batch x={} dy={}:last"]
)
def test_mixed_layouts_move_whole_vectors(layer):
    problem = Problem.parse("norm " + layer.format(*["128x256x28x28"] * 2) + " groups=32" * ("group" in layer))
    last = compile_schedule(tridnn.explain(problem, "sm_90")[0].schedule, "sm_90")[-1]
    loop = last[last.rindex("Loop Header") :]
    assert set(re.findall(r"(?:ld|st)\.global\S*", loop)) == {"ld.global.v4.b32", "st.global.v4.b32"}


@pytest.mark.gpu
@pytest.mark.parametrize("image", ["28x28", "7x7"])
@pytest.mark.parametrize(
    "layer", ["forward bf16 group x={0}:last{1} result={0}", "backward bf16 group x={0}:last dy={0}{1}"]
)
def test_alignment_decides_no_bits_of_mixed_layouts(layer, image):
    device, results = torch.device("cuda", 0), []
    for alignment in ("", ":misaligned"):
        problem = Problem.parse(f"norm {layer.format(f'4x256x{image}', alignment)} groups=32")
        with tridnn.options(deterministic=True):
            results.append(run_candidate(problem, tridnn.explain(problem)[0], sample_inputs(problem, device), device))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_transposed_result_has_tuning_records_of_its_own():
    layer = "norm forward bf16 batch x=8x16x4x4:last"
    assert Problem.parse(layer).record_key != Problem.parse(f"{layer} result=8x16x4x4").record_key


def test_narrow_statistics_round_only_what_is_saved(device):
    wide, narrow = (
        Problem.parse(f"norm forward bf16 group x=2x6x9 groups=2 narrow_statistics={s}") for s in ("no", "yes")
    )
    inputs = sample_inputs(wide, device)
    for candidates in zip(first_of_each_solver(wide), first_of_each_solver(narrow), strict=True):
        exact, rounded = (run_candidate(*pair, inputs, device) for pair in zip((wide, narrow), candidates, strict=True))
        torch.testing.assert_close(rounded, {name: tensor.bfloat16() for name, tensor in exact.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "layer",
    [
        f"fp32 group x=3x24x5 {AFFINE} groups=12",  # several groups in a tile
        f"fp16 group x=3x24x68:last {AFFINE} groups=8 result=3x24x68",  # a tile that overhangs its group
        f"bf16 batch x=3x24x5:last {AFFINE} {RUNNING} activation=silu",
        f"fp32 batch x=32x24x3 {AFFINE}",  # flat
        f"fp32 running x=3x24x5:last {AFFINE} {RUNNING}",
    ],
)
def test_a_non_finite_value_stays_in_its_group(layer, direction, device):
    planted = {("x", (0, 0, 0)): inf, ("x", (1, 6, 1)): nan, ("x", (2, 23, -1)): -inf, ("weight", 9): inf}
    if direction == "backward":
        planted |= {("dy", (1, 12, 0)): inf, ("dy", (2, 18, -1)): nan}
    check_non_finite_values_stay_put(f"norm {direction} {layer}", planted, device)


@pytest.mark.parametrize(
    "layer",
    [
        "x={}x256x56x56:last groups=32",
        "x={}x320x64x64 groups=32",
        "x={}x8x64x64x64 groups=8",
        "x={0}x512x28x28:last result={0}x512x28x28 groups=32",
        "x={0}x2048x7x7:last result={0}x2048x7x7 groups=32",
    ],
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_every_batch_can_keep_to_one_order(layer, direction):
    problems = [Problem.parse(f"norm {direction} bf16 group {layer.format(batch)}") for batch in (1, 7, 500)]
    with tridnn.options(batch_invariant=True):
        chosen = [tridnn.explain(problem, "sm_90")[0] for problem in problems]
    assert not any(each.refusal for each in chosen)
    assert len({each.schedule.order for each in chosen}) == 1


@pytest.mark.interpreter
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_small_layer(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    channels, groups = pick((1, 1), (6, 2), (8, 8), (20, 2), (64, 4))
    kind = pick("batch", f"group groups={groups}", f"running running_mean={channels} running_var={channels}")
    batch = pick(1, 3) if "group" in kind else pick(3, 32)
    shape = f"{batch}x{channels}{pick('x1x1', 'x5', 'x1x12', 'x2x3x3', 'x17x4')}"
    direction, layouts = pick("forward", "backward"), ("", ":last")
    other = f"{pick('residual', 'result') if direction == 'forward' else 'dy'}={shape}{pick(*layouts)}"
    line = f"norm {direction} {pick('fp32', 'bf16')} {kind} x={shape}{pick(*layouts)} weight={channels} {other}"
    verify_each_solver(line, torch.device("cpu"))
