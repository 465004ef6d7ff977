"""What the solvers need to know of a problem's windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tridnn.core.integers import cdiv
from tridnn.core.schedule import View
from tridnn.kernels.indexing import needs_int64_index
from tridnn.kernels.merging import merged
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.pool.window import Window


def simplified_window(problem: PoolProblem) -> Window:
    """The problem's window, as a plain one if it is adaptive and divides the image evenly."""
    window, image = problem.window, problem.x.shape[2:]
    if not window.is_adaptive or any(size % count for size, count in zip(image, window.size, strict=True)):
        return window
    mode = "max" if window.mode == "max" else "average"
    return Window.of(mode, len(image), [size // count for size, count in zip(image, window.size, strict=True)])


def max_window_shape(problem: PoolProblem) -> Sequence[int]:
    """The most taps that any window has on each axis."""
    window = simplified_window(problem)
    return [*map(max_adaptive_taps, problem.x.shape[2:], window.size)] if window.is_adaptive else window.size


def max_taps(problem: PoolProblem) -> int:
    return math.prod(max_window_shape(problem))


def max_adaptive_taps(size: int, count: int) -> int:
    """The longest of `count` adaptive windows over `size` pixels.

    A window's exact start lies at most `(count - gcd) / count` past a whole pixel.
    """
    return cdiv(size + count - math.gcd(size, count), count)


def as_global_average(problem: PoolProblem) -> PoolProblem | None:
    """The problem in 1-D, if it averages whole images and their strides let them be flattened."""
    window, (x,) = simplified_window(problem), merged([View.whole("x", problem.x)], first=2)
    if window.mode != "average" or window.size != problem.x.shape[2:] or window.is_padded or len(x.shape) > 3:
        return None
    row = Window.of("average", 1, x.shape[2], divisor=window.divisor)
    return replace(problem, window=row, x=x, y=problem.y.permute(0, 1, 2))


def uses_int64_index(problem: PoolProblem) -> bool:
    """Whether an offset, or a step in computing a window's bounds, may pass 2^31."""
    window, image = simplified_window(problem), problem.x.shape[2:]
    if window.is_adaptive:
        bounds = [(size + 1) * (count + 1) for size, count in zip(image, window.size, strict=True)]
    else:
        bounds = [sum(axis) for axis in zip(image, window.extents, window.stride, strict=True)]
    return needs_int64_index([*problem.inputs.values(), *problem.outputs.values()], *bounds, max_taps(problem))
