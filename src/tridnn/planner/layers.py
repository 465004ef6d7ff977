"""Autograd, torch.compile and the fallback, written once for primitives with one forward and one backward call."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_variadic

from tridnn.core.options import changes_in_force, resumed
from tridnn.core.problem import Problem
from tridnn.planner.calls import call
from tridnn.planner.operators import Derivatives, define, entries, is_differentiated, is_direct, is_foreign, untraced
from tridnn.planner.routing import fall_back, obstacle, pytorch_operators
from tridnn.runtime.devices import interpreting

Operand = Tensor | None
Gradients = Sequence[Operand]


class Layer(ABC):
    """Its inputs are `arity` tensors, of which all but the first may be None, and a NamedTuple of settings.

    The first output is the differentiable one.
    """

    name: ClassVar[str]
    arity: ClassVar[int] = 1
    kept_count: ClassVar[int] = 1  # tensors that `kept` gives
    settings_type: ClassVar[Any]
    settings_schema: ClassVar[str]
    describe: ClassVar[Any]  # a static method: the forward problem, from the settings and the inputs

    def forward(self, settings: Any, *inputs: Any) -> Sequence[Tensor]:
        return call(self.describe, settings, *inputs)

    @abstractmethod
    def kept(self, settings: Any, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> Sequence[Operand]:
        """What the backward call needs."""

    @abstractmethod
    def backward(self, settings: Any, wanted: Sequence[bool], dy: Tensor, *kept: Any) -> Gradients:
        """A gradient for each input where it is wanted, and otherwise None."""

    @abstractmethod
    def empty_outputs(self, settings: Any, *inputs: Any) -> Sequence[Tensor]: ...

    @abstractmethod
    def empty_gradients(self, settings: Any, dy: Tensor, *kept: Any) -> Gradients: ...

    @abstractmethod
    def by_pytorch(self, settings: Any, *inputs: Any) -> Sequence[Tensor]: ...

    def differentiable_backward(self, settings: Any, wanted: Sequence[bool], dy: Tensor, *kept: Any) -> Gradients:
        """For derivatives of a higher order. As it stands, it needs `kept` to start with the inputs."""
        inputs = [each if each is None else each.view_as(each) for each in kept[: self.arity]]
        fall_back(label(self.describe, settings, *inputs), "a gradient is to be differentiated in turn")
        with pytorch_operators():
            y = self.by_pytorch(settings, *inputs)[0]
            asked: Any = list(itertools.compress(inputs, wanted))
            return _spread(torch.autograd.grad(y, asked, dy, create_graph=True), wanted)

    def __init__(self) -> None:
        self._forward_operator = define(
            f"{self.name}({_tensor_schema(self.arity)}, {self.settings_schema}) -> Tensor[]",
            unpack=lambda *arguments: (self, self._settings(arguments[self.arity :]), *arguments[: self.arity]),
            compute=_compute,
            fake=lambda layer, *arguments: layer.empty_outputs(*arguments),
            derivatives=_Forward,
            batched=_entry_by_entry,
        )
        results = ", ".join(["Tensor"] * self.arity)  # not a list, which PyTorch cannot batch for a Jacobian
        self._backward_operator = torch.library.custom_op(
            f"tridnn::{self.name}_gradient",
            functools.partial(self._as_tensors, self.backward),
            mutates_args=(),
            schema=f"({_tensor_schema(1 + self.kept_count)}, {self.settings_schema}, bool[] wanted) -> ({results})",
        )
        empty = functools.partial(self._as_tensors, lambda settings, _, *rest: self.empty_gradients(settings, *rest))
        self._backward_operator.register_fake(empty)

    def __call__(self, settings: Any, *inputs: Any) -> Sequence[Tensor]:
        if not is_dynamo_compiling() and has_torch_function_variadic(*inputs):  # so that a subclass stays one
            return handle_torch_function(self.__call__, inputs, settings, *inputs)
        if runs_eagerly(*inputs):
            if is_differentiated(*inputs):
                return _Forward.apply(_compute, self, settings, *inputs)
            return self.forward(settings, *inputs)
        if runs_as_operator(*inputs):
            return self._forward_operator(*inputs, *settings)
        if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():  # sizes may be symbolic
            _count_while_compiling(self.name)
            return self.by_pytorch(settings, *inputs)
        if inputs[0].numel():  # an empty tensor has nothing to compute, and a meta tensor is only checked
            name = label(self.describe, settings, *inputs)
            if not inputs[0].is_meta:
                fall_back(name, obstacle(*inputs) or "it is called inside torch.func, or in forward mode")
        with pytorch_operators():
            return self.by_pytorch(settings, *inputs)

    def gradients(self, settings: Any, wanted: Sequence[bool], *tensors: Any) -> Gradients:
        if torch.is_grad_enabled():
            return self.differentiable_backward(settings, wanted, *tensors)
        if is_direct(*tensors):
            return self.backward(settings, wanted, *tensors)
        found = self._backward_operator(*tensors, *settings, wanted)
        return _spread(itertools.compress(found if self.arity > 1 else [found], wanted), wanted)

    def _settings(self, fields: Sequence[Any]) -> Any:
        return self.settings_type._make(tuple(each) if isinstance(each, list) else each for each in fields)

    def _as_tensors(self, backward: Callable[..., Gradients], *arguments: Any) -> Any:
        """The backward operator's results, in which an empty tensor stands for a gradient that is not wanted."""
        *given, wanted = arguments
        found = backward(self._settings(given[1 + self.kept_count :]), wanted, *given[: 1 + self.kept_count])
        tensors = [each if is_wanted else given[0].new_empty(0) for each, is_wanted in zip(found, wanted, strict=True)]
        return tuple(tensors) if self.arity > 1 else tensors[0]


def runs_eagerly(x: Tensor, *others: Operand) -> bool:
    return is_direct(x, *others) and forward_ad._current_level < 0 and x.numel() > 0


def runs_as_operator(x: Tensor, *others: Operand) -> bool:
    """Whether a call that does not run eagerly still reaches our kernels, as it does under torch.compile."""
    if not (x.is_cuda or (x.is_cpu and interpreting())) or not x.numel() or is_foreign(x, *others):
        return False
    return forward_ad._current_level < 0 and not _are_functorch_transforms_active()


def label(describe: Callable[..., Problem], settings: Hashable, *tensors: Operand) -> str:
    """How a report names a call. An invalid one raises the error that it would on the way to our kernels."""
    return _label(describe, settings, *[None if each is None else (each.shape, each.dtype) for each in tensors])


@functools.lru_cache(maxsize=1024)
def _label(describe: Callable[..., Problem], settings: Hashable, *kinds: Any) -> str:
    with torch._C._DisableFuncTorch():
        return str(describe(settings, *(kind and torch.empty(kind[0], dtype=kind[1], device="meta") for kind in kinds)))


def is_channels_last(x: Tensor) -> bool:
    """PyTorch's own rule, where it has a memory format for the rank."""
    if x.dim() in (4, 5):
        return torch._prims_common.suggest_memory_format(x) != torch.contiguous_format
    return x.dim() == 3 and x.stride(1) == 1 and x.shape[1] > 1 and x.shape[2] > 1


def empty_result(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Sizes may be symbolic."""
    outermost_first = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    return torch.empty_permuted(shape, outermost_first, dtype=dtype or like.dtype, device=like.device)


def _tensor_schema(count: int) -> str:
    return ", ".join(f"Tensor? tensor{place}" for place in range(count))


def _spread(found: Iterable[Tensor], wanted: Sequence[bool]) -> Gradients:
    remaining = iter(found)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _compute(layer: Layer, settings: Any, *inputs: Operand) -> Sequence[Tensor]:
    return layer.forward(settings, *inputs)


def _entry_by_entry(size: int, dims: Sequence[Any], layer: Layer, settings: Any, *inputs: Any) -> Any:
    results = [layer(settings, *entry) for entry in entries(size, dims, inputs)]
    outputs = [torch.stack(each) for each in zip(*results, strict=True)]
    return outputs, [0] * len(outputs)


def _count_while_compiling(name: str) -> None:
    fall_back(name, "it was traced on tensors, or under a transform, that our kernels do not take")


# What torch.compiler.assume_constant_result does, without importing the compiler: it is called once, while tracing.
_count_while_compiling._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Forward(Derivatives):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], layer: Layer, settings: Any, *inputs: Operand) -> Any:
        outputs = tuple(compute(layer, settings, *inputs))
        ctx.layer, ctx.settings, ctx.options = layer, settings, changes_in_force()
        ctx.save_for_backward(*layer.kept(settings, inputs, outputs))
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @untraced
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> Any:
        if dy is None:
            return (None,) * len(ctx.needs_input_grad)
        with resumed(ctx.options):
            found = ctx.layer.gradients(ctx.settings, ctx.needs_input_grad[3:], dy, *ctx.saved_tensors)
        return None, None, None, *found
