"""Normalisation by PyTorch's operators, in fp32 or wider, since ours takes any mixture of dtypes."""

from __future__ import annotations

import torch
from torch import Tensor

from tridnn.core.epilogue import Activation
from tridnn.core.tensors import accumulator_dtype
from tridnn.ops.norm.problem import MASK_BITS


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: list[Tensor | None],
    statistics: str,
    groups: int,
    eps: float,
    momentum: float,
) -> Tensor:
    """Running statistics that are not used are updated. An instance norm has them for each sample."""
    dtype = accumulator_dtype(x.dtype) if x.is_floating_point() else x.dtype
    x, (weight, bias, mean, variance) = x.to(dtype), [t if t is None else t.to(dtype) for t in (weight, bias, *running)]
    if statistics == "group":
        return torch.group_norm(x, groups, weight, bias, eps)
    if statistics == "instance":
        if mean is not None:
            torch.batch_norm(
                x.detach().reshape(1, len(mean), -1), None, None, mean, variance, True, momentum, eps, False
            )
        y = torch.instance_norm(x, weight, bias, None, None, True, momentum, eps, True)
    else:
        x = x.contiguous() if statistics == "running_instance" else x
        y = torch.batch_norm(x, weight, bias, mean, variance, statistics == "batch", momentum, eps, True)
    for given, updated in zip(running, (mean, variance), strict=True):
        if given is not None and given is not updated and statistics in ("batch", "instance"):
            given.copy_(updated)  # type: ignore[arg-type]
    return y


def statistics_of(x: Tensor, statistics: str, groups: int, eps: float) -> list[Tensor]:
    """The mean and invstd of each set."""
    sets = {"batch": x.shape[1], "group": x.shape[0] * groups, "instance": x.shape[0] * x.shape[1]}[statistics]
    values = (x.transpose(0, 1) if statistics == "batch" else x).reshape(sets, -1)
    variance, mean = torch.var_mean(values.to(accumulator_dtype(x.dtype)), 1, correction=0)
    return [mean, (variance + eps).rsqrt()]


def pack_slopes(z: Tensor, activation: Activation) -> Tensor:
    """The mask of an activation's inputs."""
    is_clipped = (z <= activation.lower) | (z > activation.upper if activation.inclusive else z >= activation.upper)
    return (~is_clipped.unflatten(1, (-1, MASK_BITS)) * _bit_values(z)).sum(2, dtype=torch.uint8)


def masked_gradient(dy: Tensor, mask: Tensor, activation: Activation) -> Tensor:
    has_unit_slope = (mask.unsqueeze(2) & _bit_values(dy)).flatten(1, 2) != 0
    return torch.where(has_unit_slope, dy, dy * activation.slope if activation.slope else 0)


def _bit_values(image: Tensor) -> Tensor:
    return (2 ** torch.arange(MASK_BITS, device=image.device)).to(torch.uint8).view(-1, *[1] * (image.dim() - 2))
