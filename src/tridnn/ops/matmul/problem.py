"""One batch of matrix products: `c = activation(a @ b * scale + bias + residual)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from tridnn.core.epilogue import Activation, Epilogue
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.options import current_env
from tridnn.core.problem import Problem
from tridnn.core.problem_string import named_values
from tridnn.core.tensors import DTYPE_NAMES, DTYPES, TensorSpec
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.problem import ConvProblem

_TYPES = DTYPES | {"tf32": torch.float32}
_TENSORS = ("a", "b", "c", "scale", "bias", "residual")
_MAX_IMAGE_RANK = 5


def product_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """Batch dimensions line up at the end. Where one size divides the other, each of its matrices serves several."""
    described = f"dims {tuple(a)} and {tuple(b)}"
    if min(len(a), len(b)) < 2 or a[-1] != b[-2] or 0 in (*a, *b):
        raise InvalidArgumentError(f"{described} are not matrices (..., M, K) and (..., K, N)")
    rank = max(len(a), len(b))
    pairs = list(zip(*((1,) * (rank - len(shape)) + tuple(shape[:-2]) for shape in (a, b)), strict=True))
    if any(max(pair) % min(pair) for pair in pairs):
        raise InvalidArgumentError(f"the batches of {described} do not broadcast")
    return (*map(max, pairs), a[-2], b[-1])


@dataclass(frozen=True, repr=False)
class MatmulProblem(Problem):
    """The epilogue's scale and bias have an entry for each column of `c`. It and `c` may have other dtypes."""

    primitive: ClassVar[str] = "matmul"
    direction = "forward"

    a: TensorSpec
    b: TensorSpec
    c: TensorSpec
    tf32: bool = False
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 - frozen

    def __post_init__(self) -> None:
        if self.c.shape != (shape := product_shape(self.a.shape, self.b.shape)):
            raise InvalidArgumentError(f"the result must have dims {shape}, not {self.c.shape}")
        for name, spec in {**self.inputs, **self.outputs}.items():
            if spec.dtype not in DTYPE_NAMES or name not in _TENSORS:
                raise UnsupportedError(f"matmul takes {', '.join(DTYPES)}, and no {name} of {spec.dtype}")
        if self.a.dtype != self.b.dtype:
            raise InvalidArgumentError(f"a and b must have one dtype, not {self.a.dtype} and {self.b.dtype}")
        if self.tf32 and self.a.dtype != torch.float32:
            raise InvalidArgumentError(f"TF32 is a way to multiply float32, not {self.a.dtype}")
        for name, spec in self.epilogue.operands.items():
            if spec.shape != (expected := shape if name == "residual" else shape[-1:]):
                raise InvalidArgumentError(f"{name} must have shape {expected}, not {spec.shape}")
        if self.c.overlaps_itself:
            raise InvalidArgumentError(f"c is written, and its strides {self.c.strides} make elements overlap")

    @staticmethod
    def of(a: TensorSpec, b: TensorSpec, c: TensorSpec | None = None) -> MatmulProblem:
        """It follows PyTorch's TF32 switch for matmul."""
        return MatmulProblem(a, b, c or _usual_result(a, b), a.dtype == torch.float32 and current_env().matmul_tf32)

    @staticmethod
    def from_tensors(a: Tensor, b: Tensor) -> MatmulProblem:
        """Meta tensors are enough."""
        return MatmulProblem.of(TensorSpec.of(a), TensorSpec.of(b))

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return {"a": self.a, "b": self.b, **self.epilogue.operands}

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return {"c": self.c}

    @cached_property
    def parts(self) -> Sequence[tuple[Problem, Mapping[str, str]]]:
        """If `b` is one matrix, this is a 1x1 convolution whose channels are the columns."""
        if len(self.b.shape) > 2 or len(self.c.shape) > _MAX_IMAGE_RANK:
            return ()
        x, y = _as_image(self.a), _as_image(self.c)
        w = _with_unit_axes(self.b.permute(1, 0), len(x.shape))
        epilogue = replace(self.epilogue, residual=self.epilogue.residual and _as_image(self.epilogue.residual))
        conv = ConvProblem("forward", x, w, y, Geometry.of(w.shape), self.tf32, epilogue)
        return ((conv, {"x": "a", "w": "b", "y": "c"}),)

    @property
    def flops(self) -> int:
        return 2 * self.c.numel * self.a.shape[-1]

    def canonical(self, any_batch: bool = False) -> MatmulProblem:
        return self  # the dtype alone decides the sums of a batch, and a convolution sees to its own

    @classmethod
    def from_words(cls, words: Sequence[str]) -> MatmulProblem:
        """Reads the likes of `forward bf16 a=8x512x768 b=768x3072 bias=3072 activation=gelu`."""
        if len(words) < 2 or words[0] != cls.direction or words[1] not in _TYPES:
            raise InvalidArgumentError(f"matmul must be followed by forward and one of {', '.join(_TYPES)}")
        given = named_values(words[2:])
        activation = Activation.of(given.pop("activation", None))
        if not {"a", "b"} <= given.keys() <= set(_TENSORS):
            raise InvalidArgumentError(f"matmul takes a, b and optionally {', '.join(_TENSORS[2:])} and activation")
        specs = {name: TensorSpec.parse(text, _TYPES[words[1]]) for name, text in given.items()}
        a, b = specs["a"], specs["b"]
        return cls(a, b, specs.get("c") or _usual_result(a, b), words[1] == "tf32", Epilogue.of(specs, activation))

    def __str__(self) -> str:
        tensors = self.inputs if self.c == _usual_result(self.a, self.b) else {**self.inputs, "c": self.c}
        words = [self.primitive, self.direction, self.precision]
        words += [f"{name}={spec.text(self.a.dtype)}" for name, spec in tensors.items()]
        return " ".join(words + [f"activation={self.epilogue.activation}"] * (self.epilogue.activation != Activation()))


def _usual_result(a: TensorSpec, b: TensorSpec) -> TensorSpec:
    return TensorSpec.dense(product_shape(a.shape, b.shape), a.dtype)


def _as_image(matrices: TensorSpec) -> TensorSpec:
    rank = len(matrices.shape)
    return _with_unit_axes(matrices.permute(0, -1, *range(1, rank - 1)), max(rank, 3))


def _with_unit_axes(spec: TensorSpec, rank: int) -> TensorSpec:
    """Appends axes of one element, with the strides that a channels-last tensor would have."""
    count = rank - len(spec.shape)
    return replace(spec, shape=spec.shape + (1,) * count, strides=spec.strides + spec.strides[:1] * count)
