"""Reads and writes a tensor."""

from __future__ import annotations

import msgspec
import torch

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import ALIGNMENT
from tridnn.formats.hipdnn.fields import TYPE_NAMES, Json, converted, dtype_named, without
from tridnn.ir.blame import blamed_on
from tridnn.ir.tensors import INTEGERS, GraphTensor

_VALUE_TYPES = {"half": "Float16Value", "bfloat16": "BFloat16Value", "float": "Float32Value", "double": "Float64Value"}
_VALUE_TYPES |= {"int32": "Int32Value", "int64": "Int64Value", "boolean": "BoolValue"}
_SCALAR_TYPES = {value_type: name for name, value_type in _VALUE_TYPES.items()}
_OPTIONAL_KEYS = ("value_type", "is_runtime_pass_by_value", "alignment")  # written back if they were given


class _Tensor(msgspec.Struct):
    uid: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    name: str = ""
    data_type: str = "unset"
    virtual: bool = False
    value: float | bool | None = None
    value_type: str | None = None
    is_runtime_pass_by_value: bool = False
    alignment: int = ALIGNMENT


def tensor_label(entry: Json) -> str:
    return f"tensor {entry.get('name', '')!r} (uid {entry.get('uid')})"


def read_tensor(entry: Json, io_type: str, intermediate_type: str) -> GraphTensor:
    with blamed_on(tensor_label(entry)):
        tensor = converted(entry, _Tensor)
        if tensor.value_type == "Float8Value":  # whose `value` is the raw bits
            raise InvalidArgumentError("a scalar cannot have 8 bits: give it a wider type")
        default = intermediate_type if tensor.virtual else io_type
        # A scalar is as wide as its value: the graph's 16-bit type would lose an epsilon.
        dtype = dtype_named(tensor.data_type, _SCALAR_TYPES.get(tensor.value_type or "", default))
        if dtype is None:
            raise InvalidArgumentError("neither it nor the graph sets its data type")
    return GraphTensor(
        tensor.uid,
        tensor.dims,
        tensor.strides,
        dtype,
        tensor.virtual,
        tensor.name,
        None if tensor.value is None else float(tensor.value),
        runtime=tensor.is_runtime_pass_by_value,
        alignment=tensor.alignment,
        other_keys=without(entry, set(_Tensor.__struct_fields__).difference(_OPTIONAL_KEYS)),
    )


def write_tensor(tensor: GraphTensor) -> Json:
    type_name = TYPE_NAMES[tensor.dtype]
    entry: Json = {"uid": tensor.uid, "name": tensor.name, "data_type": type_name}
    entry |= {"dims": tensor.dims, "strides": tensor.strides, "virtual": tensor.virtual}
    if tensor.value is not None:
        kind = bool if tensor.dtype == torch.bool else int if tensor.dtype in INTEGERS else float
        entry |= {"value_type": _VALUE_TYPES[type_name], "value": kind(tensor.value)}
    if tensor.runtime:
        entry["is_runtime_pass_by_value"] = True
    if tensor.alignment != ALIGNMENT:
        entry["alignment"] = tensor.alignment
    return entry | dict(tensor.other_keys)
