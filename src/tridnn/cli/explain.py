"""`tridnn explain`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import click
import torch

from tridnn.cli.common import problem_command
from tridnn.cli.terminal import candidate_fields, counted, emit, notice, progress, say
from tridnn.cli.workload import Workload
from tridnn.core.options import current_options
from tridnn.core.problem import Candidate, Problem
from tridnn.core.target import Target
from tridnn.graph.explanation import ExplainedStep
from tridnn.planner import choice
from tridnn.planner.ranking import recorded
from tridnn.runtime.devices import resolve_target
from tridnn.tuning import store
from tridnn.tuning.records import config_fields


@problem_command()
@click.option("--target", "arch", metavar="ARCH", help="Such as sm_90, gfx942 or H100. By default, this GPU.")
def explain(workload: Workload, as_json: bool, arch: str | None) -> None:
    """Say what would run, and why the rest would not.

    It needs no GPU, and compiles nothing.
    """
    target = resolve_target(arch)
    if arch is None and not torch.cuda.is_available():
        notice("There is no GPU, so this is for the interpreter. Name a GPU with the likes of --target sm_90.")
    graph_steps: dict[Problem, list[ExplainedStep]] = defaultdict(list)
    for step in (step for graph in workload.graphs for step in graph.explain(target)):
        graph_steps[step.problem].append(step)
    for problem, count in progress(workload.counts.items(), "explaining", len(workload.counts)):
        steps = graph_steps[problem]
        with workload.options_for(problem):
            candidates = _candidates(problem, steps, target)
        groups = dict.fromkeys(step.nodes for step in steps if step.nodes)  # a folded batch norm has several steps
        kernels = steps[0].kernels if steps and not candidates[0].refusal else []
        reasons = _reasons(problem, candidates, target)
        if as_json:
            listed = [candidate_fields(each) | {"why": why} for each, why in zip(candidates, reasons, strict=True)]
            fields = {"problem": str(problem), "count": count, "target": target.arch, "shapes": problem.shapes}
            names = {"nodes": [name for nodes in groups for name in nodes], "launches": kernels} if steps else {}
            emit(fields | names | {"candidates": listed})
            continue
        say(f"{click.style(str(problem), bold=True)}  # {counted(count, 'call')}, on {target.arch}")
        for nodes in groups:
            say(f"  graph nodes: {' + '.join(nodes)}{' (fused)' if len(nodes) > 1 else ''}")
        if kernels:
            say(f"  launches: {', '.join(kernels)}")
        for place, (candidate, reason) in enumerate(zip(candidates, reasons, strict=True)):
            status = "refused" if candidate.refusal else "could run" if place else "runs"
            config = "" if candidate.config is None else f" {candidate.config}"
            say(f"  {status:9}  {candidate.solver}{config}\n{'':15}{reason}{_costs(candidate)}")
        say()


def _candidates(problem: Problem, steps: Sequence[ExplainedStep], target: Target) -> Sequence[Candidate]:
    """A graph's step has only what the graph leaves of the workspace limit. Of several, a refused one is shown."""
    if not steps:
        return choice.explain(problem, target)
    step = next((step for step in steps if step.refusal), steps[0])
    candidates = step.candidates or choice.explain(problem, target)
    # The graph's intermediate tensors alone may pass the limit.
    return [replace(candidate, refusal=candidate.refusal or step.refusal) for candidate in candidates]


def _reasons(problem: Problem, candidates: Sequence[Candidate], target: Target) -> list[str]:
    record = store.own_or_shipped(target.arch, problem.record_key) if current_options().records else None

    def reason(candidate: Candidate) -> str:
        if candidate.refusal:
            return candidate.refusal
        result, is_chosen = recorded(problem, candidate, record), candidate is candidates[0]
        if record and result and result.time_us is not None:
            is_exact = (record.problem, result.config) == (str(problem), config_fields(candidate.config))
            return f"recorded at {result.time_us:.1f} us{'' if is_exact else ' on a nearby problem'}"
        if result and result.outcome == "skipped" and result.config == config_fields(candidate.config):
            return f"a search skipped it: {result.reason}"
        return "the heuristic's first choice" if is_chosen else "later in the heuristic's order"

    return [reason(candidate) for candidate in candidates]


def _costs(candidate: Candidate) -> str:
    if candidate.refusal:
        return ""
    workspace = f"; {candidate.workspace_bytes:,} bytes of workspace" if candidate.workspace_bytes else ""
    return workspace + ("" if candidate.deterministic else "; not deterministic")
