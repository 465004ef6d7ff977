"""Local response norm and its gradient. With base = k + alpha / size * (the sum of x^2 over a channel's window),

y = x * base^-beta
dx = dy * base^-beta - 2 * alpha * beta / size * x * (the sum of dy * y / base over the windows that hold it)
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.limits import chunked
from tridnn.core.schedule import Constant, Integer, Launch, Scalar, Schedule, View
from tridnn.core.target import Target
from tridnn.core.tensors import accumulator_dtype
from tridnn.kernels.access import pointers, read, widened, write
from tridnn.kernels.division import coordinates, divisor
from tridnn.kernels.epilogue import add_two_terms
from tridnn.kernels.indexing import Strided, needs_int64_index, strided
from tridnn.kernels.merging import merged
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.ops.lrn.problem import CONSTANTS, LrnProblem


class LrnParams(NamedTuple):
    elements: Any
    inner_shape: Any  # all sizes but the outermost, in the result's memory order
    channels: Any
    before: Any  # the channels of a window before its own, and after it
    after: Any
    size: Any
    alpha: Any  # each as two fp32 terms
    beta: Any
    k: Any
    CHANNEL_DIM: Any
    BLOCK: Any
    DOUBLE: Any
    PDL: Any


@triton.jit
def lrn_forward(x: Strided, y: Strided, params: LrnParams, first_program: tl.tensor) -> None:
    """Computes y. A program owns BLOCK elements, here and below."""
    index, mask = _tile(first_program, params)
    write(y, index, read(x, index, mask, params.DOUBLE) * _inverse_power(x, index, mask, 0, params), mask)


@triton.jit
def lrn_backward_terms(x: Strided, dy: Strided, terms: Strided, params: LrnParams, first_program: tl.tensor) -> None:
    """Computes dy * y / base."""
    index, mask = _tile(first_program, params)
    product = read(dy, index, mask, params.DOUBLE) * read(x, index, mask, params.DOUBLE)
    write(terms, index, product * _inverse_power(x, index, mask, 1, params), mask)


@triton.jit
def lrn_backward(
    x: Strided, dy: Strided, terms: Strided, dx: Strided, params: LrnParams, first_program: tl.tensor
) -> None:
    """Computes dx."""
    index, mask = _tile(first_program, params)
    direct = read(dy, index, mask, params.DOUBLE) * _inverse_power(x, index, mask, 0, params)
    total = _window_sum(terms, index, mask, params.after, params.before, False, params)
    factor = 2 * add_two_terms(params.alpha, total) * add_two_terms(params.beta, total) / params.size
    write(dx, index, direct - factor * read(x, index, mask, params.DOUBLE) * total, mask)


@triton.jit
def _tile(first_program: tl.tensor, params: LrnParams) -> Any:
    flat = (first_program + tl.program_id(0)) * params.BLOCK + tl.arange(0, params.BLOCK)
    pdl_wait(params.PDL)
    return coordinates(flat, params.inner_shape), flat < params.elements


@triton.jit
def _inverse_power(x: Strided, index: tl.tuple, mask: tl.tensor, MORE: tl.constexpr, params: LrnParams) -> Any:
    """base^-(beta + MORE)."""
    squares = _window_sum(x, index, mask, params.before, params.after, True, params)
    base = add_two_terms(params.k, squares) + add_two_terms(params.alpha, squares) / params.size * squares
    return tl.exp2(tl.log2(tl.where(mask, base, 1.0)) * -(add_two_terms(params.beta, squares) + MORE))


@triton.jit
def _window_sum(
    tensor: Strided,
    index: tl.tuple,
    mask: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    SQUARED: tl.constexpr,
    params: LrnParams,
) -> Any:
    own, channel = pointers(tensor, index), index[params.CHANNEL_DIM]
    total = tl.full(mask.shape, 0, tl.float64 if params.DOUBLE else tl.float32)
    for shift in range(-before, after + 1):
        inside = mask & (channel + shift >= 0) & (channel + shift < params.channels)
        value = widened(tl.load(own + shift * tensor.strides[params.CHANNEL_DIM], inside, 0.0), params.DOUBLE)
        total = tl.fma(value, value, total) if SQUARED else total + value
    return total


@dataclass(frozen=True)
class WindowsConfig:
    block: int
    warps: int


class Windows:
    """Any local response norm. Each element reads its own window, which its neighbours have mostly left in a cache."""

    name = "windows"
    version = 1

    def refusal(self, problem: LrnProblem, target: Target) -> str | None:
        return None

    def configs(self, problem: LrnProblem, target: Target) -> list[WindowsConfig]:
        return [WindowsConfig(1024, 4), WindowsConfig(512, 4), WindowsConfig(2048, 8)]

    def schedule(self, problem: LrnProblem, target: Target, config: WindowsConfig) -> Schedule:
        named = {name: problem.view(name) for name in (*problem.inputs, *problem.outputs)}
        dtype = accumulator_dtype(problem.x.dtype)
        scratch = [] if problem.dy is None else [View.whole("terms", replace(problem.result.densified(), dtype=dtype))]
        named |= {view.buffer: view for view in scratch}
        views = merged([view.permute(1, 0, *range(2, len(view.shape))) for view in named.values()], first=1)
        order = sorted(range(len(views[0].shape)), key=lambda dim: -views[len(problem.inputs)].strides[dim])
        channels, pdl = problem.x.shape[1], supports_pdl(target)
        int64_index = needs_int64_index(views, channels + problem.size)
        counts = {
            "elements": problem.x.numel,
            "channels": channels,
            "before": min(problem.size // 2, channels - 1),
            "after": min((problem.size - 1) // 2, channels - 1),
            "size": problem.size,
        }
        params = LrnParams(
            inner_shape=tuple(divisor(views[0].shape[dim], int64_index) for dim in order[1:]),
            CHANNEL_DIM=Constant(order.index(0)),
            BLOCK=Constant(config.block),
            DOUBLE=Constant(dtype == torch.float64),
            PDL=Constant(pdl),
            **{name: Integer(count, int64_index=int64_index) for name, count in counts.items()},
            **{name: Scalar.pair(name, default) for name, default in CONSTANTS.items()},
        )
        operands = {
            name: strided(view.permute(*order), int64_index, 1) for name, view in zip(named, views, strict=True)
        }
        launches = []
        for kernel in [lrn_forward] if problem.dy is None else [lrn_backward_terms, lrn_backward]:
            arguments = {name: operands[name] for name in operands if name in kernel.arg_names} | {"params": params}
            launch = Launch(kernel, (cdiv(problem.x.numel, config.block),), arguments, config.warps, pdl=pdl)
            launches += chunked(launch, target, int64_index)
        return Schedule(launches, order=None, scratch=scratch)


SOLVERS = dict.fromkeys(("forward", "backward"), (Windows(),))
