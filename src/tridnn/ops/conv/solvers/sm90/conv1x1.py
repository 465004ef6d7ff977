"""SM90 1x1 fprop and dgrad of channels-first tensors: TMA loads and stores rows of pixels in place."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tridnn.core.integers import cdiv, power_of_two, round_up
from tridnn.core.schedule import Constant, Launch, Schedule, TensorMap, View
from tridnn.core.target import Target
from tridnn.kernels import indexing
from tridnn.kernels.division import coordinates, divisors
from tridnn.kernels.epilogue import apply_epilogue, device_epilogue
from tridnn.kernels.hopper.epilogue import EpilogueSmem, row_indices, store_box, write_chunk
from tridnn.kernels.hopper.gemm import persistent_gemm
from tridnn.kernels.hopper.pipeline import Pipeline, acquire_stage, load_a, load_b
from tridnn.kernels.hopper.stream_k import Tiles
from tridnn.kernels.hopper.tile import GemmShape, Staging, WgmmaTile
from tridnn.kernels.indexing import INT32_INDEX_LIMIT, vector_length
from tridnn.kernels.sums import LONGEST_RUN
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.conv.solvers.common import layouts
from tridnn.ops.conv.solvers.common.gemm_view import SPACE, FpropView
from tridnn.ops.conv.solvers.common.transform_kernel import merge_into_last_axis
from tridnn.ops.conv.solvers.igemm.conv1x1 import shape_refusal
from tridnn.ops.conv.solvers.igemm.fprop import TAP_BY_TAP
from tridnn.ops.conv.solvers.sm90 import cost_model
from tridnn.ops.conv.solvers.sm90.fprop import order_of
from tridnn.ops.conv.solvers.sm90.fprop_schedule import last_tile_start
from tridnn.ops.conv.solvers.sm90.limits import sm90_refusal
from tridnn.ops.conv.solvers.sm90.pdl import with_pdl
from tridnn.ops.conv.solvers.sm90.tensor_maps import filter_map


class Conv1x1Job(NamedTuple):
    source_map: Any  # [N, C, pixels]
    weights_map: Any
    result_map: Any
    epilogue: Any
    strips: Any  # of a sample
    last_strip: Any
    tiles: Any  # of filters
    channels: Any
    filters: Any
    last_filter: Any
    STRIP: Any


@gluon.jit
def _first_filter(job: Conv1x1Job, tile: gl.tensor, shape: GemmShape) -> Any:
    return gl.minimum(coordinates(tile, job.tiles)[1] * shape.BLOCK_M, job.last_filter)


@gluon.jit
def _strip(job: Conv1x1Job, tile: gl.tensor, shape: GemmShape, place: gl.tensor) -> Any:
    """A strip's sample and first pixel. Past the end, the last strip is computed again."""
    strip = coordinates(tile, job.tiles)[0] * (shape.BLOCK_N // job.STRIP) + place
    n, within = coordinates(gl.minimum(strip, job.last_strip), job.strips)
    return n, within * job.STRIP


@gluon.jit
def _k_steps(job: Conv1x1Job, tile: gl.tensor, shape: GemmShape) -> Any:
    return indexing.cdiv(job.channels, shape.BLOCK_K)


@gluon.jit
def _load(
    job: Conv1x1Job,
    tile: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
    shape: GemmShape,
    pipeline: Pipeline,
    step: gl.tensor,
) -> None:
    STRIPS: gl.constexpr = shape.BLOCK_N // job.STRIP
    k, strips = _first_filter(job, tile, shape), ()  # type: Any, Any
    for place in gl.static_range(STRIPS):
        strips = strips + (_strip(job, tile, shape, place),)
    for c in range(first * shape.BLOCK_K, stop * shape.BLOCK_K, shape.BLOCK_K):
        stage = acquire_stage(
            pipeline, step, shape, job.weights_map.block_type.nbytes + STRIPS * job.source_map.block_type.nbytes
        )
        if shape.A_TRANSPOSED:
            load_a(job.weights_map, (c, 0, 0, 0, k), pipeline, stage)
        else:
            load_a(job.weights_map, (k, 0, 0, 0, c), pipeline, stage)
        for place in gl.static_range(STRIPS):
            load_b(job.source_map, (strips[place][0], c, strips[place][1]), pipeline, step, shape, place)
        step += 1


@gluon.jit
def _epilogue(job: Conv1x1Job, tile: gl.tensor, shape: GemmShape, chunks: gl.tuple, smem: EpilogueSmem) -> None:
    STRIPS: gl.constexpr = shape.CHUNK // job.STRIP
    k, row = _first_filter(job, tile, shape), row_indices(chunks[0])[1]
    for index in gl.static_range(len(chunks)):
        chunk = gl.to_tensor(index)
        values = apply_epilogue(chunks[index], job.epilogue, k + row, k + row < job.filters, 0.0)
        write_chunk(smem, shape, chunk, values.to(job.result_map.dtype))
        for place in gl.static_range(STRIPS):
            n, pixel = _strip(job, tile, shape, chunk * STRIPS + place)
            store_box(job.result_map, (n, k, pixel), smem, shape, chunk, place)


@gluon.jit
def tma_conv1x1(job: Conv1x1Job, tiles: Tiles, shape: GemmShape) -> None:
    """A tile is BLOCK_M filters by BLOCK_N pixels, in strips that each lie within one sample."""
    persistent_gemm(job, tiles, shape, job.weights_map, job.source_map, job.result_map, _k_steps, _load, _epilogue)


@dataclass(frozen=True)
class Conv1x1Config:
    block_m: int  # filters
    block_n: int  # pixels


class TmaConv1x1:
    """Serves dense rows only. It may refuse a view, since the solvers after it sum in the same order."""

    name = "tma_conv1x1"
    version = 1

    def refusal(self, problem: ConvProblem, target: Target) -> str | None:
        if reason := sm90_refusal(problem, target) or shape_refusal(problem):
            return reason
        gemm = FpropView.of(problem, target)
        if gemm.result.dtype.itemsize != gemm.source.dtype.itemsize or "residual" in gemm.epilogue:
            return "it takes no residual, and no result of another width"
        if gemm.tf32 and gemm.source.shape[2] > LONGEST_RUN:
            return "it cannot split a long sum"
        if None in map(_rows, gemm.images):
            return "each channel must be one contiguous row, of a multiple of 16 bytes"
        return None

    def configs(self, problem: ConvProblem, target: Target) -> list[Conv1x1Config]:
        gemm = FpropView.of(problem, target)
        heights = (128, 64) if gemm.weights.shape[0] > 64 else (64,)
        widths = (128,) if gemm.tf32 else (256, 128)  # the registers hold no more of B
        choices = [Conv1x1Config(block_m, block_n) for block_m in heights for block_n in widths]
        if gemm.tf32 and len(problem.geometry.stride) == 1:  # unaligned lengths use most of the compile budget
            return choices
        return sorted(choices, key=lambda choice: cost_model.microseconds(_work(gemm, choice), 0, target))

    def schedule(self, problem: ConvProblem, target: Target, config: Conv1x1Config) -> Schedule:
        gemm, transforms = FpropView.of(problem, target), layouts.Transforms(target)
        source, result = map(_rows, gemm.images)
        assert source and result
        filters, _, channels = gemm.weights.shape[:3]
        block_k, strip = _block_k(gemm), layouts.row_length(gemm.source.dtype)
        loaded_filters = power_of_two(filters, 16, config.block_m)
        exchanged = gemm.weights.permute(2, 1, 0, *SPACE)
        if transposed := filters > 1 and not gemm.tf32 and layouts.is_tma_ready_filter(exchanged):
            weights_map = filter_map(exchanged, block_k, loaded_filters)
        else:
            weights_map = filter_map(transforms.filter(gemm.weights), loaded_filters, block_k, gemm.tf32)
        work, strips = _work(gemm, config), cdiv(source.shape[2], strip)
        job = Conv1x1Job(
            source_map=TensorMap(source, (1, block_k, strip), (1, 1, 1), gemm.tf32),
            weights_map=weights_map,
            result_map=TensorMap(result, (1, config.block_m, strip), (1, 1, 1)),
            epilogue=device_epilogue(gemm.epilogue, gemm.activation, int64_index=False),
            strips=divisors([strips], source.shape[0] * strips),
            last_strip=source.shape[0] * strips - 1,
            tiles=divisors([cdiv(filters, config.block_m)], work.tiles),
            channels=channels,
            filters=filters,
            last_filter=last_tile_start(filters, config.block_m),
            STRIP=Constant(strip),
        )
        arguments = {
            "job": job,
            "tiles": Tiles(work.tiles),
            "shape": work.tile.shape(block_k, (transposed, False)),
        }
        programs = min(work.tiles, target.multiprocessors)
        launch = Launch(tma_conv1x1, (programs,), arguments, work.tile.warps, pdl=True)
        order = order_of(gemm) if gemm.tf32 else TAP_BY_TAP
        return with_pdl(
            Schedule([*transforms.launches, launch], order, transforms.scratch), problem, len(transforms.launches)
        )


def _tile(gemm: FpropView, config: Conv1x1Config) -> WgmmaTile:
    """In TF32 the pixels are the MMA's rows, which all warps share."""
    itemsize, staging = gemm.result.dtype.itemsize, Staging.LONG_CHUNK if gemm.tf32 else Staging.CHUNK
    return WgmmaTile(config.block_m, config.block_n, _block_k(gemm) * itemsize, itemsize, staging, not gemm.tf32)


def _block_k(gemm: FpropView) -> int:
    return power_of_two(gemm.source.shape[2], 16, layouts.row_length(gemm.source.dtype))


def _work(gemm: FpropView, config: Conv1x1Config) -> cost_model.GemmWork:
    (samples, _, channels, *image), filters = gemm.source.shape, gemm.weights.shape[0]
    tile = _tile(gemm, config)
    pixels = samples * round_up(math.prod(image), layouts.row_length(gemm.source.dtype))
    pixel_tiles, filter_tiles = cdiv(pixels, config.block_n), cdiv(filters, config.block_m)
    return cost_model.GemmWork(
        tile,
        tiles=pixel_tiles * filter_tiles,
        steps=cdiv(channels, _block_k(gemm)),
        loads=(
            cost_model.TmaLoad(
                config.block_n * tile.block_k_bytes // layouts.ROW_BYTES, layouts.ROW_BYTES, reuse=filter_tiles
            ),
            cost_model.TmaLoad(min(filters, config.block_m), tile.block_k_bytes, reuse=pixel_tiles),
        ),
        boxes=1 + config.block_n / layouts.row_length(gemm.source.dtype),
        least_traffic=gemm.source.nbytes + gemm.result.nbytes,
        partial_bytes=0,
    )


def _rows(image: View) -> View | None:
    """Views an image as [N, C, pixels], if TMA can describe it so."""
    (merged,) = merge_into_last_axis([image], dims=(4, 3))
    samples, _, channels, planes, height, pixels = merged.shape
    strides = [merged.strides[dim] if merged.shape[dim] > 1 else pixels for dim in (0, 2)]
    is_even = merged.aligned and all(size > 0 and size % vector_length(image) == 0 for size in (*strides, pixels))
    if (
        is_even
        and planes == height == merged.strides[5] == 1
        and max(pixels, samples * pixels // 8) <= INT32_INDEX_LIMIT
    ):
        return replace(merged, shape=(samples, channels, pixels), strides=(*strides, 1))
    return None
