"""Recomputes the NaNs that a TMA kernel makes by multiplying an infinity or a NaN by a structural zero.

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
from tridnn.core.limits import chunked
from tridnn.core.schedule import Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.kernels.indexing import address, needs_int64_index
from tridnn.kernels.pdl import pdl_wait
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common.gemm_view import FpropView, WgradView
from tridnn.ops.conv.solvers.igemm import fprop, wgrad
from tridnn.ops.conv.solvers.igemm.fprop import FpropJob
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile, least_block_k
from tridnn.ops.conv.solvers.igemm.wgrad import WgradJob

_PROGRAMS_PER_SM = 4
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
def repair_fprop(job: FpropJob, tiles: tl.tensor, nan_flags: tl.tensor, flag_count: tl.tensor) -> None:
    """Each program takes every `num_programs`-th tile, but only if the kernel before it raised a flag."""
    pdl_wait(True)
    raised = tl.zeros((_FLAGS_PER_LOAD,), tl.int32)
    for first in range(0, flag_count, _FLAGS_PER_LOAD):
        flag = first + tl.arange(0, _FLAGS_PER_LOAD)
        raised |= tl.load(nan_flags + flag, flag < flag_count, 0)
    if _any(raised):
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            index, mask = fprop.result_tile(job, tile)
            is_nan = _is_nan(address(job.result, index), mask)
            if _any(is_nan):
                tl.store(address(job.result, index), fprop.compute_tile(job, tile), is_nan)


@triton.jit
def repair_wgrad(job: WgradJob, first_program: tl.tensor) -> None:
    """One program owns a tile of the result. It stops summing once each of its NaNs has proved to be a true one."""
    tile = first_program + tl.program_id(0)
    pointers, mask = wgrad.result_tile(job, tile, 0)
    pdl_wait(True)
    is_nan = _is_nan(pointers, mask)
    if _any(is_nan):
        acc, pixels = tl.zeros((job.BLOCK_M, job.BLOCK_N), tl.float32), wgrad.pixel_count(job)
        start = pixels * 0
        while (start < pixels) & _any(is_nan & (acc == acc)):
            acc += wgrad.sum_pixels(job, tile, start, tl.minimum(start + _PIXELS_PER_CHECK, pixels))
            start += _PIXELS_PER_CHECK
        tl.store(pointers, acc.to(job.result.base.dtype.element_ty), is_nan)


def new_nan_flags(programs: int) -> View:
    """Scratch in which each program of a persistent kernel says whether any of its accumulators held a NaN."""
    return View.scratch("nan_flags", (programs,), torch.int32)


def with_fprop_repair(schedule: Schedule, problem: ConvProblem, target: Target, nan_flags: View) -> Schedule:
    """Appends the repair. Its tile follows from the filter alone, so its bits depend on no batch and no config."""
    gemm = FpropView.of(problem, target)
    filters, _, channels = gemm.weights.shape[:3]
    tile = IgemmTile(64, power_of_two(filters, 16, 64), power_of_two(channels, least_block_k(problem.dtype), 32))
    tiles = math.prod(fprop.tile_counts(gemm, tile))
    arguments = {
        "job": fprop.fprop_job(gemm, tile, len(problem.geometry.stride), pack_taps=False),
        "tiles": Integer(tiles, int64_index=gemm.int64_index or needs_int64_index([], tiles)),
        "nan_flags": nan_flags,
        "flag_count": nan_flags.numel,
    }
    launch = Launch(repair_fprop, (min(tiles, _PROGRAMS_PER_SM * target.multiprocessors),), arguments, pdl=True)
    return replace(schedule, launches=[*schedule.launches, launch])


def with_wgrad_repair(schedule: Schedule, problem: ConvProblem, target: Target) -> Schedule:
    """Appends the repair. A weight gradient is small, so the launch reads all of it and needs no flags."""
    gemm = WgradView.of(problem, target)
    filters, _, *columns = gemm.result.shape
    tile = IgemmTile(power_of_two(filters, 16, 64), power_of_two(math.prod(columns), 16, 64), 64)
    job = wgrad.wgrad_job(gemm, tile, len(problem.geometry.stride), gemm.result.unsqueeze(0), 1, gemm.int64_index)
    launch = Launch(repair_wgrad, (math.prod(wgrad.tile_counts(gemm, tile)),), {"job": job}, pdl=True)
    return replace(schedule, launches=[*schedule.launches, *chunked(launch, target, gemm.int64_index)])
