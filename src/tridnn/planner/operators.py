"""Makes a function of ours an operator that torch.compile, vmap and torch.func see as they see PyTorch's own.

The dispatcher costs more host time than all the rest of a call, so a function goes round it where `is_direct`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch._C._dynamo import eval_frame
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tridnn.core.tensors import is_lazy
from tridnn.runtime.devices import interpreting

# An autograd.Function without the Python wrapper that looks for torch.func, which `define` attends to instead.
Derivatives: Any = torch.autograd.function._SingleLevelFunction

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_library = torch.library.Library("tridnn", "FRAGMENT")


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether kernels may run on these tensors here and now: they hold plain data, and nothing traces or transforms."""
    if is_dynamo_compiling() or _are_functorch_transforms_active() or _len_torch_dispatch_stack() or _is_tracing():
        return False
    for tensor in tensors:
        if tensor is not None and not (
            (tensor.is_cuda or (tensor.is_cpu and interpreting()))
            and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
            and _has_storage(tensor)
            and not is_lazy(tensor)
        ):
            return False
    return True


def is_foreign(*tensors: Tensor | None) -> bool:
    """Whether a tensor is of a subclass that handles operators by itself, and so knows only PyTorch's."""
    return not is_dynamo_compiling() and any(
        tensor is not None
        and type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH
        and not isinstance(tensor, FakeTensor | FunctionalTensor)
        for tensor in tensors
    )


def is_differentiated(*tensors: Tensor | None) -> bool:
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def untraced(function: _Function) -> _Function:
    """Keeps torch.compile out of a function that PyTorch calls back, as `torch.compiler.disable` would.

    That one imports the compiler, which takes seconds, and adds to every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def entries(size: int, dims: Sequence[int | None], tensors: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The operands of each call that vmap stands for."""
    columns = [[each] * size if dim is None else each.unbind(dim) for each, dim in zip(tensors, dims, strict=False)]
    return zip(*columns, strict=True)


def define(
    schema: str,
    *,
    unpack: Callable[..., tuple[Any, ...]],
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    derivatives: Any,
    batched: Callable[..., Any],
) -> Any:
    """The operator `tridnn::NAME` of a schema `NAME(...) -> ...`.

    unpack: turns the schema's arguments into those that the rest take. Tensors come first, and keep their places.
    compute: the results, from real tensors.
    fake: empty results with the right shapes and strides, from tensors that have no data and maybe symbolic sizes.
    derivatives: a subclass of Derivatives, whose forward is `(ctx, compute, *arguments)` and calls that `compute`.
    batched: vmap's rule, `(size, dims, *arguments) -> (results, their dims)`.
    """
    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    operator = getattr(torch.ops.tridnn, name).default

    @untraced
    def on_device(*arguments: Any) -> Any:
        return compute(*unpack(*arguments))

    @untraced
    def with_autograd(*arguments: Any) -> Any:
        backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def below_autograd(*_: Any) -> Any:
            # A Function's forward runs with both modes off, and an enclosing transform of torch.func needs them.
            with (
                torch.set_grad_enabled(backward_mode),
                forward_ad._set_fwd_grad_enabled(forward_mode),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return operator(*arguments)

        with enable_single_level_autograd_function():
            return derivatives.apply(below_autograd, *unpack(*arguments))

    def under_vmap(info: Any, dims: Any, *arguments: Any) -> Any:
        return batched(info.batch_size, dims, *unpack(*arguments))

    _library.impl(name, on_device, "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(operator, lambda *arguments: fake(*unpack(*arguments)), lib=_library)
    torch.library.register_vmap(operator, under_vmap, lib=_library)
    return operator
