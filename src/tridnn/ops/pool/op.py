"""Pooling and its gradient. An input of one sample may lack that dimension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import Operator
from tridnn.bindings.op import Grad, Meta, Optionals, Specs, Tensors
from tridnn.core import compat
from tridnn.core.errors import UnsupportedError
from tridnn.core.options import Env
from tridnn.core.tensors import dense_strides
from tridnn.ops.pool import eager
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.window import Window

KEEP = -(2**62)  # in an adaptive pooling's size: the input's own


class Inputs(NamedTuple):
    x: Tensor


class BackwardInputs(NamedTuple):
    dy: Tensor
    indices: Tensor | None
    x: Tensor  # only its shape and layout count


class Pool(NamedTuple):
    """The arguments of `Window.of`. The mode may also be "adaptive_max"."""

    mode: str
    rank: int
    size: tuple[int, ...]
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None
    gives_indices: bool = False

    @property
    def is_mean(self) -> bool:
        """Whether PyTorch makes it a `mean`, which keeps the layout, has a contiguous gradient, and saves nothing."""
        return self.mode == "adaptive" and set(self.size) == {1}

    def window(self, x_shape: Sequence[int], y_shape: Sequence[int] = ()) -> Window:
        size = self.size or tuple(y_shape[-self.rank :])  # aten's adaptive gradient is told no size
        if KEEP in size and len(size) == self.rank < len(x_shape):
            size = tuple(own if each == KEEP else each for each, own in zip(size, x_shape[-self.rank :], strict=True))
        if self.mode.startswith("adaptive") and min(size, default=1) == 0:
            raise UnsupportedError("the output is empty")
        if self.mode == "adaptive_max":
            return Window.of("max", self.rank, size, adaptive=True)
        counting = (self.ceil_mode, self.count_include_pad, self.divisor)
        return Window.of(self.mode, self.rank, size, self.stride, self.padding, self.dilation, *counting)


def _gives_channels_last(x: Tensor, pool: Pool) -> bool:
    if x.dim() != pool.rank + 2:  # one sample: only the GPU's 3-D maximum looks at its layout
        may_be = x.is_cuda and pool[:2] == ("max", 3) and x.dim() == 4
        return may_be and not x.is_contiguous() and x.movedim(0, -1).is_contiguous()
    if pool.rank == 1:  # PyTorch makes it 2-D, except on the CPU for a maximum with no indices
        is_2d = not x.is_cpu or pool.mode != "max" or pool.gives_indices
        return is_2d and compat.suggests_channels_last(x.unsqueeze(2))
    return (pool.rank == 2 or pool.mode == "max" or pool.is_mean) and compat.suggests_channels_last(x)


def _result(x: Tensor, shape: Sequence[int], channels_last: bool) -> Meta:
    """`shape` has a dimension for the samples, which the result loses if `x` lacks it."""
    lead = len(shape) - x.dim()
    return Meta(tuple(shape[lead:]), dense_strides(shape, channels_last)[lead:], x.dtype)


def _batched(x: Tensor, pool: Pool) -> Sequence[int]:
    return (1, *x.shape) if x.dim() == pool.rank + 1 else x.shape


def _infer(t: Inputs, pool: Pool) -> dict[str, Meta]:
    y = _result(t.x, pool.window(t.x.shape).output_shape(_batched(t.x, pool)), _gives_channels_last(t.x, pool))
    return {"y": y, "indices": y._replace(dtype=torch.int64)} if pool.gives_indices else {"y": y}


def _infer_backward(t: BackwardInputs, pool: Pool) -> dict[str, Meta]:
    return {"dx": _result(t.x, _batched(t.x, pool), not pool.is_mean and _gives_channels_last(t.x, pool))}


def _problems(specs: Specs, pool: Pool, env: Env) -> list[PoolProblem]:
    if len(specs["x"].shape) == pool.rank + 1:
        specs = {name: spec.unsqueeze(0) for name, spec in specs.items()}
    direction, x, y = ("forward", specs["x"], specs["y"]) if "y" in specs else ("backward", specs["dx"], specs["dy"])
    return [PoolProblem(direction, pool.window(x.shape, y.shape), x, y, specs.get("indices"))]


def _eager(t: Inputs, pool: Pool) -> Tensors:
    if KEEP in pool.size and pool.rank > 1:  # a trace must not see the input's size as a number
        sizes = [None if size == KEEP else size for size in pool.size]
        if pool.mode == "adaptive_max":
            return getattr(functional, f"adaptive_max_pool{pool.rank}d")(t.x, sizes, True)[: 1 + pool.gives_indices]
        return [getattr(functional, f"adaptive_avg_pool{pool.rank}d")(t.x, sizes)]
    return eager.forward(pool.window(t.x.shape), t.x)[: 1 + pool.gives_indices]


def _eager_backward(t: BackwardInputs, pool: Pool) -> Tensors:
    indices = () if t.indices is None else (t.indices,)
    return [eager.backward(pool.window(t.x.shape, t.dy.shape), t.x.detach(), t.dy, *indices)]


def _save(t: Inputs, pool: Pool, outputs: Tensors) -> Optionals:
    return (t.x.new_empty(()).expand(t.x.shape) if pool.is_mean else t.x, *outputs[1:])


def _backward(saved: Sequence[Any], pool: Pool, grads: Tensors, needs_grad: Sequence[bool]) -> Optionals:
    x, *indices = saved
    if pool.mode.endswith("max") and not indices:  # the forward pass was traced, or hidden by vmap
        pool = pool._replace(gives_indices=True)
        indices = list(FORWARD(Inputs(x.detach()), pool)[1:])
    return BACKWARD(BackwardInputs(grads[0], indices[0] if indices else None, x.detach()), pool)


def _needs_atomics(t: Inputs | BackwardInputs, pool: Pool) -> bool:
    """PyTorch lists the gradients of 3-D and of adaptive pooling as not deterministic."""
    has_gradient = isinstance(t, BackwardInputs) or (t.x.requires_grad and torch.is_grad_enabled())
    return has_gradient and (pool.rank == 3 or pool.mode.startswith("adaptive"))


_GRAD = Grad(_save, _backward, auxiliary=slice(1, None))
FORWARD = Operator("pool", Inputs, Pool, _infer, _problems, _eager, _GRAD, needs_atomics=_needs_atomics)
BACKWARD = Operator(
    "pool_backward", BackwardInputs, Pool, _infer_backward, _problems, _eager_backward, needs_atomics=_needs_atomics
)
