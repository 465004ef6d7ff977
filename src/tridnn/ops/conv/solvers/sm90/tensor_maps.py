"""TMA descriptors of images and filters."""

from __future__ import annotations

from dataclasses import replace

from tridnn.core.schedule import TensorMap, View
from tridnn.kernels.indexing import vector_length
from tridnn.ops.conv.solvers.common.gemm_view import SPACE


def image_map(
    view: View, box: tuple[int, ...], steps: tuple[int, ...], tf32: bool = False, outermost: int = 0
) -> TensorMap:
    """Describes an image as [N, D, H, W, G * C], but with the `outermost` of those moved to the front."""
    samples, groups, channels, *space = view.shape
    steps = tuple(step if extent > 1 else 1 for extent, step in zip(box, steps, strict=False))  # which may be too long
    plain = _tensor_map(view, (samples, *space, groups * channels), box, (*steps, 1), tf32)
    order = sorted(range(5), key=lambda dim: dim != outermost)
    box, steps = (tuple(values[dim] for dim in order) for values in (plain.box, plain.steps))
    return TensorMap(plain.view.permute(*order), box, steps, tf32)


def filter_map(view: View, rows: int, columns: int, tf32: bool = False, row_step: int = 1) -> TensorMap:
    """Describes a filter as [G * K, T, R, S, C], in boxes of one tap."""
    filters, groups, channels, *space = view.shape
    box, steps = (rows, 1, 1, 1, columns), (row_step, 1, 1, 1, 1)
    return _tensor_map(view, (groups * filters, *space, channels), box, steps, tf32)


def _tensor_map(
    view: View, shape: tuple[int, ...], box: tuple[int, ...], steps: tuple[int, ...], tf32: bool
) -> TensorMap:
    outer = (view.strides[dim] for dim in (0, *SPACE))
    strides = (stride if size > 1 else vector_length(view) for size, stride in zip(shape, outer, strict=False))
    return TensorMap(replace(view, shape=shape, strides=(*strides, 1)), box, steps, tf32)
