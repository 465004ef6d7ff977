"""Builds the launches of the SM90 fprop kernel: its tiles, its TMA boxes, split-K, and how results are stored."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.core.tensors import is_fp8
from tridnn.kernels.division import divisors
from tridnn.kernels.epilogue import device_epilogue
from tridnn.kernels.hopper.stream_k import Tiles
from tridnn.kernels.hopper.tile import Halo, Staging, WgmmaTile
from tridnn.kernels.indexing import hinted, needs_int64_index, strided, vector_length
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import im2col, layouts, rewrites
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, FpropView
from tridnn.ops.conv.solvers.common.nan_flags import new_nan_flags
from tridnn.ops.conv.solvers.common.split_k import new_partials, partial_dtype, splitk_reduce
from tridnn.ops.conv.solvers.common.transform_kernel import Transform, merge_into_last_axis, transform_launches
from tridnn.ops.conv.solvers.igemm.fprop import EXACT
from tridnn.ops.conv.solvers.igemm.repair import with_repair
from tridnn.ops.conv.solvers.sm90.boxes import BoxAxis, Boxes, choose_boxes
from tridnn.ops.conv.solvers.sm90.fprop_kernel import StoreLayout, TmaFpropJob, tma_fprop
from tridnn.ops.conv.solvers.sm90.pdl import with_pdl
from tridnn.ops.conv.solvers.sm90.tensor_maps import filter_map, image_map

_SPLIT_MULTIPLE = 64  # channels
_SHORT_ROW = 64  # positions
_WIDEST_STORE = 8  # elements


def last_tile_start(filters: int, tile: int) -> int:
    """Where the last tile of filters starts. It overlaps its neighbour, since TMA's zero fill runs at half speed."""
    return filters - tile if filters > tile and filters % 8 == 0 else filters


@dataclass(frozen=True)
class FpropConfig:
    block_m: int  # filters
    block_n: int  # pixels
    splits: int = 1
    halo: bool = False  # a box is loaded once for all the taps of one axis
    stream_k: bool = False


@dataclass(frozen=True)
class PreparedFprop:
    """An fprop whose operands TMA can load, with the layout transforms that make them so."""

    gemm: FpropView
    order: Hashable
    block_k: int
    weights_transposed: bool
    is_sequence: bool
    split_dim: int  # the dimension of the weights that split-K cuts: the channels, or the taps of one axis
    transforms: tuple[Launch, ...]
    scratch: tuple[View, ...]
    nhwc_result: View | None  # scratch that the kernel stores to, which is then transformed to the real result
    keeps_samples_apart: bool  # no tile has pixels of two
    halo_axis: int  # whose taps can share a load, or -1
    loads_result_tile: bool = False  # the epilogue of ops/conv_norm does, whether there is a residual or not

    @staticmethod
    def of(
        gemm: FpropView,
        transforms: layouts.Transforms,
        order: Hashable,
        block_k: int,
        is_sequence: bool,
        split_dim: int = 2,
        keeps_samples_apart: bool = False,
        halo_axis: int = -1,
    ) -> PreparedFprop:
        _, groups, channels = gemm.source.shape[:3]
        # WGMMA can transpose only 16-bit operands.
        can_transpose = (
            gemm.source.dtype.itemsize == 2 and (groups == 1 or channels % block_k == 0) and gemm.weights.shape[0] > 1
        )
        transposed = can_transpose and layouts.is_tma_ready_filter(gemm.weights.permute(2, 1, 0, *SPACE))
        source = transforms.image(gemm.source, block_k)
        weights = gemm.weights if transposed else transforms.filter(gemm.weights, block_k)
        gemm = replace(gemm, source=source, weights=weights)
        if gemm.block == (1, 1, 1):
            dims = layouts.mergeable_dims(gemm.axes, gemm.source, gemm.result)
            gemm = gemm.with_images(
                merge_into_last_axis(gemm.images, [d for d in dims if d or not keeps_samples_apart])
            )
        buffer = layouts.channels_last("nhwc_result", gemm.result.shape, gemm.result.dtype)
        nhwc_result = buffer if _scatters(gemm, block_k) else None
        launches, scratch = tuple(transforms.launches), tuple(transforms.scratch)
        return PreparedFprop(
            gemm,
            order,
            block_k,
            transposed,
            is_sequence,
            split_dim,
            launches,
            scratch,
            nhwc_result,
            keeps_samples_apart,
            halo_axis,
        )

    @property
    def may_leak(self) -> bool:
        """Whether real data meets structural zeros. A K block that overhangs its group reads the next one's."""
        _, groups, channels = self.gemm.source.shape[:3]
        has_zeros = self.gemm.has_structural_zeros or (groups > 1 and channels % self.block_k > 0)
        return has_zeros and self.gemm.source.dtype.is_floating_point

    def programs(self, config: FpropConfig, target: Target) -> int:
        """Sizes the persistent grid. Stride phases differ in work, so the count is coprime to theirs."""
        tiles, phases = math.prod(self.tiles(config)), math.prod(self.gemm.phases)
        if tiles <= target.multiprocessors:
            return tiles
        return next(count for count in range(target.multiprocessors, 0, -1) if math.gcd(count, phases) == 1)

    def schedule(self, problem: ConvProblem, config: FpropConfig, target: Target) -> Schedule:
        launched = self.as_launched(config)
        nan_flags = new_nan_flags(launched.programs(config, target)) if self.may_leak else None
        gemm, scratch = self.gemm, list(self.scratch)
        if config.splits > 1:
            scratch.append(partials := new_partials(gemm.result, config.splits, gemm.source.dtype))
            output = replace(gemm, result=partials, epilogue={}, activation=Activation())
            last = splitk_reduce(partials, gemm.result, target, gemm.epilogue, gemm.activation)
        else:
            scratch += filter(None, [self.nhwc_result])
            output = replace(gemm, result=self.direct.gemm.result.unsqueeze(0))
            last = transform_launches([Transform(self.nhwc_result, gemm.result)], target) if self.nhwc_result else []
        launch = _launch(launched, config, target, output, nan_flags)
        scratch += [*launch.arguments["tiles"].scratch, *filter(None, [nan_flags])]
        is_plain = self.order == EXACT or (config.splits, config.halo) == (1, False)
        order = self.order if is_plain else (self.order, config.splits, config.halo)
        schedule = with_pdl(Schedule([*self.transforms, launch, *last], order, scratch), problem, len(self.transforms))
        return with_repair(schedule, problem, target, nan_flags)

    @property
    def direct(self) -> PreparedFprop:
        """This GEMM as an unsplit launch sees it: with the NHWC buffer, if there is one, as its result."""
        return replace(self, gemm=replace(self.gemm, result=self.nhwc_result or self.gemm.result))

    def split_size(self, splits: int) -> int:
        """The extent of one split along `split_dim`. A K block must not reach into the next."""
        multiple = max(_SPLIT_MULTIPLE, self.block_k) if self.split_dim == 2 else 1
        return round_up(cdiv(self.gemm.weights.shape[self.split_dim], splits), multiple)

    def as_launched(self, config: FpropConfig) -> PreparedFprop:
        return self.direct if config.splits == 1 else self

    @property
    def halo_extent(self) -> int:
        """A tile's extent along the halo's axis: no less than the halo, and otherwise 8 unless 4 overhangs less."""
        least = power_of_two(self.gemm.axes[self.halo_axis].reach - 1, 4)
        return max(least, 4 if -self.gemm.positions[1 + self.halo_axis] % 8 >= 4 else 8)

    def load_rows(self, config: FpropConfig) -> int:
        """The pixels in one load of the source. Several make up a tile and its halo, or a tile of 192."""
        if not config.halo:
            return config.block_n & -config.block_n
        return config.block_n // self.halo_extent * math.gcd(self.halo_extent, self.gemm.axes[self.halo_axis].reach - 1)

    def tile(self, config: FpropConfig) -> WgmmaTile:
        gemm = self.gemm
        itemsize = max(gemm.result.dtype.itemsize, gemm.epilogue.get("residual", gemm.result).dtype.itemsize)
        axis = gemm.axes[self.halo_axis]
        halo = Halo(axis.taps, axis.dilation * config.block_n // self.halo_extent) if config.halo else Halo()
        is_split = config.splits > 1
        if not is_split and (self.loads_result_tile or "residual" in gemm.epilogue):
            staging = Staging.TILE
        elif is_split or stores_channels(gemm.result):
            staging = Staging.CHUNK
        else:
            staging = Staging.SHORT_CHUNK if gemm.result.strides[2] == 1 else Staging.LONG_CHUNK
        sizes = (config.block_m, config.block_n, self.block_k * gemm.source.dtype.itemsize, 4 if is_split else itemsize)
        may_ping_pong = not is_split and (itemsize <= 2 or staging == Staging.CHUNK)
        return WgmmaTile(*sizes, staging, may_ping_pong, is_fp8(gemm.source.dtype), halo)

    def boxes(self, config: FpropConfig) -> Boxes:
        gemm = self.gemm
        samples, *positions = gemm.positions
        dims = [
            BoxAxis(count, 1 if gemm.is_dgrad else axis.stride, axis, size, gemm.is_dgrad)
            for count, axis, size in zip(positions, gemm.axes, gemm.source.shape[3:], strict=True)
        ]
        if config.halo:
            dims[self.halo_axis] = dims[self.halo_axis]._replace(halo_extent=self.halo_extent)
        store_cost = math.prod(gemm.phases) / cdiv(gemm.source.shape[2], self.block_k)
        best_width = layouts.row_length(gemm.result.dtype) if gemm.result.strides[5] == 1 else 1
        return choose_boxes(
            (BoxAxis(samples, is_apart=self.keeps_samples_apart), *dims), config.block_n, store_cost, best_width
        )

    def tiles(self, config: FpropConfig) -> tuple[int, ...]:
        """The grid of tiles: splits, boxes along four dimensions, phases along three, groups, tiles of filters."""
        filters, groups = self.gemm.weights.shape[:2]
        return config.splits, *self.boxes(config).counts, *self.gemm.phases, groups, cdiv(filters, config.block_m)


def stores_channels(result: View) -> bool:
    return result.strides[2] == 1 and result.shape[2] % vector_length(result) == 0


def _scatters(gemm: FpropView, block_k: int) -> bool:
    """Whether a channels-first result would be stored in such small pieces that an NHWC buffer is quicker."""
    result, steps = gemm.result, math.prod(gemm.weights.shape[2:]) / (math.prod(gemm.phases) * block_k)
    if result.strides[5] != 1 or result.strides[2] == 1 or result.shape[2] == 1 or "residual" in gemm.epilogue:
        return False
    if gemm.phases[2] > 1:
        return steps < 4 * gemm.phases[2]  # only a long mainloop hides them
    is_ragged = result.shape[5] < _SHORT_ROW and result.shape[5] % 2 == 1
    return (gemm.block[2] > 1 and result.shape[2] >= 8) or (is_ragged and math.prod(result.shape[3:5]) > 1)


def store_layout(prepared: PreparedFprop, config: FpropConfig, result: View) -> StoreLayout:
    """Chooses how threads store a tile of `result`, which is [splits, N, G, K, D, H, W]."""
    gemm, channels, widest = prepared.gemm, result.shape[3], min(vector_length(result), _WIDEST_STORE)
    along_pixels = result.strides[3] != 1 or gemm.weights.shape[0] < 8
    if not along_pixels:
        vector = math.gcd(channels, widest)
    elif gemm.block[2] > 1 or gemm.phases[2] > 1 or result.strides[6] != 1:
        vector = 1
    else:
        vector = math.gcd(result.shape[6], prepared.boxes(config).extents[3], widest)
        # Each width of vector is another binary, so a sequence has two, and only on its widest tile.
        is_widest = config.block_m >= min(gemm.weights.shape[0], 128)
        # A short, thin sequence has only one, since its outputs are blocked once it is long, which takes more.
        is_small = 2 * gemm.weights.shape[0] <= rewrites.WGMMA_M and result.shape[6] < rewrites.LARGE_SAMPLE
        if vector < 4 or (prepared.is_sequence and (vector < widest or not is_widest or is_small)):
            vector = 1
    return StoreLayout(Constant(along_pixels), Constant(vector))


def chunk_map(image: View, prepared: PreparedFprop, config: FpropConfig) -> TensorMap | None:
    """The descriptor by which TMA moves chunks of an image of the result's shape, if that is possible.

    Each place in a block is a box of its own.
    """
    gemm, boxes = prepared.gemm, prepared.boxes(config)
    steps, extents = (1, *map(max, gemm.phases, gemm.block)), boxes.part(prepared.tile(config).chunk)
    can_step = all(BoxAxis(0, step).allows(extent) for step, extent in zip(steps, extents, strict=True))
    # TMA writes 16 bytes at a time and knows no groups, so a ragged tile could overwrite its neighbour.
    _, groups, filters = image.shape[:3]
    if gemm.block == (1, 1, 1):
        fits = groups == 1 or last_tile_start(filters, config.block_m) < filters or filters == config.block_m
        width, is_even = config.block_m, fits and filters % vector_length(image) == 0
    else:
        is_strip = filters * image.dtype.itemsize in (32, 64, layouts.ROW_BYTES)
        width, is_even = filters, is_strip and gemm.weights.shape[0] == config.block_m
    if can_step and config.splits == 1 and is_even and layouts.is_tma_ready_image(image):
        return image_map(image, (*extents, width), steps, outermost=boxes.outermost)
    return None


def _epilogue_maps(prepared: PreparedFprop, config: FpropConfig) -> tuple[TensorMap | None, TensorMap | None]:
    """The descriptors of the result and of the residual. Unless TMA can take both, both go through pointers."""
    gemm = prepared.gemm
    result_map = chunk_map(gemm.result, prepared, config)
    if (residual := gemm.epilogue.get("residual")) is None:
        return result_map, None
    shares_buffer = residual.dtype == gemm.result.dtype and gemm.block == (1, 1, 1)
    residual_map = chunk_map(residual, prepared, config) if shares_buffer else None
    return (result_map, residual_map) if result_map and residual_map else (None, None)


def _stores_pairs(tile: WgmmaTile, result_map: TensorMap | None) -> bool:
    """To move single bytes through shared memory is slow. A warp that has two MMAs can take neighbouring filters."""
    is_one_int8_box = result_map and (result_map.view.dtype, result_map.box[-1]) == (torch.int8, tile.block_m)
    return bool(is_one_int8_box) and tile.block_m == 32 * tile.warps


def _advance(boxes: Boxes, box: tuple[int, ...], steps: tuple[int, ...]) -> tuple[int | Constant, ...]:
    """How far each load of a tile lies from the one before. Only under a tile of 192 does that follow the sizes."""
    is_stacked = (box[dim] < boxes.extents[dim] or dim == boxes.outermost > 0 for dim in range(4))
    advance = tuple(map(math.prod, zip(box, steps, is_stacked, strict=True)))
    return advance if math.prod(boxes.extents) == 192 else tuple(map(Constant, advance))


def _launch(
    prepared: PreparedFprop, config: FpropConfig, target: Target, output: FpropView, nan_flags: View | None
) -> Launch:
    """Makes one GEMM launch. `output` gives the epilogue, and the result with a leading dimension of splits."""
    gemm, block_k, boxes, tiles = prepared.gemm, prepared.block_k, prepared.boxes(config), prepared.tiles(config)
    filters, channels = gemm.weights.shape[0], gemm.source.shape[2]
    source_steps = (1, *(1 if gemm.is_dgrad else axis.stride for axis in gemm.axes))
    loaded_filters = power_of_two(filters, 32, config.block_m)
    tile, (result_map, residual_map) = prepared.tile(config), _epilogue_maps(prepared, config)
    if in_pairs := _stores_pairs(tile, result_map):
        weights_map = filter_map(gemm.weights, config.block_m // 2, block_k, row_step=2)
    elif prepared.weights_transposed:
        weights_map = filter_map(gemm.weights.permute(2, 1, 0, *SPACE), block_k, loaded_filters)
    else:
        weights_map = filter_map(gemm.weights, loaded_filters, block_k, gemm.tf32)
    store = store_layout(prepared, config, output.result)
    int64_index = needs_int64_index([output.result, *output.epilogue.values()])
    vector = store.VECTOR.value
    filter_vector = 1 if store.ALONG_PIXELS.value else vector
    _, *box_counts, phases_d, phases_h, phases_w, groups, filter_tiles = tiles
    phases = map(Constant, (phases_d, phases_h, phases_w))
    grid = (*box_counts, *phases, groups if groups > 1 else Constant(1), filter_tiles)
    source_box = boxes.part(prepared.load_rows(config))
    job = TmaFpropJob(
        source_map=image_map(gemm.source, (*source_box, block_k), source_steps, gemm.tf32, boxes.outermost),
        weights_map=weights_map,
        result_map=result_map,
        residual_map=residual_map,
        result=strided(output.result, int64_index, vector),
        nan_flags=nan_flags,
        epilogue=device_epilogue(output.epilogue, output.activation, int64_index),
        norm=None,
        axes=im2col.device_axes(
            gemm.axes, gemm.source, gemm.result, gemm.is_dgrad, int64_index=False, dynamic_filter=True
        ),
        tiles=divisors(grid, math.prod(tiles)),
        extents=boxes.extents,
        box_bits=boxes.bits,
        advance=_advance(boxes, source_box, source_steps),
        samples=gemm.result.shape[0],
        channels=channels,
        filters=hinted(filters, filter_vector),
        last_filter=hinted(last_tile_start(filters, config.block_m), filter_vector),
        split_size=prepared.split_size(config.splits) if config.splits > 1 else channels,
        store=store,
        block=im2col.Block.of(gemm),
        SPLIT_AXIS=Constant(prepared.split_dim - 3 if config.splits > 1 else -1),
        OUTERMOST=Constant(boxes.outermost),
        PAIRS=Constant(in_pairs),
        RUN=Constant(vector // filter_vector),
    )
    shape = tile.shape(block_k, (prepared.weights_transposed, True))
    programs, dtype = prepared.programs(config, target), partial_dtype(gemm.source.dtype)
    arguments = {
        "job": job,
        "tiles": Tiles.of(math.prod(tiles), programs, tile, dtype, config.stream_k),
        "shape": shape,
    }
    return Launch(tma_fprop, (programs,), arguments, tile.warps, pdl=True)
