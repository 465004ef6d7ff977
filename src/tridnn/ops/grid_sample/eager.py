"""The grid sampler's gradients by PyTorch's operators: the fallback and the reference."""

import torch
from torch import Tensor

from tridnn.ops.grid_sample.problem import MODES, PADDINGS


def gradients(
    dy: Tensor, x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool, gives_dx: bool
) -> list[Tensor]:
    """dx if it is asked for, and the grid's gradient."""
    backward = getattr(torch.ops.aten, f"grid_sampler_{x.dim() - 2}d_backward")
    dx, dgrid = backward(dy, x, grid, [*MODES].index(mode), PADDINGS.index(padding), align_corners, [gives_dx, True])
    return [dx, dgrid] if gives_dx else [dgrid]
