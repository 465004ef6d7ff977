"""Reaches each solver by its public name, and feeds it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import tridnn
from tridnn.tuning.verification import laid_out


def runnable(problem, target=None, **options):
    with tridnn.options(**options):
        return [candidate for candidate in tridnn.explain(problem, target) if candidate.refusal is None]


def solver_names(problem, target=None, **options):
    """The solvers that serve the problem when they are asked for by name."""
    names = dict.fromkeys(candidate.solver for candidate in tridnn.explain(problem, target))
    return [name for name in names if runnable(problem, target, solver=name, **options)]


def plans_of(requests, **options):
    """A plan for each pair of problem and solver's name, compiled side by side."""

    def plan(problem, solver):
        with tridnn.options(solver=solver, **options):
            return tridnn.plan(problem)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(plan, *zip(*requests, strict=True)))


def plan_of_each_solver(*problems, **options):
    return plans_of([(each, name) for each in problems for name in solver_names(each, **options)], **options)


def real_inputs(problem, device):
    """Normal data that follows from the shapes alone, so it is the same in every layout and process."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(spec.shape, generator=generator).to(device, spec.dtype) for spec in problem.inputs.values()]
    return list(map(laid_out, values, problem.inputs.values()))


def run_poisoned(plan, inputs):
    """The output of a plan whose output and workspace start as NaNs."""
    (spec,) = plan.problem.outputs.values()
    out = laid_out(torch.full((), torch.nan, dtype=spec.dtype, device=plan.device).expand(spec.shape), spec)
    workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8, device=plan.device)
    return plan.run(*inputs, out=out, workspace=workspace)


def run_python(*arguments, under=(), **variables):
    """What a new Python process prints. It finds the same tridnn and test support as this one."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run(
        [*under, sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout
