"""Chooses scales: from the values of a weight, and from a histogram of those that an activation takes."""

from __future__ import annotations

import torch
from torch import Tensor

from tridnn.core.tensors import largest_value, rounded_to

_BINS = 2**15  # one for each bf16 value of one sign
_FINITE_BINS = 0x7F80
_FP8_HEADROOM = 2  # for values beyond those of the calibration. It costs floating point no precision
_CLIPS = [2 ** (-step / 8) for step in range(33)]  # that int8 tries, as fractions of the largest magnitude


def weight_scales(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """One for each output channel, whose largest magnitude becomes the largest value of `dtype`."""
    largest = weight.float().flatten(1).abs().amax(1)
    return torch.where(largest > 0, largest / largest_value(dtype), 1.0)


class Histogram:
    """Counts magnitudes by their bf16 value. So it needs no range in advance, and one pass is enough."""

    def __init__(self) -> None:
        self._counts = torch.zeros(_BINS, dtype=torch.int64, device="cpu")

    def add(self, values: Tensor) -> None:
        bins = values.bfloat16().view(torch.int16).flatten() & (_BINS - 1)
        self._counts += torch.bincount(bins, minlength=_BINS).cpu()

    @property
    def is_finite(self) -> bool:
        return not self._counts[_FINITE_BINS:].any()

    def scale(self, dtype: torch.dtype) -> Tensor:
        """In int8, the scale with the least squared error: to clip a few outliers leaves the rest finer steps."""
        (bins,) = self._counts.nonzero(as_tuple=True)
        values = bins.to(torch.int16).view(torch.bfloat16).double()
        if not values.any():
            return torch.ones((), dtype=torch.float32)
        unclipped = values.max() / largest_value(dtype)
        if dtype.is_floating_point:
            return (unclipped * _FP8_HEADROOM).float()
        scales = unclipped * values.new_tensor(_CLIPS)[:, None]
        errors = (rounded_to(values / scales, dtype) * scales - values).square() * self._counts[bins]
        return scales[errors.sum(1).argmin(), 0].float()


class Observer:
    """What calibration learns of one convolution."""

    def __init__(self, rank: int) -> None:
        self.input, self.output = Histogram(), Histogram()
        self._channel_dim = -1 - rank
        self._batch_means: list[Tensor] = []

    def add(self, x: Tensor, y: Tensor) -> None:
        self.input.add(x)
        self.output.add(y)
        self._batch_means.append(x.movedim(self._channel_dim, 0).flatten(1).mean(1, dtype=torch.float32))

    def mean_response(self, weight: Tensor, groups: int) -> Tensor:
        """What each filter gives on the mean input."""
        if not self._batch_means:
            return weight.new_zeros(len(weight))
        means = torch.stack(self._batch_means).mean(0).unflatten(0, (groups, 1, -1))
        return (weight.flatten(2).sum(2).unflatten(0, (groups, -1)) * means).sum(2).flatten()
