"""Targets and lengths as the kernels read them, from each form in which PyTorch takes them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import are_plain
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.integers import round_up
from tridnn.core.numbers import as_integers
from tridnn.runtime.devices import is_capturing

Lengths = Tensor | Sequence[int]


def packed(x: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> tuple[Tensor, Tensor]:
    """The operands `targets` and `lengths` of a CtcProblem, on the device of `x`."""
    for name, given in {"input_lengths": input_lengths, "target_lengths": target_lengths}.items():
        if isinstance(given, Tensor) and (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool):
            raise InvalidArgumentError(f"{name} must hold integers, not {given.dtype}")
    if targets.dim() != 1 and (targets.dim() != 2 or targets.shape[0] != x.shape[1]):
        raise InvalidArgumentError(
            f"targets must be concatenated, or have a row for each of {x.shape[1]} samples, not {tuple(targets.shape)}"
        )
    tensors = [each for each in (input_lengths, target_lengths) if isinstance(each, Tensor)]
    can_read = are_plain([x, *tensors]) and not x.is_meta and not is_capturing(x.device)
    room, lengths = (_checked if can_read else _unchecked)(x, targets, input_lengths, target_lengths)
    size = room if targets.dim() == 2 else room * x.shape[1]
    targets = functional.pad(targets.long(), (0, size - targets.shape[-1])).reshape(x.shape[1], room)
    return targets.to(x.device, non_blocking=not x.is_cpu), lengths.to(x.device, non_blocking=not x.is_cpu)


def _checked(x: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> tuple[int, Tensor]:
    """The room for each target, and `lengths`. Like PyTorch, it waits for lengths that are on a GPU."""
    steps = _read("input_lengths", input_lengths, x.shape[1], x.shape[0])
    labels = _read("target_lengths", target_lengths, x.shape[1], targets.shape[-1])
    if targets.dim() == 1 and sum(labels) != len(targets):
        raise InvalidArgumentError(f"target_lengths add up to {sum(labels)}, and targets has {len(targets)} labels")
    room = round_up(max(labels) + 1, 32) - 1  # so that batches share a plan
    starts = list(accumulate(labels[:-1] if targets.dim() == 1 else [room] * (len(labels) - 1), initial=0))
    return room, torch.tensor([steps, labels, starts], device="cpu")


def _read(name: str, given: Lengths, samples: int, most: int) -> Sequence[int]:
    lengths = given.flatten().tolist() if isinstance(given, Tensor) else as_integers(name, given)
    _check_count(name, len(lengths), samples)
    if min(lengths) < 0 or max(lengths) > most:
        raise InvalidArgumentError(f"{name} must be from 0 to {most}, not from {min(lengths)} to {max(lengths)}")
    return lengths


def _unchecked(x: Tensor, targets: Tensor, input_lengths: Lengths, target_lengths: Lengths) -> tuple[int, Tensor]:
    """The same from shapes alone, for a trace or a CUDA graph. Lengths that are wrong make the loss a NaN."""
    steps, labels = (torch.as_tensor(each).to(x.device).long().flatten() for each in (input_lengths, target_lengths))
    samples, size = x.shape[1], targets.shape[-1]
    _check_count("input_lengths", steps.shape[0], samples)
    _check_count("target_lengths", labels.shape[0], samples)
    too_long = x.shape[0] + 1  # a target of this length is impossible, and so stands for any longer one
    room = max(min(size, too_long), 1)
    if targets.dim() == 2:
        is_valid, starts = labels <= size, torch.arange(samples, device=x.device) * room
    else:
        room = max(room, (size + samples - 1) // samples)
        is_valid, starts = labels.sum() == size, labels.cumsum(0) - labels
    return room, torch.stack([steps.where(is_valid, -1), labels.clamp_max(too_long), starts])


def _check_count(name: str, count: int, samples: int) -> None:
    if count != samples:
        raise InvalidArgumentError(f"{name} must have one length for each of {samples} samples, not {count}")
