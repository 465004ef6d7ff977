"""A pooling layer's settings, with PyTorch's rules for them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.numbers import as_integer

Sizes = int | Sequence[int]


class Window(NamedTuple):
    """`mode` is "max", "average" or "adaptive", which is an average. If `is_adaptive`, `size` is the output's."""

    mode: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None
    adaptive: bool = False  # of a maximum
    post_padding: tuple[int, ...] | None = None  # after each axis, where PyTorch's rule does not give it
    zero_padding: bool = False  # whether zeros in the padding compete for a maximum, with an index of -1

    @staticmethod
    def of(
        mode: str,
        rank: int,
        size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
        adaptive: bool = False,
        post_padding: Sizes | None = None,
        zero_padding: bool = False,
    ) -> Window:
        if mode not in ("max", "average", "adaptive"):
            raise InvalidArgumentError(f"the mode must be max, average or adaptive, not {mode!r}")
        if not 1 <= rank <= 3:
            raise InvalidArgumentError(f"pooling has 1 to 3 spatial dimensions, not {rank}")
        size = _per_axis("output_size" if adaptive or mode == "adaptive" else "kernel_size", size, rank, 1)
        has_no_stride = stride is None or (isinstance(stride, Sequence) and not stride)
        stride = size if has_no_stride else _per_axis("stride", stride, rank, 1)
        padding, dilation = _per_axis("padding", padding, rank, 0), _per_axis("dilation", dilation, rank, 1)
        if post_padding is not None:
            post_padding = _per_axis("post_padding", post_padding, rank, 0)
            if adaptive or mode == "adaptive" or ceil_mode or max(dilation) > 1:
                raise InvalidArgumentError("post_padding is for plain windows, with no ceil_mode and no dilation")
            if any(max(pads) >= taps for taps, *pads in zip(size, padding, post_padding, strict=True)):
                raise InvalidArgumentError(f"padding {padding} and {post_padding} must be less than the window {size}")
        elif any(2 * pad > taps for pad, taps in zip(padding, size, strict=True)):
            raise InvalidArgumentError(f"padding {padding} must be at most half of kernel_size {size}")
        divisor = None if divisor is None else as_integer("divisor_override", divisor)
        if divisor == 0:
            raise InvalidArgumentError("divisor_override must not be zero")
        if mode != "max" and max(dilation) > 1:
            raise InvalidArgumentError("only max pooling has a dilation")
        if adaptive and (mode != "max" or any(padding) or max(dilation) > 1):
            raise InvalidArgumentError("adaptive is a setting of max pooling, with no padding and no dilation")
        if zero_padding and (mode != "max" or post_padding is None):
            raise InvalidArgumentError("zero_padding is a setting of max pooling, with post_padding")
        counting = (bool(ceil_mode), bool(count_include_pad), divisor)
        return Window(mode, size, stride, padding, dilation, *counting, adaptive, post_padding, bool(zero_padding))

    @property
    def is_adaptive(self) -> bool:
        return self.adaptive or self.mode == "adaptive"

    @property
    def is_padded(self) -> bool:
        return any(self.padding) or any(self.post_padding or ())

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((taps - 1) * step + 1 for taps, step in zip(self.size, self.dilation, strict=True))

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if len(shape) != len(self.size) + 2 or 0 in shape:
            raise InvalidArgumentError(
                f"the input must have samples, channels and {len(self.size)} more dimensions, none empty: "
                f"not {tuple(shape)}"
            )
        if self.is_adaptive:
            return (*shape[:2], *self.size)
        image = tuple(
            map(self._windows, shape[2:], self.extents, self.stride, self.padding, self.post_padding or self.padding)
        )
        if min(image) < 1:
            raise InvalidArgumentError(f"a window of {self.extents} does not fit the padded input {tuple(shape[2:])}")
        return (*shape[:2], *image)

    def _windows(self, size: int, extent: int, stride: int, padding: int, post_padding: int) -> int:
        last = (size + padding + post_padding - extent + (stride - 1) * self.ceil_mode) // stride
        starts_past_input = self.ceil_mode and last * stride >= size + padding
        return last if starts_past_input else last + 1  # PyTorch 2.11 cannot subtract a bool from a symbolic size


def _per_axis(name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    try:
        values = tuple(map(operator.index, given if isinstance(given, Sequence) else [given]))
    except TypeError:
        values = ()
    if len(values) not in (1, rank) or min(values) < least:
        raise InvalidArgumentError(f"{name} must be one integer or {rank}, each at least {least}, not {given!r}")
    return values * (rank // len(values))
