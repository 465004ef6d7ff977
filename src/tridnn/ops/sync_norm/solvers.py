"""A batch norm's split reduction, cut where the ranks meet. Two small kernels translate its sums to aten's and back."""

from __future__ import annotations

from dataclasses import replace

import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.schedule import Integer, Launch, Schedule
from tridnn.core.target import Target
from tridnn.kernels.access import divide, write
from tridnn.kernels.indexing import Strided, address
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.ops.norm.solvers.backward import norm_backward_apply, norm_backward_partials
from tridnn.ops.norm.solvers.configs import NormConfig
from tridnn.ops.norm.solvers.forward import norm_forward_partials, norm_forward_reduce
from tridnn.ops.norm.solvers.launches import NormScheduleBuilder
from tridnn.ops.norm.solvers.split_reduction import SplitReduction, launch_forward_apply
from tridnn.ops.norm.solvers.tiles import Partials, Statistics, group_tile, reduce_partials
from tridnn.ops.sync_norm.problem import SyncNormProblem

_BLOCK_C = 128


@triton.jit
def sync_norm_reduce(
    partials: Partials, invstd: Strided, outputs: tl.tuple, first_program: tl.tensor, PDL: tl.constexpr
) -> None:
    """Reduces the sums of dy and of dy * x_hat to the four outputs. A program owns some channels."""
    channel, mask = group_tile(first_program + tl.program_id(0), partials)
    pdl_wait(PDL)
    sum1, sum2 = reduce_partials(partials, channel, mask, None)
    sums = (sum1, divide(sum2, tl.load(address(invstd, (channel,)), mask, 1.0)), sum2, sum1)
    for i in tl.static_range(len(sums)):
        write(outputs[i], (channel,), sums[i], mask)


@triton.jit
def sync_norm_share(
    sums: tl.tuple,
    counts: Strided,
    statistics: Statistics,
    shares: tl.tuple,
    channels: tl.tensor,
    ranks: tl.tensor,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scales the whole batch's sums to this rank, by whose count dx is divided. A program owns some channels."""
    channel = tl.program_id(0).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask, total = channel < channels, tl.full((), 0, tl.int64)
    pdl_wait(PDL)
    for rank in range(ranks):
        total += tl.load(counts.base + rank)
    sum_dy, sum_dy_xmu = tl.load(address(sums[0], (channel,)), mask), tl.load(address(sums[1], (channel,)), mask)
    invstd = tl.load(address(statistics.invstd_or_variance, (channel,)), mask)
    share = (statistics.count.to(tl.float64) / total.to(tl.float64)).to(invstd.dtype)
    write(shares[0], (channel,), sum_dy * share, mask)
    write(shares[1], (channel,), sum_dy_xmu * invstd * share, mask)


class Steps:
    name = SplitReduction.name
    version = SplitReduction.version

    def refusal(self, problem: SyncNormProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: SyncNormProblem, target: Target) -> list[NormConfig]:
        return SplitReduction().configs(problem.local, target)

    def schedule(self, problem: SyncNormProblem, target: Target, config: NormConfig) -> Schedule:
        builder = NormScheduleBuilder(problem.local, target, config)
        match problem.direction:
            case "statistics":
                _launch_statistics(builder)
            case "forward":
                launch_forward_apply(builder, builder.statistics)
            case "backward_sums":
                _launch_sums(problem, builder)
            case "backward":
                _launch_backward(problem, builder, target)
        is_elementwise = problem.direction in ("forward", "backward")
        return builder.build(order=None if is_elementwise else replace(config, apply_steps=1))


def _launch_statistics(builder: NormScheduleBuilder) -> None:
    (shifts,), partials = builder.new_group_vectors("shifts"), builder.new_partials(builder.config.splits)
    arguments = {"x": builder.operand("x"), "probes": builder.probes, "partials": builder.unhinted(*partials)}
    builder.launch_tiled(norm_forward_partials, builder.config.splits, None, shifts=shifts, **arguments)
    outputs = {"statistics": builder.statistics, "rounded": None, "running": None}
    builder.launch_reduce(norm_forward_reduce, partials, builder.sizes.group_size, shifts=shifts, **outputs)


def _launch_sums(problem: SyncNormProblem, builder: NormScheduleBuilder) -> None:
    partials = builder.new_partials(builder.config.splits)
    arguments = {"partials": builder.unhinted(*partials), **_backward_arguments(builder, writes_dx=False)}
    builder.launch_tiled(norm_backward_partials, builder.config.splits, None, **arguments)
    outputs = builder.unhinted(*map(problem.view, problem.outputs))
    builder.launch_reduce(
        sync_norm_reduce, partials, builder.sizes.group_size, invstd=builder.operand("invstd"), outputs=outputs
    )


def _launch_backward(problem: SyncNormProblem, builder: NormScheduleBuilder, target: Target) -> None:
    *sums, counts = builder.unhinted(*map(problem.view, ("sum_dy", "sum_dy_xmu", "counts")))
    shares, channels, pdl = builder.new_group_vectors("share1", "share2"), problem.local.sets, supports_pdl(target)
    tensors = {"sums": tuple(sums), "counts": counts, "statistics": builder.statistics, "shares": shares}
    sizes = {"channels": Integer(channels), "ranks": Integer(problem.ranks), "BLOCK_C": _BLOCK_C, "PDL": pdl}
    builder.launches.append(Launch(sync_norm_share, (cdiv(channels, _BLOCK_C),), {**tensors, **sizes}, pdl=pdl))
    splits = cdiv(builder.sizes.steps(builder.config), builder.config.apply_steps)
    arguments = {
        "group_sums": shares,
        "weight": builder.operand("weight"),
        **_backward_arguments(builder, writes_dx=True),
    }
    builder.launch_tiled(norm_backward_apply, splits, None, **arguments)


def _backward_arguments(builder: NormScheduleBuilder, writes_dx: bool) -> dict[str, object]:
    tensors = builder.backward_tensors if writes_dx else builder.backward_tensors._replace(dx=None)
    return {"tensors": tensors, "statistics": builder.statistics, "epilogue": builder.epilogue}


SOLVERS = dict.fromkeys(("statistics", "forward", "backward_sums", "backward"), (Steps(),))
