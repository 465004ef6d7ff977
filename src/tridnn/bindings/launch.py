"""The path of a call beneath autograd. A warm one is a look-up on the raw arguments and a replay."""

from __future__ import annotations

import functools
import threading
import typing
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from tridnn.bindings.deferring import caller, may_defer, rehearse
from tridnn.bindings.op import A, Op, Optionals, Specs, T, Tensors
from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError, NoSolverError, StillCompilingError, UnsupportedError
from tridnn.core.options import Env, Options, current_env
from tridnn.core.problem import Problem
from tridnn.core.tensors import ALIGNMENT, TensorSpec
from tridnn.planner import plans
from tridnn.planner.debug import program_type
from tridnn.runtime import stats
from tridnn.runtime.devices import common_device, device_refusal
from tridnn.runtime.program import Interface, Place, Program

_LEAST_SCALAR = 1e-30  # a scalar travels as two fp32 terms, and the second would underflow
_EXACT = Env(Options(), promises_bits=False, conv_tf32=False, rnn_tf32=False)


class Call(NamedTuple):
    program: Program
    tensors: Optionals
    scalars: Sequence[float]
    outputs: Tensors


class _Recorder(threading.local):
    calls: list[Call] | None = None  # a list while an override learns what the native replay is to repeat


recorder = _Recorder()


def run(op: Op[T, A], tensors: T, attrs: A) -> Tensors:
    """Runs our kernels on plain tensors. Raises UnsupportedError for a call that they do not take."""
    try:
        if not tensors[0].is_cuda and (reason := device_refusal(tensors[0].device)):
            raise unsupported(op, tensors, attrs, reason)
        return op.stage(functools.partial(_launch, op), tensors, attrs) if op.stage else _launch(op, tensors, attrs)
    except UnsupportedError as refusal:
        refusal.needs_atomics = op.needs_atomics(tensors, attrs)
        raise


def _launch(op: Op[T, A], tensors: T, attrs: A) -> Tensors:
    flat, env, fixed = op.flatten(tensors), current_env(), _count_fixed(op.attrs)
    if tensors[0].dtype is torch.float64 and any(0 < abs(each) < _LEAST_SCALAR for each in attrs[fixed:]):
        raise UnsupportedError(f"in fp64 the kernels take no scalar, such as eps, under {_LEAST_SCALAR}")
    parts: list[object] = [op, attrs[:fixed], env]
    for tensor in flat:  # a plain loop and a flat key: this is most of a warm call's time in Python
        if tensor is None:
            parts.append(None)
        else:
            parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, not tensor.data_ptr() % ALIGNMENT
    program = plans.programs.get(key := tuple(parts))
    if program is None:
        try:
            program = _plan(op, tensors, attrs, env)
        except StillCompilingError:
            if not caller.is_preparing:
                raise
            with suppress(RuntimeError):  # PyTorch refuses the call, or lacks the memory
                return rehearse(op, tensors, attrs)
            program = _plan(op, tensors, attrs, env, must_wait=True)
        if plans.is_final(program.device, env.options):
            plans.remember(plans.programs, key, program)
        else:
            program.is_replayable = False
    caller.has_stand_in = False  # a call of several launches cannot be handed over halfway
    outputs = program.run(flat, attrs[fixed:])
    stats.count_served(program.labels)
    if recorder.calls is not None:
        recorder.calls.append(Call(program, flat, attrs[fixed:], outputs))
    return outputs


@functools.cache
def _count_fixed(attrs: type) -> int:
    """How many attributes are in the key: all but the run-time scalars."""
    return sum(hint is not float for hint in typing.get_type_hints(attrs).values())


def describe(op: Op[T, A], tensors: T, attrs: A, env: Env) -> tuple[Specs, Sequence[Problem]]:
    """Validates a call, and gives its outputs and its problems."""
    if not op.takes_empty and not tensors[0].numel():
        raise UnsupportedError("the input is empty")
    outputs = {name: TensorSpec(*meta) for name, meta in op.infer(tensors, attrs).items()}
    named = zip(tensors._fields, tensors, strict=True)  # type: ignore[attr-defined]
    inputs = {name: TensorSpec.of(tensor) for name, tensor in named if isinstance(tensor, Tensor)}
    return outputs, op.problems(inputs | outputs, attrs, env)


def _plan(op: Op[T, A], tensors: T, attrs: A, env: Env, must_wait: bool = False) -> Program:
    flat = op.flatten(tensors)
    device = common_device(flat)
    outputs, problems = describe(op, tensors, attrs, env)
    fields, scalars = tensors._fields, attrs._fields[_count_fixed(op.attrs) :]  # type: ignore[attr-defined]
    sources = {name: place for place, name in enumerate(fields)}
    sources |= {f"new_{name}": sources[name] for name in op.mutates(attrs)}
    sources |= {name: len(flat) + place for place, name in enumerate(outputs)}
    parameters = iter(range(len(fields) - 1, len(flat)))  # the operands that no field names, in their order
    names = dict.fromkeys(name for problem in problems for name in (*problem.inputs, *problem.outputs))
    places = {name: Place(sources[name] if name in sources else next(parameters)) for name in names}
    try:
        defers = not must_wait and may_defer(problems, device, env.options)
        solvers, schedule = plans.plan_call(problems, device, env.options, _needs_grad(tensors), defers)
        solved = dict(zip(problems, solvers, strict=True))
        interface = Interface(len(flat), list(outputs.values()), places, scalars)
        return program_type(env.options)(solved, schedule, interface, device)
    except InvalidArgumentError as fault:  # the call is valid, so this must not become a fallback
        raise NoSolverError(*fault.args) from fault


def _needs_grad(tensors: T) -> list[str]:
    if not (torch.is_grad_enabled() or compat.in_function_forward()):
        return []
    named = zip(tensors._fields, tensors, strict=True)  # type: ignore[attr-defined]
    return [name for name, tensor in named if isinstance(tensor, Tensor) and tensor.requires_grad]


def check_one_device(flat: Optionals) -> None:
    """Integers, such as the lengths of sequences, may still be on the CPU."""
    common_device([flat[0], *(tensor for tensor in flat if tensor is not None and tensor.is_floating_point())])


def unsupported(op: Op[T, A], tensors: T, attrs: A, reason: str) -> UnsupportedError:
    """The refusal of a call, with its problem strings. An invalid call raises, as on its way to our kernels."""
    flat, refusal = op.flatten(tensors), UnsupportedError(reason)
    refusal.needs_atomics = op.needs_atomics(tensors, attrs)
    if not any(tensor is not None and tensor.is_nested for tensor in flat):
        check_one_device(flat)
        kinds = (None if tensor is None else (tensor.shape, tensor.dtype) for tensor in flat)
        refusal.layers = _layers(op, attrs, *kinds)
    return refusal


@functools.lru_cache(maxsize=1024)
def _layers(op: Op[T, A], attrs: A, *kinds: tuple[torch.Size, torch.dtype] | None) -> list[str]:
    with compat.outside_torch_func():
        stand_ins = [kind and torch.empty(kind[0], dtype=kind[1], device="meta") for kind in kinds]
        return [str(problem) for problem in describe(op, op.unflatten(stand_ins), attrs, _EXACT)[1]]
