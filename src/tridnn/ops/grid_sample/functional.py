"""The grid sampler with torch.nn.functional's signature, and aten's overrides."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from tridnn.bindings.dispatcher import is_ours
from tridnn.bindings.entries import overrides, public, widens_under_autocast
from tridnn.bindings.yielding import leave_to_pytorch_unless_promised
from tridnn.core.errors import InvalidArgumentError
from tridnn.ops.grid_sample.op import BACKWARD, FORWARD, BackwardInputs, Inputs, Sampler
from tridnn.ops.grid_sample.problem import MODES, PADDINGS


@public(functional.grid_sample)
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Interpolates `input` at the points of `grid`, whose coordinates run from -1 to 1 with the last axis first."""
    if input.dtype != grid.dtype:  # autocast promotes the narrower one
        input, grid = (each.float() if widens_under_autocast(each) else each for each in (input, grid))
    return FORWARD(Inputs(input, grid), Sampler(mode, padding_mode, bool(align_corners)))[0]


def _sampler(rank: int, x: Tensor, mode: int, padding: int, align_corners: bool) -> Sampler:
    if x.dim() != rank + 2 or not (0 <= mode < len(MODES) and 0 <= padding < len(PADDINGS)):
        raise InvalidArgumentError(f"no {rank}-D sampler has {x.dim()} dimensions, mode {mode} and padding {padding}")
    return Sampler([*MODES][mode], PADDINGS[padding], align_corners)


def _aten_forward(rank: int, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> object:
    if not is_ours(x):
        return NotImplemented
    return FORWARD.run(Inputs(x, grid), _sampler(rank, x, mode, padding, align_corners))[0]


def _aten_backward(
    rank: int, dy: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, mask: Sequence[bool]
) -> object:
    leave_to_pytorch_unless_promised()
    sampler = _sampler(rank, x, mode, padding, align_corners)._replace(gives_dx=mask[0])
    *dx, dgrid = BACKWARD.run(BackwardInputs(dy, x, grid), sampler)
    return dx[0] if dx else None, dgrid


for _rank in (2, 3):
    overrides(f"grid_sampler_{_rank}d")(functools.partial(_aten_forward, _rank))
    overrides(f"grid_sampler_{_rank}d_backward")(functools.partial(_aten_backward, _rank))


@overrides("cudnn_grid_sampler")
def _cudnn_forward(x: Tensor, grid: Tensor) -> object:
    """PyTorch sends cuDNN the one case that it has: bilinear, padded with zeros, and with aligned corners."""
    return _aten_forward(2, x, grid, 0, 0, True)


@overrides("cudnn_grid_sampler_backward")
def _cudnn_backward(x: Tensor, grid: Tensor, dy: Tensor) -> object:
    return _aten_backward(2, dy, x, grid, 0, 0, True, (True, True))
