"""Hopper's solvers that are correlations: weights times pixels, fetched by TMA."""

from __future__ import annotations

import functools

from tridnn.core.integers import power_of_two
from tridnn.core.schedule import Schedule
from tridnn.core.target import Target
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.conv.solvers import rewrites, staging
from tridnn.primitives.conv.solvers.forms import SPACE, Axis, Correlation, FilterGradient
from tridnn.primitives.conv.solvers.gather import TAP_BY_TAP
from tridnn.primitives.conv.solvers.tma_schedule import ROW_BYTES, Config, Staged, strip_width
from tridnn.tiles.indexing import NARROW_LIMIT

_LEAST_BATCH = 16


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


class Tma:
    """The forward direction and the data gradient."""

    name = "tma"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        return common_refusal(problem, target)

    def configs(self, problem: ConvProblem, target: Target) -> list[Config]:
        return _stage(problem, target).configs(target)

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        return _stage(problem, target).schedule(config, target)


@functools.lru_cache(maxsize=16)
def _stage(problem: ConvProblem, target: Target) -> Staged:
    given, stage = Correlation.of(problem, target), staging.Staging(target)
    form = rewrites.fold_taps(rewrites.block_results(rewrites.merge_groups(given, stage), stage), stage)
    order = TAP_BY_TAP if form is given and not form.tf32 else ("tma", form.axes, form.block)
    return Staged.of(form, stage, order, strip_width(form.source), is_sequence=len(problem.geometry.stride) == 1)


class TmaAcrossBatch:
    """The TF32 weight gradient. Hopper cannot transpose TF32 operands, so what is summed must be contiguous.

    With the samples as its channels, it is a correlation of the image whose filter is the feature map.
    """

    name = "tma_across_batch"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := common_refusal(problem, target):
            return reason
        if not problem.tf32:
            return "it is for TF32: 16-bit operands need no transposed copy"
        if problem.geometry.groups > 1 and problem.w.shape[1] < 32:
            return "narrow groups would leave its tiles all but empty"
        form = FilterGradient.of(problem, target)
        if (form.pixels if _is_pointwise(form) else form.positions[0]) < _LEAST_BATCH:
            return f"it sums across the batch, and needs {_LEAST_BATCH} samples"
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[Config]:
        return _stage_across_batch(problem, target).configs(target)

    def schedule(self, problem: ConvProblem, target: Target, config: Config) -> Schedule:
        return _stage_across_batch(problem, target).schedule(config, target)


def _is_pointwise(form: FilterGradient) -> bool:
    return 0 in staging.pointwise_dims(form.axes, form.image, form.feature)


@functools.lru_cache(maxsize=16)
def _stage_across_batch(problem: ConvProblem, target: Target) -> Staged:
    form = FilterGradient.of(problem, target)
    stage = staging.Staging(target, any_channels=not _is_pointwise(form))
    operands = [form.image, form.feature]
    if _is_pointwise(form):  # every pixel is as good as a sample
        operands = [view.permute(5, 1, 2, 3, 4, 0) for view in stage.merged(operands, (4, 3, 0))]
    source, weights, result = (view.permute(2, 1, 0, *SPACE) for view in (*operands, form.result))
    sizes = zip(weights.shape[3:], form.axes, strict=True)
    axes = tuple(Axis(positions, axis.dilation, axis.stride, axis.pad) for positions, axis in sizes)
    longest = max(SPACE, key=lambda dim: weights.shape[dim])
    split_dim = longest if weights.shape[longest] > 1 else 2
    correlation = Correlation(source, weights, result, axes, tf32=True)
    depth = power_of_two(source.shape[2], most=ROW_BYTES // source.dtype.itemsize)  # each is another binary
    return Staged.of(correlation, stage, TmaAcrossBatch.name, depth, len(problem.geometry.stride) == 1, split_dim)
