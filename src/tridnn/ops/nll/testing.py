"""What NLL solvers are verified and timed against: test inputs, the float64 reference and PyTorch's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.nll import eager
from tridnn.ops.nll.problem import REDUCTIONS, NllProblem


def samples() -> Sequence[NllProblem]:
    return [NllProblem.from_words(f"{way} fp32 mean x=2x3x5x7 weight=3".split()) for way in ("forward", "backward")]


def reference(problem: NllProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    named = dict(zip(problem.inputs, inputs, strict=True))
    target, weight, ignored = named["target"], named.get("weight"), problem.ignore_index
    if problem.dy:
        dy = named["dy"].double() / named.get("total_weight", 1)
        return [eager.gradient(dy, target, weight, problem.x.shape[1], ignored)]
    weights, counts = eager.weights(target, weight, ignored, torch.float64), target != ignored
    losses = (-weights * named["x"].gather(1, (target * counts).unsqueeze(1)).squeeze(1)).where(counts, 0)
    if problem.reduction == "none":
        return [losses, losses.new_zeros(())]
    return [losses.sum() / (weights.sum() if problem.reduction == "mean" else 1), weights.sum()]


def test_inputs(problem: NllProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    classes = problem.x.shape[1]
    drawn = torch.randint(8 * classes, problem.target.shape, generator=generator, device=generator.device)
    target = (drawn % classes).where(drawn >= classes, problem.ignore_index)
    inputs = [
        target if name == "target" else real_values(spec, generator) + (-2 if name == "x" else 2)
        for name, spec in problem.inputs.items()
    ]
    yield TestInputs("real data", inputs, 2**-46 if problem.x.dtype == torch.float64 else 2**-19, scale=0)


def vendor_call(problem: NllProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    """PyTorch makes every input of more than two dimensions an image, and its gradient is contiguous."""
    named, shape = dict(zip(problem.inputs, inputs, strict=True)), problem.x.shape
    first, target, weight = inputs[0], named["target"], named.get("weight")
    settings = (REDUCTIONS.index(problem.reduction), problem.ignore_index)
    if problem.dy is None:
        return lambda: torch.ops.aten.nll_loss_nd(first, target, weight, *settings)
    if len(shape) == 2:
        return None
    x, target = first.new_empty(shape).view(*shape[:2], 1, -1), target.reshape(shape[0], 1, -1)
    dy, total = first.reshape(target.shape) if first.dim() else first, named.get("total_weight", first.new_ones(()))
    return lambda: torch.ops.aten.nll_loss2d_backward(dy, x, target, weight, *settings, total)
