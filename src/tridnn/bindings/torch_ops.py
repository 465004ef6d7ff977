"""Makes an Op the operator `torch.ops.tridnn.NAME`, which tracers, modes and transforms see as they see PyTorch's own.

Such an operator is functional: it returns the new values of what its Op mutates, after the outputs.
"""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic

import torch
from torch import Tensor

from tridnn.bindings import autograd, launch
from tridnn.bindings.fallback import fall_back
from tridnn.bindings.op import A, Op, Optionals, Sizes, T, Tensors
from tridnn.core import compat
from tridnn.core.epilogue import Activation
from tridnn.core.errors import UnsupportedError
from tridnn.core.options import current_env

_ACTIVATION_FIELDS = typing.get_type_hints(Activation)
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    tuple[Tensor, ...]: "Tensor[]",
    torch.dtype: "ScalarType",
    bool: "bool",
    int: "int",
    int | None: "int?",
    tuple[int, ...]: "int[]",
    Sizes: "SymInt[]",
    float: "float",
    tuple[float, ...]: "float[]",
    str: "str",
}
_library = torch.library.Library("tridnn", "FRAGMENT")


class TorchOp(Generic[T, A]):
    def __init__(self, op: Op[T, A]) -> None:
        self._op, self._hints = op, typing.get_type_hints(op.attrs)
        fields = typing.get_type_hints(op.tensors)
        self._tensor_count = len(fields)
        for name, hint in self._hints.items():
            fields |= {f"{name}_{k}": v for k, v in _ACTIVATION_FIELDS.items()} if hint is Activation else {name: hint}
        schema = ", ".join(f"{_SCHEMA_TYPES[hint]} {name}" for name, hint in fields.items())
        _library.define(
            f"{op.name}({schema}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
        )
        self.overload = getattr(torch.ops.tridnn, op.name).default
        kernels = {
            "CompositeExplicitAutograd": self._compute,
            "Autograd": self._differentiate,
            "Batched": self._legacy_vmap,
        }
        for key, kernel in kernels.items():
            _library.impl(op.name, self._unpacking(kernel), key)
        torch.library.register_fake(self.overload, self._unpacking(self._fake), lib=_library)
        torch.library.register_vmap(self.overload, self._vmap, lib=_library)

    def __call__(self, tensors: T, attrs: A) -> Tensors:
        if self._op.flops and not torch.compiler.is_dynamo_compiling():
            compat.teach_flop_counters(self.overload.overloadpacket, self._unpacking(self._op.flops))
        arguments = list(tensors)
        for value in attrs:
            is_many = isinstance(value, Activation)
            arguments += [getattr(value, name) for name in _ACTIVATION_FIELDS] if is_many else [value]
        return self.overload(*arguments)

    def unpack(self, arguments: Sequence[Any]) -> tuple[T, A]:
        values: Iterator[Any] = iter(tuple(each) if isinstance(each, list) else each for each in arguments)
        tensors = self._op.tensors(*(next(values) for _ in range(self._tensor_count)))
        attrs = [
            Activation(*[next(values) for _ in dataclasses.fields(hint)]) if hint is Activation else next(values)
            for hint in self._hints.values()
        ]
        return tensors, self._op.attrs(*attrs)

    def _unpacking(self, kernel: Callable[[T, A], object]) -> Callable[..., Any]:
        return compat.untraced(lambda *arguments, out_val=None: kernel(*self.unpack(arguments)))

    def _compute(self, tensors: T, attrs: A) -> Tensors:
        op = self._op
        updated = {name: tensor.clone() for name, tensor in mutated(op, tensors, attrs).items()}
        tensors = tensors._replace(**updated)  # type: ignore[attr-defined]
        try:
            return [*launch.run(op, tensors, attrs), *updated.values()]
        except UnsupportedError as refusal:  # the graph was traced on other tensors
            outputs = fall_back(functools.partial(op.eager_as_inferred, tensors, attrs), op.name, tensors, refusal)
        return [*outputs, *updated.values()]

    def _fake(self, tensors: T, attrs: A) -> Tensors:
        flat = [tensor for tensor in self._op.flatten(tensors) if tensor is not None]
        launch.check_one_device(flat)  # one meta tensor brings a call here
        if not any(map(compat.is_fake, flat)):  # meta tensors are checked as real ones are
            with suppress(UnsupportedError):
                launch.describe(self._op, tensors, attrs, current_env())
        outputs = [meta.empty(tensors[0]) for meta in self._op.infer(tensors, attrs).values()]
        return [*outputs, *map(torch.empty_like, mutated(self._op, tensors, attrs).values())]

    def _differentiate(self, tensors: T, attrs: A) -> Tensors:
        compute = compat.below_autograd(lambda: self(tensors, attrs))
        with compat.enable_single_level_autograd_function():
            return autograd.record(compute, self._op, attrs, self._op.flatten(tensors))

    def _vmap(self, info: Any, dims: Sequence[Any], *arguments: object) -> tuple[Tensors, Sequence[int]]:
        tensors, attrs = self.unpack(arguments)
        own = dims[: self._tensor_count]
        if self._op.vmap:
            outputs, output_dims = self._op.vmap(info.batch_size, self._op.tensors(*own), tensors, attrs)
            return list(outputs), list(output_dims)
        flat = self._op.flatten(tensors)
        flat_dims = [*own[:-1], *own[-1]] if isinstance(own[-1], list) else [*own, *[None] * (len(flat) - len(own))]
        outputs = self._entry_by_entry(flat, flat_dims, attrs)
        return outputs, [0] * len(outputs)

    def _legacy_vmap(self, tensors: T, attrs: A) -> Tensors:
        level, flat, dims = compat.legacy_unbatch(self._op.flatten(tensors))
        return [compat.legacy_batch(output, level) for output in self._entry_by_entry(flat, dims, attrs)]

    def _entry_by_entry(self, flat: Optionals, dims: Sequence[int | None], attrs: A) -> Tensors:
        pairs = list(zip(flat, dims, strict=True))
        size = next(tensor.shape[dim] for tensor, dim in pairs if tensor is not None and dim is not None)
        columns = [[tensor] * size if tensor is None or dim is None else tensor.unbind(dim) for tensor, dim in pairs]
        results = [self(self._op.unflatten(entry), attrs) for entry in zip(*columns, strict=True)]
        return [torch.stack(each) for each in zip(*results, strict=True)]


def mutated(op: Op[T, A], tensors: T, attrs: A) -> dict[str, Tensor]:
    return {name: getattr(tensors, name) for name in op.mutates(attrs) if getattr(tensors, name) is not None}


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """Moves vmap's dimension to the front. A tensor that lacks it is repeated."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
