"""Deep-learning primitives for the GPU, on Triton kernels and PyTorch tensors."""

from tridnn import nn
from tridnn.core.errors import LaunchGeometryError, TridnnError
from tridnn.core.limits import validate_global_work_size
from tridnn.core.options import options
from tridnn.dropin import convert, disable, enable, prepare, report
from tridnn.dropin.quantization import quantize
from tridnn.graph import Graph
from tridnn.ops.conv.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_bias_activation,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    convolution,
    convolution_backward,
    scaled_conv,
)
from tridnn.ops.conv.problem import ConvProblem
from tridnn.ops.ctc.functional import ctc_loss
from tridnn.ops.ctc.problem import CtcProblem
from tridnn.ops.grid_sample.functional import grid_sample
from tridnn.ops.grid_sample.problem import GridSampleProblem
from tridnn.ops.interpolate.functional import interpolate
from tridnn.ops.interpolate.problem import InterpolateProblem
from tridnn.ops.layer_norm.functional import layer_norm, rms_norm
from tridnn.ops.layer_norm.problem import LayerNormProblem
from tridnn.ops.lrn.functional import local_response_norm
from tridnn.ops.lrn.problem import LrnProblem
from tridnn.ops.matmul.problem import MatmulProblem
from tridnn.ops.nll.functional import nll_loss
from tridnn.ops.nll.problem import NllProblem
from tridnn.ops.norm.functional import batch_norm, group_norm, instance_norm
from tridnn.ops.norm.problem import NormProblem
from tridnn.ops.pad.functional import pad
from tridnn.ops.pad.problem import PadProblem
from tridnn.ops.pointwise.functional import elu, gelu, leaky_relu, relu, relu6, sigmoid, silu, softplus, tanh
from tridnn.ops.pointwise.problem import PointwiseProblem
from tridnn.ops.pool.functional import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tridnn.ops.pool.problem import PoolProblem
from tridnn.ops.reduction.problem import ReductionProblem
from tridnn.ops.rnn.problem import RnnProblem
from tridnn.ops.softmax.functional import log_softmax, softmax
from tridnn.ops.softmax.problem import SoftmaxProblem
from tridnn.ops.sync_norm import functional as _sync_norm  # noqa: F401 - it has only overrides
from tridnn.planner.background import wait
from tridnn.planner.choice import explain
from tridnn.planner.plans import find, plan
from tridnn.tuning.redzones import RedzoneAllocator

__version__ = "0.3.0"

__all__ = [
    "ConvProblem",
    "CtcProblem",
    "Graph",
    "GridSampleProblem",
    "InterpolateProblem",
    "LaunchGeometryError",
    "LayerNormProblem",
    "LrnProblem",
    "MatmulProblem",
    "NllProblem",
    "NormProblem",
    "PadProblem",
    "PointwiseProblem",
    "PoolProblem",
    "ReductionProblem",
    "RedzoneAllocator",
    "RnnProblem",
    "SoftmaxProblem",
    "TridnnError",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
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
    "ctc_loss",
    "disable",
    "elu",
    "enable",
    "explain",
    "find",
    "gelu",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "local_response_norm",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "nll_loss",
    "nn",
    "options",
    "pad",
    "plan",
    "prepare",
    "quantize",
    "relu",
    "relu6",
    "report",
    "rms_norm",
    "scaled_conv",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
    "validate_global_work_size",
    "wait",
]
