"""What CTC solvers are verified and timed against: test inputs, the float64 reference and the vendor's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tridnn.bindings.fallback import pytorch_operators
from tridnn.core import compat
from tridnn.core.test_inputs import TestInputs, real_values
from tridnn.ops.ctc import eager
from tridnn.ops.ctc.problem import CtcProblem

_CUDNN_MAX_LABELS = 255


def samples() -> Sequence[CtcProblem]:
    return [CtcProblem.from_words(f"{way} fp32 plain x=6x1x5 labels=3".split()) for way in ("inference", "training")]


def reference(problem: CtcProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    x, targets, lengths = (each.cpu() for each in inputs)
    functions = (eager.losses, eager.gradient)[: len(problem.outputs)]
    with pytorch_operators():
        found = [function(x.double(), targets, lengths, problem.blank, problem.zero_infinity) for function in functions]
    return [each.to(inputs[0].device) for each in found]


def test_inputs(problem: CtcProblem, generator: torch.Generator) -> Iterator[TestInputs]:
    (steps, batch, classes), room = problem.x.shape, problem.labels

    def integers(least: int, most: int, *shape: int) -> Tensor:
        return torch.randint(least, most + 1, shape, generator=generator, device=generator.device)

    with pytorch_operators():
        x = real_values(problem.x, generator, deviation=2).log_softmax(2)
    targets = (problem.blank + integers(1, max(classes - 1, 1), batch, room)) % classes
    longest = room if classes > 1 else 0
    tolerance = max(steps, 16) * (2**-48 if x.dtype == torch.float64 else 2**-20)  # each step adds its roundings
    labels = integers(0, longest, batch)
    ragged = torch.stack([integers(1, steps, batch), labels, labels.cumsum(0) - labels])
    yield TestInputs("concatenated targets of any length", [x, targets, ragged], tolerance, scale=1)
    starts = torch.arange(batch, device=x.device) * room
    full = torch.stack([integers(steps, steps, batch), integers(longest // 2, longest, batch), starts])
    yield TestInputs("real data", [x, targets, full], tolerance, scale=1)


def vendor_call(problem: CtcProblem, inputs: Sequence[Tensor]) -> Callable[[], object] | None:
    """cuDNN's loss. PyTorch's own copies its lengths from the host, so no graph replays it: see benchmarks/ctc.py."""
    x, targets, lengths = inputs
    if not x.is_cuda:
        return lambda: eager.losses(x, targets, lengths, problem.blank, problem.zero_infinity)
    if torch.version.hip or x.dtype != torch.float32 or problem.blank or problem.labels > _CUDNN_MAX_LABELS:
        return None
    if problem.direction == "inference":  # cuDNN always computes the gradient
        return None
    labels = targets[torch.arange(problem.labels, device=x.device) < lengths[1, :, None]].int()
    arguments = (labels, lengths[0].int(), lengths[1].int(), 0, True, problem.zero_infinity)
    return lambda: compat.cudnn_ctc_loss.Tensor(x, *arguments)
