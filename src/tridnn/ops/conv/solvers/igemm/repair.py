"""Recomputes the NaNs that a kernel makes by multiplying an infinity or a NaN by a structural zero.

A structural zero stands for a term that the sum does not have: another group's channel, a tap outside the window, a
pixel past the end of a box. Such a leak always leaves a NaN, which every epilogue passes on. So the schedule ends with
a launch that recomputes the NaNs of the result with the portable implicit GEMM, which masks both operands. It writes
no other element, and on finite data it exits at once.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl

from tridnn.core.integers import power_of_two
from tridnn.core.schedule import Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import address, needs_int64_index
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.kernels.sums import accumulator_type
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common.gemm_view import FpropView, WgradView
from tridnn.ops.conv.solvers.igemm import fprop_kernel, wgrad_kernel
from tridnn.ops.conv.solvers.igemm.fprop_kernel import FpropJob
from tridnn.ops.conv.solvers.igemm.pixels import pixel_count
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile, least_block_k
from tridnn.ops.conv.solvers.igemm.wgrad_kernel import WgradJob

_PROGRAMS_PER_SM = 2
_FLAGS_PER_LOAD = tl.constexpr(256)
_PIXELS_PER_CHECK = tl.constexpr(2048)


@triton.jit
def _any(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _is_nan(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    return values != values


@triton.jit
def _is_any_raised(nan_flags: tl.tensor, count: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    pdl_wait(PDL)
    raised = tl.zeros((_FLAGS_PER_LOAD,), tl.int32)
    for first in range(0, count, _FLAGS_PER_LOAD):
        flag = first + tl.arange(0, _FLAGS_PER_LOAD)
        raised |= tl.load(nan_flags + flag, flag < count, 0)
    return _any(raised)


@triton.jit
def repair_fprop(
    job: FpropJob, tiles: tl.tensor, nan_flags: tl.tensor, flag_count: tl.tensor, PDL: tl.constexpr
) -> None:
    """Each program takes every `num_programs`-th tile, but only if a flag is raised."""
    if _is_any_raised(nan_flags, flag_count, PDL):
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            index, mask = fprop_kernel.result_tile(job, tile)
            is_nan = _is_nan(address(job.result, index), mask)
            if _any(is_nan):
                tl.store(address(job.result, index), fprop_kernel.compute_tile(job, tile), is_nan)


@triton.jit
def repair_wgrad(
    job: WgradJob, tiles: tl.tensor, nan_flags: tl.tensor, flag_count: tl.tensor, PDL: tl.constexpr
) -> None:
    """Likewise. It stops summing a tile once each of its NaNs has proved to be a true one."""
    if _is_any_raised(nan_flags, flag_count, PDL):
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            pointers, mask = wgrad_kernel.result_tile(job, tile, 0)
            is_nan = _is_nan(pointers, mask)
            acc = tl.zeros((job.BLOCK_M, job.BLOCK_N), accumulator_type(job.x.base.dtype.element_ty))
            pixels = pixel_count(job.pixels)
            start = pixels * 0
            while (start < pixels) & _any(is_nan & (acc == acc)):
                acc += wgrad_kernel.sum_pixels(job, tile, start, tl.minimum(start + _PIXELS_PER_CHECK, pixels))
                start += _PIXELS_PER_CHECK
            tl.store(pointers, acc.to(job.result.base.dtype.element_ty), is_nan)


def repair_refusal(problem: ConvProblem) -> str | None:
    hides_nans = problem.dtype.is_floating_point and problem.result.dtype == torch.int8
    return "an int8 result would hide the NaNs that it has to repair" if hides_nans else None


def with_repair(schedule: Schedule, problem: ConvProblem, target: Target, nan_flags: View | None) -> Schedule:
    """Appends the repair, if there are flags. Its tile follows from the filter alone, and so do its bits."""
    if nan_flags is None:
        return schedule
    is_wgrad = problem.direction == "backward_weights"
    job, tiles = (_wgrad_job if is_wgrad else _fprop_job)(problem, target)
    pdl = supports_pdl(target)
    arguments = {"job": job, "tiles": tiles, "nan_flags": nan_flags, "flag_count": nan_flags.numel, "PDL": pdl}
    grid = (min(tiles.value, _PROGRAMS_PER_SM * target.multiprocessors),)
    launch = Launch(repair_wgrad if is_wgrad else repair_fprop, grid, arguments, pdl=pdl)
    return replace(schedule, launches=[*schedule.launches, launch])


def _fprop_job(problem: ConvProblem, target: Target) -> tuple[FpropJob, Integer]:
    gemm = FpropView.of(problem, target)
    filters, _, channels = gemm.weights.shape[:3]
    tile = IgemmTile(64, power_of_two(filters, 16, 64), power_of_two(channels, least_block_k(problem.dtype), 32))
    job = fprop_kernel.fprop_job(gemm, tile, len(problem.geometry.stride), pack_taps=False)
    tiles = math.prod(fprop_kernel.tile_counts(gemm, tile))
    return job, Integer(tiles, int64_index=gemm.int64_index or needs_int64_index([], tiles))


def _wgrad_job(problem: ConvProblem, target: Target) -> tuple[WgradJob, Integer]:
    gemm = WgradView.of(problem, target)
    filters, _, *columns = gemm.result.shape
    tile = IgemmTile(power_of_two(filters, 16, 64), power_of_two(math.prod(columns), 16, 64), 64)
    job = wgrad_kernel.wgrad_job(
        gemm, tile, len(problem.geometry.stride), gemm.result.unsqueeze(0), 1, gemm.int64_index
    )
    return job, Integer(math.prod(wgrad_kernel.tile_counts(gemm, tile)), int64_index=gemm.int64_index)
