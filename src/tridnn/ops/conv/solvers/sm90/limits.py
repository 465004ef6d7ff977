"""The limits that every Hopper solver has."""

from __future__ import annotations

import torch

from tridnn.core.target import Target
from tridnn.kernels.indexing import INT32_INDEX_LIMIT
from tridnn.kernels.sums import LONGEST_INT32_SUM
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.igemm.repair import repair_refusal


def sm90_refusal(problem: ConvProblem, target: Target) -> str | None:
    geometry = problem.geometry
    if not target.is_hopper:
        return f"it needs Hopper (sm_90), and the target is {target.arch}"
    if problem.dtype.itemsize > 2 and not problem.tf32:
        return "WGMMA takes 8 bits, fp16, bf16 and TF32 only"
    if problem.dtype == torch.int8 and problem.terms > LONGEST_INT32_SUM:
        return "so long a sum could overflow its 32 bits"
    if reason := repair_refusal(problem):
        return reason
    if any(spec.dtype.itemsize > 4 for spec in (*problem.inputs.values(), *problem.outputs.values())):
        return "its tiles have no room for fp64 operands"
    if geometry.padding_mode != "zeros":
        return "TMA pads with zeros only"
    if problem.x.numel == 0:
        return "TMA cannot describe an empty tensor"
    if geometry.groups == problem.x.shape[1] == problem.y.shape[1] > 1:
        return "groups of one channel would leave its tiles all but empty"
    spans = zip(problem.x.shape[2:], problem.y.shape[2:], geometry.pad_before, geometry.pad_after, strict=True)
    longest = max(*problem.x.shape[:2], problem.y.shape[1], *map(sum, spans), max(geometry.stride) ** 2)
    if longest > INT32_INDEX_LIMIT // 2 or max(problem.x.numel, problem.y.numel, problem.w.numel) > 2**40:
        return "TMA's coordinates have 32 bits"
    return None
