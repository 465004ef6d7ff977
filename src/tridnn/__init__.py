"""Deep-learning primitives for the GPU, on Triton kernels and PyTorch tensors."""

from tridnn.core.errors import LaunchGeometryError, TridnnError
from tridnn.core.limits import validate_global_work_size
from tridnn.core.options import options
from tridnn.planner.calls import plan
from tridnn.planner.choice import explain
from tridnn.primitives.conv.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    convolution,
    convolution_backward,
)
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.tuning.redzones import RedzoneAllocator

__version__ = "0.1.0"

__all__ = [
    "ConvProblem",
    "LaunchGeometryError",
    "RedzoneAllocator",
    "TridnnError",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convolution",
    "convolution_backward",
    "explain",
    "options",
    "plan",
    "validate_global_work_size",
]
