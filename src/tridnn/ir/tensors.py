"""A graph's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import ALIGNMENT, DTYPE_NAMES, EIGHT_BIT_NAMES, EXACT_DTYPES, MAX_ELEMENTS, TensorSpec
from tridnn.ir.blame import blamed_on

MAX_RANK = 8
INTEGERS = (torch.int32, torch.int64)
_DTYPES = (*DTYPE_NAMES, *EXACT_DTYPES.values(), *EIGHT_BIT_NAMES)


@dataclass(frozen=True)
class GraphTensor:
    """A tensor of a graph: virtual, a scalar, or a buffer of the caller's.

    A virtual tensor lies in the workspace, or nowhere once fused. A scalar has a constant `value`, or is `runtime`:
    `execute` is then given its value, and `value` is the default.
    """

    uid: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    virtual: bool = False
    name: str = ""
    value: float | None = None
    runtime: bool = False
    alignment: int = ALIGNMENT  # in bytes, of the caller's pointer
    other_keys: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)  # of its JSON

    def __post_init__(self) -> None:
        with blamed_on(self):
            if fault := self._fault():
                raise InvalidArgumentError(fault)

    def _fault(self) -> str | None:
        if not all(type(number) is int for number in (self.uid, *self.dims, *self.strides)):
            return "its uid, dims and strides must be integers"
        if not isinstance(self.name, str):
            return "its name must be a string"
        if self.dtype not in _DTYPES:
            return f"tridnn has no type {self.dtype!r}; it has {', '.join(map(str, _DTYPES))}"
        if not 1 <= len(self.dims) <= MAX_RANK:
            return f"it has {len(self.dims)} dims, where 1 to {MAX_RANK} are possible"
        if len(self.strides) != len(self.dims):
            return f"it has {len(self.dims)} dims and {len(self.strides)} strides"
        if min(self.dims) < 1 or min(self.strides) < 0:
            return f"its dims {self.dims} must be positive, and its strides {self.strides} not negative"
        if max(self.spec.span, *self.strides) > MAX_ELEMENTS:
            return f"its strides {self.strides} reach past {MAX_ELEMENTS} elements"
        if type(self.alignment) is not int or self.alignment < 1:
            return f"its alignment must be a positive number of bytes, not {self.alignment!r}"
        if self.is_scalar and (self.virtual or self.spec.numel > 1):
            return "a scalar must have one element, and not be virtual"
        if self.is_scalar and self.is_8_bit:
            return f"a scalar cannot be {self.dtype}: give it a wider type"
        if self.value is not None and not self.can_hold(self.value):
            return f"a scalar must have a finite value in the range of {self.dtype}, not {self.value}"
        return None

    @property
    def spec(self) -> TensorSpec:
        """How it lies in memory. Of a virtual tensor's strides, only the memory format counts."""
        declared = TensorSpec(self.dims, self.strides, self.dtype, self.is_scalar or self.alignment % ALIGNMENT == 0)
        return declared.densified() if self.virtual else declared

    @property
    def is_scalar(self) -> bool:
        return self.runtime or self.value is not None

    @property
    def is_buffer(self) -> bool:
        return not self.virtual and not self.is_scalar

    @property
    def is_float(self) -> bool:
        """Whether it is floating point of 16 bits or more, which every kernel takes."""
        return self.dtype in DTYPE_NAMES

    @property
    def is_8_bit(self) -> bool:
        return self.dtype in EIGHT_BIT_NAMES

    def can_hold(self, value: float) -> bool:
        """Whether a number is finite in its dtype. An integer must also be exact, as the float that keeps it."""
        if self.dtype.is_floating_point:
            return bool(torch.tensor(value, dtype=self.dtype, device="cpu").isfinite())
        if self.dtype == torch.bool:
            return value in (0, 1)
        limits = torch.iinfo(self.dtype)
        return abs(value) < 2**53 and value % 1 == 0 and limits.min <= value <= limits.max

    def empty(self, device: torch.device | str) -> torch.Tensor:
        """A new tensor that `execute` accepts in its place."""
        return self.spec.empty(device)

    def __str__(self) -> str:
        return f"tensor {self.name!r} (uid {self.uid})" if self.name else f"tensor with uid {self.uid}"


Tensors = Mapping[int, GraphTensor]


def look_up(uid: int, tensors: Tensors) -> GraphTensor:
    if not isinstance(uid, int) or uid not in tensors:
        raise InvalidArgumentError(f"an operand is missing: no tensor has uid {uid!r}")
    return tensors[uid]
