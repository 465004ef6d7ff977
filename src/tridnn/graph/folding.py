"""Folds an inference batch norm into the scale and the bias of the convolution before it, by small pointwise steps."""

from __future__ import annotations

from dataclasses import replace

import torch

from tridnn.core.tensors import TensorSpec
from tridnn.graph.steps import StepList, Value
from tridnn.ir.nodes.batch_norm import InferenceNode, vector
from tridnn.ir.tensors import Tensors
from tridnn.ops.pointwise.problem import PointwiseProblem


class Folding:
    """Adds the steps that compute on the vectors of one batch norm. Their results have `dtype`."""

    def __init__(self, node: InferenceNode, tensors: Tensors, dtype: torch.dtype, steps: StepList) -> None:
        self._node, self._tensors, self._steps = node, tensors, steps
        self._result = TensorSpec.dense(tensors[node.result].dims[1:2], dtype)

    def invstd(self) -> Value:
        if "inv_variance" in self._node.inputs:
            return self._vector("inv_variance")
        eps = self._tensors[self._node.inputs["epsilon"]]
        addend = Value(eps.uid, replace(eps.spec, shape=(1,), strides=(1,)))
        return self._apply("rsqrt", self._apply("add", self._vector("variance"), addend))

    def fold(self, scale: Value | None = None, bias: Value | None = None) -> dict[str, Value]:
        """The scale and the bias that give `norm(convolution * scale + bias)` in one epilogue."""
        factor = self._apply("mul", self._vector("scale"), self.invstd())
        mean = self._vector("mean") if bias is None else self._apply("sub", self._vector("mean"), bias)
        folded_bias = self._apply("sub", self._vector("bias"), self._apply("mul", mean, factor))
        return {"scale": factor if scale is None else self._apply("mul", scale, factor), "bias": folded_bias}

    def _vector(self, role: str) -> Value:
        return Value(uid := self._node.inputs[role], vector(self._tensors[uid].spec))

    def _apply(self, operation: str, *operands: Value) -> Value:
        problem = PointwiseProblem("forward", operation, tuple(operand.spec for operand in operands), self._result)
        return self._steps.add([self._node], problem, dict(zip(problem.inputs, operands, strict=True)))["y"]
