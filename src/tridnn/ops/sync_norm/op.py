"""The steps as one Op. It has no gradient: SyncBatchNorm's own autograd Function calls them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Meta, Specs, Tensors
from tridnn.core.errors import UnsupportedError
from tridnn.core.options import Env
from tridnn.core.tensors import accumulator_dtype
from tridnn.ops.sync_norm.eager import step
from tridnn.ops.sync_norm.problem import SyncNormProblem


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    dy: Tensor | None = None
    mean: Tensor | None = None
    invstd: Tensor | None = None
    sum_dy: Tensor | None = None
    sum_dy_xmu: Tensor | None = None
    counts: Tensor | None = None


class Step(NamedTuple):
    direction: str
    eps: float = 1e-5


def _infer(t: Inputs, attrs: Step) -> dict[str, Meta]:
    per_channel = Meta.dense(t.x.shape[1:2], accumulator_dtype(t.x.dtype))
    match attrs.direction:
        case "statistics":
            return {"mean": per_channel, "invstd": per_channel}
        case "forward":
            return {"y": Meta.like(t.x)}
        case "backward_sums":
            gradient = per_channel if t.weight is None else per_channel._replace(dtype=t.weight.dtype)
            return {"sum_dy": per_channel, "sum_dy_xmu": per_channel, "dweight": gradient, "dbias": gradient}
    are_last = all(each is not None and each.dim() > 2 and each.movedim(1, -1).is_contiguous() for each in (t.x, t.dy))
    return {"dx": Meta.like(t.x) if are_last else Meta.dense(t.x.shape, t.x.dtype)}


def _problems(specs: Specs, attrs: Step, env: Env) -> list[SyncNormProblem]:
    given = {name: specs[name] for name in ("x", "weight", "bias", "dy") if name in specs}
    ranks = specs["counts"].numel if "counts" in specs else 1
    problem = SyncNormProblem.of(attrs.direction, given, specs.get("y", specs.get("dx")), ranks)
    for name, expected in problem.inputs.items():
        if (specs[name].numel, specs[name].span, specs[name].dtype) != (expected.numel, expected.span, expected.dtype):
            raise UnsupportedError(f"{name} is not {expected.numel} adjacent values of {expected.dtype}")
    return [problem]


def _eager(t: Inputs, attrs: Step) -> Tensors:
    given = {name: each.to(accumulator_dtype(t.x.dtype)) for name, each in t._asdict().items() if each is not None}
    found = step(attrs.direction, given, attrs.eps)
    return [each.to(meta.dtype, copy=True) for each, meta in zip(found, _infer(t, attrs).values(), strict=True)]


STEP = Operator("sync_norm", Inputs, Step, _infer, _problems, _eager)
