"""What the solver is verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.sync_norm.eager import step
from tridnn.ops.sync_norm.problem import SyncNormProblem


def samples() -> Sequence[SyncNormProblem]:
    directions = ("statistics", "forward", "backward_sums", "backward")
    return [SyncNormProblem.from_words([direction, "fp16", "batch", "x=3x8x5x5"]) for direction in directions]


def reference(problem: SyncNormProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    given = {name: each.double() for name, each in zip(problem.inputs, inputs, strict=True)}
    return step(problem.direction, given, problem.local.layer.eps)


def test_inputs(problem: SyncNormProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    """The ranks have different counts, and the sums are large enough to show in dx."""
    given = {name: real_values(spec, generator) for name, spec in problem.inputs.items() if name != "counts"}
    given["x"] += 0.5
    if "invstd" in given:
        given["invstd"] = given["invstd"].abs() + 0.5
    if problem.direction == "backward":
        count = min(problem.local.x.numel // problem.local.sets, 2**30)
        given["counts"] = count + torch.arange(problem.ranks, dtype=torch.int32, device=generator.device)
        given |= {name: given[name] * count for name in ("sum_dy", "sum_dy_xmu")}
    tolerance = 2**-42 if problem.local.x.dtype == torch.float64 else 2**-15
    yield TestInputs("real data", [given[name] for name in problem.inputs], tolerance)


def vendor_call(problem: SyncNormProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    given, eps = dict(zip(problem.inputs, inputs, strict=True)), problem.local.layer.eps
    if not given["x"].is_cuda:
        return None

    def call(operator: Callable[..., object], names: str, *settings: object) -> Callable[[], object]:
        return functools.partial(operator, *map(given.get, names.split()), *settings)

    match problem.direction:
        case "statistics":
            return call(torch.batch_norm_stats, "x", eps)
        case "forward":
            return call(torch.batch_norm_elemt, "x weight bias mean invstd", eps)
        case "backward_sums":
            return call(torch.batch_norm_backward_reduce, "dy x mean invstd weight", True, *["weight" in given] * 2)
    return call(torch.batch_norm_backward_elemt, "dy x mean invstd weight sum_dy sum_dy_xmu counts")
