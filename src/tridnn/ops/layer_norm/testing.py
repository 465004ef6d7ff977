"""What layer norm's solver is verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.layer_norm.eager import statistics_of
from tridnn.ops.layer_norm.problem import EPS, LayerNormProblem

_SAMPLES = ("forward fp16 plain x=9x100 weight=100 bias=100", "backward fp32 rms x=20x100 weight=100 dweight=100")


def samples() -> Sequence[LayerNormProblem]:
    return [LayerNormProblem.from_words(line.split()) for line in _SAMPLES]


def reference(problem: LayerNormProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    given = {name: each.double() for name, each in zip(problem.inputs, inputs, strict=True)}
    if problem.direction == "forward":
        given |= zip(problem.statistics, statistics_of(given["x"], problem.rms, 1, EPS), strict=True)
    rstd, weight = given["rstd"][:, None], given.get("weight", 1)
    x_hat = (given["x"] if problem.rms else given["x"] - given["mean"][:, None]) * rstd
    if problem.direction == "forward":
        given["y"] = x_hat * weight + given.get("bias", 0)
    else:
        g = given["dy"] * weight
        centred = g if problem.rms else g - g.mean(1, keepdim=True)
        given["dx"] = rstd * (centred - x_hat * (g * x_hat).mean(1, keepdim=True))
        given |= {"dweight": (given["dy"] * x_hat).sum(0), "dbias": given["dy"].sum(0)}
    return [given[name] for name in problem.outputs]


def test_inputs(problem: LayerNormProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    tolerance = 2**-42 if problem.x.dtype == torch.float64 else 2**-16
    given = {name: real_values(spec, generator) for name, spec in problem.inputs.items()}
    # In a short row the spread may be tiny, and then an ulp of the mean is a large part of it.
    offsets = {"a mean far from zero": 8} if problem.x.shape[1] >= 16 else {}
    for name, offset in (offsets | {"real data": 0.5}).items():
        x = given["x"] + offset
        saved = dict(zip(problem.statistics, statistics_of(x, problem.rms, 1, EPS), strict=True))
        yield TestInputs(name, [(given | saved | {"x": x})[operand] for operand in problem.inputs], tolerance)


def vendor_call(problem: LayerNormProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    """With a mixture of dtypes, a call includes the cast that autocast would make."""
    given, aten = dict(zip(problem.inputs, inputs, strict=True)), torch.ops.aten
    x, shape, dtype = (
        given["x"],
        problem.x.shape[1:],
        {**problem.inputs, **problem.outputs}["dy" if "dy" in given else "y"].dtype,
    )
    weight, bias = (given[name].to(dtype) if name in given else None for name in ("weight", "bias"))
    if problem.direction == "forward":
        if problem.rms:
            return None if bias is not None else lambda: torch.rms_norm(x.to(dtype), shape, weight, EPS)
        return lambda: torch.layer_norm(x.to(dtype), shape, weight, bias, EPS)
    wanted, wide = [name in problem.outputs for name in ("dx", "dweight", "dbias")], x.to(dtype)
    if not x.is_cuda and (problem.rms or dtype.itemsize == 2):
        return None
    if (wanted[1] and weight is None) or (wanted[2] and problem.rms):
        return None
    dy, rstd, bias = given["dy"], given["rstd"][:, None], wide.new_zeros(shape)

    def backward() -> object:
        if problem.rms:
            dx, *others = aten._fused_rms_norm_backward(dy, wide, shape, rstd, weight, wanted[:2])
        else:
            dx, *others = aten.native_layer_norm_backward(dy, wide, shape, given["mean"], rstd, weight, bias, wanted)
        return dx.to(x.dtype), *others

    return backward
