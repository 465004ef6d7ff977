"""Normalisation of any size in three launches: partial sums, their reduction, and an elementwise pass."""

from __future__ import annotations

from dataclasses import replace

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Schedule, View
from tridnn.core.target import Target
from tridnn.ops.norm.problem import NormProblem
from tridnn.ops.norm.solvers.backward import norm_backward_apply, norm_backward_partials, norm_backward_reduce
from tridnn.ops.norm.solvers.configs import NormConfig, NormSizes, prefers_flat, streaming_tile, transposing_tile
from tridnn.ops.norm.solvers.forward import norm_forward_apply, norm_forward_partials, norm_forward_reduce
from tridnn.ops.norm.solvers.launches import NormScheduleBuilder
from tridnn.ops.norm.solvers.tiles import Statistics

_MAX_SPLIT_STEPS = 256  # A longer chain of additions would lose digits.
_PROGRAMS_PER_SM = 8  # of 4 warps each


class SplitReduction:
    name = "split_reduction"
    version = 1

    def refusal(self, problem: NormProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: NormProblem, target: Target) -> list[NormConfig]:
        """Gives each tile enough splits, and few enough `apply_steps`, to fill the device."""
        programs, configs = _PROGRAMS_PER_SM * target.multiprocessors, []
        for tile in _transposing_tiles(problem) if problem.mixes_layouts else _streaming_tiles(problem):
            sizes = NormSizes.of(problem, tile.flat)
            channel_tiles, steps = sizes.instances * cdiv(sizes.channels, tile.block_c), sizes.steps(tile)
            splits = max(programs * 4 // tile.warps // channel_tiles, cdiv(steps, _MAX_SPLIT_STEPS))
            apply_steps = min(max(channel_tiles * steps // programs, 1), tile.apply_steps)
            configs.append(replace(tile, splits=cdiv(steps, cdiv(steps, splits)), apply_steps=apply_steps))
        return list(dict.fromkeys(configs))

    def schedule(self, problem: NormProblem, target: Target, config: NormConfig) -> Schedule:
        builder = NormScheduleBuilder(problem, target, config)
        (_launch_forward if problem.direction == "forward" else _launch_backward)(builder)
        # `apply_steps` decides no sum, and a schedule without scratch has no sums at all.
        return builder.build(order=(self.name, replace(config, apply_steps=1)) if builder.scratch else None)


def _streaming_tiles(problem: NormProblem) -> list[NormConfig]:
    """Best guess first, each with the most `apply_steps` that suit it."""
    if prefers_flat(problem):
        return [replace(streaming_tile(problem, 4, rows, flat=True), apply_steps=8) for rows in (512, 1024, 128)]
    return [replace(streaming_tile(problem, *shape), apply_steps=4) for shape in ((4, 64), (8, 64), (4, 128))]


def _transposing_tiles(problem: NormProblem) -> list[NormConfig]:
    """Best guess first, each with the most `apply_steps` that suit it, as timed on an H100."""
    sizes = NormSizes.of(problem)

    def tile(channels: int, pixels: int, warps: int, apply_steps: int = 4) -> NormConfig:
        return replace(transposing_tile(sizes, channels, pixels, warps), apply_steps=apply_steps)

    square = tile(64, 64, 4, apply_steps=1)
    if sizes.pixels % 4 == 0:
        return [square, tile(16, 128, 4), tile(64, 128, 8)]
    # Odd rows of pixels load one element per thread. Summing such a row is 3 times slower if it spans two warps.
    warp_wide, small = tile(64, 32, 4), tile(16, 64, 2)
    if problem.direction == "forward" and sizes.pixels > 64:
        return [square, warp_wide, small]
    return [warp_wide, small, square] if sizes.channels_last else [small, warp_wide, square]


def _launch_forward(builder: NormScheduleBuilder) -> None:
    if builder.problem.layer.statistics == "running":
        launch_forward_apply(builder, builder.statistics)
        return
    (shifts,), partials = builder.new_group_vectors("shifts"), builder.new_partials(builder.config.splits)
    arguments = {"x": builder.operand("x"), "probes": builder.probes, "partials": builder.unhinted(*partials)}
    builder.launch_tiled(norm_forward_partials, builder.config.splits, None, shifts=shifts, **arguments)
    statistics, rounded = builder.statistics, None
    if builder.views["mean"].dtype != partials[0].dtype:  # y needs the statistics before they are rounded.
        rounded = (statistics.mean, statistics.invstd_or_variance)
        mean, invstd = builder.new_group_vectors("unrounded_mean", "unrounded_invstd")
        statistics = statistics._replace(mean=mean, invstd_or_variance=invstd)
    outputs = {"statistics": statistics, "rounded": rounded, "running": builder.running}
    builder.launch_reduce(norm_forward_reduce, partials, builder.sizes.group_size, shifts=shifts, **outputs)
    launch_forward_apply(builder, statistics)


def launch_forward_apply(builder: NormScheduleBuilder, statistics: Statistics) -> None:
    arguments = {"tensors": builder.forward_tensors, "statistics": statistics, "epilogue": builder.epilogue}
    builder.launch_tiled(norm_forward_apply, _apply_splits(builder), None, **arguments)


def _launch_backward(builder: NormScheduleBuilder) -> None:
    layer, partials = builder.problem.layer, None
    if layer.statistics != "running" or layer.parameter_gradients:
        partials = builder.new_partials(builder.config.splits)
        arguments = {"partials": builder.unhinted(*partials), **_backward_arguments(builder)}
        builder.launch_tiled(norm_backward_partials, builder.config.splits, None, **arguments)
    launch_backward_from(partials, builder)


def launch_backward_from(partials: tuple[View, View] | None, builder: NormScheduleBuilder) -> None:
    """Adds what follows the partial sums: their reductions, and the pass that writes dx."""
    layer, weight = builder.problem.layer, builder.operand("weight")
    group_sums = None if layer.statistics == "running" else builder.new_group_vectors("group_sum1", "group_sum2")
    # A batch norm's group is one channel, so its group sums are dbias and dweight, and the weight can be applied last.
    is_batch_norm = layer.statistics == "batch"
    if partials and layer.parameter_gradients:
        builder.launch_parameter_gradients(partials, copies=group_sums if is_batch_norm else None)
    if partials and group_sums and not (is_batch_norm and layer.parameter_gradients):
        arguments = {"weight": None if is_batch_norm else weight, "outputs": group_sums, "copies": None}
        builder.launch_reduce(norm_backward_reduce, partials, builder.sizes.group_size, **arguments)
    sums = {"group_sums": group_sums, "weight": weight if is_batch_norm else None}
    builder.launch_tiled(norm_backward_apply, _apply_splits(builder), None, **sums, **_backward_arguments(builder))


def _backward_arguments(builder: NormScheduleBuilder) -> dict[str, object]:
    return {"tensors": builder.backward_tensors, "statistics": builder.statistics, "epilogue": builder.epilogue}


def _apply_splits(builder: NormScheduleBuilder) -> int:
    return cdiv(builder.sizes.steps(builder.config), builder.config.apply_steps)
