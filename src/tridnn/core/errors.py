"""Every error that tridnn raises."""


class TridnnError(RuntimeError):
    """The base of every error that tridnn raises."""


class InvalidArgumentError(TridnnError):
    """A call, an option or a line of text describes nothing that can be computed."""


class NoSolverError(TridnnError):
    """The problem is valid, but the options in force rule out every way to compute it."""


class LaunchGeometryError(TridnnError):
    """A grid is larger than the target can launch."""


class KernelError(TridnnError):
    """A kernel cannot be compiled, loaded or launched."""


class MissingTritonError(TridnnError):
    """Kernels are needed and Triton is not installed."""
