"""Normalisation in one launch. A program owns whole groups, so x passes through DRAM once and is reread from L2."""

from __future__ import annotations

from triton import JITFunction

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.ops.norm.problem import NormProblem
from tridnn.ops.norm.solvers.backward import norm_backward_single_pass
from tridnn.ops.norm.solvers.configs import (
    NO_LIMIT,
    NormConfig,
    NormSizes,
    prefers_flat,
    streaming_tile,
    transposing_tile,
)
from tridnn.ops.norm.solvers.forward import norm_forward_single_pass
from tridnn.ops.norm.solvers.launches import NormScheduleBuilder

_MAX_GROUP_SIZE = 512  # channels
_MAX_PROGRAM_BYTES = 2**18  # of x: more would leave L2 before the second read
_SMALL_PROGRAM_BYTES = 2**15  # Up to here, saving two launches outweighs narrow loads and idle multiprocessors.
_MANY_WAVES = 2**23  # elements
_NOMINAL_BATCH = 32


class SinglePass:
    name = "single_pass"
    version = 1

    def refusal(self, problem: NormProblem, target: Target) -> str | None:
        """A refusal decides the summation order, so it reads neither a group norm's batch nor the actual device."""
        sizes, multiprocessors = NormSizes.of(problem), target.nominal().multiprocessors
        if problem.layer.statistics == "running" and "dweight" not in problem.outputs:
            return "with running statistics there is no second read of x to save"
        if prefers_flat(problem) and problem.x.numel > _SMALL_PROGRAM_BYTES * multiprocessors // 4:
            return "it cannot load whole vectors from images of this size"
        if problem.mixes_layouts and (sizes.pixels % 4 or sizes.samples * sizes.pixels <= 64):
            return "it is slow to transpose images of this size"
        if problem.mask and power_of_two(sizes.group_size) != sizes.group_size:
            return "programs would share bytes of the mask"
        if sizes.group_size > _MAX_GROUP_SIZE:
            return f"a group has more than {_MAX_GROUP_SIZE} channels"
        config = self.configs(problem, target)[0]
        tile_channels = _tile_channels(sizes, config)
        program_bytes = _program_bytes(problem, config)
        if program_bytes > _MAX_PROGRAM_BYTES:
            return f"a program would own {program_bytes} bytes, which do not stay in the cache"
        if program_bytes <= _SMALL_PROGRAM_BYTES:
            return None
        if sizes.channels_last and tile_channels != config.block_c:
            return "it cannot load whole vectors from groups of this size"
        instances = _NOMINAL_BATCH if problem.layer.statistics == "group" else 1
        if instances * cdiv(sizes.channels, tile_channels) < multiprocessors:
            return "there are too few groups to fill the device"
        return None

    def configs(self, problem: NormProblem, target: Target) -> list[NormConfig]:
        sizes = NormSizes.of(problem)
        min_c = power_of_two(sizes.group_size)
        max_c = NO_LIMIT if min_c == sizes.group_size else min_c
        if problem.mixes_layouts:
            # Triton computes the sums in dy's layout. Where that is channels-first, long rows of pixels reduce best.
            has_first_dy = "dy" in problem.inputs and not problem.inputs["dy"].channels_last
            shapes = ((16, 128, 4), (16, 256, 8)) if has_first_dy else ((64, 64, 4), (64, 128, 8))
            return list(dict.fromkeys(transposing_tile(sizes, *shape, min_c, max_c) for shape in shapes))
        has_long_rows = sizes.samples > 1 and sizes.samples * sizes.pixels >= 2**15 and not sizes.channels_last
        # On an H200, 16 warps gain 10% on long rows that load as vectors.
        warp_counts = (16, 8, 4) if has_long_rows and sizes.pixels % 4 == 0 else (8, 4, 16)
        return list(dict.fromkeys(streaming_tile(problem, warps, 32, min_c, max_c) for warps in warp_counts))

    def schedule(self, problem: NormProblem, target: Target, config: NormConfig) -> Schedule:
        builder = NormScheduleBuilder(problem, target, config)
        sizes = builder.sizes

        def launch(kernel: JITFunction, **arguments: object) -> None:
            arguments |= {"statistics": builder.statistics, "epilogue": builder.epilogue}
            group_rows = None if problem.layer.statistics == "running" else power_of_two(sizes.group_size)
            builder.launch_tiled(kernel, 1, _tile_channels(sizes, config), GROUP_ROWS=group_rows, **arguments)

        if problem.direction == "forward":
            launch(
                norm_forward_single_pass,
                tensors=builder.forward_tensors,
                probes=builder.probes,
                running=builder.running,
            )
        elif not problem.layer.parameter_gradients:
            launch(norm_backward_single_pass, tensors=builder.backward_tensors, partials=None)
        elif sizes.instances == 1:  # The one instance's partial sums are the parameters' gradients.
            gradients = builder.unhinted(*(builder.views[name].unsqueeze(0, 2) for name in ("dbias", "dweight")))
            launch(norm_backward_single_pass, tensors=builder.backward_tensors, partials=gradients)
        else:
            partials = builder.new_partials(splits=1)
            launch(norm_backward_single_pass, tensors=builder.backward_tensors, partials=builder.unhinted(*partials))
            builder.launch_parameter_gradients(partials)
        return builder.build(order=(self.name, config))


def is_latency_bound(problem: NormProblem, target: Target) -> bool:
    """Whether there are many waves of small channels-last programs, each of which waits for memory several times."""
    is_channels_last = NormSizes.of(problem).channels_last and not problem.mixes_layouts
    if not is_channels_last or problem.x.numel < _MANY_WAVES or SinglePass().refusal(problem, target):
        return False
    return _program_bytes(problem, SinglePass().configs(problem, target)[0]) <= _SMALL_PROGRAM_BYTES


def _program_bytes(problem: NormProblem, config: NormConfig) -> int:
    """Of x, or of dy where that is wider."""
    sizes, itemsize = (
        NormSizes.of(problem),
        max(problem.inputs.get(name, problem.x).dtype.itemsize for name in ("x", "dy")),
    )
    return _tile_channels(sizes, config) * sizes.samples * sizes.pixels * itemsize


def _tile_channels(sizes: NormSizes, config: NormConfig) -> int:
    """The rows of a tile that are used. A tile holds several groups only if their size is a power of two."""
    return config.block_c if config.block_c % sizes.group_size == 0 else sizes.group_size
