"""When `enable` leaves to PyTorch a call that our kernels could serve, since a model must not get slower."""

from __future__ import annotations

import math

import torch

from tridnn.bindings.deferring import PYTORCH_MAX_ELEMENTS
from tridnn.bindings.launch import unsupported
from tridnn.bindings.op import A, Op, T
from tridnn.core.errors import UnsupportedError
from tridnn.core.options import current_options
from tridnn.runtime import devices


def options_ask_for_ours() -> bool:
    options = current_options()
    return options.deterministic or options.strict or options.tune or options.solver is not None


def leave_to_pytorch_unless_promised() -> None:
    """For an override whose kernels lose on some shapes."""
    if not options_ask_for_ours():
        raise _optional(UnsupportedError("PyTorch can be quicker, and no option, such as strict, asks for our kernels"))


def avoids_our_gemms(device: torch.device) -> bool:
    """A GPU other than Hopper gets the portable implicit GEMM, which on Hopper loses to cuDNN on most layers."""
    return devices.target_of(device).is_untimed and not options_ask_for_ours()


def leave_gemm_to_pytorch_if_untimed(op: Op[T, A], tensors: T, attrs: A) -> None:
    if not avoids_our_gemms(device := tensors[0].device):
        return
    operands = [each for each in (*op.flatten(tensors), *op.infer(tensors, attrs).values()) if each is not None]
    if all(math.prod(each.shape) < PYTORCH_MAX_ELEMENTS for each in operands):
        reason = f"our kernels have not been timed on {devices.target_of(device).arch}"
        raise _optional(unsupported(op, tensors, attrs, f"{reason}, and no option, such as strict, asks for them"))


def _optional(refusal: UnsupportedError) -> UnsupportedError:
    refusal.is_optional = True
    return refusal
