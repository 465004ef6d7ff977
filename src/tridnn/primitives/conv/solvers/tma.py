"""Hopper's forward convolution and data gradient: weights times pixels, fetched by TMA."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.conv.solvers import costs, rewrites, staging, walk
from tridnn.primitives.conv.solvers.boxes import Boxes, Line, cut
from tridnn.primitives.conv.solvers.copies import copy, merge_into_last_axis
from tridnn.primitives.conv.solvers.forms import SPACE, Correlation
from tridnn.primitives.conv.solvers.gather import TAP_BY_TAP
from tridnn.primitives.conv.solvers.parts import parts_of, second_pass
from tridnn.primitives.conv.solvers.tma_kernels import CorrelationJob, Store, tma_correlation
from tridnn.tiles.epilogue import device_epilogue
from tridnn.tiles.hopper import Tile
from tridnn.tiles.indexing import NARROW_LIMIT, hinted, needs_wide_indices, strided, vector_length

ROW_BYTES = 128  # the widest row that one TMA copy fetches
_MAX_CONFIGS = 6
_SHARE_MULTIPLE = 64  # channels
_MAX_RESULT_BYTES = 64 * 1024  # of one tile, which leaves through shared memory


def common_refusal(problem: ConvProblem, target: Target) -> str | None:
    geometry = problem.geometry
    if not target.is_hopper:
        return f"it needs Hopper (sm_90), and the target is {target.arch}"
    if problem.dtype.itemsize != 2 and not problem.tf32:
        return "Hopper's matrix instruction takes fp16, bf16 and TF32 only"
    if any(spec.dtype.itemsize > 4 for spec in (*problem.inputs.values(), *problem.outputs.values())):
        return "its tiles have no room for fp64 operands"
    if geometry.padding_mode != "zeros":
        return "TMA pads with zeros only"
    if problem.x.numel == 0:
        return "TMA cannot describe an empty tensor"
    if geometry.groups == problem.x.shape[1] == problem.y.shape[1] > 1:
        return "groups of one channel would leave its tiles all but empty"
    spans = zip(problem.x.shape[2:], problem.y.shape[2:], geometry.pad_before, geometry.pad_after, strict=True)
    longest = max(*problem.x.shape[:2], problem.y.shape[1], *map(sum, spans), max(geometry.stride) ** 2)
    if longest > NARROW_LIMIT // 2 or max(problem.x.numel, problem.y.numel, problem.w.numel) > 2**40:
        return "TMA's coordinates have 32 bits"
    return None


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
    split: int = 1  # the channels are dealt into this many shares


@dataclass(frozen=True)
class _Staged:
    """A correlation whose operands TMA can fetch, and what it takes to make them so."""

    form: Correlation
    depth: int
    weights_transposed: bool
    order: Hashable
    is_sequence: bool
    before: tuple[Launch, ...]
    after: tuple[Launch, ...]
    scratch: tuple[View, ...]


class Tma:
    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return common_refusal(problem, target)

    def configs(self, problem: ConvProblem, target: Target) -> list[Config]:
        staged = _stage(problem, target)
        filters, channels = staged.form.weights.shape[0], staged.form.source.shape[2]
        tiles = [(64, 256), (64, 128), (64, 64)] + ([(128, 256), (128, 128)] if filters > 64 else [])
        choices = [Config(*tile) for tile in tiles]
        for choice in choices[:]:
            most = target.multiprocessors // math.prod(_tiles(staged, choice))
            if (split := _even_split(channels, most)) > 1:
                choices.append(replace(choice, split=split))
        choices = [choice for choice in choices if _tile(staged, choice).result_bytes <= _MAX_RESULT_BYTES]
        choices.sort(key=lambda choice: costs.microseconds(work(staged, choice, target), target))
        best = next(choice for choice in choices if _is_usual(staged, choice))
        return list(dict.fromkeys([best, *choices]))[:_MAX_CONFIGS]

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        staged = _stage(problem, target)
        form = staged.form
        if config.split == 1:
            launch = _launch(staged, config, target, replace(form, result=form.result.unsqueeze(0)))
            return Schedule([*staged.before, launch, *staged.after], staged.order, staged.scratch)
        parts = parts_of(form.result, config.split, problem.dtype)
        first_pass = _launch(staged, config, target, replace(form, result=parts, epilogue={}, activation=Activation()))
        last_pass = second_pass(parts, form.result, target, form.epilogue, form.activation)
        launches = [*staged.before, first_pass, *last_pass, *staged.after]
        return Schedule(launches, (staged.order, config.split), [*staged.scratch, parts])


@functools.lru_cache(maxsize=16)
def _stage(problem: ConvProblem, target: Target) -> _Staged:
    given, stage = Correlation.of(problem, target), staging.Staging(target)
    form = rewrites.fold_taps(rewrites.block_results(rewrites.merge_groups(given, stage), stage), stage)
    order = TAP_BY_TAP if form is given and not form.tf32 else ("tma", form.axes, form.block)

    depth, (_, groups, channels) = strip_width(form.source), form.source.shape[:3]
    # Only 16-bit operands can be transposed on their way into the matrix unit.
    can_transpose = not form.tf32 and (groups == 1 or channels % depth == 0) and form.weights.shape[0] > 1
    transposed = can_transpose and staging.is_fetchable_filter(form.weights.permute(2, 1, 0, *SPACE))
    weights = form.weights if transposed else stage.filter(form.weights)
    source, result, after = stage.image(form.source), form.result, []
    steps = math.prod(form.weights.shape[2:]) / (math.prod(form.phases) * depth)
    if form.phases[2] > 1 and result.strides[5] == 1 and steps < 4 * form.phases[2]:
        # A phase of a channels-first result is scattered elements. Only a long sum hides that better than a copy.
        result = stage.channels_last(result.shape, result.dtype)
        after = copy(result, form.result, target)

    images = [source, result, *([form.epilogue["residual"]] if "residual" in form.epilogue else [])]
    dims = staging.pointwise_dims(form.axes, source, result) if form.block == (1, 1, 1) else ()
    source, result, *residual = merge_into_last_axis(images, dims)
    epilogue = {**form.epilogue, **dict(zip(["residual"], residual, strict=False))}
    form = replace(form, source=source, weights=weights, result=result, epilogue=epilogue)
    is_sequence = len(problem.geometry.stride) == 1
    return _Staged(
        form, depth, transposed, order, is_sequence, tuple(stage.launches), tuple(after), tuple(stage.scratch)
    )


def _even_split(channels: int, most: int) -> int:
    """The most shares, up to `most`, of which none is empty."""
    blocks = cdiv(channels, _SHARE_MULTIPLE)
    return cdiv(blocks, cdiv(blocks, max(most, 1)))


def _tile(staged: _Staged, config: Config) -> Tile:
    form = staged.form
    itemsize = max(form.result.dtype.itemsize, form.epilogue.get("residual", form.result).dtype.itemsize)
    return Tile(config.filters, config.pixels, 4 if config.split > 1 else itemsize)


def _boxes(staged: _Staged, config: Config) -> Boxes:
    form = staged.form
    samples, *positions = form.positions
    lines = [
        Line(count, 1 if form.backwards else axis.stride, axis, size, form.backwards)
        for count, axis, size in zip(positions, form.axes, form.source.shape[3:], strict=True)
    ]
    store_cost = math.prod(form.phases) / cdiv(form.source.shape[2], staged.depth)
    best_width = ROW_BYTES // form.result.dtype.itemsize if form.result.strides[5] == 1 else 1
    return cut((Line(samples), *lines), config.pixels, store_cost, best_width)


def _tiles(staged: _Staged, config: Config) -> tuple[int, ...]:
    filters, groups = staged.form.weights.shape[:2]
    return config.split, *_boxes(staged, config).counts, *staged.form.phases, groups, cdiv(filters, config.filters)


def _stores_channels(result: View) -> bool:
    return result.strides[2] == 1 and result.shape[2] % vector_length(result) == 0


def _is_usual(staged: _Staged, config: Config) -> bool:
    """The heuristic keeps to a few tiles per layer, so that a run of new sizes soon stops compiling."""
    tile, result = (config.filters, config.pixels), staged.form.result
    if config.split > 1:
        return tile == (64, 64)
    if _stores_channels(result):
        return tile != (64, 64) or not staged.before
    return tile in ((64, 128), (128, 128)) or (tile == (128, 256) and not staged.is_sequence)


def work(staged: _Staged, config: Config, target: Target) -> costs.Work:
    form, boxes, tile = staged.form, _boxes(staged, config), _tile(staged, config)
    taps = boxes.visits / (math.prod(boxes.counts) * math.prod(form.phases))
    rows = config.pixels + power_of_two(form.weights.shape[0], 16, config.filters)
    depth_bytes = staged.depth * form.source.dtype.itemsize
    return costs.Work(
        tile,
        tiles=math.prod(_tiles(staged, config)),
        steps=taps * cdiv(cdiv(form.source.shape[2], staged.depth), config.split),
        depth_bytes=depth_bytes,
        rows_fetched=rows if form.source.shape[2] % staged.depth == 0 else rows * 3 // 2,  # zero fill is slow
        stages=tile.stages(depth_bytes, target),
        least_traffic=form.source.nbytes + form.weights.nbytes + form.result.nbytes,
        part_bytes=4 * config.split * form.result.numel if config.split > 1 else 0,
        scattered=config.split == 1 and not _stores_channels(form.result),
    )


def _store(staged: _Staged, config: Config, result: View, boxes: Boxes) -> Store:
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


def _launch(staged: _Staged, config: Config, target: Target, output: Correlation) -> Launch:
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
        share=round_up(cdiv(channels, config.split), _SHARE_MULTIPLE),
        store=store,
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
