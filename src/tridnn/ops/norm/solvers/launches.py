"""Turns a problem and a config into kernel arguments, launches and scratch."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch
from triton import JITFunction

from tridnn.core.integers import cdiv
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Scalar, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.kernels.activations import device_activation
from tridnn.kernels.epilogue import DeviceEpilogue
from tridnn.kernels.indexing import Strided, hinted, needs_int64_index, strided
from tridnn.kernels.merging import merged, widest_vector
from tridnn.kernels.pdl import supports_pdl
from tridnn.ops.norm.problem import NormProblem
from tridnn.ops.norm.solvers.backward import BackwardTensors, norm_backward_reduce
from tridnn.ops.norm.solvers.configs import NormConfig, NormSizes, joins_samples
from tridnn.ops.norm.solvers.forward import ForwardTensors, RunningStatistics
from tridnn.ops.norm.solvers.tiles import NormParams, Partials, Statistics

_ACC_PER_WARP = 256  # elements: one vector of 8 for each thread
_PROBES = (0.21, 0.47, 0.79)  # fractions of each axis of a group, clear of its edges, where padding skews the values


class NormScheduleBuilder:
    """Collects the launches and the scratch of one schedule."""

    def __init__(self, problem: NormProblem, target: Target, config: NormConfig) -> None:
        self.problem, self.config, self.sizes = problem, config, NormSizes.of(problem, config.flat)
        self._target, self._pdl = target, supports_pdl(target)
        self.launches: list[Launch] = []
        self.scratch: list[View] = []
        self.views = {name: problem.view(name) for name in (*problem.inputs, *problem.outputs)}
        images = {name: view for name, view in self.views.items() if len(view.shape) > 1}
        if joins_samples(problem):
            images = {
                name: view.permute(1, 0, *range(2, len(view.shape))).unsqueeze(0) for name, view in images.items()
            }
        views = merged(list(images.values()), first=1 if config.flat else 2)
        self.views |= dict(zip(images, (view.unsqueeze(len(view.shape), config.flat) for view in views), strict=True))
        self._int64_index = needs_int64_index(self.views.values())
        shape = self.views["x"].shape
        self._channel_shape, self._pixel_shape = (shape[1:-1], (1,)) if config.flat else (shape[1:2], shape[2:])
        # Only an axis that is contiguous in some operand gains from a hint, and each hint may cost another binary.
        channels_last, mixed = self.sizes.channels_last, problem.mixes_layouts
        self._channel_vector = widest_vector(self._channel_shape[-1]) if channels_last or mixed else 1
        self._pixel_vector = widest_vector(self._pixel_shape[-1]) if not channels_last or mixed else 1

    def build(self, order: Hashable) -> Schedule:
        return Schedule(self.launches, order, self.scratch)

    def operand(self, name: str) -> Strided | None:
        if (view := self.views.get(name)) is None:
            return None
        if name == "mask":
            return strided(view, self._int64_index, 1)
        channels_last = view.channels_last if self.problem.mixes_layouts else self.sizes.channels_last
        return strided(view, self._int64_index, self._channel_vector if channels_last else self._pixel_vector)

    def unhinted(self, *views: View) -> tuple[Strided, ...]:
        """Dense views as arguments without divisibility hints, so that their sizes cost no further binary."""
        return tuple(Strided(view, (*map(self._integer, view.strides[:-1]), Constant(1))) for view in views)

    def new_group_vectors(self, *names: str) -> tuple[Strided, ...]:
        """Scratch buffers with one value for each group."""
        return self.unhinted(*(self.new_scratch(name, self.problem.sets) for name in names))

    def new_partials(self, splits: int) -> tuple[View, View]:
        shape = (self.sizes.instances, splits, self.sizes.channels)
        return self.new_scratch("partials1", *shape), self.new_scratch("partials2", *shape)

    @property
    def epilogue(self) -> DeviceEpilogue:
        weight, bias, residual = map(self.operand, ("weight", "bias", "residual"))
        layer = self.problem.layer
        if self.problem.direction == "backward" and (layer.activation == "identity" or layer.masked):
            bias = None  # only an activation's slope needs it, so aten's call, which has none, can share the binary
        return DeviceEpilogue(weight, bias, residual, device_activation(self.problem.activation))

    @property
    def statistics(self) -> Statistics:
        is_variance = self.problem.layer.statistics == "running" and "running_var" in self.views
        mean, second = map(self.operand, ("running_mean", "running_var") if is_variance else ("mean", "invstd"))
        count = self._integer(self.problem.x.numel // self.problem.sets)
        return Statistics(mean, second, count, Scalar.pair("eps", self.problem.layer.eps), Constant(is_variance))

    @property
    def running(self) -> RunningStatistics | None:
        if "running_mean" not in self.views:
            return None
        names = ("running_mean", "running_var", "new_running_mean", "new_running_var")
        return RunningStatistics._make(
            [*map(self.operand, names), Scalar.pair("momentum", self.problem.layer.momentum)]
        )

    @property
    def forward_tensors(self) -> ForwardTensors:
        return ForwardTensors._make(map(self.operand, ForwardTensors._fields))

    @property
    def backward_tensors(self) -> BackwardTensors:
        return BackwardTensors._make(map(self.operand, BackwardTensors._fields))

    @property
    def probes(self) -> tuple[Integer, ...]:
        """The offsets, from a group's first element, of the three values whose median is its shift."""
        x, layer = self.problem.x, self.problem.layer
        outer = (1, x.shape[1] // layer.groups) if layer.statistics == "group" else (x.shape[0], 1)
        axes = list(zip((*outer, *x.shape[2:]), x.strides, strict=True))
        return tuple(self._integer(sum(int(size * at) * stride for size, stride in axes)) for at in _PROBES)

    def launch_tiled(
        self, kernel: JITFunction, splits: int, tile_channels: int | None = None, **arguments: object
    ) -> None:
        """Adds a kernel that loops over x. `tile_channels` is the rows of a tile that are used, by default all."""
        sizes, config, int64_index = self.sizes, self.config, self._int64_index
        channel_vector, pixel_vector = self._channel_vector, self._pixel_vector
        tile_channels = tile_channels or config.block_c
        # The loop folds only the columns that one thread holds. Folding further would need shuffles at every step.
        acc_columns = _ACC_PER_WARP * config.warps // (config.block_c if sizes.channels_last else 1)
        arguments["params"] = NormParams(
            samples=self._integer(sizes.samples),
            channels=hinted(sizes.channels, channel_vector, int64_index),
            channel_shape=(*self._channel_shape[:-1], hinted(self._channel_shape[-1], channel_vector, int64_index)),
            pixels=hinted(sizes.pixels, pixel_vector, int64_index),
            pixel_shape=(*self._pixel_shape[:-1], hinted(self._pixel_shape[-1], pixel_vector, int64_index)),
            group_size=self._group_size(sizes.group_size),
            tile_channels=(
                Constant(tile_channels) if tile_channels == config.block_c else hinted(tile_channels, channel_vector)
            ),
            steps=self._integer(sizes.steps(config)),
            splits=self._integer(splits),
            BLOCK_C=Constant(config.block_c),
            BLOCK_N=Constant(config.block_n),
            BLOCK_P=Constant(config.block_p),
            ACC_COLUMNS=Constant(min(max(acc_columns, 1), config.block_n * config.block_p)),
            FLAT=Constant(config.flat),
            DOUBLE=Constant(self.problem.x.dtype == torch.float64),
            PDL=Constant(self._pdl),
        )
        self._add(kernel, sizes.instances * splits * cdiv(sizes.channels, tile_channels), arguments, config.warps)

    def launch_reduce(
        self, kernel: JITFunction, partials: tuple[View, View], group_size: int, **arguments: object
    ) -> None:
        """Adds a kernel that reduces `partials` over their splits, and over groups of `group_size` channels."""
        instances, splits, channels = partials[0].shape
        block_groups, block_terms, warps = _reduction_tile(splits, group_size)
        vector = min(block_groups, 8) if group_size == 1 else 1  # threads then lie along the channels
        groups = hinted(channels // group_size, vector, self._int64_index)
        sizes = (self._integer(instances), groups, self._integer(splits), self._group_size(group_size))
        sum1, sum2 = (
            Strided(view, (*(hinted(stride, vector, self._int64_index) for stride in view.strides[:2]), Constant(1)))
            for view in partials
        )
        arguments["partials"] = Partials(sum1, sum2, sizes, Constant(block_groups), Constant(block_terms))
        arguments["PDL"] = self._pdl
        self._add(kernel, cdiv(instances * channels // group_size, block_groups), arguments, warps)

    def launch_parameter_gradients(
        self, partials: tuple[View, View], copies: tuple[Strided, ...] | None = None
    ) -> None:
        """Adds the reduction of `partials`, over instances as well as splits, to dbias and dweight."""
        instances, splits, channels = partials[0].shape
        sum1, sum2 = (replace(view, shape=(1, instances * splits, channels)) for view in partials)
        outputs = (self.operand("dbias"), self.operand("dweight"))
        per_channel = self.sizes.group_size if self.config.flat else 1
        self.launch_reduce(norm_backward_reduce, (sum1, sum2), per_channel, weight=None, outputs=outputs, copies=copies)

    def new_scratch(self, name: str, *shape: int) -> View:
        self.scratch.append(View.scratch(name, shape, accumulator_dtype(self.problem.x.dtype)))
        return self.scratch[-1]

    def _integer(self, value: int) -> Integer:
        return Integer(value, int64_index=self._int64_index)

    def _group_size(self, size: int) -> Constant | Integer:
        return Constant(1) if size == 1 else self._integer(size)

    def _add(self, kernel: JITFunction, programs: int, arguments: dict[str, object], warps: int) -> None:
        launch = Launch(kernel, (programs,), arguments, warps, pdl=self._pdl)
        self.launches += chunked(launch, self._target, self._int64_index)


def _reduction_tile(splits: int, group_size: int) -> tuple[int, int, int]:
    """BLOCK_GROUPS, BLOCK_TERMS and the warps. Each step of the loop waits for memory, so few are taken."""
    terms = splits * group_size
    if terms <= 32:
        return 32, 4 if terms <= 4 else 32, 4
    if group_size == 1:  # 8 channels are one sector
        return (8, 256, 4) if terms <= 512 else (8, 1024, 16)
    return (4, 512, 4) if terms <= 512 else (1, 2048, 4)
