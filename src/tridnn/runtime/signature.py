"""A launch's arguments, sorted into what the compiler sees and what each call passes.

Triton's own launcher specialises on the values of integers, which compiles a new binary for many a new shape.
Here a binary depends only on what the schedule declares.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tridnn.core.errors import KernelError
from tridnn.core.schedule import Constant, Integer, Launch, Scalar, TensorMap, View
from tridnn.core.tensors import ALIGNMENT, DTYPE_NAMES

Path = tuple[int, ...]  # a parameter's position, then positions within its tuples
Leaf = View | TensorMap | Integer | Constant | Scalar | float

TRITON_TYPES = DTYPE_NAMES | {torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64"}
TRITON_TYPES |= {torch.int8: "i8", torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5"}
MAX_SWIZZLE_BYTES = 128


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else tuple(items)


def _as_leaf(value: Any) -> Leaf:
    if value is None or isinstance(value, bool | str):
        return Constant(value)
    return Integer(value) if isinstance(value, int) else value


@functools.cache
def _constexpr_names(function: Callable[..., None]) -> frozenset[str]:
    return frozenset(name for name, hint in function.__annotations__.items() if "constexpr" in str(hint))


def parameters(launch: Launch) -> dict[str, Any]:
    """The arguments in the kernel's order, with every leaf a `Leaf`."""
    names, constexprs = launch.kernel.arg_names, _constexpr_names(launch.kernel.fn)
    if odd := set(names) ^ set(launch.arguments):
        raise KernelError(f"{launch.name}: its parameters and its arguments differ in {sorted(odd)}")
    return {
        name: Constant(launch.arguments[name]) if name in constexprs else map_leaves(_as_leaf, launch.arguments[name])
        for name in names
    }


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from leaves(item, (*path, position))
    else:
        yield path, value


def run_time_leaves(launch: Launch) -> list[Leaf]:
    return [leaf for _, leaf in leaves(tuple(parameters(launch).values())) if not isinstance(leaf, Constant)]


def swizzle_bytes(tensor_map: TensorMap) -> int:
    return min(tensor_map.box[-1] * tensor_map.view.dtype.itemsize, MAX_SWIZZLE_BYTES)


def type_name(leaf: Leaf) -> str:
    match leaf:
        case Constant():
            return "constexpr"
        case Integer(value=value, int64_index=int64_index):
            return "i64" if int64_index or not -(2**31) <= value < 2**31 else "i32"
        case View(dtype=dtype):
            return f"*{TRITON_TYPES[dtype]}"
        case TensorMap(view=view, box=(*outer, inner)):
            block = [1] * (len(outer) - 1) + [math.prod(outer), inner]
            layout = f"NVMMASharedLayout({swizzle_bytes(leaf)}, {8 * view.dtype.itemsize}, {len(block)})"
            return f"tensordesc<{TRITON_TYPES[view.dtype]}{block},{layout}>"
    return "fp32"


def _divisor(leaf: Leaf) -> int:
    if isinstance(leaf, View):
        return ALIGNMENT if leaf.aligned else 1
    return leaf.multiple_of if isinstance(leaf, Integer) else 1


@dataclass(frozen=True)
class Signature:
    """All that decides a binary. Launches with equal signatures share one."""

    kernel: Any = field(compare=False)  # to hash it, Triton would parse its source and that of all it calls
    function: Callable[..., None] = field(repr=False)  # the kernel's Python function, which stands for it
    types: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[Path, Any], ...]
    divisors: tuple[tuple[Path, int], ...]
    warps: int
    stages: int
    cooperative: bool

    @staticmethod
    def of(launch: Launch) -> Signature:
        named = parameters(launch)
        flat = list(leaves(tuple(named.values())))
        return Signature(
            launch.kernel,
            launch.kernel.fn,
            tuple((name, map_leaves(type_name, value)) for name, value in named.items()),
            tuple((path, leaf.value) for path, leaf in flat if isinstance(leaf, Constant)),
            tuple((path, _divisor(leaf)) for path, leaf in flat if _divisor(leaf) > 1),
            launch.warps,
            launch.stages,
            launch.cooperative,
        )
