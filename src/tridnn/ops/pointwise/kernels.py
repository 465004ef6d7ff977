"""The pointwise kernel, and every function that it can apply."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tridnn.kernels.access import square_root
from tridnn.kernels.activations import DeviceActivation, activate, activation_gradient
from tridnn.kernels.indexing import Strided, address, unravel
from tridnn.kernels.pdl import pdl_wait


class DeviceTerm(NamedTuple):
    OPERATION: Any
    ARGUMENTS: Any
    activation: DeviceActivation


@triton.jit
def pointwise(
    operands: tl.tuple,
    result: Strided,
    terms: tl.tuple,
    row_shape: tl.tuple,
    columns: tl.tensor,
    first_program: tl.tensor,
    TERMS: tl.constexpr,  # Triton cannot take the length of a tuple that holds strings
    DOUBLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Evaluates an expression in registers. A program owns BLOCK_M rows by BLOCK_N columns.

    An operand whose base is no pointer is a counter: its addresses are its values. Bytes are booleans.
    """
    row_tile, column_tile = unravel(first_program + tl.program_id(0), (1, tl.cdiv(columns, BLOCK_N)))
    row = unravel(row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], row_shape)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    index, mask = row + (column,), (row[0] < row_shape[0]) & (column < columns)
    pdl_wait(PDL)
    values = ()  # type: Any
    for i in tl.static_range(len(operands)):
        values = values + (_read(operands[i], index, mask).to(tl.float64 if DOUBLE else tl.float32),)
    for i in tl.static_range(TERMS):
        values = values + (_apply(terms[i], values),)
    value = values[len(values) - 1]
    if result.base.dtype.element_ty == tl.uint8:
        value = value != 0
    tl.store(address(result, index), value.to(result.base.dtype.element_ty), mask)


@triton.jit
def _read(operand: Strided, index: tl.tuple, mask: tl.tensor) -> Any:
    value = address(operand, index)
    if operand.base.dtype.is_ptr():
        value = tl.load(value, mask, 0)
    return value


@triton.jit
def _apply(term: DeviceTerm, values: tl.tuple) -> Any:
    a = values[term.ARGUMENTS[0]]
    if term.OPERATION == "activation":
        value = activate(a, term.activation)
    elif term.OPERATION == "gradient":
        value = activation_gradient(a, values[term.ARGUMENTS[1]], term.activation)
    elif term.OPERATION == "binary_select":
        value = tl.where(values[term.ARGUMENTS[2]] != 0, a, values[term.ARGUMENTS[1]])
    elif len(term.ARGUMENTS) == 2:
        value = _binary(a, values[term.ARGUMENTS[1]], term.OPERATION)
    else:
        value = _unary(a, term.OPERATION)
    return value.to(a.dtype)


@triton.jit
def _unary(a: tl.tensor, OPERATION: tl.constexpr) -> Any:
    if OPERATION == "neg":
        value = a * -1
    elif OPERATION == "exp":
        value = tl.exp(a)
    elif OPERATION == "log":
        value = tl.log(a)
    elif OPERATION == "sqrt":
        value = square_root(a)
    elif OPERATION == "rsqrt":
        value = _divide(1.0, square_root(a))
    elif OPERATION == "reciprocal":
        value = _divide(1.0, a)
    elif OPERATION == "erf":
        value = tl.erf(a)
    elif OPERATION == "sin":
        value = tl.sin(a)
    elif OPERATION == "tan":
        value = _divide(tl.sin(a), tl.cos(a))
    elif OPERATION == "ceil":
        value = tl.ceil(a)
    elif OPERATION == "floor":
        value = tl.floor(a)
    elif OPERATION == "logical_not":
        value = a == 0
    return value


@triton.jit
def _binary(a: tl.tensor, b: tl.tensor, OPERATION: tl.constexpr) -> Any:
    if OPERATION == "add":
        value = a + b
    elif OPERATION == "sub":
        value = a - b
    elif OPERATION == "mul":
        value = a * b
    elif OPERATION == "div":
        value = _divide(a, b)
    elif OPERATION == "min":
        value = tl.minimum(a, b, tl.PropagateNan.ALL)
    elif OPERATION == "max":
        value = tl.maximum(a, b, tl.PropagateNan.ALL)
    elif OPERATION == "add_square":
        value = a + b * b
    elif OPERATION == "cmp_eq":
        value = a == b
    elif OPERATION == "cmp_neq":
        value = a != b
    elif OPERATION == "cmp_gt":
        value = a > b
    elif OPERATION == "cmp_ge":
        value = a >= b
    elif OPERATION == "cmp_lt":
        value = a < b
    elif OPERATION == "cmp_le":
        value = a <= b
    elif OPERATION == "logical_and":
        value = (a != 0) & (b != 0)
    elif OPERATION == "logical_or":
        value = (a != 0) | (b != 0)
    return value


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> Any:
    return a / b if b.dtype == tl.float64 else tl.div_rn(a, b)
