"""Batch norm: at inference, in training, and its gradient."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tridnn.core.epilogue import IDENTITY, Activation
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import TensorSpec
from tridnn.ir.layouts import serves_as, widened
from tridnn.ir.nodes.node import Node
from tridnn.ir.tensors import Tensors
from tridnn.ops.norm.problem import Normalization, NormProblem

_IMAGES = ("x", "y", "dy", "dx", "residual", "dresidual")
_RUNNING = ("running_mean", "running_var")


def vector(spec: TensorSpec) -> TensorSpec:
    if len(spec.shape) > 1 and spec.shape[1] != spec.numel:
        raise InvalidArgumentError(f"dims {spec.shape} are not one value per channel, such as (1, 64, 1, 1)")
    return spec.permute(1) if len(spec.shape) > 1 else spec


@dataclass(frozen=True, kw_only=True, eq=False)
class BatchNormNode(Node):
    def specs(self, tensors: Tensors) -> dict[str, TensorSpec]:
        specs = {name: spec if name in _IMAGES else vector(spec) for name, spec in super().specs(tensors).items()}
        for name, spec in specs.items():
            if name not in _IMAGES and spec.shape != (channels := specs["x"].shape[1:2]):
                raise InvalidArgumentError(f"{tensors[self.operands[name]]} must have shape {channels}")
        return specs | {"x": widened(specs["x"], *self.least_dtypes(tensors))}


@dataclass(frozen=True, kw_only=True, eq=False)
class InferenceNode(BatchNormNode):
    """It reads a mean, and either `inv_variance`, or a variance and an epsilon."""

    @property
    def operands(self) -> dict[str, int]:
        names = dict(zip(("mean", "variance"), _RUNNING, strict=True)) if "variance" in self.inputs else {}
        return {names.get(name, name): uid for name, uid in super().operands.items()}

    def problem(self, tensors: Tensors) -> NormProblem:
        specs, constants = self.specs(tensors), dict[str, Any](self.constants(tensors))
        return NormProblem.of("forward", Normalization("running", **constants), specs, specs["y"])


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingNode(BatchNormNode):
    @property
    def updates(self) -> dict[int, int]:
        """Each running statistic, with its next value."""
        return {self.operands[name]: self.operands[f"new_{name}"] for name in _RUNNING if name in self.operands}

    def problem(self, tensors: Tensors) -> NormProblem:
        specs, constants = self.specs(tensors), dict[str, Any](self.constants(tensors))
        given = {name: specs[name] for name in ("x", "weight", "bias")}
        if updates := self.operands.keys() & {*_RUNNING, *(f"new_{name}" for name in _RUNNING)}:
            if len(updates) < 4 or "momentum" not in self.inputs:
                raise InvalidArgumentError("both running statistics, their next values and momentum come together")
            if specs["x"].numel == specs["weight"].numel:
                raise InvalidArgumentError("a running variance needs more than one value per channel")
            given |= {name: _like_its_update(specs[name], specs[f"new_{name}"]) for name in _RUNNING}
        return NormProblem.of("forward", Normalization("batch", **constants), given, specs["y"])


@dataclass(frozen=True, kw_only=True, eq=False)
class BackwardNode(BatchNormNode):
    """Without the saved mean and `inv_variance`, those are measured again, with the default epsilon.

    Fusion may give it the gradient of the activation that followed the norm, with a bias and perhaps a residual.
    """

    activation: Activation = IDENTITY
    absorbed: tuple[Node, ...] = ()

    def problem(self, tensors: Tensors) -> NormProblem:
        specs = self.specs(tensors)
        if ("mean" in specs) != ("invstd" in specs):
            raise InvalidArgumentError("the saved mean and inv_variance come together")
        # A gradient is written in the dtype of what it is the gradient of.
        specs["weight"] = widened(specs["weight"], specs["dweight"].dtype, specs["dbias"].dtype)
        if "dresidual" in specs:
            specs["residual"] = widened(specs["residual"], specs["dresidual"].dtype)
        return NormProblem.of("backward", Normalization("batch", activation=str(self.activation)), specs, specs["dx"])


def _like_its_update(old: TensorSpec, new: TensorSpec) -> TensorSpec:
    """The kernels write an update with the dtype and the stride of what they read."""
    return old if serves_as(new, old) else widened(old.densified(), new.dtype)
