"""Checks any problem's solvers, from its text form."""

import torch

import tridnn
from support.compiling import compile_schedule
from tridnn.core import registry
from tridnn.core.problem import Problem
from tridnn.runtime.plan import Plan
from tridnn.tuning.verification import Verifier, laid_out


def first_of_each_solver(problem, target=None):
    runnable = [candidate for candidate in tridnn.explain(problem, target) if candidate.refusal is None]
    assert runnable
    return list({candidate.solver: candidate for candidate in reversed(runnable)}.values())


def verify_candidates(problem, candidates, device, repeats=None):
    verifier = Verifier(problem, device, repeats)
    for candidate in candidates:
        try:
            verifier.check(Plan(problem, candidate, device))
        except Exception as error:
            error.add_note(f"{problem}: {candidate}")
            raise


def verify_each_solver(text, device):
    problem = Problem.parse(text)
    assert Problem.parse(str(problem)) == problem
    verify_candidates(problem, first_of_each_solver(problem), device, None if device.type == "cuda" else 0)


def sample_inputs(problem, device):
    """The problem's own real-valued test inputs, by name."""
    *_, last = registry.test_inputs(problem, torch.Generator().manual_seed(0))
    return {name: values.to(device) for name, values in zip(problem.inputs, last.inputs, strict=True)}


def run_candidate(problem, candidate, inputs, device):
    """The outputs by name."""
    outputs = Plan(problem, candidate, device).run(*(laid_out(inputs[name], s) for name, s in problem.inputs.items()))
    return dict(zip(problem.outputs, outputs if isinstance(outputs, tuple) else [outputs], strict=True))


def check_non_finite_values_stay_put(text, planted, device):
    """Plants {(operand, index): value}. Each solver's outputs must be finite exactly where the reference's are."""
    problem = Problem.parse(text)
    inputs = sample_inputs(problem, device)
    for (name, index), value in planted.items():
        inputs[name][index] = value
    expected = registry.reference(problem, list(inputs.values()))
    assert expected[0].isfinite().any() and not expected[0].isfinite().all()
    for candidate in first_of_each_solver(problem):
        outputs = run_candidate(problem, candidate, inputs, device)
        for (name, output), reference in zip(outputs.items(), expected, strict=True):
            assert torch.equal(output.isfinite().flatten(), reference.isfinite().flatten()), f"{name} of {candidate}"


def compile_each_solver(text, arch):
    return [compile_schedule(each.schedule, arch) for each in first_of_each_solver(Problem.parse(text), arch)]
