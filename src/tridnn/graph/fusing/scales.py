"""The scales of an 8-bit convolution, which a graph spells as pointwise nodes with a tensor of one element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from tridnn.fusion.rules import Chain, Role
from tridnn.graph.fusing.uses import Uses
from tridnn.graph.steps import Value
from tridnn.ir.nodes.node import Node
from tridnn.ir.nodes.pointwise import PointwiseNode
from tridnn.ir.nodes.products import is_scaled
from tridnn.ir.tensors import GraphTensor, Tensors


def is_per_tensor(scale: GraphTensor) -> bool:
    return scale.dtype == torch.float32 and scale.spec.numel == 1


def per_tensor(scale: GraphTensor) -> Value:
    return Value(scale.uid, replace(scale.spec, shape=(1,), strides=(1,)))


def residual_scalings(chains: Sequence[Chain[Node]], uses: Uses) -> dict[Node, Node]:
    """Each `mul` that gives an 8-bit residual its scale, under the `add` in whose epilogue it runs."""
    scaled = [chain for chain in chains if is_scaled(chain.nodes[0], uses.tensors) and Role.RESIDUAL in chain.roles]
    adds = [chain.nodes[chain.roles.index(Role.RESIDUAL)] for chain in scaled]
    return {add: uses.writers[uid] for add in adds for uid in add.inputs.values() if _is_dequantized(uid, uses)}


def values_and_scale(mul: Node, tensors: Tensors) -> list[GraphTensor]:
    return sorted((tensors[uid] for uid in mul.inputs.values()), key=lambda tensor: not tensor.is_8_bit)


def _is_dequantized(uid: int, uses: Uses) -> bool:
    mul = uses.writers.get(uid)
    if not (isinstance(mul, PointwiseNode) and mul.operation == "mul" and uses.is_private(uid)):
        return False
    values, scale = values_and_scale(mul, uses.tensors)
    is_fp32 = uses.tensors[uid].is_float and mul.arithmetic_dtype(uses.tensors) == torch.float32
    return values.is_8_bit and is_per_tensor(scale) and is_fp32
