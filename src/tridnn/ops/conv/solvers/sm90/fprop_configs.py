"""Lists and ranks the configs of the SM90 fprop kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.schedule import View
from tridnn.core.target import Target
from tridnn.kernels.hopper import INT8_MMA_COLUMNS
from tridnn.kernels.indexing import vector_length
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.solvers.common.gemm_view import FpropView
from tridnn.ops.conv.solvers.sm90 import cost_model
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig, PreparedFprop

_LONG_SUM = 2**12  # terms of K: with split-K, even large tiles then fill the GPU


def ranked_configs(by_block_m: Mapping[int, PreparedFprop], target: Target) -> list[FpropConfig]:
    """Lists configs, the best first, given the GEMM as it is prepared for a BLOCK_M of 64 and of 128."""
    heights = [block_m for block_m, prepared in by_block_m.items() if block_m == 64 or _fills_128(prepared.direct.gemm)]
    choices = [choice for block_m in heights for choice in _choices(by_block_m[block_m], block_m, target)]
    choices.sort(key=lambda choice: _microseconds(by_block_m[choice.block_m], choice, target))
    best = min(choices, key=lambda choice: not _is_preferred(by_block_m[choice.block_m].direct, choice))
    unsplit = min(choices, key=lambda choice: choice.splits)  # other solvers may share its summation order
    return list(dict.fromkeys([best, *choices[: cost_model.MAX_CONFIGS], unsplit]))


def _choices(prepared: PreparedFprop, block_m: int, target: Target) -> list[FpropConfig]:
    gemm, choices = prepared.gemm, []

    def nonempty_splits(most: int) -> int:
        """The most splits, up to `most`, of which none is empty."""
        return cdiv(gemm.weights.shape[prepared.split_dim], prepared.split_size(most))

    least = nonempty_splits(cdiv(math.prod(gemm.weights.shape[2:]), LONGEST_RUN))
    for tile in (FpropConfig(block_m, block_n, least) for block_n in (256, 128, 64) if 2 * block_n > block_m):
        _, *others, rows = prepared.direct.tiles(tile)
        can_split_tail = least == 1 and gemm.weights.shape[1] == 1 and gemm.block == (1, 1, 1)
        choices.append(tile)
        for unsplit in {0, cost_model.in_whole_waves(rows, math.prod(others), target) * can_split_tail}:
            if (
                splits := nonempty_splits(max(target.multiprocessors // (math.prod(others) * (rows - unsplit)), 1))
            ) > least:
                choices.append(replace(tile, splits=splits, unsplit=unsplit * block_m))
    return [each for each in choices if prepared.tile(each).fits]


def _stores_channels(result: View) -> bool:
    return result.strides[2] == 1 and result.shape[2] % vector_length(result) == 0


def _fills_128(gemm: FpropView) -> bool:
    """Whether a BLOCK_M of 128 is worth trying. A larger block of outputs is not, if they are stored one by one."""
    if gemm.block == (1, 1, 1) or gemm.result.shape[2] * math.prod(gemm.block) > 128:
        return gemm.weights.shape[0] > 64
    has_rows = gemm.block[2] == gemm.result.strides[5] == 1 and gemm.result.shape[5] % vector_length(gemm.result) == 0
    return gemm.weights.shape[0] > 64 and (has_rows or _stores_channels(gemm.result))


def _is_preferred(prepared: PreparedFprop, config: FpropConfig) -> bool:
    """Whether the heuristic may pick this config. It keeps to a few tiles, so that new sizes soon stop compiling."""
    tile, result = (config.block_m, config.block_n), prepared.gemm.result
    if config.splits > 1:
        filters, _, *terms = prepared.gemm.weights.shape
        large = (128, 128) if filters > 64 else (64, 256)
        return math.prod(terms) > _LONG_SUM if tile == large else tile == (64, 64) and math.prod(terms) <= LONGEST_RUN
    filters = prepared.gemm.weights.shape[0]
    if _stores_channels(result):
        is_narrow = tile == (64, 64) or (prepared.is_sequence and config.block_m == 64 < filters)
        return not (is_narrow and prepared.transforms)
    has_room = not prepared.is_sequence and result.shape[2] % 8 == 0
    return tile in ((64, 128), (128, 128)) or (has_room and tile == (power_of_two(filters, 64, 128), 256))


def _microseconds(prepared: PreparedFprop, config: FpropConfig, target: Target) -> float:
    return cost_model.microseconds(
        [_work(*piece, target) for piece in prepared.pieces(config)], len(prepared.transforms), target
    )


def _work(prepared: PreparedFprop, config: FpropConfig, target: Target) -> cost_model.GemmWork:
    gemm, boxes, tiles = prepared.gemm, prepared.boxes(config), prepared.tiles(config)
    taps = boxes.visits / (math.prod(boxes.counts) * math.prod(gemm.phases))
    block_k_bytes, filters = (
        prepared.block_k * gemm.source.dtype.itemsize,
        power_of_two(gemm.weights.shape[0], 16, config.block_m),
    )
    return cost_model.GemmWork(
        prepared.tile(config),
        tiles=math.prod(tiles),
        steps=taps * cdiv(gemm.source.shape[2], prepared.block_k) / config.splits,
        block_k_bytes=block_k_bytes,
        loads=(
            cost_model.TmaLoad.of_image(gemm.source, config.block_n, prepared.block_k, reuse=tiles[-1]),
            cost_model.TmaLoad(filters, block_k_bytes, reuse=math.prod(boxes.counts)),
        ),
        stages=prepared.tile(config).stages(block_k_bytes, target),
        least_traffic=gemm.source.nbytes + gemm.weights.nbytes + gemm.result.nbytes,
        partial_bytes=4 * config.splits * gemm.result.numel if config.splits > 1 else 0,
        unevenness=math.prod(map(cdiv, gemm.weights.shape[3:], gemm.phases)) / taps if taps else 1,
        scattered=config.splits == 1 and not _stores_channels(gemm.result),
        widest_mma=256 if gemm.source.dtype.is_floating_point else INT8_MMA_COLUMNS.value,
    )
