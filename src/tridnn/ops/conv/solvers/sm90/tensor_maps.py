"""TMA descriptors of images and filters."""

from __future__ import annotations

from dataclasses import replace

from tridnn.core.schedule import TensorMap, View
from tridnn.kernels.indexing import vector_length
from tridnn.ops.conv.solvers.common.gemm_view import SPACE


def image_map(view: View, box: tuple[int, ...], steps: tuple[int, ...], tf32: bool = False) -> TensorMap:
    """Describes an image as [N, D, H, W, G * C]."""
    samples, groups, channels, *space = view.shape
    return _tensor_map(view, (samples, *space, groups * channels), box, (*steps, 1), tf32)


def filter_map(view: View, rows: int, columns: int, tf32: bool = False) -> TensorMap:
    """Describes a filter as [G * K, T, R, S, C], in boxes of one tap."""
    filters, groups, channels, *space = view.shape
    return _tensor_map(view, (groups * filters, *space, channels), (rows, 1, 1, 1, columns), (1,) * 5, tf32)


def _tensor_map(
    view: View, shape: tuple[int, ...], box: tuple[int, ...], steps: tuple[int, ...], tf32: bool
) -> TensorMap:
    outer = (view.strides[dim] for dim in (0, *SPACE))
    strides = (stride if size > 1 else vector_length(view) for size, stride in zip(shape, outer, strict=False))
    return TensorMap(replace(view, shape=shape, strides=(*strides, 1)), box, steps, tf32)
