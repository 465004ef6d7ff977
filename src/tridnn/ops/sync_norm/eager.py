"""The steps by PyTorch's plain operators, on any device."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor


def step(direction: str, given: Mapping[str, Tensor], eps: float) -> list[Tensor]:
    """Takes a problem's inputs by name, all of one dtype, and gives its outputs."""
    x = given["x"].movedim(1, -1)
    others = tuple(range(x.dim() - 1))
    if direction == "statistics":
        return [x.mean(others), (x.var(others, correction=0) + eps).rsqrt()]
    centred, invstd = x - given["mean"], given["invstd"]
    scale = invstd * given.get("weight", 1)
    if direction == "forward":
        return [(centred * scale + given.get("bias", 0)).movedim(-1, 1)]
    dy = given["dy"].movedim(1, -1)
    if direction == "backward_sums":
        sum_dy, sum_dy_xmu = dy.sum(others), (dy * centred).sum(others)
        return [sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy]
    through_statistics = (given["sum_dy"] + centred * invstd**2 * given["sum_dy_xmu"]) / given["counts"].sum()
    return [((dy - through_statistics) * scale).movedim(-1, 1)]
