"""A problem's sizes as the kernels see them, and the heuristics that shape a tile. tiles.py explains the terms."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tridnn.core.integers import cdiv, fitting_tile, power_of_two, round_up
from tridnn.ops.norm.problem import MASK_BITS, NormProblem

NO_LIMIT = 2**30
# Flat indexing has a partial sum for each element of a sample, which a small batch cannot repay.
_MIN_FLAT_SAMPLES = 32


@dataclass(frozen=True)
class NormConfig:
    block_c: int  # channels
    block_n: int  # samples
    block_p: int  # pixels
    warps: int
    splits: int = 1  # programs that share a channel's sums
    apply_steps: int = 1  # steps that a program takes in the kernel that only writes y or dx
    flat: bool = False


@dataclass(frozen=True)
class NormSizes:
    instances: int
    samples: int  # in an instance
    channels: int
    pixels: int
    group_size: int
    channels_last: bool  # of x

    @staticmethod
    def of(problem: NormProblem, flat: bool = False) -> NormSizes:
        batch, channels, *image = problem.x.shape
        pixels = math.prod(image)
        channels_last = _is_channels_last(problem)
        if problem.layer.statistics == "group":
            return NormSizes(batch, 1, channels, pixels, channels // problem.layer.groups, channels_last)
        if flat:
            return NormSizes(1, batch, channels * pixels, 1, pixels, True)
        if joins_samples(problem):
            return NormSizes(1, 1, channels, batch * pixels, 1, True)
        return NormSizes(1, batch, channels, pixels, 1, channels_last)

    def steps(self, config: NormConfig) -> int:
        return cdiv(self.samples, config.block_n) * cdiv(self.pixels, config.block_p)


def _is_channels_last(problem: NormProblem) -> bool:
    return (problem.x.channels_last and problem.x.shape[1] > 1) or math.prod(problem.x.shape[2:]) == 1


def joins_samples(problem: NormProblem) -> bool:
    """Whether a batch norm takes the pixels of all samples as one run. The image size then decides no binary."""
    return problem.layer.statistics != "group" and _is_channels_last(problem) and not problem.mixes_layouts


def prefers_flat(problem: NormProblem) -> bool:
    """Whether flat indexing gives vector loads that the usual indexing cannot, and the batch is large enough for it."""
    sizes = NormSizes.of(problem)
    has_odd_rows = not sizes.channels_last and not problem.mixes_layouts and sizes.pixels % 4 > 0
    is_large = sizes.samples >= _MIN_FLAT_SAMPLES
    return has_odd_rows and is_large and sizes.channels * sizes.pixels % 8 == 0 and not problem.mask


def streaming_tile(
    problem: NormProblem, warps: int, channels: int, min_c: int = 1, max_c: int = NO_LIMIT, flat: bool = False
) -> NormConfig:
    """A tile for operands of one layout: about `channels` rows if that is channels-last, and else one long row."""
    sizes = NormSizes.of(problem, flat)
    channels_last, min_c = sizes.channels_last, max(min_c, MASK_BITS if problem.mask else 1)
    needs_few_registers = (
        problem.direction == "forward" and problem.x.dtype.itemsize == 2 and (channels_last or min_c == 1)
    )
    has_vectors = (sizes.channels if channels_last else sizes.pixels) % 4 == 0
    per_thread = 32 if needs_few_registers and has_vectors and not flat else 16
    block_c = min(max(fitting_tile(sizes.channels, channels) if channels_last else 1, min_c), max_c)
    block = _fill_tile(sizes, 32 * warps * per_thread, block_c, max_c, min_p=1 if channels_last else 64)
    return NormConfig(*block, warps, flat=flat)


def transposing_tile(
    sizes: NormSizes, channels: int, pixels: int, warps: int, min_c: int = 1, max_c: int = NO_LIMIT
) -> NormConfig:
    """A tile of about `channels` by `pixels` for operands of both layouts, which coalesces along either axis."""
    block_c = min(max(fitting_tile(sizes.channels, channels), min_c), max_c)
    return NormConfig(*_fill_tile(sizes, channels * pixels, block_c, max_c, min_p=64), warps)


def _fill_tile(sizes: NormSizes, elements: int, block_c: int, max_c: int, min_p: int) -> tuple[int, int, int]:
    """BLOCK_C, BLOCK_N and BLOCK_P of a tile of about `elements`. BLOCK_C grows if samples and pixels run short."""
    columns = max(elements // block_c, 1)
    lengths = [min(4**power, columns) for power in range(8)]  # Powers of 4 only: each BLOCK_P costs its own binaries.
    max_p = next((length for length in lengths if length >= sizes.pixels), columns)
    shapes = [(power_of_two(sizes.samples, 1, columns // p), p) for p in lengths if min(min_p, max_p) <= p <= max_p]

    def cost(shape: tuple[int, int]) -> float:
        """The padded area, with penalties for short rows and for a tile that is not full."""
        block_n, block_p = shape
        area = round_up(sizes.samples, block_n) * round_up(sizes.pixels, block_p)
        short_rows = 1.3 if not sizes.channels_last and block_p < 256 else 1  # DRAM is slower in runs of 128 bytes.
        return area * short_rows * (columns / (block_n * block_p)) ** 0.125 * 0.98 ** block_p.bit_length()

    block_n, block_p = min(shapes, key=cost)
    return max(block_c, min(elements // (block_n * block_p), max_c, power_of_two(sizes.channels))), block_n, block_p
