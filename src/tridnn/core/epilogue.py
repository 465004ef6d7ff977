"""What a kernel applies to its accumulator before storing it: `activation(sum * scale + bias + residual)`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import TensorSpec

# Each activation, with the parameters that it takes.
ACTIVATIONS = {
    "identity": (),
    "relu": ("lower", "upper", "slope", "inclusive"),
    "elu": ("alpha",),
    "gelu": (),
    "gelu_tanh": (),
    "silu": ("beta",),
    "hardswish": (),
    "sigmoid": (),
    "tanh": ("alpha", "beta"),
    "softplus": ("beta",),
    "abs": (),
}
_ALIASES = {"relu6": "relu,upper:6", "leaky_relu": "relu,slope:0.01", "swish": "silu"}
_BINARY_OPERATIONS = ("add", "sub", "mul", "div", "min", "max", "min_op", "max_op")
PER_TENSOR_SCALES = ("input_scale", "residual_scale", "output_scale")
EPILOGUE_OPERANDS = ("scale", "bias", "residual", "mean", "variance", *PER_TENSOR_SCALES)
EPSILON = 1e-5  # that an epilogue adds to a variance, unless the call sets another
# The tanh form of GELU is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


@dataclass(frozen=True)
class Activation:
    """An activation function with its parameters.

    `relu` is `lower + slope * (x - lower)` at or below `lower`, `upper` at or above `upper`, and x between. Its
    derivative at exactly `upper` is 0, as in PyTorch, or with `inclusive` 1, as in hipDNN and MIOpen.
    `tanh` is `beta * tanh(alpha * x)`.
    """

    name: str = "identity"
    lower: float = 0.0
    upper: float = math.inf
    slope: float = 0.0
    alpha: float = 1.0
    beta: float = 1.0
    inclusive: float = 0.0  # 0 or 1

    def __post_init__(self) -> None:
        if self.name in _BINARY_OPERATIONS:
            raise InvalidArgumentError(f"{self.name!r} is a binary operation, not an activation: it needs two operands")
        if self.name not in ACTIVATIONS:
            raise InvalidArgumentError(
                f"{self.name!r} is no activation: they are {', '.join([*ACTIVATIONS, *_ALIASES])}"
            )
        for parameter, value in self.parameters.items():
            if parameter not in ACTIVATIONS[self.name]:
                raise InvalidArgumentError(f"{self.name} takes no parameter {parameter}")
            if not math.isfinite(value):
                raise InvalidArgumentError(f"{self.name}'s {parameter} must be finite, not {value}")
        if self.lower > self.upper:
            raise InvalidArgumentError(f"relu's lower clip {self.lower} is above its upper clip {self.upper}")
        if self.inclusive not in (0, 1):
            raise InvalidArgumentError(f"relu's inclusive must be 0 or 1, not {self.inclusive}")
        if self.name == "softplus" and self.beta == 0:
            raise InvalidArgumentError("softplus's beta must not be zero")

    @property
    def parameters(self) -> dict[str, float]:
        """The parameters that differ from their defaults."""
        values = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {name: float(value) for name, value in values.items() if value != getattr(Activation, name)}

    @property
    def is_piecewise_linear(self) -> bool:
        return self.name in ("identity", "relu", "abs")

    @property
    def has_two_slopes(self) -> bool:
        """Whether one bit tells the derivative: it is 1, or else `slope`."""
        return self.name == "relu" and (self.slope == 0 or self.upper == math.inf)

    @property
    def kinks(self) -> tuple[float, ...]:
        """Where the derivative may jump."""
        return (-3.0, 3.0) if self.name == "hardswish" else (self.lower, self.upper)

    def has_same_slope_at_output(self, dtype: torch.dtype) -> bool:
        """Whether an output, rounded to `dtype`, lies on the same linear piece as the input that it came from."""
        info = torch.finfo(dtype)
        clips = [abs(clip) for clip in (self.lower, self.upper) if 0 < abs(clip) < math.inf]
        exact = all(
            info.tiny <= clip <= info.max and (math.frexp(clip)[0] * 2 / info.eps).is_integer() for clip in clips
        )
        return self.name == "relu" and self.slope >= 0 and exact and not self.inclusive

    def __str__(self) -> str:
        return ",".join([self.name, *(f"{name}:{value!r}" for name, value in self.parameters.items())])

    @staticmethod
    def parse(text: str) -> Activation:
        """Reads the likes of `gelu` and `relu,upper:6`."""
        name, comma, rest = text.partition(",")
        name, *settings = (_ALIASES.get(name, name) + comma + rest).split(",")
        try:
            return Activation(name, **{key: float(value) for key, value in (each.split(":") for each in settings)})
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"{text!r} is no activation: expected the likes of relu,upper:6") from None

    @staticmethod
    def of(name: str | None) -> Activation:
        """The activation that a public function's argument names."""
        if name is None:
            return IDENTITY
        if not isinstance(name, str):
            raise InvalidArgumentError(f"activation must be a name such as 'relu', not {name!r}")
        return Activation.parse(name) if torch.compiler.is_dynamo_compiling() else _parse_once(name)

    def __call__(self, x: Tensor) -> Tensor:
        """Applies the activation by PyTorch's operators."""
        definitions: dict[str, Callable[[Tensor], Tensor]] = {
            "identity": lambda x: x,
            "relu": self._relu,
            "elu": lambda x: functional.elu(x, self.alpha),
            "gelu": functional.gelu,
            "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
            "silu": lambda x: functional.silu(x) if self.beta == 1 else x * torch.sigmoid(self.beta * x),
            "hardswish": functional.hardswish,
            "sigmoid": torch.sigmoid,
            "tanh": lambda x: self.beta * torch.tanh(self.alpha * x) if self.parameters else torch.tanh(x),
            "softplus": lambda x: functional.softplus(x, self.beta),
            "abs": torch.abs,
        }
        return definitions[self.name](x)

    def second_derivative(self, x: Tensor) -> Tensor:
        """The second derivative, in PyTorch's operators."""
        match self.name:
            case "elu":
                return torch.where(x > 0, 0, self.alpha * x.clamp(max=0).exp())
            case "gelu":
                return (2 - x * x) * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
            case "gelu_tanh":
                inner, rise = x * (GELU_LINEAR + GELU_CUBIC * x * x), GELU_LINEAR + 3 * GELU_CUBIC * x * x
                return _sigmoid_derivative(inner) * (
                    2 * rise + 6 * GELU_CUBIC * x * x - x * rise * rise * (inner / 2).tanh()
                )
            case "silu":
                return self.beta * _sigmoid_derivative(self.beta * x) * (2 - self.beta * x * (self.beta * x / 2).tanh())
            case "hardswish":
                return (x.abs() < 3).to(x.dtype) / 3
            case "sigmoid":
                return -_sigmoid_derivative(x) * (x / 2).tanh()
            case "tanh":
                return (
                    -8 * self.beta * self.alpha**2 * _sigmoid_derivative(2 * self.alpha * x) * (self.alpha * x).tanh()
                )
            case "softplus":
                return torch.where(self.beta * x > 20, 0, self.beta * _sigmoid_derivative(self.beta * x))
        return torch.zeros_like(x)

    def _relu(self, x: Tensor) -> Tensor:
        if not self.parameters:
            return torch.relu(x)
        below = self.lower + self.slope * (x - self.lower) if self.slope else self.lower
        is_clipped = x > self.upper if self.inclusive else x >= self.upper
        return torch.where(x <= self.lower, below, torch.where(is_clipped, self.upper, x))


IDENTITY = Activation()
_parse_once = functools.lru_cache(maxsize=256)(Activation.parse)


def _sigmoid_derivative(x: Tensor) -> Tensor:
    return torch.sigmoid(x) * torch.sigmoid(-x)


@dataclass(frozen=True)
class Epilogue:
    """`residual` has the output's shape, and the others one entry per channel.

    With `mean` and `variance`, a batch norm's running statistics, the sum is standardised first.
    A sum of 8-bit operands may also have scales of one element, and its `scale` is that of the weights:
    `activation(sum * input_scale * scale + bias + residual * residual_scale) / output_scale`.
    """

    scale: TensorSpec | None = None
    bias: TensorSpec | None = None
    residual: TensorSpec | None = None
    activation: Activation = IDENTITY
    mean: TensorSpec | None = None
    variance: TensorSpec | None = None
    input_scale: TensorSpec | None = None
    residual_scale: TensorSpec | None = None
    output_scale: TensorSpec | None = None

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.variance is None):
            raise InvalidArgumentError("mean and variance come together")
        if self.residual_scale and not self.residual:
            raise InvalidArgumentError("there is a residual_scale, and no residual")
        if self.input_scale and not self.scale:
            raise InvalidArgumentError("input_scale comes with scale, which is that of the weights")

    @staticmethod
    def of(specs: Mapping[str, TensorSpec], activation: Activation) -> Epilogue:
        """Takes its own operands from among `specs`."""
        return Epilogue(**{name: specs.get(name) for name in EPILOGUE_OPERANDS}, activation=activation)

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return {name: spec for name in EPILOGUE_OPERANDS if (spec := getattr(self, name)) is not None}

    def __bool__(self) -> bool:
        return self != Epilogue()
