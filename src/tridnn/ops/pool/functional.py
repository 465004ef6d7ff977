"""Pooling with torch.nn.functional's signatures, and aten's overrides. An input may be unbatched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import is_ours
from tridnn.bindings.entries import memoized, overrides, public
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer, as_integers
from tridnn.ops.pool.op import BACKWARD, FORWARD, KEEP, BackwardInputs, Inputs, Pool
from tridnn.ops.pool.window import Sizes


@public(functional.max_pool1d, functional.max_pool1d_with_indices)
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest value of each window: the first of equals, and a NaN before any number."""
    return _max_pool(input, _max(1, kernel_size, stride, padding, dilation, ceil_mode), return_indices)


@public(functional.max_pool2d, functional.max_pool2d_with_indices)
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest value of each window: the first of equals, and a NaN before any number."""
    return _max_pool(input, _max(2, kernel_size, stride, padding, dilation, ceil_mode), return_indices)


@public(functional.max_pool3d, functional.max_pool3d_with_indices)
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest value of each window: the first of equals, and a NaN before any number."""
    return _max_pool(input, _max(3, kernel_size, stride, padding, dilation, ceil_mode), return_indices)


@public(functional.avg_pool1d)
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The average of each window."""
    return FORWARD(
        Inputs(input), _average(1, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    )[0]


@public(functional.avg_pool2d)
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The average of each window."""
    return FORWARD(
        Inputs(input), _average(2, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    )[0]


@public(functional.avg_pool3d)
def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The average of each window."""
    return FORWARD(
        Inputs(input), _average(3, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    )[0]


@public(functional.adaptive_avg_pool1d)
def adaptive_avg_pool1d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Averages over the windows that give `output_size`, in which None keeps the input's size."""
    return FORWARD(Inputs(input), _adaptive(1, output_size))[0]


@public(functional.adaptive_avg_pool2d)
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Averages over the windows that give `output_size`, in which None keeps the input's size."""
    return FORWARD(Inputs(input), _adaptive(2, output_size))[0]


@public(functional.adaptive_avg_pool3d)
def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Averages over the windows that give `output_size`, in which None keeps the input's size."""
    return FORWARD(Inputs(input), _adaptive(3, output_size))[0]


@public(functional.adaptive_max_pool1d, functional.adaptive_max_pool1d_with_indices, in_layers=False)
def adaptive_max_pool1d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """The greatest value of each of the windows that give `output_size`, in which None keeps the input's size."""
    return _max_pool(input, _adaptive_max(1, output_size), return_indices)


@public(functional.adaptive_max_pool2d, functional.adaptive_max_pool2d_with_indices, in_layers=False)
def adaptive_max_pool2d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """The greatest value of each of the windows that give `output_size`, in which None keeps the input's size."""
    return _max_pool(input, _adaptive_max(2, output_size), return_indices)


@public(functional.adaptive_max_pool3d, functional.adaptive_max_pool3d_with_indices, in_layers=False)
def adaptive_max_pool3d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """The greatest value of each of the windows that give `output_size`, in which None keeps the input's size."""
    return _max_pool(input, _adaptive_max(3, output_size), return_indices)


def _max_pool(x: Tensor, pool: Pool, return_indices: bool) -> Tensor | tuple[Tensor, ...]:
    # torch.jit.trace checks that it records the same graph with gradients and without.
    saves_indices = x.requires_grad and torch.is_grad_enabled() and not torch.jit.is_tracing()
    found = FORWARD(Inputs(x), pool if return_indices or saves_indices else pool._replace(gives_indices=False))
    return tuple(found) if return_indices else found[0]


@memoized
def _max(
    rank: int,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Pool:
    steps = () if stride is None else as_integers("stride", stride)
    rest = (as_integers("padding", padding), as_integers("dilation", dilation), bool(ceil_mode))
    return Pool("max", rank, as_integers("kernel_size", size), steps, *rest, gives_indices=True)


@memoized
def _average(
    rank: int,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_pad: bool = True,
    divisor: int | None = None,
) -> Pool:
    divisor = None if divisor is None else as_integer("divisor_override", divisor)
    window = _max(rank, size, stride, padding, 1, ceil_mode)
    return window._replace(mode="average", count_include_pad=bool(count_pad), divisor=divisor, gives_indices=False)


@memoized
def _adaptive(rank: int, size: int | Sequence[int | None] = ()) -> Pool:
    sizes = [KEEP if each is None else each for each in size] if isinstance(size, list | tuple) else size
    return Pool("adaptive", rank, as_integers("output_size", sizes))


def _adaptive_max(rank: int, size: int | Sequence[int | None] = ()) -> Pool:
    return _adaptive(rank, size)._replace(mode="adaptive_max", gives_indices=True)


def _aten_forward(attrs: Callable[..., Pool], x: Tensor, *settings: Any) -> Tensor | tuple[Tensor, ...]:
    pool = attrs(*settings)
    if pool[:2] == ("average", 3) and any(map(int.__lt__, x.shape[-3:], pool.window(x.shape).size)):
        raise InvalidArgumentError("the input is smaller than the window, which PyTorch minds in 3-D")
    found = FORWARD.run(Inputs(x), pool)
    return tuple(found) if pool.gives_indices else found[0]


def _aten_backward(attrs: Callable[..., Pool], dy: Tensor, x: Tensor, *settings: Any) -> Tensor:
    indices = settings[-1] if settings and isinstance(settings[-1], Tensor) else None
    return BACKWARD.run(BackwardInputs(dy, indices, x), attrs(*(settings if indices is None else settings[:-1])))[0]


def _aten_adaptive_max(rank: int, x: Tensor, size: Sequence[int]) -> object:
    if not (is_ours(x) and len(size) == rank):
        return NotImplemented
    return _aten_forward(partial(_adaptive_max, rank), x, size)


def _override(operator: str, attrs: Callable[..., Pool]) -> None:
    overrides(operator)(partial(_aten_forward, attrs))
    overrides(f"{operator}_backward")(partial(_aten_backward, attrs))


for _rank in (2, 3):  # PyTorch makes 1-D pooling 2-D
    _override(f"max_pool{_rank}d_with_indices", partial(_max, _rank))
    _override(f"avg_pool{_rank}d", partial(_average, _rank))
    _override(f"_adaptive_avg_pool{_rank}d", partial(_adaptive, _rank))
    overrides(f"adaptive_max_pool{_rank}d")(partial(_aten_adaptive_max, _rank))
    overrides(f"adaptive_max_pool{_rank}d_backward")(partial(_aten_backward, partial(_adaptive_max, _rank)))
