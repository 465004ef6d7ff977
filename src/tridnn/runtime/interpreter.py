"""Runs kernels on CPU memory in Triton's interpreter, mended so that it is right for every dtype.

As it comes, the interpreter computes on the bits of bf16 as if they were integers, it rounds fp8 wrongly and knows
none of its NaNs, and on Triton 3.6 it fails at a run-time loop bound under NumPy 2.4. It also spends most of its time
on types rather than on values. Mending that takes Triton's private names, so they are all in this module.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from tridnn.core.schedule import Constant, Integer, Launch, Scalar, View
from tridnn.core.tensors import rounded_to
from tridnn.runtime.signature import Leaf, map_leaves, parameters, type_name

_Builder, _Handle = stock.InterpreterBuilder, stock.TensorHandle
_FUNCTION_TYPES = (JITFunction, stock.InterpretedFunction)
_LOCK = threading.Lock()  # interpreting rewires triton.language for the whole process
_tensor_attributes: dict[str, dict[str, Any]] = {}  # by the name of the tensor's type
_block_type_attributes: dict[tuple[Any, ...], dict[str, Any]] = {}  # by dtype and shape
_numpy_dtypes: dict[str, Any] = {}  # by the name of Triton's

_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_INTEGERS = {"int32", "int64"}
_NUMBERS, _BITS = _INTEGERS | {"fp32", "fp64"}, _INTEGERS | {"int1"}
# How NumPy computes each operator, and the dtypes for which that is all that Triton does.
_OPERATORS: dict[str, tuple[Callable[..., Any], set[str]]] = {
    "__add__": (np.add, _NUMBERS),
    "__radd__": (np.add, _INTEGERS),
    "__sub__": (np.subtract, _NUMBERS),
    "__mul__": (np.multiply, _NUMBERS),
    "__rmul__": (np.multiply, _INTEGERS),
    "__floordiv__": (lambda left, right: (left - np.fmod(left, right)) // right, _INTEGERS),  # toward zero, as in C
    "__mod__": (np.fmod, _INTEGERS),
    "__and__": (np.bitwise_and, _BITS),
    "__or__": (np.bitwise_or, _BITS),
    "__lt__": (np.less, _NUMBERS),
    "__le__": (np.less_equal, _NUMBERS),
    "__gt__": (np.greater, _NUMBERS),
    "__ge__": (np.greater_equal, _NUMBERS),
    "__eq__": (np.equal, _NUMBERS),
}


def _widened(handle: Any) -> Any:
    if fp8 := _FP8.get(handle.dtype.scalar.name):
        return _Handle(torch.from_numpy(np.array(handle.data)).view(fp8).float().numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return _Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_bfloat16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return _Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _as_fp8(values: Any, dtype: Any) -> Any:
    rounded = rounded_to(torch.from_numpy(np.array(values, dtype=np.float32)), _FP8[dtype.name])
    return _Handle(rounded.view(torch.uint8).numpy(), dtype)


def _through_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    """Mends a method whose first three operands and result have one dtype."""

    def mended(builder: Any, *operands: Any) -> Any:
        if operands[0].dtype.scalar != tl.bfloat16:
            return method(builder, *operands)
        return _as_bfloat16(method(builder, *map(_widened, operands[:3]), *operands[3:]).data)

    return mended


def _sum(reduction: Any, values: Any, stock_sum: Callable[..., Any] = stock.ReduceOps.sum) -> Any:
    if values.dtype != tl.bfloat16:
        return stock_sum(reduction, values)
    return stock_sum(reduction, values.to(tl.float32)).to(tl.bfloat16)


def _dtype_mends() -> dict[str, Callable[..., Any]]:
    stock_cast, stock_dot, stock_binary = _Builder.cast_impl, _Builder.create_dot, _Builder.binary_op

    def cast(builder: Any, source: Any, dtype: Any) -> Any:
        source = _widened(source)
        if dtype.scalar.name in _FP8:
            return _as_fp8(source.data, dtype.scalar)
        return _as_bfloat16(source.data) if dtype.scalar == tl.bfloat16 else stock_cast(builder, source, dtype)

    def binary(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        result = stock_binary(builder, _widened(left), _widened(right), operation)
        if result.data.dtype == np.bool_:  # it has the operands' type, which a broadcast would convert it to
            return _Handle(result.data, tl.int1)
        return _as_bfloat16(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def negate(builder: Any, value: Any) -> Any:
        if value.dtype.scalar == tl.bfloat16:
            return _as_bfloat16(-_widened(value).data)
        return _Handle(-value.data, value.dtype.scalar)

    return {
        "cast_impl": cast,
        "create_fp_to_fp": lambda builder, source, dtype, rounding: cast(builder, source, dtype),
        "binary_op": binary,
        "create_fneg": negate,
        "create_fma": _through_float32(_Builder.create_fma),
        "create_clampf": _through_float32(_Builder.create_clampf),
        "create_dot": lambda builder, left, right, *rest: stock_dot(builder, _widened(left), _widened(right), *rest),
        "get_bf16": lambda builder, value: _as_bfloat16([value]),
    }


def _init_tensor(tensor: Any, handle: Any, type: Any, stock_init: Callable[..., None] = tl.tensor.__init__) -> None:
    """Triton derives the same attributes from the same type for each intermediate value, at more than NumPy's cost."""
    if type.name not in _tensor_attributes:
        stock_init(tensor, None, type)
        _tensor_attributes[type.name] = vars(tensor)
    tensor.__dict__ = _tensor_attributes[type.name] | {"handle": handle}


def _init_block_type(block: Any, element_ty: Any, shape: Any, stock_init: Any = tl.block_type.__init__) -> None:
    if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in _block_type_attributes:
        stock_init(block, element_ty, shape)
        _block_type_attributes[key] = vars(block)
    block.__dict__ = _block_type_attributes[key]


def _block(data: Any, dtype: Any) -> Any:
    return tl.tensor(_Handle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _broadcast(semantic: Any, *pair: Any) -> Any:
    shapes = [each.handle.data.shape if each.type.is_block() else () for each in pair]
    both = shapes[0] if shapes[0] == shapes[1] else np.broadcast(*(each.handle.data for each in pair)).shape
    return [
        each if shape == both else _block(np.full(both, each.handle.data), each.dtype)
        for each, shape in zip(pair, shapes, strict=True)
    ]


def _numpy_dtype(dtype: Any, stock_dtype: Callable[..., Any] = stock._get_np_dtype) -> Any:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = stock_dtype(dtype)
    return _numpy_dtypes[dtype.name]


@functools.cache
def _address_space(dtype: Any) -> Any:
    """All memory as an array, whose element i is the value at address i + 1. NumPy takes no null pointer."""
    layout = {"version": 3, "typestr": dtype.str, "data": (1, True), "shape": (2**57,), "strides": (1,)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _load(addresses: Any, mask: Any, other: Any, dtype: Any) -> Any:
    """Triton's copies element by element, which takes ten times as long."""
    values, mask = other.astype(dtype, order="C"), mask.astype(np.bool_, copy=False)
    values[mask] = _address_space(dtype)[addresses.view(np.int64)[mask] - 1]
    return values


def _direct(stock_operator: Any, compute: Callable[..., Any], dtypes: Container[str]) -> Callable[..., Any]:
    """An operator that goes straight to NumPy where Triton would promote nothing, as in most index arithmetic."""

    def operator(left: Any, right: Any, _semantic: Any = None) -> Any:
        dtype, is_block = left.dtype, left.type.is_block()
        other = right.value if type(right) is tl.constexpr else right
        if dtype.name not in dtypes:
            return stock_operator(left, right)
        if type(other) is tl.tensor and other.dtype.name == dtype.name:
            data, is_block = compute(left.handle.data, other.handle.data), is_block or other.type.is_block()
        elif type(other) is int and dtype.name in _INTEGERS and -(2**31) <= other < 2**31:
            data = compute(left.handle.data, other)
        else:
            return stock_operator(left, right)
        dtype = tl.int1 if data.dtype == np.bool_ else dtype
        return _block(data, dtype) if is_block else tl.tensor(_Handle(data, dtype), dtype)

    return operator


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return stock.InterpretedFunction(function).rewrite()


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return _rewritten(function.fn)(*arguments, **keywords)


@functools.cache
def _language_patches() -> list[tuple[Any, str, Any]]:
    """Each owner, name and replacement. Finding them takes longer than most launches, so it is done once."""
    scope = stock._patch_lang(_call)  # it patches the modules that the function's globals name: here, tl
    try:
        stock._patch_builtin(tl.core, stock.interpreter_builder, scope)
        stock._patch_lang_core(tl.core, scope)
        scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        for function_type in _FUNCTION_TYPES:
            scope.set_attr(function_type, "__call__", _call)
        for name, method in list(vars(tl.tensor).items()):
            if isinstance(method, _FUNCTION_TYPES):
                scope.set_attr(tl.tensor, name, functools.partialmethod(functools.partial(_call, method)))
        scope.set_attr(stock.ReduceOps, "sum", _sum)
        # The rest only save time. The overflow checks are computed and then thrown away.
        scope.set_attr(stock.TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
        scope.set_attr(stock.TritonSemantic, "broadcast_impl_value", _broadcast)
        scope.set_attr(stock, "_get_np_dtype", _numpy_dtype)
        scope.set_attr(stock._interpreter, "load", _load)
        scope.set_attr(tl.tensor, "__init__", _init_tensor)
        scope.set_attr(tl.block_type, "__init__", _init_block_type)
        for name, (compute, dtypes) in _OPERATORS.items():
            scope.set_attr(tl.tensor, name, _direct(getattr(tl.tensor, name), compute, dtypes))
        return [(owner, name, vars(owner)[name]) for owner, name in dict.fromkeys(c[:2] for c in scope._changes)]
    finally:
        scope.restore()


@contextmanager
def _mended_language() -> Iterator[None]:
    """Makes triton.language compute at once, on NumPy arrays, and puts it back afterwards."""
    scope = stock._LangPatchScope()
    try:
        for owner, name, replacement in _language_patches():
            scope.set_attr(owner, name, replacement)
        for name, mend in _dtype_mends().items():
            scope.set_attr(_Builder, name, mend)
        with np.errstate(all="ignore"):
            yield
    finally:
        scope.restore()


def _argument(leaf: Leaf, buffers: Mapping[str, int]) -> Any:
    if isinstance(leaf, Constant):
        return leaf.value
    if isinstance(leaf, View):
        data = np.array([buffers[leaf.buffer] + leaf.byte_offset], np.uint64)
    elif isinstance(leaf, Integer):
        data = np.array([leaf.value], np.int64 if type_name(leaf) == "i64" else np.int32)
    else:
        data = np.array([leaf.value(buffers) if isinstance(leaf, Scalar) else leaf], np.float32)
    dtype = tl.str_to_ty(type_name(leaf), None)
    return tl.tensor(_Handle(data, dtype), dtype)


def interpret(launch: Launch, buffers: Mapping[str, int], stream: int = 0) -> None:
    grid = (*launch.grid, 1, 1)[:3]
    with _LOCK, _mended_language():
        arguments = map_leaves(lambda leaf: _argument(leaf, buffers), tuple(parameters(launch).values()))
        stock.interpreter_builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            stock.interpreter_builder.set_grid_idx(*program)
            _call(launch.kernel, *arguments)
