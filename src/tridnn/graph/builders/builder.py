"""Declares tensors, and appends nodes to them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integers, as_real
from tridnn.core.tensors import ALIGNMENT, TensorSpec, dense_strides
from tridnn.ir.blame import blamed_on
from tridnn.ir.nodes.node import Node, node_label
from tridnn.ir.tensors import GraphTensor, look_up
from tridnn.ir.validation import check_node


def given(**optional: int | None) -> dict[str, int]:
    return {role: uid for role, uid in optional.items() if uid is not None}


class Builder:
    def __init__(self) -> None:
        self._tensors: dict[int, GraphTensor] = {}
        self._nodes: list[Node] = []

    @property
    def tensors(self) -> Mapping[int, GraphTensor]:
        """The tensors by uid. Each has `name`, `dims`, `strides`, `dtype`, `virtual`, `value` and `empty(device)`."""
        return MappingProxyType(self._tensors)

    def tensor(
        self,
        dims: Sequence[int],
        dtype: torch.dtype = torch.float32,
        strides: Sequence[int] | None = None,
        *,
        virtual: bool = False,
        name: str = "",
        uid: int | None = None,
        alignment: int = ALIGNMENT,
    ) -> int:
        """Declares a tensor. Dims are N, C, then space; the layout is in the strides, by default contiguous."""
        dims = as_integers("dims", dims)
        strides = dense_strides(dims) if strides is None else as_integers("strides", strides)
        uid = self._free_uid() if uid is None else uid
        return self._declare(GraphTensor(uid, dims, strides, dtype, virtual, name, alignment=alignment))

    def tensor_like(self, tensor: Tensor, *, name: str = "", uid: int | None = None) -> int:
        if not isinstance(tensor, Tensor):
            raise InvalidArgumentError(f"tensor_like takes a tensor, not {type(tensor).__name__}")
        spec = TensorSpec.of(tensor)
        alignment = ALIGNMENT if spec.aligned else spec.dtype.itemsize
        return self.tensor(spec.shape, spec.dtype, spec.strides, name=name, uid=uid, alignment=alignment)

    def scalar(
        self, value: float | None = None, dtype: torch.dtype = torch.float32, *, name: str = "", runtime: bool = False
    ) -> int:
        """Declares a scalar. With `runtime` or with no value, `execute` takes its value, and `value` is the default."""
        value, runtime = (None, True) if value is None else (as_real("value", value), bool(runtime))
        return self._declare(GraphTensor(self._free_uid(), (1,), (1,), dtype, name=name, value=value, runtime=runtime))

    def output(self, uid: int, dtype: torch.dtype | None = None, strides: Sequence[int] | None = None) -> int:
        """Makes a virtual tensor the caller's, optionally with another dtype or layout."""
        tensor = look_up(uid, self._tensors)
        strides = tensor.strides if strides is None else as_integers("strides", strides)
        tensor = replace(tensor, virtual=False, dtype=dtype or tensor.dtype, strides=strides)
        if tensor.spec.overlaps_itself:
            raise InvalidArgumentError(f"{tensor}: it is written, and its strides {strides} make elements overlap")
        self._tensors[uid] = tensor
        return uid

    def _free_uid(self) -> int:
        return next(uid for uid in itertools.count(len(self._tensors)) if uid not in self._tensors)

    def _declare(self, tensor: GraphTensor) -> int:
        if tensor.uid in self._tensors:
            raise InvalidArgumentError(f"{tensor}: its uid is repeated, and {self._tensors[tensor.uid]} has it first")
        self._tensors[tensor.uid] = tensor
        return tensor.uid

    def _spec(self, uid: int) -> TensorSpec:
        return look_up(uid, self._tensors).spec

    @contextmanager
    def _adding(self, name: str, kind: str) -> Iterator[str]:
        """Gives the name of the next node. A failure names it, and leaves the graph as it was."""
        name, count = name or f"{kind}_{len(self._nodes)}", len(self._tensors)
        try:
            with blamed_on(node_label(name, len(self._nodes))):
                yield name
        except Exception:
            while len(self._tensors) > count:
                self._tensors.popitem()
            raise

    def _add(
        self,
        kind: type[Node],
        name: str,
        inputs: Mapping[str, int],
        results: Mapping[str, TensorSpec],
        out: int | None,
        **fields: Any,
    ) -> tuple[int, ...]:
        """Appends a node, and declares its results by their roles."""
        dtype = self._arithmetic_dtype(*inputs.values())
        outputs = {} if out is None else {next(iter(results)): out}
        for role, spec in results.items():
            if role not in outputs:
                label = f"{name}_{role}" if outputs else name
                outputs[role] = self.tensor(spec.shape, spec.dtype, spec.strides, virtual=True, name=label)
        node = kind(name=name, position=len(self._nodes), inputs=inputs, outputs=outputs, compute_dtype=dtype, **fields)
        check_node(node, self._tensors)
        self._nodes.append(node)
        return tuple(outputs.values())

    def _arithmetic_dtype(self, *uids: int) -> torch.dtype:
        return torch.float64 if torch.float64 in [self._spec(uid).dtype for uid in uids] else torch.float32
