"""Takes a norm's sums in the epilogue of the SM90 convolution, which leaves the norm only its elementwise pass."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from tridnn.core import registry
from tridnn.core.epilogue import IDENTITY
from tridnn.core.schedule import Constant, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import Strided, needs_int64_index
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, is_channels_last
from tridnn.ops.conv.solvers.common.transform_kernel import Transform, transform_launches
from tridnn.ops.conv.solvers.sm90.fprop import TmaFprop, prepare
from tridnn.ops.conv.solvers.sm90.fprop_configs import ranked_configs
from tridnn.ops.conv.solvers.sm90.fprop_schedule import FpropConfig, PreparedFprop, chunk_map
from tridnn.ops.conv_norm.problem import ConvNormProblem
from tridnn.ops.conv_norm.solvers.kernels import MASK_WORD, GradientSums, Moments, tma_dgrad_sums, tma_fprop_moments
from tridnn.ops.conv_norm.solvers.merge import merge_moments
from tridnn.ops.norm.problem import NormProblem
from tridnn.ops.norm.solvers.launches import NormScheduleBuilder
from tridnn.ops.norm.solvers.split_reduction import SplitReduction, launch_backward_from, launch_forward_apply

_MOST_OVERHANG = 1.2  # of tiles that keep to one sample, against those that need not


class TmaEpilogue:
    name = "tma_epilogue"
    version = 1

    def refusal(self, problem: ConvNormProblem, target: Target) -> str | None:
        if reason := TmaFprop().refusal(problem.conv, target) or _operand_refusal(_with_dense_images(problem)):
            return reason
        problem, target = problem.canonical(), target.nominal()
        if registry.first_solver(problem.conv, target).name != TmaFprop.name:
            return "the convolution has a quicker solver"
        best = _ranked(problem, target)[0]
        prepared = _prepare(problem, target, best)
        if not _takes_sums(prepared, best):
            return "the convolution is quicker with split-K, or with rewritten filters"
        tiles, fewest = (
            math.prod(each.tiles(best)) for each in (prepared, prepare(problem.conv, target, best.block_m))
        )
        return "a sample is too small to fill its own tiles" if tiles > _MOST_OVERHANG * fewest else None

    def configs(self, problem: ConvNormProblem, target: Target) -> list[FpropConfig]:
        problem = _with_dense_images(problem)
        configs = [*_ranked(problem, target), _ranked(problem.canonical(), target.nominal())[0]]
        return [each for each in dict.fromkeys(configs) if _takes_sums(_prepare(problem, target, each), each)]

    def schedule(self, problem: ConvNormProblem, target: Target, config: FpropConfig) -> Schedule:
        dense = _with_dense_images(problem)
        copied = [name for name, spec in problem.inputs.items() if spec != dense.inputs[name]]
        names = {name: f"dense_{name}" for name in copied}
        scratch = [dense.view(name).renamed(names) for name in copied]
        copies = map(Transform, (_as_image(problem.view(name)) for name in copied), map(_as_image, scratch))
        prepared = _prepare(dense, target, config)
        conv = prepared.schedule(dense.conv, config, target).renamed(dense.conv_names)
        *transforms, gemm = conv.launches
        fuse = _with_moments if problem.direction == "forward" else _with_gradient_sums
        launches, builder = fuse(dense, target, prepared, config, gemm)
        order = (conv.order, prepared.boxes(config), prepared.tile(config).warps, prepared.tile(config).chunk)
        launches = [launch.renamed(names) for launch in (*transforms, *launches)]
        scratch += [*conv.scratch, *builder.scratch]
        return Schedule([*transform_launches(list(copies), target), *launches], order, scratch)


def _with_dense_images(problem: ConvNormProblem) -> ConvNormProblem:
    """The problem on copies of the images that TMA loads, where they have gaps. Those would change the boxes."""
    conv, norm, source = problem.conv, problem.norm, "x" if problem.direction == "forward" else "y"
    residual = conv.epilogue.residual and conv.epilogue.residual.densified()
    conv = replace(
        conv, epilogue=replace(conv.epilogue, residual=residual), **{source: getattr(conv, source).densified()}
    )
    if problem.direction == "backward":
        norm = replace(norm, operands=tuple({**norm.inputs, "x": norm.x.densified()}.items()))
    return ConvNormProblem(conv, norm)


def _as_image(view: View) -> View:
    return view.unsqueeze(2, 5 - len(view.shape)).unflatten(1, 1)


def _operand_refusal(problem: ConvNormProblem) -> str | None:
    conv, norm = problem.conv, problem.norm
    if norm.layer.statistics == "running" or norm.layer.narrow_statistics:
        return "it measures statistics, and keeps them in fp32"
    if conv.epilogue.activation != IDENTITY or (norm.direction == "backward" and "residual" in norm.inputs):
        return "its epilogue has room for one activation and one residual"
    images = [norm.x, conv.result, *filter(None, [conv.epilogue.residual])]
    images += [spec for name, spec in norm.outputs.items() if name in ("dx", "dresidual")]
    if any(spec != conv.result.densified() or not is_channels_last(spec) for spec in images):
        return "the images beside the convolution's result must be dense, channels-last and of its dtype"
    multiple = MASK_WORD.value if "mask" in norm.inputs else 16 // norm.x.dtype.itemsize
    if norm.x.shape[1] // conv.geometry.groups % multiple or needs_int64_index(images):
        return f"it takes groups of a multiple of {multiple} channels, and fewer than 2^31 elements"
    return None


def _prepare(problem: ConvNormProblem, target: Target, config: FpropConfig) -> PreparedFprop:
    prepared = prepare(problem.conv, target, config.block_m, problem.norm.layer.statistics == "group")
    return replace(prepared, loads_result_tile=problem.direction == "backward")


def _ranked(problem: ConvNormProblem, target: Target) -> list[FpropConfig]:
    return ranked_configs({m: _prepare(problem, target, FpropConfig(m, 0)) for m in (64, 128)}, target)


def _takes_sums(prepared: PreparedFprop, config: FpropConfig) -> bool:
    """Whether each tile is final, has one channel in a row, and is stored by TMA."""
    gemm, boxes = prepared.gemm, prepared.boxes(config)
    if gemm.block != (1, 1, 1) or prepared.may_leak or (prepared.keeps_samples_apart and boxes.extents[0] > 1):
        return False
    return chunk_map(gemm.result, prepared, config) is not None


def _builder(norm: NormProblem, target: Target) -> NormScheduleBuilder:
    return NormScheduleBuilder(norm, target, SplitReduction().configs(norm, target)[0])


def _new_partials(builder: NormScheduleBuilder, prepared: PreparedFprop, config: FpropConfig) -> tuple[View, View]:
    boxes = math.prod(prepared.tiles(config)[:-2])
    return builder.new_partials(boxes // builder.sizes.instances)


def _by_box(partials: tuple[View, View]) -> list[Strided]:
    return [Strided(view, (view.shape[2], Constant(1))) for view in partials]


def _with_job(gemm: Launch, kernel: object, norm: Moments | GradientSums) -> Launch:
    return replace(gemm, kernel=kernel, arguments={**gemm.arguments, "job": gemm.arguments["job"]._replace(norm=norm)})


def _with_moments(
    problem: ConvNormProblem, target: Target, prepared: PreparedFprop, config: FpropConfig, gemm: Launch
) -> tuple[list[Launch], NormScheduleBuilder]:
    builder = _builder(problem.norm, target)
    partials = _new_partials(builder, prepared, config)
    counts = builder.new_scratch("counts", *partials[0].shape[:2])
    outputs = {"statistics": builder.statistics, "running": builder.running}
    builder.launch_reduce(merge_moments, partials, builder.sizes.group_size, counts=counts, **outputs)
    launch_forward_apply(builder, builder.statistics)
    return [_with_job(gemm, tma_fprop_moments, Moments(counts, *_by_box(partials))), *builder.launches], builder


def _with_gradient_sums(
    problem: ConvNormProblem, target: Target, prepared: PreparedFprop, config: FpropConfig, gemm: Launch
) -> tuple[list[Launch], NormScheduleBuilder]:
    """The GEMM writes dz. What is left is the gradient of a norm with no activation, in place if dz is no output."""
    norm, result = problem.norm, prepared.gemm.result
    given = {name: spec for name, spec in norm.operands if name not in ("bias", "mask")}
    plain = NormProblem.of("backward", norm.layer._replace(activation="identity", masked=False), given, norm.result)
    builder = _builder(plain, target)
    builder.views |= {name: norm.view(name) for name in norm.outputs.keys() & {"dweight", "dbias"}}  # in their dtype
    partials = _new_partials(builder, prepared, config)
    launch_backward_from(partials, builder)

    groups = norm.sets // builder.sizes.instances
    mean, invstd = (
        Strided(view, (view.strides[0] * groups * (builder.sizes.instances > 1), view.strides[0]))
        for view in map(norm.view, ("mean", "invstd"))
    )
    sums = GradientSums(
        chunk_map(replace(result, buffer="x"), prepared, config),
        _mask_words(result) if norm.mask else None,
        mean,
        invstd,
        builder.sizes.group_size,
        _builder(norm, target).epilogue,
        *_by_box(partials),
    )
    dz = next(name for name in ("dy", "dresidual", "dx") if name in problem.outputs)
    launches = [_with_job(gemm, tma_dgrad_sums, sums), *builder.launches]
    return [launch.renamed({"dy": dz}) for launch in launches], builder


def _mask_words(result: View) -> Strided:
    """The mask of a dense image, as [N, D, H, W, words]."""
    strides = (result.strides[dim] // MASK_WORD.value if result.shape[dim] > 1 else 0 for dim in (0, *SPACE))
    return Strided(View((), (), torch.uint8, buffer="mask"), (*strides, Constant(1)))
