"""One direction of one convolution layer."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from tridnn.core.epilogue import EPILOGUE_OPERANDS, PER_TENSOR_SCALES, Activation, Epilogue
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.options import current_env
from tridnn.core.problem import Problem, nearby
from tridnn.core.problem_string import axes_text, named_values
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, EIGHT_BIT_NAMES, REAL_DTYPE_NAMES, REAL_DTYPES, TensorSpec
from tridnn.ops.conv.geometry import Geometry, Padding, Sizes
from tridnn.ops.conv.layout import check_same_dtype, result_layouts, scaled_result_layout

# Each direction's inputs and output. A leading d marks a gradient.
OPERANDS = {
    "forward": (("x", "w"), "y"),
    "backward_data": (("dy", "w"), "dx"),
    "backward_weights": (("x", "dy"), "dw"),
    "backward_bias": (("dy",), "db"),
}
# The batch whose solver and summation order every other follows under `batch_invariant`.
INVARIANT_BATCH = 64

# The problem string's vocabulary.
_TYPES = DTYPES | {"tf32": torch.float32} | REAL_DTYPES
_TENSORS = ("x", "w", "y", *EPILOGUE_OPERANDS)
_FLAGS = ("transposed", "flip")
_DEFAULTS = {
    "stride": "1",
    "padding": "0",
    "dilation": "1",
    "output_padding": "0",
    "groups": "1",
    "padding_mode": "zeros",
    "activation": "identity",
}


@dataclass(frozen=True, repr=False)
class ConvProblem(Problem):
    """`x`, `w` and `y` describe the layer's input, weight and output, or their gradients, whatever the direction."""

    primitive: ClassVar[str] = "conv"

    direction: str
    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    geometry: Geometry
    tf32: bool = False
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 - frozen

    def __post_init__(self) -> None:
        if self.direction not in OPERANDS:
            raise InvalidArgumentError(f"direction must be one of {', '.join(OPERANDS)}, not {self.direction!r}")
        if self.y.shape != (shape := self.geometry.output_shape(self.x.shape, self.w.shape)):
            raise InvalidArgumentError(f"the output, or its gradient, must have shape {shape}, not {self.y.shape}")
        if self.is_scaled:
            self._check_scaled_dtypes()
        else:
            self._check_dtypes()
        if self.tf32 and self.dtype != torch.float32:
            raise InvalidArgumentError(f"TF32 is a way to multiply float32, not {self.dtype}")
        if self.geometry.padding_mode != "zeros" and self.direction == "backward_data":
            raise InvalidArgumentError("backward_data pads with zeros only: fold the gradient of the padded input")
        own = Epilogue(residual=self.epilogue.residual if self.direction == "backward_data" else None)
        if self.epilogue != own and self.direction != "forward":
            raise InvalidArgumentError(f"only a forward convolution has such an epilogue, not {self.direction}")
        for name, spec in self.epilogue.operands.items():
            expected = self.result.shape if name == "residual" else (1,) if name in PER_TENSOR_SCALES else shape[1:2]
            if spec.shape != expected and self.x.shape[1]:
                raise InvalidArgumentError(f"{name} must have shape {expected}, not {spec.shape}")
        for name, spec in self.outputs.items():
            if spec.overlaps_itself:
                raise InvalidArgumentError(f"{name} is written, and its strides {spec.strides} make elements overlap")

    def _check_dtypes(self) -> None:
        for name, spec in {**self.inputs, **self.outputs}.items():
            if spec.dtype not in DTYPE_NAMES:
                raise unsupported_dtype(name, spec.dtype)
            if name in PER_TENSOR_SCALES:
                raise InvalidArgumentError(f"only a convolution of 8-bit operands has {name}")
        check_same_dtype({name: self.inputs[name].dtype for name in OPERANDS[self.direction][0]})

    def _check_scaled_dtypes(self) -> None:
        if self.direction != "forward" or self.epilogue.mean:
            raise UnsupportedError(f"in {self.precision} there is only the forward convolution, with no batch norm")
        wide = (torch.bfloat16, torch.float16, torch.float32)
        allowed: dict[str, Sequence[torch.dtype]] = {
            "w": [dtype for dtype in EIGHT_BIT_NAMES if dtype.is_floating_point == self.dtype.is_floating_point],
            **dict.fromkeys(("scale", "bias"), wide),
            **dict.fromkeys(("x", "y", "residual"), (*wide, *EIGHT_BIT_NAMES)),
            **dict.fromkeys(PER_TENSOR_SCALES, (torch.float32,)),
        }
        for name, spec in {**self.inputs, **self.outputs}.items():
            if spec.dtype not in allowed[name]:
                names = " or ".join(REAL_DTYPE_NAMES[dtype] for dtype in allowed[name])
                raise InvalidArgumentError(f"where x is {self.precision}, {name} must be {names}, not {spec.dtype}")

    @staticmethod
    def from_tensors(
        x: Tensor,
        w: Tensor,
        direction: str = "forward",
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        transposed: bool = False,
        output_padding: Sizes = 0,
        padding_mode: str = "zeros",
        dy: Tensor | None = None,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        activation: str | None = None,
        input_scale: Tensor | None = None,
        residual_scale: Tensor | None = None,
        output_scale: Tensor | None = None,
        out_dtype: torch.dtype = torch.bfloat16,
    ) -> ConvProblem:
        """The problem that a call on the layer's input `x` and weight `w` poses. Meta tensors are enough.

        The result gets the strides that PyTorch would give it, and so does `dy` where it is left out.
        The last four arguments are for 8-bit operands, as in `scaled_conv`. `scale` is then that of the weights.
        """
        geometry = Geometry.of(w.shape, stride, padding, dilation, groups, transposed, output_padding, padding_mode)
        if x.dtype in EIGHT_BIT_NAMES and direction == "forward":
            layouts = {"y": scaled_result_layout(x, w, geometry, out_dtype)}
        else:
            layouts = result_layouts(x, w, geometry)
        results = {name: TensorSpec.dense(*layout) for name, layout in layouts.items()}
        operands = {"scale": scale, "bias": bias, "residual": residual}
        operands |= zip(PER_TENSOR_SCALES, (input_scale, residual_scale, output_scale), strict=True)
        specs = {name: TensorSpec.of(tensor) for name, tensor in operands.items() if tensor is not None}
        return ConvProblem(
            direction,
            results["dx"] if direction == "backward_data" else TensorSpec.of(x),
            results["dw"] if direction == "backward_weights" else TensorSpec.of(w),
            results["y"] if dy is None else TensorSpec.of(dy),
            geometry,
            x.dtype == torch.float32 and current_env().conv_tf32,
            Epilogue.of(with_vector_scales(specs), Activation.of(activation)),
        )

    def _operand(self, name: str) -> TensorSpec:
        return TensorSpec.dense(self.y.shape[1:2], self.y.dtype) if name == "db" else getattr(self, name[-1])

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {name: self._operand(name) for name in OPERANDS[self.direction][0]} | self.epilogue.operands

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {OPERANDS[self.direction][1]: self.result}

    @property
    def result(self) -> TensorSpec:
        return self._operand(OPERANDS[self.direction][1])

    @property
    def dtype(self) -> torch.dtype:
        """Of what is multiplied. The result and the epilogue's operands may have another."""
        return next(iter(self.inputs.values())).dtype

    @property
    def is_scaled(self) -> bool:
        """Whether what is multiplied has 8 bits."""
        return self.dtype in EIGHT_BIT_NAMES

    @property
    def terms(self) -> int:
        """Bounds the number of terms in one sum of the forward direction."""
        return self.x.shape[1] // self.geometry.groups * math.prod(self.w.shape[2:])

    @property
    def flops(self) -> int:
        if self.direction == "backward_bias":
            return self.y.numel
        return 2 * (self.x if self.geometry.transposed else self.y).numel * math.prod(self.w.shape[1:])

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        operands = {"x": self.x, "w": self.w, "y": self.y, **self.epilogue.operands}
        return {name: spec.shape for name, spec in operands.items()}

    @property
    def least_traffic(self) -> int:
        if "x" not in self.inputs or self.geometry.transposed:
            return super().least_traffic
        # A stride that is longer than the filter steps over part of the input.
        read = math.prod(self.x.shape[:2] + self.y.shape[2:] + self.w.shape[2:])
        return super().least_traffic - max(min(self.x.numel, self.x.span) - read, 0) * self.dtype.itemsize

    @property
    def record_key(self) -> str:
        """The text form, with the batch and the image rounded up, and only the kind of their layouts."""
        batch, channels, *image = self.x.shape
        sizes = {"x": (nearby(batch), channels, *map(nearby, image)), "w": self.w.shape}
        operands = {"x": self.x, "w": self.w, "y": self.y, **self.epilogue.operands}
        words = [word for word in str(self).split() if word.partition("=")[0] not in operands]
        words += [f"{name}~{'x'.join(map(str, shape))}" for name, shape in sizes.items()]
        return " ".join(words + [f"{name}:{_layout_kind(spec)}" for name, spec in operands.items()])

    def with_batch(self, batch: int) -> ConvProblem:
        """The same layer on another number of samples, with dense and aligned operands."""
        x, y = (spec.densified((batch, *spec.shape[1:])) for spec in (self.x, self.y))
        operands = {
            name: spec.densified((batch, *spec.shape[1:]) if name == "residual" else None)
            for name, spec in self.epilogue.operands.items()
        }
        return replace(self, x=x, w=self.w.densified(), y=y, epilogue=Epilogue.of(operands, self.epilogue.activation))

    def gradients(self, needs_grad: Collection[str]) -> Sequence[Problem]:
        ways = {"x": "backward_data", "w": "backward_weights", "bias": "backward_bias"}
        if self.direction != "forward" or self.geometry.padding_mode != "zeros" or self.is_scaled:
            return ()
        x, w = (spec.densified() if spec.overlaps_itself else spec for spec in (self.x, self.w))
        wanted = [way for name, way in ways.items() if name in needs_grad]
        return [ConvProblem(way, x, w, self.y, self.geometry, self.tf32) for way in wanted]

    def canonical(self, any_batch: bool = False) -> ConvProblem:
        per_sample = self.direction in ("forward", "backward_data")
        return self.with_batch(INVARIANT_BATCH if any_batch and per_sample and self.x.numel else self.x.shape[0])

    @classmethod
    def from_words(cls, words: Sequence[str]) -> ConvProblem:
        """Reads the likes of `forward bf16 x=8x64x56x56:last w=64x64x3x3:last padding=1`.

        Whatever has its default is left out. `y` defaults to a dense tensor in the layout of `x`.
        """
        if len(words) < 2 or words[1] not in _TYPES:
            raise InvalidArgumentError(f"conv must be followed by a direction and one of {', '.join(_TYPES)}")
        direction, type_name, *rest = words
        given = _DEFAULTS | named_values(word for word in rest if word not in _FLAGS)
        if unknown := given.keys() - {*_TENSORS, *_DEFAULTS}:
            raise InvalidArgumentError(f"a convolution has no setting {min(unknown)!r}")
        if given["output_padding"] != "0" and "transposed" not in rest:
            raise InvalidArgumentError("only a transposed convolution has output_padding")
        tensors = {name: TensorSpec.parse(given[name], _TYPES[type_name]) for name in _TENSORS if name in given}
        if "x" not in tensors or "w" not in tensors:
            raise InvalidArgumentError("a convolution needs x and w, such as x=8x64x56x56 w=64x64x3x3")
        x, w = tensors["x"], tensors["w"]
        numbers = {name: _read_axes(name, given[name]) for name in ("stride", "padding", "dilation", "output_padding")}
        geometry = Geometry.of(
            w.shape,
            groups=_read_axes("groups", given["groups"]),
            padding_mode=given["padding_mode"],
            transposed="transposed" in rest,
            flip="flip" in rest,
            **numbers,
        )
        y = tensors.get("y") or x.densified(geometry.output_shape(x.shape, w.shape))
        epilogue = Epilogue.of(tensors, Activation.parse(given["activation"]))
        return cls(direction, x, w, y, geometry, type_name == "tf32", epilogue)

    def __str__(self) -> str:
        geometry, dtype = self.geometry, self.dtype
        tensors = {"x": self.x, "w": self.w, "y": self.y, **self.epilogue.operands}
        if self.y == self.x.densified(self.y.shape):
            del tensors["y"]
        sides = zip(geometry.pad_before, geometry.pad_after, strict=True)
        settings = {
            "stride": axes_text(geometry.stride),
            "padding": axes_text([before if before == after else f"{before}:{after}" for before, after in sides]),
            "dilation": axes_text(geometry.dilation),
            "output_padding": axes_text(geometry.output_padding),
            "groups": str(geometry.groups),
            "padding_mode": geometry.padding_mode,
            "activation": str(self.epilogue.activation),
        }
        words = [self.primitive, self.direction, self.precision]
        words += [f"{name}={spec.text(dtype)}" for name, spec in tensors.items()]
        words += [f"{name}={value}" for name, value in settings.items() if value != _DEFAULTS[name]]
        return " ".join(words + [flag for flag in _FLAGS if getattr(geometry, flag)])


def unsupported_dtype(name: str, dtype: torch.dtype) -> UnsupportedError:
    return UnsupportedError(f"{name} has dtype {dtype}; convolution takes {', '.join(DTYPES)}")


def with_vector_scales(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """A caller's scale of one element may have any rank, and a problem's is a vector."""
    scales = {name: spec for name, spec in specs.items() if name in PER_TENSOR_SCALES and spec.numel == 1}
    return {**specs, **{name: replace(spec, shape=(1,), strides=(1,)) for name, spec in scales.items()}}


def _layout_kind(spec: TensorSpec) -> str:
    order = "last" if spec.channels_last else "first"
    gaps, alignment = "" if spec.span == spec.numel else ":strided", "" if spec.aligned else ":misaligned"
    return f"{order}:{REAL_DTYPE_NAMES[spec.dtype]}{gaps}{alignment}"


def _read_axes(name: str, text: str) -> Any:
    """`2`, `2,1` or, for uneven padding, `0:1,0:1`."""
    if name == "padding" and text.isalpha():
        return text
    try:
        values = [tuple(map(int, axis.split(":"))) if ":" in axis else int(axis) for axis in text.split(",")]
    except ValueError:
        raise InvalidArgumentError(f"{name} must be integers, not {text!r}") from None
    return values[0] if len(values) == 1 and isinstance(values[0], int) else values
