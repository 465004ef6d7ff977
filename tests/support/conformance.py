"""Checks any problem's solvers, from its text form."""

import tridnn
from support.compiling import compile_schedule
from tridnn.core.problem import Problem
from tridnn.runtime.plan import Plan
from tridnn.tuning.verification import Verifier


def first_of_each_solver(problem, target=None):
    runnable = [candidate for candidate in tridnn.explain(problem, target) if candidate.refusal is None]
    assert runnable
    return list({candidate.solver: candidate for candidate in reversed(runnable)}.values())


def verify_each_solver(text, device):
    problem = Problem.parse(text)
    assert Problem.parse(str(problem)) == problem
    verifier = Verifier(problem, device, None if device.type == "cuda" else 0)
    for candidate in first_of_each_solver(problem):
        try:
            verifier.check(Plan(problem, candidate, device))
        except Exception as error:
            error.add_note(f"{problem}: {candidate}")
            raise


def compile_each_solver(text, arch):
    return [compile_schedule(each.schedule, arch) for each in first_of_each_solver(Problem.parse(text), arch)]
