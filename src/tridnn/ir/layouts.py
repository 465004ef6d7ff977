"""Fits a tensor to what a problem takes: as a view where its strides allow one, and otherwise as a dense copy."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from tridnn.core.schedule import View
from tridnn.core.tensors import TensorSpec
from tridnn.kernels.merging import merged


def widened(spec: TensorSpec, *dtypes: torch.dtype) -> TensorSpec:
    """In a dtype that holds its own and the others."""
    dtype = functools.reduce(torch.promote_types, dtypes, spec.dtype)
    return spec if dtype == spec.dtype else replace(spec.densified(), dtype=dtype)


def flattened(spec: TensorSpec, *starts: int) -> TensorSpec:
    """With one dimension for each group of its own. A group begins at 0, and at each of `starts`."""
    bounds = (0, *starts), (*starts, len(spec.shape))
    groups = [_coalesced(spec.permute(*dims)) for dims in map(range, *bounds)]
    dense = TensorSpec.dense([group.numel for group in groups], spec.dtype)
    if any(len(group.shape) > 1 for group in groups):
        return dense
    pairs = zip(groups, dense.strides, strict=True)
    strides = tuple(group.strides[0] if group.numel > 1 else usual for group, usual in pairs)
    return replace(spec, shape=dense.shape, strides=strides)


def reshaped(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """A view of the same elements in another shape. Its strides must allow one."""
    view = spec.empty("meta").view(shape)
    return replace(spec, shape=shape, strides=view.stride())


def serves_as(spec: TensorSpec, wanted: TensorSpec) -> bool:
    """Whether its elements, in their order, lie where a kernel that was built for `wanted` looks for them."""
    own, other = (replace(_coalesced(each), aligned=True) for each in (spec, wanted))
    return own == other and spec.aligned >= wanted.aligned


def _coalesced(spec: TensorSpec) -> View:
    return merged([View.whole("", spec)], first=0)[0]
