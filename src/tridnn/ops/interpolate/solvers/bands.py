"""Interpolation along one axis is a banded matrix, and its gradient is the transpose. This tabulates either."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.limits import chunked
from tridnn.core.schedule import Integer, Launch, View
from tridnn.core.target import Target
from tridnn.kernels.pdl import pdl_wait, supports_pdl
from tridnn.ops.interpolate.problem import InterpolateProblem
from tridnn.ops.interpolate.solvers.filters import (
    Axis,
    antialias_weight,
    axes,
    centre_of,
    filter_radius,
    is_antialiased,
    real,
    real_argument,
    taps_of,
)

_BLOCK = 128


class Band(NamedTuple):
    """Row `r` of the result is the sum over taps of `weights[tap, r] * source[starts[r] + tap]`."""

    starts: Any
    weights: Any  # zero for a tap that lies outside the source


class Table(NamedTuple):
    """A band, and what it takes to fill it."""

    band: Any
    axis: Any
    rows: Any
    taps: Any
    y_size: Any
    radius: Any  # of the filter, in pixels
    width: Any  # the most pixels that one output reads
    inverse_scale: Any  # the bits of an fp64


@triton.jit
def interpolate_bands(
    tables: tl.tuple,
    first_program: tl.tensor,
    BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ANTIALIAS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program fills BLOCK weights of one table."""
    program = first_program + tl.program_id(0)
    entry = program // len(tables) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    for i in tl.static_range(len(tables)):
        if program % len(tables) == i:
            _fill(tables[i], entry, TRANSPOSED, ANTIALIAS)


@triton.jit
def _fill(table: Table, entry: tl.tensor, TRANSPOSED: tl.constexpr, ANTIALIAS: tl.constexpr) -> None:
    tap, row = entry // table.rows, entry % table.rows
    if TRANSPOSED:
        start = _first_output(row, table)
        out, pixel = start + tap, row
    else:
        start = _first_pixel(centre_of(row, table.axis), table)
        out, pixel = row, start + tap
    weight = _normalised_weight(out, pixel, table) if ANTIALIAS else _plain_weight(out, pixel, table.axis)
    weight = tl.where(out < table.y_size, weight, 0.0)
    tl.store(table.band.weights + entry, weight.to(table.band.weights.dtype.element_ty), tap < table.taps)
    tl.store(table.band.starts + row, start, tap == 0)


@triton.jit
def _first_pixel(centre: tl.tensor, table: Table) -> Any:
    return tl.maximum(tl.floor(centre - real(table.radius)).to(table.rows.dtype) + 1, 0)


@triton.jit
def _first_output(pixel: tl.tensor, table: Table) -> Any:
    """The first output that reaches `pixel`. Rounding decides that, so a binary search corrects the exact answer."""
    radius = real(table.radius)
    edge = pixel.to(radius.dtype) - radius
    exact = (edge.to(tl.float64) + table.axis.offset.to(tl.float64)) * real(table.inverse_scale)
    out = tl.maximum(exact.to(pixel.dtype) - 16, 0)
    for bit in tl.static_range(4, -1, -1):
        out = tl.where(centre_of(out + ((1 << bit) - 1), table.axis) < edge, out + (1 << bit), out)
    return out


@triton.jit
def _plain_weight(out: tl.tensor, pixel: tl.tensor, axis: Axis) -> Any:
    """At an edge, several taps fall on one pixel."""
    pixels, weights = taps_of(out, axis)
    weight = tl.full(out.shape, 0, weights[0].dtype)
    for tap in tl.static_range(len(pixels)):
        weight += tl.where(pixels[tap] == pixel, weights[tap], 0.0)
    return weight


@triton.jit
def _normalised_weight(out: tl.tensor, pixel: tl.tensor, table: Table) -> Any:
    centre = centre_of(out, table.axis)
    first, total = _first_pixel(centre, table), tl.full(out.shape, 0, centre.dtype)
    for tap in range(table.width):
        total += antialias_weight(first + tap, centre, table.axis)
    return antialias_weight(pixel, centre, table.axis) / tl.where(total == 0, 1.0, total)


def band_widths(problem: InterpolateProblem) -> list[int]:
    """The most taps of any row, on each axis. Where a filter falls to zero, rounding can lose no more than it adds."""
    widths = []
    for x_size, y_size, scale in zip(problem.x.shape[2:], problem.y.shape[2:], problem.scales, strict=True):
        if problem.direction == "forward":
            widths.append(_filter_width(problem, x_size, scale))
            continue
        is_exact = math.frexp(scale)[0] == 0.5  # a power of two
        rounding = 0 if is_exact else 4 * x_size * torch.finfo(problem.coordinate_dtype).eps
        reach = 2 * _radius(problem, scale) or 1 + rounding
        widths.append(min(math.ceil(reach / scale), y_size) if scale else y_size)
    return widths


def empty_bands(problem: InterpolateProblem, widths: Sequence[int], int64_index: bool) -> list[Band]:
    (result,) = problem.outputs.values()
    return [
        Band(
            View.scratch(f"starts{axis}", [rows], torch.int64 if int64_index else torch.int32),
            View.scratch(f"weights{axis}", [taps, rows], torch.float64 if problem.is_double else torch.float32),
        )
        for axis, (taps, rows) in enumerate(zip(widths, result.shape[2:], strict=True))
    ]


def band_launches(
    problem: InterpolateProblem, bands: Sequence[Band], target: Target, int64_index: bool
) -> list[Launch]:
    tables, pdl = [], supports_pdl(target)
    for band, axis, scale, y_size in zip(bands, axes(problem), problem.scales, problem.y.shape[2:], strict=True):
        taps, rows = (Integer(size, int64_index=int64_index) for size in band.weights.shape)
        radius = real_argument(_radius(problem, scale), problem.coordinate_dtype)
        inverse = real_argument(1 / scale if scale else 0, torch.float64)
        tables.append(
            Table(band, axis, rows, taps, y_size, radius, _filter_width(problem, axis.x_size.value, scale), inverse)
        )
    arguments = {
        "tables": tuple(tables),
        "BLOCK": _BLOCK,
        "TRANSPOSED": problem.direction == "backward",
        "ANTIALIAS": is_antialiased(problem),
        "PDL": pdl,
    }
    programs = len(bands) * max(cdiv(band.weights.numel, _BLOCK) for band in bands)
    return chunked(Launch(interpolate_bands, (programs,), arguments, pdl=pdl), target, int64_index)


def _radius(problem: InterpolateProblem, scale: float) -> float:
    return filter_radius(problem) * (max(scale, 1) if problem.sampling.antialias else 1)


def _filter_width(problem: InterpolateProblem, x_size: int, scale: float) -> int:
    return min(math.ceil(2 * _radius(problem, scale)), x_size)
