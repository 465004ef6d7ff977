"""Turns a module's `forward` into an FX graph, if its bytecode shows that the graph does all that the function does.

The graph takes the input, and then each attribute of the module that the function names. A layer is called as a value,
so hooks and later changes to it hold. An attribute that is a constant may steer branches, and gives its own graph.
"""

from __future__ import annotations

import dis
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

CONSTANTS = (type(None), bool, int, float, str)
VARIABLES = (nn.Module, Tensor)
# The beginnings of the instructions' names that compute, call and branch. None of them stores, loops or catches.
_HARMLESS = (
    *("RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "POP_TOP", "COPY", "SWAP", "RETURN_VALUE", "RETURN_CONST"),
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"),
    *("PUSH_NULL", "PRECALL", "CALL", "KW_NAMES", "BINARY_", "UNARY_", "COMPARE_OP", "BUILD_TUPLE", "BUILD_SLICE"),
    *("TO_BOOL", "POP_JUMP", "JUMP_FORWARD", "JUMP_IF"),
)
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class UntraceableError(Exception):
    """Its text completes "because its forward ..."."""


class InPlaceProxy(fx.Proxy):
    """FX's own takes `a += b` for `a = a + b`."""

    def _in_place(self, other: object, function: Callable[..., object]) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in _OPERATORS:
    setattr(
        InPlaceProxy,
        f"__i{_name}__",
        functools.partialmethod(InPlaceProxy._in_place, function=getattr(operator, f"i{_name}")),
    )


class _Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return InPlaceProxy(node, self)


@functools.cache
def attribute_names(forward: Callable[..., object]) -> tuple[str, ...]:
    """The attributes that it reads of its module. Raises unless they and its input are all that it depends on."""
    if not isinstance(forward, FunctionType) or forward.__code__.co_argcount != 2 or forward.__kwdefaults__:
        raise UntraceableError("does not take exactly one input")
    return tuple(dict.fromkeys(_checked_reads(forward)))


def _checked_reads(forward: FunctionType) -> Iterator[str]:
    code = [each for each in dis.get_instructions(forward) if each.opname != "EXTENDED_ARG"]
    this = forward.__code__.co_varnames[0]

    def reads_attribute(place: int) -> bool:
        """Whether the instruction there is the second of `self.name`."""
        before, own = code[place - 1], code[place]
        loaded = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
        return "LOAD_FAST" in before.opname and loaded == this and own.opname in _LOADS_ATTRIBUTE

    for place, instruction in enumerate(code):
        name = instruction.opname
        if not name.startswith(_HARMLESS):
            raise UntraceableError(f"does more than compute and call ({name})")
        if name == "LOAD_GLOBAL" and not _is_operator(forward.__globals__.get(instruction.argval), code[place + 1 :]):
            raise UntraceableError(f"uses `{instruction.argval}` for more than one of PyTorch's operators")
        if name.endswith("NONE") and (instruction.is_jump_target or not reads_attribute(place - 1)):
            raise UntraceableError("compares a result with None")
        if reads_attribute(place):
            yield instruction.argval


def _is_operator(value: object, following: Sequence[dis.Instruction]) -> bool:
    """Whether a global and the instructions after it load a function of tensors. Any other would run only once."""
    if isinstance(value, ModuleType) and following[0].opname in _LOADS_ATTRIBUTE:
        member = getattr(value, following[0].argval, None)
        if isinstance(member, ModuleType):
            return _is_operator(member, following[1:])
        return callable(member) and member in torch.overrides.get_testing_overrides()
    return False


def trace(forward: Callable[..., object], names: Sequence[str], constants: dict[str, object]) -> fx.Graph:
    graph = fx.Graph()
    tracer = _Tracer(graph)
    x, *inputs = (tracer.proxy(graph.placeholder(f"input{place}")) for place in range(1 + len(names)))
    try:
        if forward is nn.Sequential.forward:
            result: Any = functools.reduce(lambda x, layer: layer(x), inputs, x)
        else:
            result = forward(SimpleNamespace(**dict(zip(names, inputs, strict=True)) | constants), x)
        graph.output(tracer.create_arg(result))
    except Exception as error:
        raise UntraceableError(f"cannot be traced: {error}") from None
    if any(node.target is getattr and node.args[1] != "shape" for node in graph.nodes):
        raise UntraceableError("reads an attribute of a layer or of a tensor")
    return graph
