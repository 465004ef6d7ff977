"""Lists and ranks the configs of the SM90 fprop kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.target import Target
from tridnn.kernels.hopper.mainloops import INT8_MMA_COLUMNS
from tridnn.kernels.hopper.stream_k import streamed_tiles
from tridnn.kernels.indexing import vector_length
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.solvers.common.gemm_view import FpropView
from tridnn.ops.conv.solvers.sm90 import cost_model
from tridnn.ops.conv.solvers.sm90.fprop_preference import is_preferred
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig, PreparedFprop, store_layout, stores_channels

_WIDTHS = {64: (256, 128, 64), 128: (256, 192, 128)}  # BLOCK_N, by BLOCK_M
_INVARIANT_SPLITS = (2, 3, 4, 6, 8, 16)
_CALL_US = 4  # the host hides so small a difference

ByBlockM = Mapping[int, PreparedFprop]  # a GEMM as it is prepared for a BLOCK_M of 64 and of 128


class Order(NamedTuple):
    """What decides the bits."""

    rewrite: Hashable
    splits: int
    has_halo: bool


def ranked_configs(by_block_m: ByBlockM, target: Target) -> list[FpropConfig]:
    """Lists configs, the best first."""
    choices = list(_estimates(by_block_m, target))
    best = min(choices, key=lambda choice: not is_preferred(by_block_m[choice.block_m].direct, choice))
    basic = [choice for choice in choices if not (choice.halo or choice.stream_k or choice.block_n == 192)]
    unsplit = min(basic, key=lambda choice: choice.splits)  # other solvers may share its summation order
    return cost_model.shortlist(best, choices, basic, unsplit)


def batch_invariant_order(batches: Iterable[ByBlockM], target: Target) -> Order:
    """Of the summation orders of one layer, the one that costs the least where it costs the most."""
    slowdowns: dict[Order, float] = {}
    for by_block_m in batches:
        quickest = min(_estimates(by_block_m, target).values())
        times: dict[Order, float] = {}
        for config, time in _estimates(by_block_m, target, _INVARIANT_SPLITS).items():
            times.setdefault(_order(by_block_m, config), time)
        for order, time in times.items():
            slowdowns[order] = max(slowdowns.get(order, 0), (time + _CALL_US) / (quickest + _CALL_US))
    return min(slowdowns, key=slowdowns.__getitem__)


def configs_of_order(by_block_m: ByBlockM, target: Target, order: Order) -> list[FpropConfig]:
    choices = _estimates(by_block_m, target, [order.splits])
    return [each for each in choices if _order(by_block_m, each) == order][: cost_model.MAX_CONFIGS]


def _order(by_block_m: ByBlockM, config: FpropConfig) -> Order:
    return Order(by_block_m[config.block_m].order, config.splits, config.halo)


def _estimates(by_block_m: ByBlockM, target: Target, splits: Sequence[int] = ()) -> dict[FpropConfig, float]:
    """The time of each config, the least first. They have these `splits`, or else those that suit the GEMM."""
    heights = [block_m for block_m, prepared in by_block_m.items() if block_m == 64 or _fills_128(prepared.direct.gemm)]
    choices = (each for block_m in heights for each in _choices(by_block_m[block_m], block_m, target, splits))
    times = {choice: _microseconds(by_block_m[choice.block_m], choice, target) for choice in choices}
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _choices(prepared: PreparedFprop, block_m: int, target: Target, splits: Sequence[int]) -> list[FpropConfig]:
    gemm, choices = prepared.gemm, []

    def nonempty_splits(most: int) -> int:
        """The most splits, up to `most`, of which none is empty."""
        return cdiv(gemm.weights.shape[prepared.split_dim], prepared.split_size(most))

    runs = cdiv(math.prod(gemm.weights.shape[2:]), LONGEST_RUN)
    least = nonempty_splits(runs)
    can_stream = runs <= 2 * least  # stream-K counts all its steps in 32 bits
    for block_n, halo in itertools.product(_WIDTHS[block_m], (False, True)):
        is_large = block_m * block_n >= 128 * 128 and block_n != 192
        if halo and (prepared.halo_axis < 0 or not is_large):
            continue
        choices.append(tile := FpropConfig(block_m, block_n, least, halo))
        tiles = math.prod(prepared.direct.tiles(tile)[1:])
        counts = () if halo else map(nonempty_splits, splits or [max(target.multiprocessors // tiles, 1)])
        choices += [replace(tile, splits=count) for count in counts if count > least]
        if is_large and can_stream and streamed_tiles(least * tiles, prepared.direct.programs(tile, target)):
            choices.append(replace(tile, stream_k=True))
    return [each for each in choices if prepared.tile(each).fits]


def _fills_128(gemm: FpropView) -> bool:
    """Whether a BLOCK_M of 128 is worth trying. A larger block of outputs is not, if they are stored one by one."""
    if gemm.block == (1, 1, 1) or gemm.result.shape[2] * math.prod(gemm.block) > 128:
        return gemm.weights.shape[0] > 64
    has_rows = gemm.block[2] == gemm.result.strides[5] == 1 and gemm.result.shape[5] % vector_length(gemm.result) == 0
    return gemm.weights.shape[0] > 64 and (has_rows or stores_channels(gemm.result))


def _microseconds(prepared: PreparedFprop, config: FpropConfig, target: Target) -> float:
    return cost_model.microseconds(_work(prepared.as_launched(config), config), len(prepared.transforms), target)


def _work(prepared: PreparedFprop, config: FpropConfig) -> cost_model.GemmWork:
    gemm, boxes, tiles = prepared.gemm, prepared.boxes(config), prepared.tiles(config)
    tile = prepared.tile(config)
    taps = boxes.visits / (math.prod(boxes.counts) * math.prod(gemm.phases))
    filters = power_of_two(gemm.weights.shape[0], 16, config.block_m)
    store = store_layout(prepared, config, gemm.result.unsqueeze(0))
    return cost_model.GemmWork(
        tile,
        tiles=math.prod(tiles),
        steps=taps * cdiv(gemm.source.shape[2], prepared.block_k) / config.splits,
        loads=(
            cost_model.TmaLoad.of_image(gemm.source, tile.b_rows / tile.halo.taps, prepared.block_k, reuse=tiles[-1]),
            cost_model.TmaLoad.of_image(gemm.source, filters, prepared.block_k, reuse=math.prod(boxes.counts)),
        ),
        least_traffic=gemm.source.nbytes + gemm.weights.nbytes + gemm.result.nbytes,
        partial_bytes=4 * config.splits * gemm.result.numel if config.splits > 1 else 0,
        unevenness=math.prod(map(cdiv, gemm.weights.shape[3:], gemm.phases)) / taps if taps else 1,
        store_vector=store.VECTOR.value if config.splits == 1 and not stores_channels(gemm.result) else 0,
        boxes=1 + tile.b_rows / prepared.load_rows(config) / tile.halo.taps,
        overhang=tiles[-1] * config.block_m / max(gemm.weights.shape[0], 64),
        widest_mma=256 if gemm.source.dtype.is_floating_point else INT8_MMA_COLUMNS.value,
        stream_k=config.stream_k,
        is_spread=boxes.is_spread,
    )
