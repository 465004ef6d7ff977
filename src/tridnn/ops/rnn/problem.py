"""One pass through a stack of recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.options import current_env
from tridnn.core.problem import Problem, nearby
from tridnn.core.problem_string import named_values
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec
from tridnn.ops.rnn.network import Network, length_of

# The gradients that each backward direction gives, beside those of the initial states.
GRADIENTS = {"backward": ("dx", "dw"), "backward_data": ("dx",), "backward_weights": ("dw",)}
DIRECTIONS = ("inference", "forward", *GRADIENTS)
INVARIANT_BATCH = 64  # the batch whose summation order every other follows under `batch_invariant`
MOST_LAYERS = 1024
MOST_STEPS = 2**31 - 64  # the kernels count steps in 32 bits, and look a few ahead

# The problem string's vocabulary.
_TYPES = DTYPES | {"tf32": torch.float32}
_REQUIRED = ("steps", "batch", "input", "hidden")
_SIZES = (*_REQUIRED, "layers", "rows")
_FLAGS = ("bidirectional", "no_bias", "skip_input", "separate_weights")


@dataclass(frozen=True, repr=False)
class RnnProblem(Problem):
    """Every operand is dense, aligned and time-major; `w` and `saved` are flat, as `Network` lays them out.

    With `separate_weights`, one operand for each parameter takes the place of `w`, by PyTorch's names and in its order,
    and their gradients take the place of `dw`. The bits are the same.

    "forward" differs from "inference" in that it also writes the saved state, which the backward directions read.
    Those work in `dgates`, and leave there the gradient of the first layer's input terms. Unless the sequences are
    packed, it may be the very memory of the last layer's gates in `saved`, which are then lost.
    Packed sequences may leave steps unused, and the last eighth of the rows. Unused rows of the inputs must be finite.
    """

    primitive: ClassVar[str] = "rnn"

    direction: str
    network: Network
    steps: int
    batch: int
    dtype: torch.dtype
    tf32: bool = False
    packed_rows: int | None = None  # the sum of the lengths, where the sequences are packed
    separate_weights: bool = False

    def __post_init__(self) -> None:
        self.network.check()
        if self.direction not in DIRECTIONS:
            raise InvalidArgumentError(f"direction must be one of {', '.join(DIRECTIONS)}, not {self.direction!r}")
        if self.dtype not in DTYPE_NAMES:
            raise UnsupportedError(f"the dtype is {self.dtype}; recurrent layers take {', '.join(DTYPES)}")
        if self.tf32 and self.dtype != torch.float32:
            raise InvalidArgumentError(f"TF32 is a way to multiply float32, not {self.dtype}")
        if self.network.layers > MOST_LAYERS:
            raise InvalidArgumentError(f"{self.network.layers} layers are past the limit of {MOST_LAYERS}")
        if not 1 <= self.steps <= MOST_STEPS or self.batch < 0:
            raise InvalidArgumentError(
                f"there must be 1 to {MOST_STEPS} steps and no negative batch, not {self.steps} and {self.batch}"
            )
        if self.packed and not self.steps + self.batch - 1 <= self.rows <= self.steps * self.batch:
            raise InvalidArgumentError(
                f"{self.batch} sequences of up to {self.steps} steps cannot have {self.rows} rows"
            )

    @staticmethod
    def from_tensors(
        x: Tensor,
        hidden_size: int,
        direction: str = "inference",
        cell: str = "lstm",
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        bidirectional: bool = False,
        skip_input: bool = False,
        batch_sizes: Tensor | None = None,
    ) -> RnnProblem:
        """The problem that a layer with torch.nn's settings poses on `x`. A meta tensor is enough.

        With `batch_sizes`, `x` is the data of a packed sequence.
        """
        if x.dim() not in ((2, 3) if batch_sizes is None else (2,)):
            raise InvalidArgumentError(f"a tensor of shape {tuple(x.shape)} is no input to a recurrent layer")
        network = Network(cell, x.shape[-1], hidden_size, num_layers, bidirectional, bias, skip_input)
        if batch_sizes is not None:
            steps, batch, rows = len(batch_sizes), int(batch_sizes[:1].sum()), len(x)
        else:
            (steps, batch, _), rows = (x[:, None] if x.dim() == 2 else x.transpose(0, int(batch_first))).shape, None
        return RnnProblem(
            direction, network, steps, batch, x.dtype, x.dtype == torch.float32 and current_env().rnn_tf32, rows
        )

    @property
    def packed(self) -> bool:
        return self.packed_rows is not None

    @property
    def rows(self) -> int:
        return self.steps * self.batch if self.packed_rows is None else self.packed_rows

    @property
    def is_backward(self) -> bool:
        return self.direction in GRADIENTS

    @property
    def saved_bytes(self) -> int:
        """What a forward pass keeps for the backward one, beside its input and its weights."""
        return 0 if self.direction == "inference" else self._specs["saved"].nbytes

    @cached_property
    def _specs(self) -> Mapping[str, TensorSpec]:
        network, rows = self.network, (self.rows,) if self.packed else (self.steps, self.batch)
        state = (network.layers * network.directions, self.batch, network.hidden_size)
        shapes = {
            "x": (*rows, network.input_size),
            "y": (*rows, network.output_size),
            "gates": (self.rows, network.gates * network.output_size),
            "w": (length_of(network.weight_layout()),),
            "saved": (length_of(network.saved_layout(self.rows)),),
        } | dict.fromkeys(("h0", "c0", "hn", "cn"), state)
        shapes |= network.named_shapes() if self.separate_weights else {}
        specs = {name: TensorSpec.dense(shape, self.dtype) for name, shape in shapes.items()}
        return specs | {"packing": TensorSpec.dense((self.steps + self.batch,), torch.int64)}

    def states(self, pattern: str) -> list[str]:
        """`d{}0` gives dh0, and for an LSTM also dc0."""
        return [pattern.format(state) for state in self.network.states]

    @property
    def weights(self) -> list[str]:
        """The names of the inputs that hold the parameters."""
        return list(self.network.named_shapes()) if self.separate_weights else ["w"]

    @property
    def weight_gradients(self) -> list[str]:
        """The names of the outputs that hold their gradients, if this direction gives any."""
        return [f"d{name}" for name in self.weights] if "dw" in GRADIENTS.get(self.direction, ()) else []

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        names = ["x", *self.weights, *self.states("{}0"), *["packing"] * self.packed]
        names += ["saved", "dy", *self.states("d{}n")] if self.is_backward else []
        return {name: self._specs[name.removeprefix("d")] for name in names}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        if self.is_backward:
            names = ["dx"] if "dx" in GRADIENTS[self.direction] else []
            names += [*self.weight_gradients, *self.states("d{}0"), "dgates"]
        else:
            names = ["y", *self.states("{}n"), *["saved"] * (self.direction == "forward")]
        return {name: self._specs[name.removeprefix("d")] for name in names}

    @property
    def flops(self) -> int:
        matrices = [each.shape for layer in self.network.weight_layout() for each in layer.values()]
        passes = 2 if self.weight_gradients else 1
        return 2 * passes * self.rows * sum(math.prod(shape) for shape in matrices if len(shape) == 3)

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: self._specs[name].shape for name in ("x", *self.weights, "y", *self.states("{}0"))}

    @property
    def record_key(self) -> str:
        steps, batch = nearby(min(self.steps, 2**30)), nearby(self.batch)
        return str(replace(self, steps=steps, batch=batch, packed_rows=None, separate_weights=False))

    def canonical(self, any_batch: bool = False) -> RnnProblem:
        return replace(self, batch=INVARIANT_BATCH, packed_rows=None) if any_batch and self.batch else self

    @classmethod
    def from_words(cls, words: Sequence[str]) -> RnnProblem:
        """Reads the likes of `inference fp16 lstm steps=600 batch=1000 input=60 hidden=128 layers=4`.

        `rows=` marks packed sequences. The flags are `bidirectional`, `no_bias`, `skip_input` and `separate_weights`.
        """
        if len(words) < 3 or words[1] not in _TYPES:
            raise InvalidArgumentError(f"rnn must be followed by a direction, one of {', '.join(_TYPES)}, and a cell")
        direction, type_name, cell, *rest = words
        sizes = {"layers": 1}
        for name, value in named_values(word for word in rest if word not in _FLAGS).items():
            if name not in _SIZES:
                raise InvalidArgumentError(f"a recurrent problem has no setting {name!r}")
            if not value.isdecimal() or len(value) > 18:
                raise InvalidArgumentError(f"{name} must be a whole number, not {value!r}")
            sizes[name] = int(value)
        if missing := [name for name in _REQUIRED if name not in sizes]:
            raise InvalidArgumentError(f"a recurrent problem needs {' and '.join(missing)}, such as {missing[0]}=64")
        bidirectional, no_bias, skip_input, separate_weights = (flag in rest for flag in _FLAGS)
        network = Network(
            cell, sizes["input"], sizes["hidden"], sizes["layers"], bidirectional, not no_bias, skip_input
        )
        dtype, tf32 = _TYPES[type_name], type_name == "tf32"
        return cls(direction, network, sizes["steps"], sizes["batch"], dtype, tf32, sizes.get("rows"), separate_weights)

    def __str__(self) -> str:
        cell, input_size, hidden_size, layers, bidirectional, bias, skip_input = self.network
        sizes = (self.steps, self.batch, input_size, hidden_size, layers if layers > 1 else None, self.packed_rows)
        words = [self.primitive, self.direction, self.precision, cell]
        words += [f"{name}={size}" for name, size in zip(_SIZES, sizes, strict=True) if size is not None]
        flags = (bidirectional, not bias, skip_input, self.separate_weights)
        words += [flag for flag, is_set in zip(_FLAGS, flags, strict=True) if is_set]
        return " ".join(words)
