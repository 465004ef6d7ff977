"""The record that describes one differentiable step. Its shapes, gradient, vmap rule and fallback each stand once."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from tridnn.core.options import Env
from tridnn.core.problem import Problem
from tridnn.core.tensors import DTYPE_NAMES, TensorSpec, dense_strides

# T is a NamedTuple of tensors, named as the problem's operands; its last field may be a tuple of them.
# A is a NamedTuple of attributes that name no size of an input. Its floats come last, and are run-time scalars.
T = TypeVar("T", bound=tuple)
A = TypeVar("A", bound=tuple)
Tensors = Sequence[Tensor]
Optionals = Sequence[Tensor | None]
Specs = Mapping[str, TensorSpec]
if TYPE_CHECKING:
    SymInts = tuple[int, ...]
else:
    SymInts = tuple[int | torch.SymInt, ...]  # an attribute that a trace keeps symbolic, so it may hold sizes


class Meta(NamedTuple):
    """An output. Its sizes may be symbolic."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Meta:
        return Meta(tuple(shape), dense_strides(shape, channels_last), dtype)

    @staticmethod
    def like(x: Tensor) -> Meta:
        return Meta(tuple(x.shape), torch.empty_like(x, device="meta").stride(), x.dtype)

    def empty(self, beside: Tensor) -> Tensor:
        return beside.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


class Grad(NamedTuple, Generic[T, A]):
    """Derivatives, as formulas in other Ops. An absent gradient or tangent is None."""

    save: Callable[[T, A, Tensors], Optionals]  # from the inputs and the outputs
    backward: Callable[[Any, A, Any, Sequence[bool]], Optionals]  # from what was saved, output gradients, needs_grad
    tangent: Callable[[Any, A, Any], Optionals] | None = None  # without it, forward mode goes to `eager`
    auxiliary: slice = slice(0)


@dataclass(frozen=True, eq=False, repr=False)
class Op(Generic[T, A]):
    name: str
    tensors: Any  # the class T
    attrs: Any  # the class A
    infer: Callable[[T, A], Mapping[str, Meta]]  # the outputs by name, with PyTorch's strides; also the fake kernel
    problems: Callable[[Specs, A, Env], Sequence[Problem]]  # from all operands by name; reads no global
    eager: Callable[[T, A], Tensors]  # by PyTorch: the fallback. It may leave out outputs that only we read
    grad: Grad[T, A] | None = None  # without it, `eager` is differentiated, as a counted fallback
    vmap: Callable[[int, Any, T, A], tuple[Tensors, Sequence[int]]] | None = None  # without it, entry by entry
    mutates: Callable[[A], Sequence[str]] = lambda attrs: ()  # the problem writes these as `new_NAME`
    stage: Callable[[Callable[[T, A], Tensors], T, A], Tensors] | None = None  # wraps the launch, to copy operands
    flops: Callable[[T, A], int] | None = None  # for FlopCounterMode
    needs_atomics: Callable[[T, A], bool] = lambda tensors, attrs: False  # whether `eager` or its gradient does
    takes_empty: bool = False
    dtypes: Container[torch.dtype] = frozenset(DTYPE_NAMES)  # that its first tensor may have
    auxiliary: Callable[[T, A], Tensors] = lambda tensors, attrs: ()  # by PyTorch: the outputs that `eager` leaves out

    def flatten(self, tensors: T) -> tuple[Tensor | None, ...]:
        return (*tensors[:-1], *tensors[-1]) if type(tensors[-1]) is tuple else tensors

    def eager_as_inferred(self, tensors: T, attrs: A) -> Tensors:
        """PyTorch's values in all of our outputs, with our strides."""
        values = [*self.eager(tensors, attrs), *self.auxiliary(tensors, attrs)]
        outputs = [meta.empty(tensors[0]).zero_() for meta in self.infer(tensors, attrs).values()]
        for output, each in zip(outputs, values, strict=False):
            output.copy_(each.reshape(output.shape))
        return outputs

    def unflatten(self, flat: Sequence[object]) -> T:
        fields = self.tensors._fields
        count = len(fields) - 1
        return self.tensors(*flat[:count], tuple(flat[count:]) if fields[-1] == "parameters" else flat[count])


def spread(found: Iterable[Tensor | None], wanted: Iterable[object]) -> list[Tensor | None]:
    """Puts each of `found` in the next place that is wanted, and None in the others."""
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]
