"""One direction of one normalisation layer: `activation((x - mean) * invstd * weight + bias + residual)`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tridnn.core.epilogue import Activation
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.problem import Problem, nearby
from tridnn.core.problem_string import ProblemString, switch
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec, accumulator_dtype

# Every operand that may be given, in the order that a Plan takes them. The last four belong to the backward pass.
OPERANDS = ("x", "weight", "bias", "residual", "running_mean", "running_var", "dy", "mean", "invstd", "mask")
MASK_BITS = 8  # channels that share a byte of a mask
_INVARIANT_BATCH = 32  # the batch whose summation order every other follows under `batch_invariant`


class Normalization(NamedTuple):
    """A layer's settings. `statistics` says which values share a mean and a variance, and so form a set.

    batch: a channel, over the whole batch. group: some channels of one sample; with one each, it is instance norm.
    running: none are measured. Each channel takes its running statistics, or else the given mean and invstd.
    """

    statistics: str
    groups: int = 1
    eps: float = 1e-5
    momentum: float = 0.1
    activation: str = "identity"
    parameter_gradients: bool = True
    fp32_output: bool = False  # from a 16-bit input, as autocast has it
    narrow_statistics: bool = False  # mean and invstd are saved in the dtype of x; y uses them before they are rounded
    masked: bool = False  # the activation's slope is saved as a bit, so that the backward pass needs no residual


def mask_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """A mask is channels-last bytes, each with its first channel in the lowest bit."""
    return shape[0], shape[1] // MASK_BITS, *shape[2:]


@dataclass(frozen=True, repr=False)
class NormProblem(Problem):
    """`result` describes y, or backward dx. Each tensor has a dtype of its own, and sums are in fp32 or fp64."""

    primitive: ClassVar[str] = "norm"

    direction: str
    layer: Normalization
    operands: tuple[tuple[str, TensorSpec], ...]
    result: TensorSpec

    def __post_init__(self) -> None:
        layer, shape = self.layer, self.x.shape
        if self.direction not in ("forward", "backward"):
            raise InvalidArgumentError(f"direction must be forward or backward, not {self.direction!r}")
        if layer.statistics not in ("batch", "group", "running"):
            raise InvalidArgumentError(f"statistics must be batch, group or running, not {layer.statistics!r}")
        if len(shape) < 2 or 0 in shape:
            raise InvalidArgumentError(f"the input must have samples, channels and elements, and has shape {shape}")
        if layer.groups < 1 or shape[1] % layer.groups:
            raise InvalidArgumentError(f"{layer.groups} groups do not divide {shape[1]} channels")
        if not 0 <= layer.eps < math.inf:
            raise InvalidArgumentError(f"eps must be finite and at least 0, not {layer.eps}")
        if not math.isfinite(layer.momentum):
            raise InvalidArgumentError(f"momentum must be finite, not {layer.momentum}")
        if not Activation.parse(layer.activation).has_two_slopes and layer.masked:
            raise InvalidArgumentError(f"one bit cannot hold the slope of {layer.activation}")
        if layer.masked and (shape[1] % MASK_BITS or ("residual" in self.inputs) != (self.direction == "forward")):
            raise InvalidArgumentError(f"a mask stands for a residual, and needs a multiple of {MASK_BITS} channels")
        if self.inputs.get("mask") != (self.mask if self.direction == "backward" else None):
            raise UnsupportedError("the mask is not as the forward direction leaves it")
        running = {"running_mean", "running_var"} & self.inputs.keys()
        saved = {"mean", "invstd"} & self.inputs.keys()
        if len(running) == 1 or (layer.statistics == "running" and not running and len(saved) < 2):
            raise InvalidArgumentError("running_mean and running_var come together, and inference needs them")
        if self.direction == "forward" and (
            "dy" in self.inputs or (saved and (running or layer.statistics != "running"))
        ):
            raise InvalidArgumentError("dy, mean and invstd are inputs of the backward direction only")
        for name, spec in self._values.items():
            if spec.dtype not in DTYPE_NAMES:
                raise UnsupportedError(f"{name} has dtype {spec.dtype}; normalisation takes {', '.join(DTYPES)}")
            per_set = (self.sets,) if name not in ("weight", "bias") else shape[1:2]
            if spec.shape != (expected := shape if name in ("x", "residual", "dy", "result") else per_set):
                raise InvalidArgumentError(f"{name} must have shape {expected}, not {spec.shape}")
        for name, spec in self.outputs.items():
            if spec.overlaps_itself:
                raise InvalidArgumentError(f"{name} is written, and its strides {spec.strides} make elements overlap")

    @staticmethod
    def of(
        direction: str, layer: Normalization, given: Mapping[str, TensorSpec], result: TensorSpec | None = None
    ) -> NormProblem:
        """What the backward direction needs and is not given is taken to be as the forward one leaves it."""
        x = given["x"]
        y = replace(x.densified(), dtype=torch.float32 if layer.fp32_output else x.dtype)
        if direction == "backward":
            given = {"dy": y, **given}
            if layer.masked and len(x.shape) > 1:
                given = {"mask": _mask_spec(x), **given}
            if layer.statistics != "running" and len(x.shape) > 1:
                sets = x.shape[0] * max(layer.groups, 0) if layer.statistics == "group" else x.shape[1]
                saved = TensorSpec.dense((sets,), x.dtype if layer.narrow_statistics else accumulator_dtype(x.dtype))
                given = {"mean": saved, "invstd": saved, **given}
        else:
            given = {name: spec for name, spec in given.items() if name != "mask"}  # which is an output
        operands = tuple((name, given[name]) for name in OPERANDS if name in given)
        return NormProblem(direction, layer, operands, result or (y if direction == "forward" else x.densified()))

    @staticmethod
    def from_tensors(x: Tensor, statistics: str = "batch", direction: str = "forward", **named: Any) -> NormProblem:
        """Keywords name further tensors, such as `weight`, and settings, such as `groups`. Meta tensors are enough."""
        if unknown := named.keys() - {*OPERANDS, *Normalization._fields}:
            raise InvalidArgumentError(f"a normalisation has no setting {min(unknown)!r}")
        tensors = {"x": x} | {name: named.pop(name, None) for name in OPERANDS[1:]}
        specs = {name: TensorSpec.of(tensor) for name, tensor in tensors.items() if tensor is not None}
        return NormProblem.of(direction, Normalization(statistics, **named), specs)

    @property
    def x(self) -> TensorSpec:
        return self.inputs["x"]

    @property
    def sets(self) -> int:
        return self.x.shape[0] * self.layer.groups if self.layer.statistics == "group" else self.x.shape[1]

    @property
    def activation(self) -> Activation:
        return Activation.parse(self.layer.activation)

    @property
    def mask(self) -> TensorSpec | None:
        return _mask_spec(self.x) if self.layer.masked else None

    @property
    def _values(self) -> dict[str, TensorSpec]:
        """The inputs that hold numbers, and the result."""
        return {name: spec for name, spec in self.operands if name != "mask"} | {"result": self.result}

    @cached_property
    def mixes_layouts(self) -> bool:
        """Whether some tensors of x's shape are channels-last and others channels-first."""
        layouts = {spec.channels_last for spec in self._values.values() if len(spec.shape) > 1}
        return len(layouts) > 1 and self.x.shape[1] > 1 and math.prod(self.x.shape[2:]) > 1

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return dict(self.operands)

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        given, wide = self.inputs, accumulator_dtype(self.x.dtype)
        if self.direction == "backward":
            found = {"dx": self.result}
            if self.layer.parameter_gradients:
                dtype = next((given[name].dtype for name in ("weight", "bias") if name in given), wide)
                found |= dict.fromkeys(("dweight", "dbias"), TensorSpec.dense(self.x.shape[1:2], dtype))
            if "residual" in given or self.mask:
                found["dresidual"] = replace(self.result, dtype=given.get("residual", given["dy"]).dtype)
            return found
        mask = {"mask": self.mask} if self.mask else {}
        if self.layer.statistics == "running":
            return {"y": self.result, **mask}
        saved = TensorSpec.dense((self.sets,), self.x.dtype if self.layer.narrow_statistics else wide)
        updated = {f"new_{name}": spec for name, spec in given.items() if name.startswith("running")}
        return {"y": self.result, "mean": saved, "invstd": saved, **mask, **updated}

    @property
    def flops(self) -> int:
        return self.x.numel * (6 if self.direction == "forward" else 9)

    @property
    def record_key(self) -> str:
        batch, channels, *image = self.x.shape
        layouts = [f"{name}:{spec.channels_last:d}{spec.aligned:d}" for name, spec in self.inputs.items()]
        if self.mixes_layouts and self.result.channels_last != self.x.channels_last:
            layouts.append("result:transposed")
        sizes = f"x~{nearby(batch)}x{channels}x{nearby(math.prod(image))}"
        return " ".join([*str(self).split()[:4], sizes, f"groups={self.layer.groups}", *layouts])

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        if self.direction != "forward":
            return ()
        layer = self.layer._replace(parameter_gradients="weight" in needs_grad or "bias" in needs_grad)
        unused = [] if layer.statistics == "running" else ["running_mean", "running_var"]
        unused += ["bias", "residual"] if layer.activation == "identity" or layer.masked else []
        given = {name: spec for name, spec in self.operands if name not in unused}
        dx = TensorSpec.dense(self.x.shape, self.x.dtype) if layer.statistics == "running" else None  # see layout.py
        return [NormProblem.of("backward", layer, given, dx)]

    def canonical(self, any_batch: bool = False) -> NormProblem:
        batch = _INVARIANT_BATCH if any_batch and self.layer.statistics == "group" else self.x.shape[0]
        sets = batch * self.layer.groups if self.layer.statistics == "group" else self.sets

        def dense(name: str, spec: TensorSpec) -> TensorSpec:
            if len(spec.shape) > 1:
                return TensorSpec.dense((batch, *spec.shape[1:]), spec.dtype, name == "mask" or spec.channels_last)
            return spec.densified(None if name in ("weight", "bias") else (sets,))

        operands = tuple((name, dense(name, spec)) for name, spec in self.operands)
        return replace(self, operands=operands, result=dense("result", self.result))

    @classmethod
    def from_words(cls, words: Sequence[str]) -> NormProblem:
        """Reads the likes of `forward bf16 batch x=8x64x56x56:last weight=64:fp32 bias=64:fp32`."""
        readers: dict[str, Any] = {"groups": int, "eps": float, "momentum": float, "activation": str}
        readers |= dict.fromkeys(("parameter_gradients", "fp32_output", "narrow_statistics", "masked"), switch)
        direction, statistics, tensors, settings = ProblemString.read(words, (*OPERANDS[:-1], "result"), readers)
        return cls.of(direction, Normalization(statistics, **settings), tensors, tensors.get("result"))

    def __str__(self) -> str:
        usual = NormProblem.of(self.direction, self.layer, self._required)
        implied = {**usual.inputs, "result": usual.result}
        named = self._values
        tensors = {name: spec for name, spec in named.items() if name in self._required or spec != implied.get(name)}
        defaults = Normalization._field_defaults
        settings = {name: value for name in defaults if (value := getattr(self.layer, name)) != defaults[name]}
        return f"{self.primitive} {ProblemString(self.direction, self.layer.statistics, tensors, settings)}"

    @property
    def _required(self) -> dict[str, TensorSpec]:
        """The operands that the text form cannot leave out."""
        implied = ("dy", "mask") if self.layer.statistics == "running" else ("dy", "mask", "mean", "invstd")
        return {name: spec for name, spec in self.operands if name not in implied}


def _mask_spec(x: TensorSpec) -> TensorSpec:
    return TensorSpec.dense(mask_shape(x.shape), torch.uint8, channels_last=True)
