"""Every solver against the reference, inside redzones and on poisoned outputs."""

from dataclasses import replace

import pytest
import torch

import tridnn
from support.compiling import ARCHITECTURES, compile_schedule, uses_matrix_units
from support.cta_groups import interleave_ctas
from support.recurrent import inputs_of, plan_with, run
from tridnn.core import registry
from tridnn.core.options import current_options
from tridnn.core.target import INTERPRETER, Target
from tridnn.ops.rnn.problem import RnnProblem
from tridnn.ops.rnn.solvers.cooperative import Cooperative, CooperativeConfig
from tridnn.ops.rnn.solvers.stepwise import Stepwise, StepwiseConfig
from tridnn.planner.choice import choose
from tridnn.runtime.devices import target_of
from tridnn.runtime.plan import Plan
from tridnn.tuning.verification import Verifier

CPU = torch.device("cpu")
CASES = [
    pytest.param("fp16 lstm steps=3 batch=19 input=8 hidden=24 layers=2 bidirectional", marks=pytest.mark.smoke),
    "bf16 gru steps=4 batch=18 input=8 hidden=37 rows=40 bidirectional",
    "tf32 rnn_tanh steps=3 batch=2 input=18 hidden=18 bidirectional skip_input",
    "fp32 rnn_relu steps=4 batch=1 input=3 hidden=5 no_bias",
]


def first_candidates(problem):
    firsts = {}
    for candidate in tridnn.explain(problem):
        if candidate.refusal is None:
            firsts.setdefault(candidate.solver, candidate)
    return firsts


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("case", CASES)
def test_every_solver_matches_the_reference(case, direction, device):
    problem = RnnProblem.parse(f"rnn {direction} {case}")
    verifier, candidates = Verifier(problem, device, repeats=3 * (device.type == "cuda")), first_candidates(problem)
    assert {"resident", "stepwise"} <= candidates.keys()
    for candidate in candidates.values():
        verifier.check(Plan(problem, candidate, device))


@pytest.mark.parametrize(
    "text",
    [
        "forward fp16 lstm steps=2 batch=2 input=3 hidden=5 layers=2 bidirectional",
        "backward fp16 lstm steps=2 batch=2 input=3 hidden=5 layers=2 bidirectional",
        "backward fp32 gru steps=2 batch=2 input=5 hidden=5 bidirectional skip_input",
        "backward_weights fp32 rnn_tanh steps=2 batch=2 input=3 hidden=5",
        "backward fp32 gru steps=2 batch=0 input=3 hidden=5",
    ],
)
def test_separate_weights_give_the_bits_of_flat_ones(text, device):
    flat, problem = RnnProblem.parse(f"rnn {text}"), RnnProblem.parse(f"rnn {text} separate_weights")
    Verifier(problem, device, repeats=0).check(tridnn.plan(problem, device))
    expected, found = (run(tridnn.plan(form, device), inputs_of(form, device)) for form in (flat, problem))
    if "dw" in expected:
        found["dw"] = problem.network.flattened([found[name] for name in problem.weight_gradients])
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_pytorchs_layer_takes_separate_weights():
    problem = RnnProblem.parse("rnn inference fp64 gru steps=2 batch=2 input=3 hidden=5 bidirectional separate_weights")
    inputs = list(inputs_of(problem, "cpu").values())
    torch.testing.assert_close(list(registry.vendor_call(problem, inputs)()), registry.reference(problem, inputs))


@pytest.mark.interpreter
@pytest.mark.parametrize("direction", ["backward_data", "backward_weights"])
def test_the_partial_backward_directions(direction):
    problem, cpu = RnnProblem.parse(f"rnn {direction} fp64 gru steps=3 batch=2 input=4 hidden=5 layers=2"), "cpu"
    Verifier(problem, torch.device(cpu), repeats=0).check(tridnn.plan(problem, cpu))


@pytest.mark.interpreter
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_step_with_split_k(direction):
    problem = RnnProblem.parse(f"rnn {direction} fp32 gru steps=3 batch=3 input=4 hidden=37 rows=6")
    Verifier(problem, CPU, repeats=0).check(plan_with(problem, Stepwise(), StepwiseConfig(16, 32, 4, split_k=4)))


@pytest.mark.parametrize("solver", ["resident", "stepwise"])
def test_chunks_give_the_same_bits_in_less_workspace(solver, device):
    problem = RnnProblem.parse("rnn inference fp16 lstm steps=3 batch=8 input=8 hidden=8 layers=2 bidirectional")
    with tridnn.options(solver=solver):
        candidates = [each for each in tridnn.explain(problem) if each.refusal is None]
    whole, *_, halves, singles = candidates
    assert (whole.config.chunks, halves.config.chunks, singles.config.chunks) == (1, 2, 3)
    assert singles.workspace_bytes < whole.workspace_bytes
    inputs = next(registry.test_inputs(problem, torch.Generator(device))).inputs
    expected = Plan(problem, whole, device).run(*inputs)
    for candidate in (halves, singles):
        assert all(map(torch.equal, Plan(problem, candidate, device).run(*inputs), expected))


@pytest.mark.interpreter
def test_packed_sequences_are_right_under_the_chunked_config_of_padded_ones():
    problem = RnnProblem.parse("rnn inference fp32 gru steps=4 batch=3 input=4 hidden=5 rows=8 bidirectional")
    Verifier(problem, CPU, repeats=0).check(plan_with(problem, Stepwise(), StepwiseConfig(16, 32, 4, chunks=2)))


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("text", "block_h"),
    [
        ("inference fp16 rnn_relu steps=35 batch=2 input=4 hidden=20", 16),  # round the exchange buffer
        ("backward_data fp16 lstm steps=6 batch=2 input=4 hidden=20", 16),
        ("forward bf16 gru steps=2 batch=9 input=4 hidden=37 rows=12 bidirectional", 16),  # in several launches
        ("backward bf16 gru steps=2 batch=9 input=4 hidden=37 rows=12 bidirectional", 16),
        ("forward fp32 rnn_tanh steps=3 batch=2 input=4 hidden=150", 64),  # in several K blocks
        ("backward_data fp32 rnn_tanh steps=3 batch=2 input=4 hidden=150", 64),
    ],
)
def test_a_cta_group_is_right_in_any_interleaving(text, block_h, monkeypatch):
    interleave_ctas(monkeypatch)
    problem = RnnProblem.parse(f"rnn {text}")
    Verifier(problem, CPU, repeats=0).check(plan_with(problem, Cooperative(), CooperativeConfig(8, block_h, 4)))


@pytest.mark.interpreter
@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_one_step_a_launch_gives_the_bits_of_a_persistent_launch(direction, monkeypatch):
    interleave_ctas(monkeypatch)
    problem = RnnProblem.parse(f"rnn {direction} fp16 lstm steps=3 batch=9 input=4 hidden=20 rows=14")
    persistent, stepped = (
        plan_with(problem, Cooperative(), CooperativeConfig(8, 16, 4), replace(INTERPRETER, multiprocessors=count))
        for count in (4, 1)
    )
    assert not any(launch.cooperative for launch in stepped.candidate.schedule.launches)
    inputs = inputs_of(problem, CPU)
    assert all(map(torch.equal, stepped.run(**inputs), persistent.run(**inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "case",
    [
        "fp16 lstm steps=70 batch=64 input=8 hidden=256 bidirectional rows=3000",
        "tf32 gru steps=40 batch=256 input=8 hidden=256",
        "fp16 lstm steps=40 batch=64 input=8 hidden=1024",
        "bf16 rnn_tanh steps=40 batch=5 input=8 hidden=650",
    ],
)
def test_a_gpu_of_two_multiprocessors_would_give_the_same_bits(case, direction):
    problem, gpu = RnnProblem.parse(f"rnn {direction} {case}"), torch.device("cuda", 0)
    with tridnn.options(deterministic=True):
        full, small = (
            tridnn.explain(problem, target)[0] for target in (None, replace(target_of(gpu), multiprocessors=2))
        )
    inputs = inputs_of(problem, gpu)
    assert all(map(torch.equal, Plan(problem, small, gpu).run(**inputs), Plan(problem, full, gpu).run(**inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("case", "solver"),
    [
        ("fp16 lstm steps=70 batch=1100 input=8 hidden=100 bidirectional rows=50000", "resident"),
        ("bf16 lstm steps=70 batch=150 input=8 hidden=650 bidirectional rows=7000", "cooperative"),
        ("bf16 lstm steps=70 batch=11 input=8 hidden=650 rows=500", "cooperative"),
        ("fp16 gru steps=5 batch=70 input=8 hidden=2500", "stepwise"),
    ],
)
def test_sizes_that_fill_a_gpu(case, solver, direction):
    problem, gpu = RnnProblem.parse(f"rnn {direction} {case}"), torch.device("cuda", 0)
    if not (candidate := first_candidates(problem).get(solver)):
        pytest.skip(f"{solver} does not serve this size on this GPU")
    Verifier(problem, gpu, repeats=5).check(Plan(problem, candidate, gpu))


@pytest.mark.interpreter
def test_find_verifies_and_records():
    problem = RnnProblem.parse("rnn inference fp32 rnn_tanh steps=1 batch=2 input=3 hidden=4")
    found = [each for each in tridnn.find(problem) if each.refusal is None]
    assert {each.solver for each in found} == {"resident", "stepwise"}
    assert tridnn.plan(problem).candidate.config == found[0].config


@pytest.mark.offline
@pytest.mark.parametrize(("direction", "batch"), [("forward", 8), ("backward", 8), ("backward", 256)])
def test_one_step_a_launch_compiles_in_tf32(direction, batch):
    problem = RnnProblem.parse(f"rnn {direction} tf32 gru steps=9 batch={batch} input=8 hidden=256")
    with tridnn.options(deterministic=True):
        candidate = choose(problem, replace(Target.named("sm_90"), multiprocessors=2), current_options())
    launch = next(launch for launch in candidate.schedule.launches if "GROUP" in launch.arguments)
    assert (candidate.config.in_registers, launch.cooperative) == (batch == 8, False)
    assert uses_matrix_units(compile_schedule(replace(candidate.schedule, launches=[launch]), "sm_90"))


@pytest.mark.offline
@pytest.mark.parametrize("arch", [pytest.param(a, marks=[pytest.mark.smoke] * (a == "sm_90")) for a in ARCHITECTURES])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_every_solver_compiles_onto_the_matrix_units(direction, arch):
    problem = RnnProblem.parse(f"rnn {direction} fp16 lstm steps=9 batch=40 input=32 hidden=24 bidirectional rows=200")
    firsts = {each.solver: each for each in reversed(tridnn.explain(problem, arch)) if each.refusal is None}
    assert len(firsts) == (2 if arch.startswith("gfx") else 3)
    for candidate in firsts.values():
        recurrence = next(launch for launch in candidate.schedule.launches if "S" in launch.arguments)
        assert uses_matrix_units(compile_schedule(replace(candidate.schedule, launches=[recurrence]), arch))


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_the_gemms_of_a_thin_layer_fill_the_gpu(arch):
    """The solver for squeeze-and-excitation gates takes such shapes too, but never splits a sum."""
    problem, target = (
        RnnProblem.parse("rnn backward fp16 lstm steps=336 batch=256 input=16 hidden=64"),
        Target.named(arch),
    )
    wgrads = [each for each in choose(problem, target, current_options()).schedule.launches if "wgrad" in each.name]
    assert wgrads and all(launch.grid[0] > target.multiprocessors // 2 for launch in wgrads)
