"""What the readers of tensors and of nodes share: typed fields, data types, and keys that must not be ignored."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TypeVar

import msgspec
import torch

from tridnn.core.errors import InvalidArgumentError

Json = dict[str, object]
T = TypeVar("T")

_DTYPES = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
_DTYPES |= {"int32": torch.int32, "int64": torch.int64, "boolean": torch.bool}
_DTYPES |= {"int8": torch.int8, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
TYPE_NAMES = {None: "unset"} | {dtype: name for name, dtype in _DTYPES.items()}


def converted(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(str(error)) from None


def without(entry: Json, keys: Container[str]) -> Json:
    return {key: value for key, value in entry.items() if key not in keys}


def dtype_named(name: str, default: str) -> torch.dtype | None:
    name = default if name == "unset" else name
    if name != "unset" and name not in _DTYPES:
        raise InvalidArgumentError(f"tridnn has no data type {name!r}; it has {', '.join(_DTYPES)}")
    return _DTYPES.get(name)


def is_reference(key: str) -> bool:
    return key.endswith("_uid")


def refuse_keys(entry: Json, changes_result: Callable[[str], bool]) -> None:
    for key, value in entry.items():
        if value is not None and changes_result(key):
            raise InvalidArgumentError(f"tridnn does not take {key!r} here, and ignoring it would change the result")
