"""The operators by which a compiled graph runs any Op, with outputs in the layouts that the pass chose.

They are overridden as aten's are. So they have the native replay, and `disable` gives them to PyTorch.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from tridnn.bindings import launch
from tridnn.bindings.entries import overrides
from tridnn.bindings.op import Meta, Op, Optionals, Tensors
from tridnn.core import compat
from tridnn.core.tensors import DTYPE_NAMES, DTYPES
from tridnn.ops.conv import op as conv_op
from tridnn.ops.conv_norm import op as conv_norm_op
from tridnn.ops.norm import op as norm_op
from tridnn.ops.pool import op as pool_op

OPS: dict[str, Op[Any, Any]] = {
    op.name: op
    for module in (conv_op, norm_op, conv_norm_op, pool_op)
    for op in vars(module).values()
    if isinstance(op, Op)
}

_library = torch.library.Library("tridnn", "FRAGMENT")


def step_text(op: Op[Any, Any], attrs: tuple[Any, ...], outputs: Sequence[tuple[torch.dtype, bool]]) -> str:
    """`outputs` gives each one's dtype, and whether it is channels-last."""
    layouts = [(DTYPE_NAMES.get(dtype), is_last) for dtype, is_last in outputs]
    return json.dumps([op.name, msgspec.to_builtins(attrs), layouts], separators=(",", ":"))  # msgspec has no infinity


@functools.lru_cache(maxsize=4096)
def _parsed(step: str) -> tuple[Op[Any, Any], tuple[Any, ...]]:
    name, attrs, layouts = json.loads(step)
    op = OPS[name]

    def infer(tensors: Any, attrs: Any) -> dict[str, Meta]:
        outputs = zip(op.infer(tensors, attrs).items(), layouts, strict=True)
        return {key: Meta.dense(old.shape, DTYPES.get(dtype, old.dtype), last) for (key, old), (dtype, last) in outputs}

    fields: Any = {field.name: getattr(op, field.name) for field in dataclasses.fields(Op)}
    return Op(**fields | {"infer": infer}), msgspec.convert(attrs, op.attrs)


def unpack(tensors: Optionals, updated: Tensors, step: str) -> tuple[Op[Any, Any], Any, Any]:
    op, attrs = _parsed(step)
    return op, op.tensors(*tensors)._replace(**dict(zip(op.mutates(attrs), updated, strict=False))), attrs


def _returned(outputs: Tensors) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _by_our_kernels(*arguments: Any) -> object:
    return _returned(launch.run(*unpack(*arguments)))


@compat.untraced
def _by_pytorch(*arguments: Any) -> object:
    op, tensors, attrs = unpack(*arguments)
    with torch.autocast(tensors[0].device.type, enabled=False):
        return _returned(op.eager_as_inferred(tensors, attrs))


def _fake(*arguments: Any) -> object:
    op, tensors, attrs = unpack(*arguments)
    return _returned([meta.empty(tensors[0]) for meta in op.infer(tensors, attrs).values()])


def _define(outputs: int) -> Any:
    name, returns = f"call{outputs}", ", ".join(["Tensor"] * outputs)
    schema = f"{name}(Tensor?[] tensors, Tensor(a!)[] updated, str step) -> ({returns})"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, _by_pytorch, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"tridnn::{name}", _fake, lib=_library)
    overrides(f"tridnn::{name}")(_by_our_kernels)
    return getattr(torch.ops.tridnn, name).default


# By the number of outputs, since Inductor refuses an operator that both mutates and returns a list.
CALLS = {outputs: _define(outputs) for outputs in range(1, 6)}
