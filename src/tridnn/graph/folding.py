"""Folds an inference batch norm into the scale and the bias of the convolution before it, by small pointwise steps."""

from __future__ import annotations

import torch

from tridnn.core.tensors import TensorSpec
from tridnn.fusion.batch_norm import BatchNorm, fold, inverse_std
from tridnn.graph.fusing.scales import per_tensor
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
        eps = per_tensor(self._tensors[self._node.inputs["epsilon"]])
        return inverse_std(self._apply, self._vector("variance"), eps)

    def fold(self, scale: Value | None = None, bias: Value | None = None) -> dict[str, Value]:
        """The scale and the bias that give `norm(convolution * scale + bias)` in one epilogue."""
        norm = BatchNorm(self._vector("mean"), self.invstd(), self._vector("scale"), self._vector("bias"))
        return dict(zip(("scale", "bias"), fold(self._apply, norm, scale, bias), strict=True))

    def _vector(self, role: str) -> Value:
        return Value(uid := self._node.inputs[role], vector(self._tensors[uid].spec))

    def _apply(self, operation: str, *operands: Value) -> Value:
        problem = PointwiseProblem("forward", operation, tuple(operand.spec for operand in operands), self._result)
        return self._steps.add([self._node], problem, dict(zip(problem.inputs, operands, strict=True)))["y"]
