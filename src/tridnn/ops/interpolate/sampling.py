"""An interpolation's settings, with PyTorch's rules for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tridnn.core.errors import InvalidArgumentError, UnsupportedError

NEAREST_MODES = ("nearest", "nearest-exact")
RANKS = {
    **dict.fromkeys(NEAREST_MODES, (1, 2, 3)),
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
}
# PyTorch computes coordinates in fp32, which past this size no longer holds a pixel's centre. There we use fp64.
MAX_FP32_SIZE = 2**23


class Sampling(NamedTuple):
    """Where the output samples the input. Without `scale_factors`, the ratio of the sizes decides that."""

    mode: str
    align_corners: bool = False
    antialias: bool = False
    scale_factors: tuple[float, ...] = ()

    @property
    def is_nearest(self) -> bool:
        return self.mode in NEAREST_MODES

    def check(self, shape: Sequence[int]) -> None:
        """Checks the settings against the shape of the input or the output."""
        if self.mode not in RANKS:
            raise InvalidArgumentError(f"the mode must be one of {', '.join(RANKS)}, not {self.mode!r}")
        if (rank := len(shape) - 2) not in RANKS[self.mode]:
            wanted = " or ".join(str(each + 2) for each in RANKS[self.mode])
            raise InvalidArgumentError(f"mode {self.mode} takes a tensor of {wanted} dimensions, not {len(shape)}")
        if self.align_corners and self.is_nearest:
            raise InvalidArgumentError(f"align_corners has no meaning in mode {self.mode}")
        if self.antialias and self.mode not in ("bilinear", "bicubic"):
            raise InvalidArgumentError(f"antialias is for the modes bilinear and bicubic, not {self.mode}")
        if len(self.scale_factors) not in (0, rank) or not all(0 < each < math.inf for each in self.scale_factors):
            raise InvalidArgumentError(f"scale_factor must be one positive number or {rank}, not {self.scale_factors}")

    def resized(self, shape: Sequence[int], size: Sequence[int] = ()) -> tuple[int, ...]:
        """`shape` with images of `size`, which by default follows from the scale factors."""
        self.check(shape)
        size = size or [torch.sym_int(n * factor) for n, factor in zip(shape[2:], self.scale_factors, strict=False)]
        if len(size) != len(shape) - 2 or any(each < 1 for each in size):
            raise InvalidArgumentError(f"the new size must be {len(shape) - 2} positive integers, not {tuple(size)}")
        return (*shape[:2], *size)

    def scales(self, x_image: Sequence[int], y_image: Sequence[int]) -> list[float]:
        """On each axis, the distance between neighbouring outputs, in pixels of the input."""
        if self.align_corners:
            return [(n - 1) / (m - 1) if m > 1 else 0.0 for n, m in zip(x_image, y_image, strict=True)]
        # A factor just over 1 can round to the same size. What is then copied follows PyTorch's GPU kernels.
        copies_image = tuple(x_image) == tuple(y_image) and not (self.is_nearest or self.antialias)
        copies_axes = self.is_nearest and len(x_image) == 2
        if not self.scale_factors or copies_image:
            return [n / m for n, m in zip(x_image, y_image, strict=True)]
        if any(m > n * factor + 1e-6 for n, m, factor in zip(x_image, y_image, self.scale_factors, strict=True)):
            raise UnsupportedError(f"at scale_factor {self.scale_factors}, the output reaches past the input")
        axes = zip(x_image, y_image, self.scale_factors, strict=True)
        return [1.0 if copies_axes and n == m else 1 / factor for n, m, factor in axes]
