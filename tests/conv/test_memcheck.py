"""compute-sanitizer sees what redzones cannot: reads out of bounds, and faults in shared memory."""

import shutil

import pytest
import torch

import tridnn
from support.conv_cases import CASES, problem_of
from support.solving import plans_of, run_python, runnable
from tridnn.core import registry

SANITIZER = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")

PROGRAM = """
import sys, torch, tridnn
for text, solver in zip(sys.argv[1::2], sys.argv[2::2]):
    problem = tridnn.ConvProblem.parse(text)
    with tridnn.options(solver=solver):
        tridnn.plan(problem).run(*(spec.empty("cuda") for spec in problem.inputs.values()))
    torch.cuda.synchronize()
    print("ran", solver)
"""
TILES_OF_192 = [
    ("bf16 x=127x2048x7x7:last w=512x2048x1x1:last", "forward"),
    ("bf16 x=64x512x7x7:last w=512x512x3x3:last padding=1", "backward_weights"),
]


def requests_that_reach_every_kernel(target=None):
    """Pairs of a problem and a solver: each adds a kernel that this solver had not yet launched in that direction."""
    seen, requests = set(), []
    for problem in [*(problem_of(*case) for case in CASES), *registry.samples(tridnn.ConvProblem)]:
        firsts = {candidate.solver: candidate for candidate in reversed(runnable(problem, target))}
        for solver, candidate in firsts.items():
            kernels = {(problem.direction, solver, launch.name) for launch in candidate.schedule.launches}
            if kernels - seen:
                seen |= kernels
                requests.append((problem, solver))
    return requests


def requests_with_stream_k(target=None):
    """The first batch of a 3x3 layer at which the heuristic takes stream-K, in fprop with a halo and in wgrad."""
    layers = {
        "forward": "x={}x256x32x32:last w=256x256x3x3:last",
        "backward_weights": "x={}x512x8x8:last w=512x512x3x3:last",
    }
    for direction, layer in layers.items():
        problems = (problem_of(f"bf16 {layer.format(batch)} padding=1", direction) for batch in range(1, 200))
        yield next(each for each in problems if runnable(each, target, solver="tma")[0].config.stream_k), "tma"


def test_some_requests_take_stream_k():
    fprop, _ = (runnable(problem, "sm_90")[0].config for problem, _ in requests_with_stream_k("sm_90"))
    assert fprop.halo


def test_some_requests_have_tiles_of_192():
    assert all(runnable(problem_of(*each), "sm_90", records=False)[0].config.block_n == 192 for each in TILES_OF_192)


def test_the_requests_reach_every_solver_of_hopper():
    reached = {(problem.direction, solver) for problem, solver in requests_that_reach_every_kernel("sm_90")}
    listed = registry.solvers_by_direction(tridnn.ConvProblem).items()
    assert reached == {(direction, solver.name) for direction, solvers in listed for solver in solvers}


@pytest.mark.gpu
@pytest.mark.skipif(SANITIZER is None, reason="needs compute-sanitizer")
def test_memcheck_finds_nothing_in_any_solver():
    requests = requests_that_reach_every_kernel()
    if torch.cuda.get_device_capability() == (9, 0):
        requests += [*requests_with_stream_k(), *((problem_of(*each), "tma") for each in TILES_OF_192)]
    plans_of(requests)  # fills Triton's cache, since compiling is slow under the sanitizer
    memcheck = (SANITIZER, "--tool=memcheck", "--padding=256", "--error-exitcode=1")
    words = [str(word) for request in requests for word in request]
    printed = run_python("-c", PROGRAM, *words, under=memcheck, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert printed.count("ran ") == len(requests)
    assert "ERROR SUMMARY: 0 errors" in printed
