"""Rewrites narrow and thin wgrads as wide ones. Their kernels write matrices, from which the result is picked."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from tridnn.core.integers import round_up
from tridnn.core.schedule import View
from tridnn.kernels.indexing import vector_length
from tridnn.ops.conv.solvers.common import rewrites
from tridnn.ops.conv.solvers.common.gemm_view import Axis, WgradView
from tridnn.ops.conv.solvers.common.layouts import Transforms, is_tma_ready_image


@dataclass(frozen=True)
class WideWgrad:
    """A wgrad that gives a matrix for each merged group, with a row for each filter: taps by channels."""

    gemm: WgradView  # its result keeps the groups and the taps that the operands have merged and folded
    merged_groups: int
    block: int  # positions of dy that count as one pixel
    filters: int  # rows of a matrix
    folded_channels: int | None
    stride: int  # along the last axis, before it was blocked
    is_swapped: bool  # x and dy have exchanged roles, so the problem's x meets the zeros of the padding
    strip: int = 1  # each tap's channels are padded to a multiple of it

    @staticmethod
    def of(original: WgradView, transforms: Transforms, block_m: int) -> WideWgrad:
        merged_groups = rewrites.groups_to_merge(original.result, block_m)
        gemm = _swap_if_dy_is_thinner(original) if original.result.shape[1] == 1 else original
        is_swapped = gemm is not original
        x, dy = (rewrites.regrouped(view, merged_groups) for view in (gemm.x, gemm.dy))
        gemm, stride = replace(gemm, x=x, dy=dy), gemm.axes[2].stride
        padded = round_up(dy.shape[2], vector_length(dy))
        if (block := _dy_block(gemm, padded, block_m)) > 1:
            gemm = _blocked_dy(gemm, transforms, padded, block)
        if folded := rewrites.folded_channels(x, gemm.axes[2]):
            x = transforms.folded(x, gemm.axes[2], gemm.dy.shape[5], folded)
            gemm = replace(gemm, x=x, axes=(*gemm.axes[:2], Axis()))
        return WideWgrad(gemm, merged_groups, block, gemm.dy.shape[2], folded, stride, is_swapped)

    @property
    def is_rewritten(self) -> bool:
        return self.merged_groups * self.block > 1 or self.is_swapped or self.folded_channels is not None

    @property
    def matrices(self) -> tuple[int, int, int]:
        """Groups, filters and columns."""
        taps, channels = math.prod(axis.taps for axis in self.gemm.axes), self.gemm.x.shape[2]
        return self.gemm.dy.shape[1], self.filters, taps * round_up(channels, self.strip) if taps > 1 else channels

    def new_matrices(self, splits: int, dtype: torch.dtype) -> tuple[View, View]:
        """Makes scratch, viewed as [splits, groups, filters, columns] for a kernel, and as the result's partials.

        Merged groups lie along a matrix's diagonal, and so do the places of a block. With a gap after each matrix,
        those of the next continue that line, so one stride steps through them all.
        """
        result, (groups, filters, columns), within_row = self.gemm.result, self.matrices, self._within_row
        block_shift = self.stride * within_row[3] if self.block > 1 else 0
        shift = result.shape[2] if self.merged_groups > 1 else block_shift
        pieces = self.merged_groups * self.block
        piece = filters // pieces * columns + shift
        matrices = View(
            (splits, groups, filters, columns), (groups * pieces * piece, pieces * piece, columns, 1), dtype
        )
        strides = (groups * self.merged_groups * piece, columns, piece, *within_row)
        partials = View((splits * self.block, *result.shape), strides, dtype)
        return replace(matrices, buffer="partials"), replace(partials, buffer="partials")

    def result_as_matrices(self) -> View | None:
        """Views the result as [1, groups, filters, columns], if it lies as a kernel would write it."""
        result, (groups, filters, columns) = self.gemm.result, self.matrices
        strides = (columns, filters * columns, *self._within_row)
        alike = all(size == 1 or a == b for size, a, b in zip(result.shape, result.strides, strides, strict=True))
        if not alike or result.numel != groups * filters * columns:
            return None
        return replace(result, shape=(1, *self.matrices), strides=(result.numel, filters * columns, columns, 1))

    @property
    def _within_row(self) -> tuple[int, ...]:
        """The strides of the result's channels and taps within one row of a matrix."""
        tap = round_up(self.gemm.x.shape[2], self.strip)
        _, rows, width = (axis.taps for axis in self.gemm.axes)
        return 1, rows * width * tap, width * tap, self.folded_channels or tap


def _swap_if_dy_is_thinner(gemm: WgradView) -> WgradView:
    """Exchanges x and dy in a wgrad of stride 1 if dy is thinner, since x is the one that is loaded once per tap."""
    filters, _, channels = gemm.result.shape[:3]
    is_read_once = gemm.result.shape[3:] == (1, 1, 1)
    if filters >= min(channels, rewrites.WGMMA_M) or is_read_once or any(axis.stride > 1 for axis in gemm.axes):
        return gemm
    axes = tuple(axis.flipped() for axis in gemm.axes)
    result = gemm.result.permute(2, 1, 0, 3, 4, 5).flip(3).flip(4).flip(5)
    return replace(gemm, x=gemm.dy, dy=gemm.x, result=result, axes=axes)


def _dy_block(gemm: WgradView, filters: int, block_m: int) -> int:
    """Counts the neighbours along dy's last axis that become one pixel, of up to `block_m` channels."""
    axis, size, block = gemm.axes[2], gemm.dy.shape[5], 1

    def gains(block: int) -> bool:
        now, doubled = (rewrites.blocked_axis(axis, each, is_dgrad=False)[0] for each in (block, 2 * block))
        return (
            doubled.stride <= rewrites.MAX_BLOCK_STRIDE and doubled.taps <= 1.6 * now.taps and size % (2 * block) == 0
        )

    while gemm.result.shape[1] == 1 and axis.dilation == 1 and 2 * block * filters <= block_m and gains(block):
        block *= 2
    return block


def _blocked_dy(gemm: WgradView, transforms: Transforms, filters: int, block: int) -> WgradView:
    """Blocks dy's last axis. Each place in a block gets a wider gradient; shifted back, these are split-K partials."""
    dy = gemm.dy
    if not (is_tma_ready_image(dy) and dy.shape[2] == dy.strides[5] == filters):
        dy = transforms.dense_image(dy)
    shape = (*dy.shape[:2], block * filters, *dy.shape[3:5], dy.shape[5] // block)
    dy = replace(dy, shape=shape, strides=(*dy.strides[:5], block * filters))
    return replace(gemm, dy=dy, axes=(*gemm.axes[:2], rewrites.blocked_axis(gemm.axes[2], block, False)[0]))
