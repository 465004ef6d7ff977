"""Reductions: over whole axes, and over windows, which hipDNN calls resampling."""

from __future__ import annotations

from dataclasses import dataclass

from tridnn.core.errors import InvalidArgumentError
from tridnn.ir.layouts import widened
from tridnn.ir.nodes.node import Node, check_per_axis
from tridnn.ir.tensors import Tensors
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.window import Window
from tridnn.ops.reduction.problem import ReductionProblem

_RESAMPLE_MODES = ("maxpool", "avgpool_exclude_padding", "avgpool_include_padding")
_PADDING_MODES = ("neg_inf_pad", "zero_pad", "padding_not_set")


@dataclass(frozen=True, kw_only=True, eq=False)
class ReductionNode(Node):
    mode: str

    def problem(self, tensors: Tensors) -> ReductionProblem:
        specs = self.specs(tensors)
        return ReductionProblem(self.mode, widened(specs["x"], *self.least_dtypes(tensors)), specs["y"])


@dataclass(frozen=True)
class Resampling:
    """Only a maximum looks at `padding_mode`. As in hipDNN, one that is not set pads with zeros."""

    pre_padding: tuple[int, ...]
    post_padding: tuple[int, ...]
    stride: tuple[int, ...]
    window: tuple[int, ...]
    resample_mode: str
    padding_mode: str

    def pool_window(self, rank: int) -> Window:
        """In PyTorch's terms wherever those suffice, so that it shares its tuning records."""
        for name, known in (("resample_mode", _RESAMPLE_MODES), ("padding_mode", _PADDING_MODES)):
            if getattr(self, name) not in known:
                raise InvalidArgumentError(f"{name} must be one of {', '.join(known)}, not {getattr(self, name)!r}")
        before, after, is_max = self.pre_padding, self.post_padding, self.resample_mode == "maxpool"
        check_per_axis(max(rank, 0), window=self.window, stride=self.stride, pre_padding=before, post_padding=after)
        zero_padding = is_max and self.padding_mode != "neg_inf_pad" and any(before + after)
        is_usual = before == after and all(2 * pad <= taps for pad, taps in zip(before, self.window, strict=True))
        return Window.of(
            "max" if is_max else "average",
            rank,
            self.window,
            self.stride,
            before,
            count_include_pad=self.resample_mode != "avgpool_exclude_padding",
            post_padding=None if is_usual and not zero_padding else after,
            zero_padding=zero_padding,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class ResampleNode(Node):
    direction: str
    resampling: Resampling

    def problem(self, tensors: Tensors) -> PoolProblem:
        specs = self.specs(tensors)
        x, y = (specs[name] for name in (("x", "y") if self.direction == "forward" else ("dx", "dy")))
        x = widened(x, y.dtype, *self.least_dtypes(tensors))
        y = widened(y, x.dtype)
        return PoolProblem(self.direction, self.resampling.pool_window(len(x.shape) - 2), x, y, specs.get("indices"))
