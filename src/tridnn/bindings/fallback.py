"""Calls that PyTorch serves in our place. Each is counted with its reason, or refused if it breaks a promise."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from tridnn.core import compat
from tridnn.core.errors import NoSolverError, NumericsError, TridnnError
from tridnn.core.options import current_env
from tridnn.planner.debug import first_not_finite
from tridnn.runtime import native, stats
from tridnn.runtime.devices import is_capturing

R = TypeVar("R")


class _ThisThread(threading.local):
    wants_pytorch = False


this_thread = _ThisThread()


@contextmanager
def pytorch_operators() -> Iterator[None]:
    """Within it, this thread's calls of PyTorch's operators reach PyTorch, even under `enable()`."""
    outer = this_thread.wants_pytorch
    try:
        _want_pytorch(True)
        yield
    finally:
        _want_pytorch(outer)


def _want_pytorch(wanted: bool) -> None:
    this_thread.wants_pytorch = wanted
    if native.module:
        native.module.bypass(wanted)


def fall_back(pytorch: Callable[[], R], name: str, arguments: object, refusal: TridnnError) -> R:
    """Runs PyTorch's form of a call that we refused.

    Unless the call is known to be valid, PyTorch goes first. So an invalid one gets its message, also under `strict`.
    """
    tensors, layers = compat.tensors_in(arguments), getattr(refusal, "layers", ())
    details = (str(refusal), getattr(refusal, "needs_atomics", False), (x := tensors[0]).is_cuda)
    for layer in layers:
        count_fallback(layer, *details)
    with pytorch_operators():
        result = pytorch()
    for layer in () if layers else plain_layers(name, arguments):
        count_fallback(layer, *details)
    if current_env().options.check_numerics and not (compat.is_transforming() or is_capturing(x.device)):
        outputs = [each for each in compat.tensors_in(result) if compat.is_plain(each)]
        if made := first_not_finite(("an output", each) for each in outputs):
            raise NumericsError(f"`{name}`, which was left to PyTorch, made {made}")
    return result


def plain_layers(name: str, arguments: object) -> list[str]:
    """What to count for a call that has no problem string. An empty batch computes nothing, so breaks no promise."""
    tensors = compat.tensors_in(arguments)
    shapes = ["x".join(map(str, tensor.shape)) for tensor in tensors if not tensor.is_nested]
    return [" ".join([name, str(tensors[0].dtype).removeprefix("torch."), *shapes])] if tensors[0].numel() else []


@compat.constant_when_compiled
def count_fallback(layer: str, reason: str, needs_atomics: bool = False, on_gpu: bool = True) -> None:
    options = current_env().options
    if options.strict:
        broken = "which strict forbids"
    elif options.batch_invariant:
        broken = "which does not promise batch-invariant results"
    elif options.deterministic and not _pytorch_repeats_bits(needs_atomics, on_gpu):
        broken = "which promises deterministic results only under enable() or torch.use_deterministic_algorithms(True)"
    else:
        stats.count_fallback(layer, reason)
        return
    raise NoSolverError(f"`{layer}` would fall back to PyTorch, {broken}: {reason}")


def _pytorch_repeats_bits(needs_atomics: bool, on_gpu: bool) -> bool:
    """Whether PyTorch has been asked to repeat this call's bits, or else to say that it cannot."""
    we_promised = current_env().promises_bits
    if torch.are_deterministic_algorithms_enabled():
        return not (needs_atomics and we_promised and torch.is_deterministic_algorithms_warn_only_enabled())
    # cuDNN's switch does not reach PyTorch's own kernels.
    return torch.backends.cudnn.deterministic and not (needs_atomics and (on_gpu or we_promised))


def pullback(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """The gradients of a function in PyTorch's operators. They can be differentiated in turn."""

    def those_with_grads(*inputs: Tensor) -> list[Tensor]:
        return [output for output, grad in zip(function(*inputs), grads, strict=False) if grad is not None]

    given, create_graph = [grad for grad in grads if grad is not None], torch.is_grad_enabled()
    if compat.in_torch_func() or compat.in_forward_mode():
        return torch.func.vjp(those_with_grads, *inputs)[1](given)
    with compat.recording_gradients():  # torch.func would refuse to run under hooks on saved tensors
        leaves = [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in inputs]
        pairs = [pair for pair in zip(those_with_grads(*leaves), given, strict=True) if pair[0].requires_grad]
        outputs, given = [output for output, _ in pairs], [grad for _, grad in pairs]
        return torch.autograd.grad(outputs, leaves, given, create_graph=create_graph, materialize_grads=True)
