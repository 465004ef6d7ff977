"""Which configs of the SM90 fprop kernel the heuristic may pick. Each is a binary, and a layer has room for eight."""

from __future__ import annotations

import math

import torch

from tridnn.core.integers import round_up
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig, PreparedFprop, stores_channels

_LONG_SUM = 2**12  # terms of K: with split-K, even large tiles then fill the GPU
_DEEP = 1024  # channels: so long a sum dwarfs an epilogue that no second consumer hides
_HALO_OVERHANG = 1.1  # of its tiles, along its axis
_RAGGED_HALO_OVERHANG = 1.2  # ragged rows load slowly, so there is more to save


def is_preferred(prepared: PreparedFprop, config: FpropConfig) -> bool:
    """Whether the heuristic may pick this config. It keeps to a few tiles, so that new sizes soon stop compiling."""
    tile, result = (config.block_m, config.block_n), prepared.gemm.result
    if config.splits > 1:
        return _suits_split_k(prepared, config)
    filters = prepared.gemm.weights.shape[0]
    if not (_suits_halo(prepared, config) and _suits_stream_k(prepared, config)):
        return False
    if result.dtype == torch.int8 and tile == (128, 256):  # it cannot store pairs
        return False
    if config.block_n == 192:  # it evens out the few waves of a deep 1x1 layer
        channels, *taps = prepared.gemm.weights.shape[2:]
        return channels >= _DEEP and max(taps) == 1 and not prepared.transforms and stores_channels(result)
    if stores_channels(result):
        is_narrow = tile == (64, 64) or (prepared.is_sequence and config.block_m == 64 < filters)
        return not (is_narrow and prepared.transforms)
    has_room = not prepared.is_sequence and (result.shape[2] % 8 == 0 or result.strides[2] == 1 < result.shape[2] < 8)
    return tile in ((64, 128), (128, 128)) or (
        has_room and (config.halo or tile == (128 if -filters % 128 < 64 else 64, 256))
    )


def _suits_split_k(prepared: PreparedFprop, config: FpropConfig) -> bool:
    """A layer has a small tile for short sums, and for long ones a tile of its own shape."""
    (filters, _, *terms), pixels = prepared.gemm.weights.shape, math.prod(prepared.gemm.positions)
    tile, length = (config.block_m, config.block_n), math.prod(terms)
    small = (64, 128) if length > 2 * _LONG_SUM and prepared.halo_axis >= 0 else (64, 64)
    if pixels <= 64:
        large = [small]
    elif filters <= 64:
        large = [(64, 256 if pixels >= 512 else 128)]
    else:
        suits = {128: True, 192: pixels % 192 == 0 and filters % 256 > 0, 256: filters >= 1024}
        large = [(128, block_n) for block_n in suits if suits[block_n]]
    is_too_long = length > (LONGEST_RUN if filters > 64 else 2 * _LONG_SUM)  # for the small tile
    return (tile in large and length > _LONG_SUM) or (tile == small and not is_too_long)


def _suits_halo(prepared: PreparedFprop, config: FpropConfig) -> bool:
    """A layer whose halo wastes little takes it, in place of the widest tiles that have none."""
    gemm, tile = prepared.gemm, (config.block_m, config.block_n)
    filters, length = gemm.weights.shape[0], gemm.positions[1 + prepared.halo_axis]
    most = _HALO_OVERHANG if gemm.source.shape[2] % prepared.block_k == 0 else _RAGGED_HALO_OVERHANG
    if prepared.halo_axis < 0 or (round_up(length, prepared.halo_extent) > most * length and filters > 64):
        return not config.halo
    if gemm.source.dtype.itemsize == 1:
        return True
    if config.halo:
        return tile == (64, 256) or (tile, filters) == ((128, 128), 128) or (tile == (128, 256) and 64 < filters < 128)
    return config.block_n < 256 or (config.block_m == 128 and gemm.block != (1, 1, 1))


def _suits_stream_k(prepared: PreparedFprop, config: FpropConfig) -> bool:
    """Only a second consumer hides the hand-over."""
    is_useful = config.halo or (config.block_m == 128 and not prepared.is_sequence)
    return not config.stream_k or (is_useful and config.block_m * config.block_n == 128 * 128)
