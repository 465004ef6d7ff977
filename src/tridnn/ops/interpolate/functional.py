"""Interpolation with torch.nn.functional's signature, and aten's overrides."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import are_plain, is_ours
from tridnn.bindings.entries import overrides, public, replaces_decomposition, widens_under_autocast
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.numbers import as_integer, as_real
from tridnn.ops.interpolate.eager import aten_name
from tridnn.ops.interpolate.op import BACKWARD, FORWARD, BackwardInputs, Inputs, Interpolation
from tridnn.ops.interpolate.sampling import NEAREST_MODES, RANKS, Sampling
from tridnn.ops.pool.functional import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d

_AREA = {3: adaptive_avg_pool1d, 4: adaptive_avg_pool2d, 5: adaptive_avg_pool3d}


@public(functional.interpolate, in_layers=False)
def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes images of 1 to 3 dimensions, to `size` or by `scale_factor`."""
    if mode == "lanczos":
        raise UnsupportedError("there is no kernel for mode lanczos")
    if input.dim() not in _AREA:
        raise InvalidArgumentError(f"the input must have 3 to 5 dimensions, not {input.dim()}")
    if (size is None) == (scale_factor is None):
        raise InvalidArgumentError("give one of size and scale_factor")
    if recompute_scale_factor and size is not None:
        raise InvalidArgumentError("recompute_scale_factor has no meaning with a size")
    if align_corners is not None and mode in (*NEAREST_MODES, "area"):
        raise InvalidArgumentError(f"align_corners has no meaning in mode {mode}")
    factors = tuple(as_real("scale_factor", each) for each in _per_axis("scale_factor", scale_factor, input))
    sizes = _per_axis("size", size, input)
    if factors and (recompute_scale_factor or mode == "area"):
        if torch.jit.is_tracing():
            raise UnsupportedError("the size comes from a traced one, which our operators would keep as a constant")
        sizes, factors = Sampling("nearest", scale_factors=factors).resized(input.shape)[2:], ()
    sizes = tuple(each if isinstance(each, int | torch.SymInt) else as_integer("size", each) for each in sizes)
    if mode == "area":
        if antialias:
            raise InvalidArgumentError("antialias is for the modes bilinear and bicubic, not area")
        return _AREA[input.dim()](input, sizes)
    dtype = torch.float32 if widens_under_autocast(input) else input.dtype
    return FORWARD(Inputs(input), Interpolation(mode, bool(align_corners), bool(antialias), factors, sizes, dtype))[0]


def _per_axis(name: str, given: Any, x: Tensor) -> tuple[Any, ...]:
    if not isinstance(given, list | tuple):
        return () if given is None else (given,) * (x.dim() - 2)
    if len(given) != x.dim() - 2:
        raise InvalidArgumentError(f"{name} must be one number or {x.dim() - 2}, not {given!r}")
    return tuple(given)


def _attrs(sampling: Sampling, size: Sequence[int], dtype: torch.dtype, settings: Sequence[Any]) -> Interpolation:
    """`settings` are aten's last arguments: `align_corners` where the mode has it, then the scale factors."""
    align_corners, *scales = (False, *settings) if sampling.is_nearest else settings
    factors = tuple(each for each in scales if each is not None)
    return Interpolation(sampling.mode, align_corners, sampling.antialias, factors, tuple(size), dtype)


def _aten_forward(sampling: Sampling, x: Tensor, size: Sequence[int], *settings: Any) -> object:
    if not is_ours(x):
        return NotImplemented
    return FORWARD.run(Inputs(x), _attrs(sampling, size, x.dtype, settings))[0]


def _aten_autocast(sampling: Sampling, x: Tensor, size: Sequence[int], *settings: Any) -> object:
    """Comes before PyTorch copies a 16-bit input to fp32."""
    if not (widens_under_autocast(x) and are_plain([x]) and is_ours(x)):
        return NotImplemented
    return FORWARD(Inputs(x), _attrs(sampling, size, torch.float32, settings))[0]


def _aten_backward(sampling: Sampling, dy: Tensor, size: Sequence[int], shape: Sequence[int], *settings: Any) -> object:
    if dy.shape != (*shape[:2], *size) or len(shape) != dy.dim():
        raise InvalidArgumentError(f"dy must have shape {(*shape[:2], *size)}, not {tuple(dy.shape)}")
    return BACKWARD.run(BackwardInputs(dy), _attrs(sampling, shape[2:], dy.dtype, settings))[0]


@replaces_decomposition("_upsample_linear_vec")
def _linear(x: Tensor, size: Sequence[int] | None, align_corners: bool, factors: Sequence[float] | None) -> object:
    if not (are_plain([x]) and is_ours(x) and x.dim() in (4, 5)):
        return NotImplemented
    operator = torch.ops.aten.upsample_bilinear2d if x.dim() == 4 else torch.ops.aten.upsample_trilinear3d
    return operator.vec(x, size, align_corners, factors)


def _override(sampling: Sampling, rank: int) -> None:
    name = aten_name(sampling, rank)
    overrides(name)(partial(_aten_forward, sampling))
    overrides(name, keys=("AutocastCUDA",))(partial(_aten_autocast, sampling))
    overrides(f"{name}_backward")(partial(_aten_backward, sampling))


for _mode, _ranks in RANKS.items():
    for _rank in _ranks:
        _override(Sampling(_mode), _rank)
for _mode in ("bilinear", "bicubic"):
    _override(Sampling(_mode, antialias=True), 2)
