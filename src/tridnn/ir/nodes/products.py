"""Convolutions and matrix products. Their two inputs are widened to one dtype, unless they have 8 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.options import current_env
from tridnn.core.tensors import TensorSpec
from tridnn.ir.layouts import widened
from tridnn.ir.nodes.node import Node, check_per_axis
from tridnn.ir.tensors import Tensors
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.matmul.problem import MatmulProblem


@dataclass(frozen=True, kw_only=True, eq=False)
class ConvolutionNode(Node):
    direction: str
    geometry: Geometry  # without its groups, which follow from the channels

    def check_dtypes(self, tensors: Tensors) -> None:
        if not is_scaled(self, tensors):
            super().check_dtypes(tensors)
        elif not all(tensors[uid].is_8_bit for uid in self.inputs.values()):
            x, w = (tensors[uid].dtype for uid in self.inputs.values())
            raise InvalidArgumentError(f"x and w must both have 8 bits or neither, and they are {x} and {w}")
        elif self.compute_dtype == torch.float64:
            raise InvalidArgumentError("8-bit operands are summed in int32 or float32, not in float64")

    def problem(self, tensors: Tensors) -> ConvProblem:
        factors = _factors(self, tensors)
        specs = {name[-1]: spec for name, spec in (self.specs(tensors) | factors).items()}
        geometry = with_groups(self.geometry, specs["x"].shape, specs["w"].shape)
        tf32 = all(spec.dtype == torch.float32 for spec in factors.values()) and current_env().conv_tf32
        return ConvProblem(self.direction, specs["x"], specs["w"], specs["y"], geometry, tf32)


@dataclass(frozen=True, kw_only=True, eq=False)
class MatmulNode(Node):
    def problem(self, tensors: Tensors) -> MatmulProblem:
        problem = MatmulProblem.of(**self.specs(tensors) | _factors(self, tensors))
        a, b = problem.a, problem.b
        # One matrix runs on quicker solvers. But it may be a batch of one, which must then sum as any other.
        is_shared = math.prod(b.shape[:-2]) == 1 and not current_env().options.batch_invariant
        return replace(problem, b=b.permute(-2, -1)) if is_shared and len(a.shape) >= len(b.shape) else problem


def is_scaled(node: Node, tensors: Tensors) -> bool:
    """Whether it is a forward convolution of 8-bit operands."""
    is_forward = isinstance(node, ConvolutionNode) and node.direction == "forward"
    return is_forward and any(tensors[uid].is_8_bit for uid in node.inputs.values())


def with_groups(geometry: Geometry, x: Sequence[int], w: Sequence[int]) -> Geometry:
    rank = len(x) - 2
    if not 1 <= rank <= 3 or len(w) != len(x):
        raise InvalidArgumentError(f"the input's dims {x} and the filter's {w} must both number 3, 4 or 5")
    padding = {"pre_padding": geometry.pad_before, "post_padding": geometry.pad_after}
    check_per_axis(rank, stride=geometry.stride, dilation=geometry.dilation, **padding)
    if x[1] % w[1]:
        raise InvalidArgumentError(f"the channels in the input's dims {x} are no multiple of those in the filter's {w}")
    return geometry._replace(groups=x[1] // w[1])


def _factors(node: Node, tensors: Tensors) -> dict[str, TensorSpec]:
    dtypes = [*(tensors[uid].dtype for uid in node.inputs.values()), *node.least_dtypes(tensors)]
    dtypes = [] if is_scaled(node, tensors) else dtypes
    return {name: widened(tensors[uid].spec, *dtypes) for name, uid in node.inputs.items()}
