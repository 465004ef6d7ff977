"""The NLL loss and its gradient. A pixel is a place in the target, whichever sample it belongs to.

A target that is no class is never used as an index. Its weight is a NaN, which shows in the loss and the gradient.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.kernels.access import divide, pointers, read, widened, write
from tridnn.kernels.indexing import INT32_INDEX_LIMIT, Strided, hinted, needs_int64_index, strided, unravel
from tridnn.kernels.merging import merged, widest_vector
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.kernels.reductions import fold_columns
from tridnn.ops.nll.problem import NllProblem

_PARTIALS_BLOCK = tl.constexpr(1024)
_MOST_CLASSES = 256  # of one program
_PROGRAMS_PER_SM = 8


class Labels(NamedTuple):
    target: Any
    weight: Any  # or None
    shape: Any  # of the target
    classes: Any
    ignore_index: Any
    BLOCK_P: Any  # pixels
    DOUBLE: Any
    PDL: Any


@triton.jit
def nll_forward(
    x: Strided, labels: Labels, y: Strided, total_weight: tl.tensor, partials: tl.tensor, first_program: tl.tensor
) -> None:
    """A program owns BLOCK_P pixels. It writes their losses, or with `partials` their sum and that of their weights."""
    program = first_program + tl.program_id(0)
    pdl_wait(labels.PDL)
    pixel, is_pixel, target, is_class, weight = _read_labels(labels, program)
    loss = weight * (0.0 - read(x, (target,) + pixel, is_class, labels.DOUBLE))
    if partials is None:
        write(y, pixel, loss, is_pixel)
        tl.store(total_weight, 0.0, program == 0)  # as in PyTorch
    else:
        tl.store(partials + 2 * program, _sum(loss))
        tl.store(partials + 2 * program + 1, _sum(weight))


@triton.jit
def nll_reduce(
    partials: tl.tensor, count: tl.tensor, y: tl.tensor, total_weight: tl.tensor, is_mean: tl.tensor, PDL: tl.constexpr
) -> None:
    """One program adds the partial sums, in fp64."""
    pdl_wait(PDL)
    losses = tl.full((_PARTIALS_BLOCK,), 0, tl.float64)
    weights = losses
    for start in range(0, count, _PARTIALS_BLOCK):
        place = start + tl.arange(0, _PARTIALS_BLOCK)
        losses += tl.load(partials + 2 * place, place < count, 0.0).to(tl.float64)
        weights += tl.load(partials + 2 * place + 1, place < count, 0.0).to(tl.float64)
    loss, weight = _sum(losses), _sum(weights)
    WIDE: tl.constexpr = partials.dtype.element_ty
    tl.store(y, tl.where(is_mean != 0, loss / weight, loss).to(WIDE).to(y.dtype.element_ty))
    tl.store(total_weight, weight.to(WIDE).to(y.dtype.element_ty))


@triton.jit
def nll_backward(
    dy: Strided,
    labels: Labels,
    total_weight: tl.tensor,
    dx: Strided,
    run: tl.tensor,
    first_program: tl.tensor,
    BLOCK_C: tl.constexpr,
) -> None:
    """Writes all of dx, zeros included. A program owns BLOCK_P pixels of up to `run` classes."""
    program, groups = first_program + tl.program_id(0), tl.cdiv(labels.classes, run)
    pdl_wait(labels.PDL)
    pixel, is_pixel, target, is_class, weight = _read_labels(labels, program // groups)
    grad = read(dy, pixel, is_pixel, labels.DOUBLE)
    if total_weight is not None:
        grad = divide(grad, widened(tl.load(total_weight), labels.DOUBLE))
    at_target = (-weight * grad).to(dx.base.dtype.element_ty)[None, :]
    elsewhere = tl.where(is_class, 0.0, weight).to(dx.base.dtype.element_ty)[None, :]
    target = tl.where(is_class, target, -1)[None, :]
    first = program % groups * run
    rows = pointers(dx, (first,) + pixel)[None, :]
    for start in range(first, tl.minimum(first + run, labels.classes), BLOCK_C):
        each_class = start + tl.arange(0, BLOCK_C)[:, None]
        values, mask = tl.where(each_class == target, at_target, elsewhere), each_class < labels.classes
        tl.store(rows + (each_class - first) * dx.strides[0], values, is_pixel[None, :] & mask)


@triton.jit
def _read_labels(labels: Labels, block: tl.tensor) -> Any:
    """A block of pixels: their index and mask, their targets, which of those count, and their weights."""
    pixel = unravel(block * labels.BLOCK_P + tl.arange(0, labels.BLOCK_P), labels.shape)
    is_pixel = pixel[0] < labels.shape[0]
    target = tl.load(pointers(labels.target, pixel), is_pixel)
    counts = is_pixel & (target != labels.ignore_index)
    is_class = counts & (target >= 0) & (target < labels.classes)
    target = target.to(labels.classes.dtype)
    if labels.weight is None:
        weight = widened(is_class, labels.DOUBLE)
    else:
        weight = read(labels.weight, (target,), is_class, labels.DOUBLE)
    return pixel, is_pixel, target, is_class, tl.where(counts & ~is_class, float("nan"), weight)


@triton.jit
def _sum(values: tl.tensor) -> Any:
    return tl.sum(fold_columns(values[None, :], 1))


@dataclass(frozen=True)
class NllConfig:
    block_p: int
    block_c: int = 1  # of the gradient


class Pixels:
    """Any NLL loss. Sums are taken in two stages, over blocks of pixels."""

    name = "pixels"
    version = 1

    def refusal(self, problem: NllProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: NllProblem, target: Target) -> list[NllConfig]:
        if problem.direction == "forward":
            return [NllConfig(512), NllConfig(1024)]
        if problem.x.strides[1] != 1:
            return [NllConfig(1024), NllConfig(512)]
        block_c = power_of_two(problem.x.shape[1], 8, 32)
        return [NllConfig(elements // block_c, block_c) for elements in (2048, 4096)]

    def schedule(self, problem: NllProblem, target: Target, config: NllConfig) -> Schedule:
        is_forward, pixels, pdl = problem.direction == "forward", problem.target.numel, supports_pdl(target)
        x, y = (problem.view(name) for name in (("x", "y") if is_forward else ("dx", "dy")))
        each_y = y if y.shape else View(problem.target.shape, (0,) * (len(x.shape) - 1), y.dtype, False, y.buffer)
        by_class = x.permute(1, 0, *range(2, len(x.shape)))
        views = merged([by_class, problem.view("target").unsqueeze(0), each_y.unsqueeze(0)], first=1)
        x, targets, each_y = views[0], *(view.permute(*range(1, len(view.shape))) for view in views[1:])
        (classes, *outer, inner), int64_index = x.shape, needs_int64_index(views)
        many = max(pixels, classes) > INT32_INDEX_LIMIT  # short of that, only offsets need 64 bits, and no division
        vector = 1 if is_forward else widest_vector(inner)
        labels = Labels(
            target=strided(targets, int64_index, vector),
            weight=strided(problem.view("weight"), int64_index, 1) if problem.weight else None,
            shape=(*(Integer(size, int64_index=many) for size in outer), hinted(inner, vector, many)),
            classes=Integer(classes, int64_index=many),
            ignore_index=Integer(problem.ignore_index, int64_index=True),
            BLOCK_P=Constant(config.block_p),
            DOUBLE=Constant(x.dtype == torch.float64),
            PDL=Constant(pdl),
        )
        blocks, is_mean = cdiv(pixels, config.block_p), problem.reduction == "mean"
        total = problem.view("total_weight") if is_forward or is_mean else None
        x_argument, y_argument = (strided(view, int64_index, vector) for view in (x, each_y))
        shared = {"labels": labels, "total_weight": total}
        if not is_forward:
            groups = cdiv(_PROGRAMS_PER_SM * target.multiprocessors, blocks)
            run = min(round_up(cdiv(classes, groups), config.block_c), _MOST_CLASSES)
            arguments = shared | {
                "dy": y_argument,
                "dx": x_argument,
                "run": Integer(run, config.block_c),
                "BLOCK_C": config.block_c,
            }
            launch = Launch(nll_backward, (blocks * cdiv(classes, run),), arguments, pdl=pdl)
            return Schedule(chunked(launch, target, many), order=None)
        partials = None if y.shape else View.scratch("partials", (blocks, 2), accumulator_dtype(x.dtype))
        arguments = shared | {"x": x_argument, "y": y_argument, "partials": partials}
        launches = chunked(Launch(nll_forward, (blocks,), arguments, pdl=pdl), target, many)
        if partials is None:
            return Schedule(launches, order=None)
        sums = {"partials": partials, "count": blocks, "y": y, "total_weight": total, "is_mean": int(is_mean)}
        reduce = Launch(nll_reduce, (1,), sums | {"PDL": pdl}, pdl=pdl)
        return Schedule([*launches, reduce], order=config.block_p, scratch=[partials])


SOLVERS = dict.fromkeys(("forward", "backward"), (Pixels(),))
