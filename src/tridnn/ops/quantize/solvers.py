"""The kernel that rounds to 8 bits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from tridnn.core.integers import cdiv
from tridnn.core.limits import chunked
from tridnn.core.problem import Solver
from tridnn.core.schedule import Launch, Schedule
from tridnn.core.target import Target
from tridnn.kernels.indexing import hinted, needs_int64_index, vector_length
from tridnn.kernels.precision import round_to
from tridnn.ops.quantize.problem import QuantizeProblem


@triton.jit
def quantize(
    x: tl.tensor, scale: tl.tensor, y: tl.tensor, count: tl.tensor, first_program: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program owns BLOCK elements."""
    element = (first_program + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + element, element < count).to(tl.float32) * (1 / tl.load(scale))
    tl.store(y + element, round_to(values, y.dtype.element_ty), element < count)


@dataclass(frozen=True)
class QuantizeConfig:
    block: int


class Elementwise:
    name = "elementwise"
    version = 1

    def refusal(self, problem: QuantizeProblem, target: Target) -> str | None:
        return target.dtype_refusal(problem.result_dtype)

    def configs(self, problem: QuantizeProblem, target: Target) -> list[QuantizeConfig]:
        return [QuantizeConfig(4096)]

    def schedule(self, problem: QuantizeProblem, target: Target, config: QuantizeConfig) -> Schedule:
        x, scale, y = map(problem.view, ("x", "scale", "y"))
        int64_index = needs_int64_index([x])
        count = hinted(x.numel, vector_length(y), int64_index)
        arguments = {"x": x, "scale": scale, "y": y, "count": count, "BLOCK": config.block}
        return Schedule(chunked(Launch(quantize, (cdiv(x.numel, config.block),), arguments), target, int64_index), None)


SOLVERS: Mapping[str, Sequence[Solver]] = {"forward": (Elementwise(),)}
