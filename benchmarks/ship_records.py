"""Searches the built-in networks on this GPU, and writes the records that ship in the package.

    python benchmarks/ship_records.py [FOLDER]

It also prints how far the heuristic alone is from what the searches found.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
from pathlib import Path

import msgspec

import tridnn
from tridnn.cli.networks import NETWORKS, training_step
from tridnn.core.problem import Problem
from tridnn.core.target import Target
from tridnn.planner.ranking import identity
from tridnn.runtime.compiler import find_or_compile
from tridnn.runtime.signature import Signature
from tridnn.tuning import records, store

TARGET = Target.named("sm_90")
BATCH = 128
LEAST_GAIN = 1.03  # a record that overrules the heuristic may cost another binary, and less than this is noise
# The general portable solvers are left out: they take a binary per layer to compile, and seldom win on Hopper.
SOLVERS = ("depthwise", "tma_conv1x1", "conv1x1", "tma", "tma_across_batch")

PROBLEMS = list(
    dict.fromkeys(
        problem
        for network in NETWORKS
        for channels_last in (True, False)
        for problem in training_step(network, BATCH, "bf16", channels_last)
    )
)


def contenders(problem):
    with tridnn.options(records=False):
        found = [each for each in tridnn.explain(problem, TARGET) if each.solver in SOLVERS and not each.refusal]
    return [each for each in found if each.solver == found[0].solver or found[0].solver == "conv1x1"]


def compile_one(place):
    find_or_compile(SIGNATURES[place], TARGET)


CONTENDERS = {problem: contenders(problem) for problem in PROBLEMS}
LAUNCHES = (launch for each in CONTENDERS.values() for candidate in each for launch in candidate.schedule.launches)
SIGNATURES = list(set(map(Signature.of, LAUNCHES)))


def search(problem):
    """The heuristic's time over the quickest."""
    times = {}
    for solver in dict.fromkeys(each.solver for each in CONTENDERS[problem]):
        with tridnn.options(solver=solver):
            times |= {(each.solver, each.config): each.time_us for each in tridnn.find(problem) if each.time_us}
    first = CONTENDERS[problem][0]
    return times[first.solver, first.config] / min(times.values())


def write(folder):
    def trimmed(record):
        return msgspec.structs.replace(record, results=tuple(each for each in record.results if each.time_us))

    def gain(record):
        problem = Problem.parse(record.problem)
        return record.closest(*identity(problem, CONTENDERS[problem][0])).time_us / record.quickest.time_us

    useful = [record for record in map(trimmed, store.all_own()) if gain(record) > LEAST_GAIN]
    folder.mkdir(exist_ok=True)
    (folder / f"{TARGET.arch}.json").write_text(records.encode(useful, one_line=True))


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(compile_one, range(len(SIGNATURES)), chunksize=1)
    with tempfile.TemporaryDirectory() as os.environ["TRIDNN_CACHE_DIR"]:
        try:
            ratios = [search(problem) for problem in PROBLEMS]
        finally:
            write(Path(sys.argv[1]) if sys.argv[1:] else store.SHIPPED)
    mean = statistics.geometric_mean(ratios)
    print(f"{len(ratios)} problems: the heuristic takes {mean:.3f} times the quickest, and {max(ratios):.2f} at worst")
