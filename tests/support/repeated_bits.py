"""The bits that each deterministic solver gives. As a program, it prints them for the problems that it is given."""

import hashlib
import json
import sys

import torch

from support.solving import plan_of_each_solver, real_inputs, run_poisoned
from tridnn.core.problem import Problem


def digests(problems):
    found = {}
    for plan in plan_of_each_solver(*problems, deterministic=True):
        result = run_poisoned(plan, real_inputs(plan.problem, plan.device))
        data = result.cpu().flatten().view(torch.uint8).numpy()
        found[f"{plan.problem}: {plan.candidate.solver}"] = hashlib.sha256(data).hexdigest()
    return found


if __name__ == "__main__":
    json.dump(digests(map(Problem.parse, sys.argv[1:])), sys.stdout)
