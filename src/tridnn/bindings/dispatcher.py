"""The one decision of who runs an Op: our kernels directly, our kernels through PyTorch's dispatcher, or PyTorch."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tridnn.bindings import autograd, launch
from tridnn.bindings.fallback import count_fallback, fall_back, pytorch_operators
from tridnn.bindings.op import A, Op, Optionals, T, Tensors
from tridnn.bindings.torch_ops import TorchOp, mutated
from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError, TridnnError, UnsupportedError
from tridnn.core.tensors import DTYPE_NAMES
from tridnn.runtime.devices import device_refusal, runs_kernels


@dataclass(frozen=True, eq=False, repr=False)
class Operator(Op[T, A]):
    """An Op that can be called."""

    torch_op: TorchOp[T, A] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "torch_op", TorchOp(self))

    def run(self, tensors: T, attrs: A) -> Tensors:
        """For an override beneath autograd, which has a fallback of its own."""
        return launch.run(self, tensors, attrs)

    def __call__(self, tensors: T, attrs: A) -> Tensors:
        flat = self.flatten(tensors)
        if not are_plain(flat):
            reason = self._refusal(tensors, attrs)
            return self._decline(tensors, attrs, reason) if reason else self._through_dispatcher(tensors, attrs)
        try:
            if autograd.is_differentiated(flat):
                return autograd.record(launch.run, self, attrs, flat)
            return launch.run(self, tensors, attrs)
        except UnsupportedError as refusal:
            return self._fall_back(tensors, attrs, refusal)

    def _refusal(self, tensors: T, attrs: A) -> str | None:
        """Why a call that is traced or transformed cannot go to our operator."""
        x: Tensor = tensors[0]
        if not x.is_meta and (reason := device_refusal(x.device)):
            return reason
        if not is_dynamo_compiling() and any(t is not None and compat.is_foreign(t) for t in self.flatten(tensors)):
            return "a tensor is sparse, nested, or of a subclass that handles its own operators"
        if x.dtype not in self.dtypes:
            return f"the input has dtype {x.dtype}"
        if not self.takes_empty and not torch.jit.is_tracing() and x.numel() == 0:
            return "the input is empty"
        if compat.in_forward_mode() and not (self.grad and self.grad.tangent):
            return "it is differentiated in forward mode"
        if compat.in_torch_func() and mutated(self, tensors, attrs):
            return "it updates running statistics inside torch.func"
        return None

    def _through_dispatcher(self, tensors: T, attrs: A) -> Tensors:
        outputs, targets = self.torch_op(tensors, attrs), list(mutated(self, tensors, attrs).values())
        count = len(outputs) - len(targets)
        for target, values in zip(targets, outputs[count:], strict=True):
            target.copy_(values)
        return outputs[:count]

    def _decline(self, tensors: T, attrs: A, reason: str) -> Tensors:
        if is_dynamo_compiling() or compat.dispatch_mode_count() or torch.jit.is_tracing():
            if tensors[0].numel():  # sizes may be symbolic, so the layer has only its name
                count_fallback(self.name, reason, self.needs_atomics(tensors, attrs), tensors[0].is_cuda)
            with nullcontext() if is_dynamo_compiling() else pytorch_operators():
                return self.eager(tensors, attrs)
        try:
            raise launch.unsupported(self, tensors, attrs, reason)  # or describing it finds another reason
        except UnsupportedError as refusal:
            return self._fall_back(tensors, attrs, refusal)

    def _fall_back(self, tensors: T, attrs: A, refusal: UnsupportedError) -> Tensors:
        def pytorch() -> Tensors:
            try:
                return self.eager(tensors, attrs)
            except (RuntimeError, ValueError, IndexError) as error:
                if refusal.layers or isinstance(error, TridnnError):
                    raise
                raise InvalidArgumentError(f"{refusal}, and PyTorch rejects the call too: {error}") from error

        refusal.needs_atomics = self.needs_atomics(tensors, attrs)  # inside a node, gradients seemed to be off
        return fall_back(pytorch, self.name, tensors, refusal)


def is_ours(x: Tensor) -> bool:
    """Whether our kernels serve the device and the dtype of `x`, and it has elements."""
    return runs_kernels(x.device) and x.dtype in DTYPE_NAMES and x.numel() > 0


def are_plain(tensors: Optionals) -> bool:
    """Whether the tensors hold plain data, and nothing traces or transforms. Such a call goes round the dispatcher."""
    if is_dynamo_compiling() or compat.is_transforming():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator would cost as much again
        if tensor is not None and not compat.is_plain(tensor):
            return False
    return True
