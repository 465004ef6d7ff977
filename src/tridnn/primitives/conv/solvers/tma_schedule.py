"""From a correlation to launches of the TMA kernel: its tiles, its boxes, and how its results leave."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.primitives.conv.solvers import costs, staging, walk
from tridnn.primitives.conv.solvers.boxes import Boxes, Line, cut
from tridnn.primitives.conv.solvers.copies import copy, merge_into_last_axis
from tridnn.primitives.conv.solvers.forms import SPACE, Correlation
from tridnn.primitives.conv.solvers.parts import parts_of, second_pass
from tridnn.primitives.conv.solvers.tma_kernels import CorrelationJob, Store, tma_correlation
from tridnn.tiles.epilogue import device_epilogue
from tridnn.tiles.hopper import Tile
from tridnn.tiles.indexing import hinted, needs_wide_indices, strided, vector_length
from tridnn.tiles.sums import LONGEST_RUN

ROW_BYTES = 128  # the widest row that one TMA copy fetches
_MAX_CONFIGS = 6
_LONG_SUM = 2**14  # terms: split, they fill the chip with large tiles too
_SHARE_MULTIPLE = 64  # channels
_MAX_RESULT_BYTES = 64 * 1024  # of one tile, which leaves through shared memory


def strip_width(view: View) -> int:
    """How many channels one fetch takes."""
    channels, widest = view.shape[2], ROW_BYTES // view.dtype.itemsize
    if round_up(channels, widest) <= 1.2 * round_up(channels, widest // 2):
        return widest
    return power_of_two(channels, widest // 4, widest // 2)


def last_tile_start(filters: int, tile: int) -> int:
    """TMA fills zeros at half the speed that it fetches, so the last tile overlaps its neighbour and not the edge."""
    return filters - tile if filters > tile and filters % 8 == 0 else filters


@dataclass(frozen=True)
class Config:
    filters: int
    pixels: int
    split: int = 1  # the sum is dealt into this many shares


@dataclass(frozen=True)
class Staged:
    """A correlation whose operands TMA can fetch, and what it takes to make them so."""

    form: Correlation
    order: Hashable
    depth: int
    weights_transposed: bool
    is_sequence: bool
    split_dim: int  # of the weights: along their channels, or the taps of one axis, a sum can be dealt into shares
    before: tuple[Launch, ...]
    after: tuple[Launch, ...]
    scratch: tuple[View, ...]

    @staticmethod
    def of(
        form: Correlation, stage: staging.Staging, order: Hashable, depth: int, is_sequence: bool, split_dim: int = 2
    ) -> Staged:
        _, groups, channels = form.source.shape[:3]
        # Only 16-bit operands can be transposed on their way into the matrix unit.
        can_transpose = not form.tf32 and (groups == 1 or channels % depth == 0) and form.weights.shape[0] > 1
        transposed = can_transpose and staging.is_fetchable_filter(form.weights.permute(2, 1, 0, *SPACE))
        form = replace(
            form, weights=form.weights if transposed else stage.filter(form.weights), source=stage.image(form.source)
        )
        steps, after = math.prod(form.weights.shape[2:]) / (math.prod(form.phases) * depth), []
        if form.phases[2] > 1 and form.result.strides[5] == 1 and steps < 4 * form.phases[2]:
            # A phase of a channels-first result is scattered elements. Only a long sum hides that better than a copy.
            result = stage.channels_last(form.result.shape, form.result.dtype)
            form, after = replace(form, result=result), copy(result, form.result, stage.target)
        if form.block == (1, 1, 1):
            dims = staging.pointwise_dims(form.axes, form.source, form.result)
            form = form.with_images(merge_into_last_axis(form.images, dims))
        work = (tuple(stage.launches), tuple(after), tuple(stage.scratch))
        return Staged(form, order, depth, transposed, is_sequence, split_dim, *work)

    def configs(self, target: Target) -> list[Config]:
        tiles = [(64, 256), (64, 128), (64, 64)] + ([(128, 256), (128, 128)] if self.form.weights.shape[0] > 64 else [])
        choices, least = [], cdiv(math.prod(self.form.weights.shape[2:]), LONGEST_RUN)
        for tile in tiles:
            most = target.multiprocessors // math.prod(_tiles(self, Config(*tile)))
            choices += [Config(*tile, split) for split in {self._even_split(least), self._even_split(max(most, least))}]
        choices = [choice for choice in choices if _tile(self, choice).result_bytes <= _MAX_RESULT_BYTES]
        choices.sort(key=lambda choice: costs.microseconds(work(self, choice, target), target))
        best = next(choice for choice in choices if _is_usual(self, choice))
        return list(dict.fromkeys([best, *choices]))[:_MAX_CONFIGS]

    def schedule(self, config: Config, target: Target) -> Schedule:
        form = self.form
        if config.split == 1:
            launch = _launch(self, config, target, replace(form, result=form.result.unsqueeze(0)))
            return Schedule([*self.before, launch, *self.after], self.order, self.scratch)
        parts = parts_of(form.result, config.split, form.source.dtype)
        first_pass = _launch(self, config, target, replace(form, result=parts, epilogue={}, activation=Activation()))
        last_pass = second_pass(parts, form.result, target, form.epilogue, form.activation)
        launches = [*self.before, first_pass, *last_pass, *self.after]
        return Schedule(launches, (self.order, config.split), [*self.scratch, parts])

    def share(self, split: int) -> int:
        multiple = _SHARE_MULTIPLE if self.split_dim == 2 else 1
        return round_up(cdiv(self.form.weights.shape[self.split_dim], split), multiple)

    def _even_split(self, most: int) -> int:
        """The most shares, up to `most`, of which none is empty."""
        return cdiv(self.form.weights.shape[self.split_dim], self.share(most))


def _tile(staged: Staged, config: Config) -> Tile:
    form = staged.form
    itemsize = max(form.result.dtype.itemsize, form.epilogue.get("residual", form.result).dtype.itemsize)
    return Tile(config.filters, config.pixels, 4 if config.split > 1 else itemsize)


def _boxes(staged: Staged, config: Config) -> Boxes:
    form = staged.form
    samples, *positions = form.positions
    lines = [
        Line(count, 1 if form.backwards else axis.stride, axis, size, form.backwards)
        for count, axis, size in zip(positions, form.axes, form.source.shape[3:], strict=True)
    ]
    store_cost = math.prod(form.phases) / cdiv(form.source.shape[2], staged.depth)
    best_width = ROW_BYTES // form.result.dtype.itemsize if form.result.strides[5] == 1 else 1
    return cut((Line(samples), *lines), config.pixels, store_cost, best_width)


def _tiles(staged: Staged, config: Config) -> tuple[int, ...]:
    filters, groups = staged.form.weights.shape[:2]
    return config.split, *_boxes(staged, config).counts, *staged.form.phases, groups, cdiv(filters, config.filters)


def _stores_channels(result: View) -> bool:
    return result.strides[2] == 1 and result.shape[2] % vector_length(result) == 0


def _is_usual(staged: Staged, config: Config) -> bool:
    """The heuristic keeps to a few tiles per layer, so that a run of new sizes soon stops compiling."""
    tile, result = (config.filters, config.pixels), staged.form.result
    if config.split > 1:
        filters, _, *terms = staged.form.weights.shape
        return tile == ((power_of_two(filters, 64, 128), 128) if math.prod(terms) > _LONG_SUM else (64, 64))
    if _stores_channels(result):
        return tile != (64, 64) or not staged.before
    filters = staged.form.weights.shape[0]
    has_room = not staged.is_sequence and result.shape[2] % 8 == 0
    return tile in ((64, 128), (128, 128)) or (has_room and tile == (power_of_two(filters, 64, 128), 256))


def work(staged: Staged, config: Config, target: Target) -> costs.Work:
    form, boxes, tile = staged.form, _boxes(staged, config), _tile(staged, config)
    taps = boxes.visits / (math.prod(boxes.counts) * math.prod(form.phases))
    rows = config.pixels + power_of_two(form.weights.shape[0], 16, config.filters)
    depth_bytes = staged.depth * form.source.dtype.itemsize
    return costs.Work(
        tile,
        tiles=math.prod(_tiles(staged, config)),
        steps=taps * cdiv(form.source.shape[2], staged.depth) / config.split,
        depth_bytes=depth_bytes,
        rows_fetched=rows if form.source.shape[2] % staged.depth == 0 else rows * 3 // 2,  # zero fill is slow
        stages=tile.stages(depth_bytes, target),
        least_traffic=form.source.nbytes + form.weights.nbytes + form.result.nbytes,
        part_bytes=4 * config.split * form.result.numel if config.split > 1 else 0,
        scattered=config.split == 1 and not _stores_channels(form.result),
    )


def _store(staged: Staged, config: Config, result: View, boxes: Boxes) -> Store:
    """How threads share a tile of `result`, which is [parts, N, G, K, D, H, W]."""
    form, channels, widest = staged.form, result.shape[3], vector_length(result)
    is_blocked = form.block != (1, 1, 1)
    along_pixels = result.strides[3] != 1 or form.weights.shape[0] < 8
    if not along_pixels:
        vector = math.gcd(channels, widest) if is_blocked else widest
    elif is_blocked or form.phases[2] > 1 or result.strides[6] != 1:
        vector = 1
    else:
        vector = math.gcd(result.shape[6], boxes.extents[3], widest)
        # Each width of vector is another binary, so a sequence has two, and only on its widest tile.
        is_widest = config.filters >= min(form.weights.shape[0], 128)
        if vector < 4 or (staged.is_sequence and (vector < widest or not is_widest)):
            vector = 1
    return Store(*map(Constant, (along_pixels, vector, *form.block, channels if is_blocked else 0)))


def _result_map(form: Correlation, boxes: Boxes, config: Config) -> TensorMap | None:
    result, steps = form.result, (1, *form.phases)
    can_step = all(Line(0, step).allows(extent) for step, extent in zip(steps, boxes.extents, strict=True))
    is_plain = config.split == 1 and "residual" not in form.epilogue and form.block == (1, 1, 1)
    # TMA writes 16 bytes at a time and knows of no groups, so a ragged tile could spill into what is not its own.
    _, groups, filters = result.shape[:3]
    is_even = filters % vector_length(result) == 0 and (
        groups == 1 or last_tile_start(filters, config.filters) < filters or filters == config.filters
    )
    if can_step and is_plain and is_even and staging.is_fetchable_image(result):
        return staging.image_map(result, (*boxes.extents, config.filters), boxes.steps(steps))
    return None


def _launch(staged: Staged, config: Config, target: Target, output: Correlation) -> Launch:
    """`output` gives the epilogue, and the result with a first dimension for its parts."""
    form, depth, boxes, tiles = staged.form, staged.depth, _boxes(staged, config), _tiles(staged, config)
    filters, channels = form.weights.shape[0], form.source.shape[2]
    source_steps = boxes.steps((1, *(1 if form.backwards else axis.stride for axis in form.axes)))
    fetched = power_of_two(filters, 16, config.filters)
    if staged.weights_transposed:
        weights_map = staging.filter_map(form.weights.permute(2, 1, 0, *SPACE), depth, fetched)
    else:
        weights_map = staging.filter_map(form.weights, fetched, depth, form.tf32)
    store, wide = (
        _store(staged, config, output.result, boxes),
        needs_wide_indices([output.result, *output.epilogue.values()]),
    )
    vector = store.VECTOR.value
    filter_vector = 1 if store.ALONG_PIXELS.value else vector
    _, *box_counts, phases_d, phases_h, phases_w, groups, filter_tiles = tiles
    phases = map(Constant, (phases_d, phases_h, phases_w))
    job = CorrelationJob(
        source_map=staging.image_map(form.source, (*boxes.extents, depth), source_steps, form.tf32),
        weights_map=weights_map,
        result_map=_result_map(form, boxes, config),
        result=strided(output.result, wide, vector),
        epilogue=device_epilogue(output.epilogue, output.activation, wide),
        walks=walk.walks(form.axes, form.source, form.result, form.backwards, wide=False, any_filter=True),
        tiles=(config.split, *box_counts, *phases, groups if groups > 1 else Constant(1), filter_tiles),
        box_bits=boxes.bits,
        samples=form.result.shape[0],
        channels=channels,
        filters=hinted(filters, filter_vector),
        last_filter=hinted(last_tile_start(filters, config.filters), filter_vector),
        share=staged.share(config.split),
        store=store,
        SPLIT_AXIS=Constant(staged.split_dim - 3),
        RUN=Constant(vector // filter_vector),
    )
    tile = _tile(staged, config)
    shape = tile.shape(
        depth, tile.stages(depth * form.source.dtype.itemsize, target), (staged.weights_transposed, True)
    )
    arguments = {"job": job, "tiles": math.prod(tiles), "shape": shape}
    programs = _programs(math.prod(tiles), math.prod(form.phases), target)
    return Launch(tma_correlation, (programs,), arguments, tile.warps, early_start=True)


def _programs(tiles: int, phases: int, target: Target) -> int:
    """Phases differ in their work, so a program that takes several tiles must meet each phase in turn."""
    if tiles <= target.multiprocessors:
        return tiles
    return next(count for count in range(target.multiprocessors, 0, -1) if math.gcd(count, phases) == 1)
