"""Every error that tridnn raises."""

from collections.abc import Sequence
from typing import TypeVar

E = TypeVar("E", bound=BaseException)


class TridnnError(RuntimeError):
    """The base of every error that tridnn raises."""


class InvalidArgumentError(TridnnError):
    """A call or a line of text describes nothing that can be computed."""


class UnsupportedError(TridnnError):
    """A call may be valid, and our kernels do not take it. The binding answers this with a counted fallback."""

    layers: Sequence[str] = ()  # the call's problem strings, if it is known to be valid
    needs_atomics = False  # whether PyTorch would add with atomics in this call or in its gradient
    is_optional = False  # our kernels could serve, and PyTorch's may be quicker


class StillCompilingError(TridnnError):
    """A call's kernels are with the workers. Only a caller that has something to run in their place meets this."""

    def __init__(self, reason: str, problems: Sequence[object]) -> None:
        super().__init__(reason)
        self.problems = problems


class OptionError(TridnnError):
    """An option or a TRIDNN_* variable has no such name or value."""


class NoSolverError(TridnnError):
    """The problem is valid, but the options in force rule out every way to compute it."""


class LaunchGeometryError(TridnnError):
    """A grid is larger than the target can launch."""


class KernelError(TridnnError):
    """A kernel cannot be compiled, loaded or launched."""


class NumericsError(TridnnError):
    """Under `check_numerics`, a call's output holds a NaN or an infinity."""


class MissingTritonError(TridnnError):
    """Kernels are needed and Triton is not installed."""


def detached(error: E) -> E:
    """The error without its frames, to be kept in a variable. They would hold all callers' tensors in a cycle."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
