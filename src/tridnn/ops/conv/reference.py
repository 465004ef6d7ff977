"""Convolution by its definition, in float64: one matrix product per filter tap."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.core.epilogue import EPSILON
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.problem import ConvProblem

_Index = tuple[EllipsisType | int | slice, ...]


def reference(problem: ConvProblem, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return [_evaluate(problem, dict(zip(problem.inputs, inputs, strict=True)))]


def _evaluate(problem: ConvProblem, operands: Mapping[str, Tensor]) -> Tensor:
    tensors = {name.removeprefix("d"): tensor.detach().double() for name, tensor in operands.items()}
    geometry, (output,) = problem.geometry, problem.outputs.values()
    if problem.x.numel == 0:
        return next(iter(tensors.values())).new_zeros(output.shape)
    if problem.direction == "backward_bias":
        return tensors["y"].transpose(0, 1).flatten(1).sum(1)
    # A transposed convolution is the data gradient of the plain one that takes y to x.
    image, feature = ("y", "x") if geometry.transposed else ("x", "y")
    if "w" not in tensors:
        return _weight_gradient(tensors[image], tensors[feature], output.shape, geometry)
    if image in tensors:
        acc = _correlate(tensors[image], tensors["w"], output.shape, geometry)
    else:
        acc = _scatter(tensors[feature], tensors["w"], output.shape, geometry)
    per_channel = (-1,) + (1,) * len(geometry.stride)
    if "mean" in tensors:
        acc = (acc - tensors["mean"].reshape(per_channel)) / (tensors["variance"] + EPSILON).sqrt().reshape(per_channel)
    if "input_scale" in tensors:
        acc = acc * tensors["input_scale"]
    if "scale" in tensors:
        acc = acc * tensors["scale"].reshape(per_channel)
    if "bias" in tensors:
        acc = acc + tensors["bias"].reshape(per_channel)
    if "residual" in tensors:
        acc = acc + tensors["residual"] * tensors.get("residual_scale", 1)
    return problem.epilogue.activation(acc) / tensors.get("output_scale", 1)


def _correlate(image: Tensor, w: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    padded, w = _grouped(_padded(image, geometry), geometry), w.unflatten(0, (geometry.groups, -1))
    acc = _grouped(image.new_zeros(shape), geometry)
    for tap, window in _taps(w.shape[3:], shape[2:], geometry):
        acc += torch.einsum("ngc...,gkc->ngk...", padded[window], w[tap])
    return acc.flatten(1, 2)


def _scatter(feature: Tensor, w: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    padded, w = _grouped(_padded(feature.new_zeros(shape), geometry), geometry), w.unflatten(0, (geometry.groups, -1))
    for tap, window in _taps(w.shape[3:], feature.shape[2:], geometry):
        padded[window] += torch.einsum("ngk...,gkc->ngc...", _grouped(feature, geometry), w[tap])
    for dim, (before, size) in enumerate(zip(geometry.pad_before, shape[2:], strict=True), start=3):
        padded = padded.narrow(dim, before, size)
    return padded.flatten(1, 2)


def _weight_gradient(image: Tensor, feature: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    padded, rows = _grouped(_padded(image, geometry), geometry), _grouped(feature, geometry).flatten(3)
    acc = image.new_zeros(shape).unflatten(0, (geometry.groups, -1))
    for tap, window in _taps(shape[2:], feature.shape[2:], geometry):
        acc[tap] = (rows @ padded[window].flatten(3).mT).sum(0)
    return acc.flatten(0, 1)


def _taps(filter_size: Sequence[int], positions: Sequence[int], geometry: Geometry) -> Iterator[tuple[_Index, _Index]]:
    """Yields for each filter tap its index in the weight, and the slices of the padded image that it meets."""
    for tap in itertools.product(*map(range, filter_size)):
        axes = zip(tap, positions, geometry.stride, geometry.dilation, strict=True)
        window = [slice(t * dilation, t * dilation + (size - 1) * step + 1, step) for t, size, step, dilation in axes]
        yield (..., *(-1 - t if geometry.flip else t for t in tap)), (..., *window)


def _padded(image: Tensor, geometry: Geometry) -> Tensor:
    sides = zip(reversed(geometry.pad_before), reversed(geometry.pad_after), strict=True)
    mode = "constant" if geometry.padding_mode == "zeros" else geometry.padding_mode
    return functional.pad(image, [amount for pair in sides for amount in pair], mode)


def _grouped(tensor: Tensor, geometry: Geometry) -> Tensor:
    return tensor.unflatten(1, (geometry.groups, -1))
