"""Hopper's forward convolution and data gradient: weights times pixels, fetched by TMA."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from tridnn.core.epilogue import Activation
from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.conv.solvers import staging, walk
from tridnn.primitives.conv.solvers.boxes import Boxes, Line, cut
from tridnn.primitives.conv.solvers.copies import merge_into_last_axis
from tridnn.primitives.conv.solvers.forms import SPACE, Axis, Correlation
from tridnn.primitives.conv.solvers.gather import TAP_BY_TAP
from tridnn.primitives.conv.solvers.parts import part_stride, parts_of, second_pass
from tridnn.primitives.conv.solvers.tma_kernels import CorrelationJob, tma_correlation
from tridnn.tiles.epilogue import device_epilogue
from tridnn.tiles.hopper import Tile
from tridnn.tiles.indexing import NARROW_LIMIT, hinted, needs_wide_indices, strided, vector_length

ROW_BYTES = 128  # the widest row that one TMA copy fetches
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
    if geometry.groups > 1 and problem.w.shape[1] < 8 and problem.w.shape[0] // geometry.groups < 8:
        return "groups of under 8 channels would leave its tiles all but empty"
    spans = zip(problem.x.shape[2:], problem.y.shape[2:], geometry.pad_before, geometry.pad_after, strict=True)
    longest = max(*problem.x.shape[:2], problem.y.shape[1], *map(sum, spans), max(geometry.stride) ** 2)
    if longest > NARROW_LIMIT // 2 or max(problem.x.numel, problem.y.numel) > 2**36:
        return "TMA's coordinates have 32 bits"
    return None


def strip_width(view: View) -> int:
    """How many channels one fetch takes."""
    _, groups, channels = view.shape[:3]
    widest = ROW_BYTES // view.dtype.itemsize
    if groups == 1:
        return power_of_two(channels, widest // 4, widest)
    return math.gcd(round_up(channels, widest // 4), widest)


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
    folded: bool
    launches: tuple[Launch, ...]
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
        return sorted(choices, key=lambda choice: _microseconds(staged, choice, target))

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        staged = _stage(problem, target)
        form = staged.form
        order = (config.split, staged.folded, form.tf32)
        if config.split == 1:
            launches = [*staged.launches, _launch(staged, config, target, form)]
            return Schedule(launches, order if staged.folded or form.tf32 else TAP_BY_TAP, staged.scratch)
        parts = parts_of(form.result, config.split, problem.dtype)
        first_pass = _launch(staged, config, target, replace(form, result=parts, epilogue={}, activation=Activation()))
        last_pass = second_pass(parts, form.result, target, form.epilogue, form.activation)
        return Schedule([*staged.launches, first_pass, *last_pass], order, [*staged.scratch, parts])


@functools.lru_cache(maxsize=16)
def _stage(problem: ConvProblem, target: Target) -> _Staged:
    form, stage = Correlation.of(problem, target), staging.Staging(target)
    padded = staging.folded_channels(form.source, form.axes[2]) if max(form.phases) == 1 else None
    if padded:
        form = form.forwards()
        axis = form.axes[2]
        source = stage.folded(form.source, axis, form.result.shape[5], padded)
        weights = stage.folded(form.weights, replace(axis, pad=0), 1, padded)
        form = replace(form, source=source, weights=weights, axes=(*form.axes[:2], Axis()))
    depth = strip_width(form.source)
    _, groups, channels = form.source.shape[:3]
    # Only 16-bit operands can be transposed on their way into the matrix unit.
    transposed = not form.tf32 and not staging.is_fetchable_filter(form.weights)
    transposed &= staging.is_fetchable_filter(form.weights.permute(2, 1, 0, *SPACE)) and (
        groups == 1 or channels % depth == 0
    )
    source = stage.image(form.source, depth)
    weights = form.weights if transposed else stage.filter(form.weights)
    images = [source, form.result, *([form.epilogue["residual"]] if "residual" in form.epilogue else [])]
    source, result, *residual = merge_into_last_axis(images, staging.pointwise_dims(form.axes, source, form.result))
    epilogue = {**form.epilogue, **dict(zip(["residual"], residual, strict=False))}
    form = replace(form, source=source, weights=weights, result=result, epilogue=epilogue)
    return _Staged(form, depth, transposed, padded is not None, tuple(stage.launches), tuple(stage.scratch))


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
    return cut((Line(samples), *lines), config.pixels, store_cost, 16 if _store_vector(form.result) is None else 1)


def _tiles(staged: _Staged, config: Config) -> tuple[int, ...]:
    filters, groups = staged.form.weights.shape[:2]
    return config.split, *_boxes(staged, config).counts, *staged.form.phases, groups, cdiv(filters, config.filters)


def _microseconds(staged: _Staged, config: Config, target: Target) -> float:
    form, boxes, tiles = staged.form, _boxes(staged, config), math.prod(_tiles(staged, config))
    taps = boxes.visits / (math.prod(boxes.counts) * math.prod(form.phases))
    steps = taps * cdiv(cdiv(form.source.shape[2], staged.depth), config.split)
    row = staged.depth * form.source.dtype.itemsize / ROW_BYTES
    step = max(config.filters * config.pixels * row / 46e3, (config.filters + config.pixels) / 600, 0.12)
    store = config.filters * config.pixels / 16e3
    per_tile = max(steps * step, store) if _tile(staged, config).teams == 2 else steps * step + store
    second = 2 + config.split * form.result.numel / 400e3 if config.split > 1 else 0
    return cdiv(tiles, target.multiprocessors) * per_tile + store + second


def _store_vector(result: View) -> int | None:
    """The channels that a thread stores together, where it is channels that lie side by side."""
    return vector_length(result) if result.strides[2] == 1 and result.shape[2] >= 8 else None


def _result_map(form: Correlation, boxes: Boxes, config: Config) -> TensorMap | None:
    filters = config.filters
    steps = (1, *form.phases)
    can_step = all(Line(0, step).allows(extent) for step, extent in zip(steps, boxes.extents, strict=True))
    direct = config.split == 1 and "residual" not in form.epilogue and can_step
    # TMA writes 16 bytes at a time, so ragged channels could spill into a gap that is not ours.
    if (
        direct
        and form.result.shape[2] % vector_length(form.result) == 0
        and staging.is_fetchable_image(form.result, filters)
    ):
        return staging.image_map(form.result, (*boxes.extents, filters), boxes.steps(steps))
    return None


def _launch(staged: _Staged, config: Config, target: Target, output: Correlation) -> Launch:
    """`output` gives the result and the epilogue, which a split sum replaces with its parts."""
    form, depth, boxes, tiles = staged.form, staged.depth, _boxes(staged, config), _tiles(staged, config)
    filters, channels, result = form.weights.shape[0], form.source.shape[2], output.result
    source_steps = boxes.steps((1, *(1 if form.backwards else axis.stride for axis in form.axes)))
    if staged.weights_transposed:
        weights_map = staging.filter_map(form.weights.permute(2, 1, 0, *SPACE), depth, config.filters)
    else:
        weights_map = staging.filter_map(form.weights, config.filters, depth, form.tf32)
    result_map, vector = _result_map(output, boxes, config), _store_vector(result)
    wide = needs_wide_indices([result, *output.epilogue.values()])
    _, *box_counts, phases_d, phases_h, phases_w, groups, filter_tiles = tiles
    phases = map(Constant, (phases_d, phases_h, phases_w))
    job = CorrelationJob(
        source_map=staging.image_map(form.source, (*boxes.extents, depth), source_steps, form.tf32),
        weights_map=weights_map,
        result_map=result_map,
        result=strided(result, wide, vector or 1),
        epilogue=device_epilogue(output.epilogue, output.activation, wide),
        walks=walk.walks(form.axes, form.source, form.result, form.backwards, wide=False, any_filter=True),
        tiles=(config.split, *box_counts, *phases, groups if groups > 1 else Constant(1), filter_tiles),
        box_bits=tuple(extent.bit_length() - 1 for extent in boxes.extents),
        samples=form.result.shape[0],
        channels=channels,
        filters=hinted(filters, vector or 1),
        share=round_up(cdiv(channels, config.split), _SHARE_MULTIPLE),
        part_stride=part_stride(result, form.result) if config.split > 1 else Constant(0),
        VECTOR=Constant(vector),
    )
    tile = _tile(staged, config)
    shape = tile.shape(depth, form.source.dtype.itemsize, target, (staged.weights_transposed, True), tile.result_bytes)
    arguments = {"job": job, "tiles": math.prod(tiles), "shape": shape}
    programs = _programs(math.prod(tiles), math.prod(form.phases), target)
    return Launch(tma_correlation, (programs,), arguments, tile.warps, early_start=True)


def _programs(tiles: int, phases: int, target: Target) -> int:
    """Phases differ in their work, so a program that takes several tiles must meet each phase in turn."""
    if tiles <= target.multiprocessors:
        return tiles
    return next(count for count in range(target.multiprocessors, 0, -1) if math.gcd(count, phases) == 1)
