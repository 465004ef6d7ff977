"""A product with one right matrix runs on the convolution solvers. A batch of right matrices has a GEMM of its own."""

from __future__ import annotations

import math
from dataclasses import replace

import triton
import triton.language as tl

from tridnn.core.integers import cdiv, power_of_two
from tridnn.core.limits import chunked
from tridnn.core.problem import Problem
from tridnn.core.schedule import Integer, Launch, Schedule, View
from tridnn.core.target import Target
from tridnn.core.unfused import Unfused
from tridnn.kernels.epilogue import DeviceEpilogue, apply_epilogue, device_epilogue, load_residual
from tridnn.kernels.indexing import Strided, address, hinted, needs_int64_index, strided, unravel, vector_length
from tridnn.kernels.merging import merged
from tridnn.kernels.sums import accumulator_type, round_and_mma
from tridnn.ops.conv.solvers.igemm.tiles import IgemmTile, largest_tile, tile_order
from tridnn.ops.matmul.problem import MatmulProblem


@triton.jit
def batched_gemm(
    a: Strided,
    b: Strided,
    c: Strided,
    epilogue: DeviceEpilogue,
    tiles: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    first_program: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """A program owns BLOCK_M by BLOCK_N of one matrix of c. `tiles` is the batch's shape, then those of M and N."""
    tile = unravel(first_program + tl.program_id(0), tiles)
    batch = tile[: len(tiles) - 2]
    m = tile[len(tiles) - 2] * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile[len(tiles) - 1] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), accumulator_type(a.base.dtype.element_ty))
    for step in range(tl.cdiv(K, BLOCK_K)):
        k = tl.cast(step, K.dtype) * BLOCK_K + tl.arange(0, BLOCK_K)
        left = tl.load(address(a, batch + (m, k[None, :])), (m < M) & (k[None, :] < K), 0.0)
        right = tl.load(address(b, batch + (k[:, None], n)), (k[:, None] < K) & (n < N), 0.0)
        acc = round_and_mma(left, right, acc, TF32)
    index, mask = batch + (m, n), (m < M) & (n < N)
    acc = apply_epilogue(acc, epilogue, n, n < N, load_residual(epilogue, index, mask))
    tl.store(address(c, index), acc.to(c.base.dtype.element_ty), mask)


class AsConvolution(Unfused):
    name = "as_convolution"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None if problem.parts else "it is for a b of 2 dimensions, and an a of at most 5"


class BatchedGemm:
    name = "batched_gemm"
    version = 1

    def refusal(self, problem: MatmulProblem, target: Target) -> str | None:
        return "with one matrix b, the convolution solvers serve" if problem.parts else None

    def configs(self, problem: MatmulProblem, target: Target) -> list[IgemmTile]:
        largest, (rows, columns) = largest_tile(problem.a.dtype, problem.tf32 and target.has_tf32), problem.c.shape[-2:]
        small = IgemmTile(power_of_two(rows, 16, 64), power_of_two(columns, 16, 64), largest.block_k)
        return list(dict.fromkeys([largest, small] if min(rows, columns) > 64 else [small]))

    def schedule(self, problem: MatmulProblem, target: Target, config: IgemmTile) -> Schedule:
        views = {name: problem.view(name) for name in problem.epilogue.operands} | _on_one_batch(problem)
        (*batch, rows, columns), depth = views["c"].shape, problem.a.shape[-1]
        int64_index, vector = needs_int64_index(views.values()), vector_length(problem.a)
        tiles = (*batch, cdiv(rows, config.block_m), cdiv(columns, config.block_n))
        arguments = {
            **{name: strided(views[name], int64_index) for name in "abc"},
            "epilogue": device_epilogue(views, problem.epilogue.activation, int64_index),
            "tiles": tuple(Integer(count, int64_index=int64_index) for count in tiles),
            **{name: hinted(size, vector, int64_index) for name, size in {"M": rows, "N": columns, "K": depth}.items()},
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "TF32": problem.tf32 and target.has_tf32,
        }
        launch = Launch(batched_gemm, (math.prod(tiles),), arguments, config.warps, config.stages)
        return Schedule(chunked(launch, target, int64_index), tile_order(target, problem.a.dtype, config))


def _on_one_batch(problem: MatmulProblem) -> dict[str, View]:
    """The matrices by name, with batch dimensions of one shape, merged into few.

    Each dimension is first split in two, the inner of which repeats the matrices of the operand that has fewer.
    """
    shape, names = problem.c.shape, [name for name in ("a", "b", "c", "residual") if name in problem.shapes]
    views = [view.unsqueeze(0, len(shape) - len(view.shape)) for view in map(problem.view, names)]
    for dim in reversed(range(len(shape) - 2)):
        views = [view.unflatten(dim, min(each.shape[dim] for each in views)) for view in views]
    sizes = views[2].shape[:-2]
    repeated = (tuple(stride * (size > 1) for size, stride in zip(v.shape, v.strides, strict=True)) for v in views)
    batches = [replace(view, shape=sizes, strides=each[:-2]) for view, each in zip(views, repeated, strict=True)]
    return {
        name: replace(view, shape=batch.shape + view.shape[-2:], strides=batch.strides + view.strides[-2:])
        for name, view, batch in zip(names, views, merged(batches, first=0), strict=True)
    }


SOLVERS = {"forward": (AsConvolution(), BatchedGemm())}
