"""Deep-learning primitives for the GPU, on Triton kernels and PyTorch tensors."""

from tridnn import nn
from tridnn.core.errors import LaunchGeometryError, TridnnError
from tridnn.core.limits import validate_global_work_size
from tridnn.core.options import options
from tridnn.dropin import convert, disable, enable, report
from tridnn.graph import Graph
from tridnn.planner.calls import find, plan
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
from tridnn.primitives.conv.fused import conv_bias_activation
from tridnn.primitives.conv.problem import ConvProblem
from tridnn.primitives.pointwise.problem import PointwiseProblem
from tridnn.primitives.rnn.problem import RnnProblem
from tridnn.tuning.redzones import RedzoneAllocator

__version__ = "0.1.0"

__all__ = [
    "ConvProblem",
    "Graph",
    "LaunchGeometryError",
    "PointwiseProblem",
    "RedzoneAllocator",
    "RnnProblem",
    "TridnnError",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_bias_activation",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "convolution",
    "convolution_backward",
    "disable",
    "enable",
    "explain",
    "find",
    "nn",
    "options",
    "plan",
    "report",
    "validate_global_work_size",
]
