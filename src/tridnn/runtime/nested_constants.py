"""Mends Triton 3.6, which silently turns a constexpr into None if it lies in a tuple within a tuple.

A function's arguments are filled in leaf by leaf, and only the innermost tuple's type learns of a constant. After a
run-time `if` or `for`, the arguments are rebuilt from the outermost type. The mend only brings types up to date.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction


def _retyped(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value], value.type.fields)
    return value


@functools.cache
def mend() -> None:
    if triton.__version__.startswith("3.6."):
        deserialize = ASTFunction.deserialize
        ASTFunction.deserialize = lambda *arguments: _retyped(deserialize(*arguments))
