"""MIOpenDriver's `conv` command."""

from __future__ import annotations

from dataclasses import replace

import torch

from tridnn.core.epilogue import Epilogue
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.integers import cdiv
from tridnn.core.tensors import TensorSpec
from tridnn.formats.miopen.command import DriverCommand, Flags, per_axis_flags
from tridnn.ops.conv.geometry import Geometry
from tridnn.ops.conv.problem import ConvProblem

# The short flags for depth, height and width, and their default.
_PER_AXIS = {
    "in": ("!HW", 32),
    "fil": ("@yx", 3),
    "pad": ("$pq", 0),
    "conv_stride": ("#uv", 1),
    "dilation": ("^lj", 1),
    "trans_output_pad": ("%YX", 0),
}
# The flags that describe a layer. The fused commands have them too.
LAYER_FLAGS: dict[str, object] = {
    "-c --in_channels": 3,
    "-k --out_channels": 32,
    "-g --group_count": 1,
    "-_ --spatial_dim": 2,
    "-z --pad_mode": "default",
    "-I --in_layout": "NCHW",
    "-f --fil_layout": "NCHW",
    "-O --out_layout": "NCHW",
    **per_axis_flags(_PER_AXIS),
}
# Vectorised layouts and casts to 8 bits: these are taken only at their defaults.
_FIXED = {
    "-Z --tensor_vect": 0,
    "-L --vector_length": 1,
    "-U --in_cast_type": -1,
    "-R --wei_cast_type": -1,
    "-T --out_cast_type": -1,
}
_FLAGS = LAYER_FLAGS | _FIXED
_FLAGS |= {"-n --batchsize": 100, "-b --bias": 0, "-m --mode": "conv", "-F --forw": "", "-M --math_type": -1}
IGNORED = (
    "-s --search -S --solution -P --printconv -o --dump_output -G --gpualloc -C --verification_cache -r --pad_val "
    "-N --init_output_nan -d --in_data -e --weights -a --in_bias -D --dout_data"
)
# The dtypes of the operands and of the result, by suffix. MIOpen lets int8 write int32 or float.
_EIGHT_BIT_TYPES = {
    "int8": (torch.int8, torch.float32),
    "fp8": (torch.float8_e4m3fn, torch.float8_e4m3fn),
    "bfp8": (torch.float8_e5m2, torch.float8_e5m2),
}
_DIRECTION_BITS = {"forward": 1, "backward_data": 2, "backward_weights": 4}
_PREFIX_MASKS = {"ConvolutionForward": 1, "ConvolutionBackwardData": 2, "ConvolutionBackwardWeights": 4}


def read(command: DriverCommand) -> list[ConvProblem]:
    dtypes = _EIGHT_BIT_TYPES.get(command.type_suffix) or (command.dtype, command.dtype)
    flags = command.flags(_FLAGS, IGNORED)
    for spellings, default in _FIXED.items():
        flags.require(spellings.rpartition("--")[2], default)
    layer = forward_problem(command, flags, flags.choice("mode", {"conv": False, "trans": True}), dtypes)
    tf32 = flags.choice("math_type", {"-1": False, "0": True, "1": False}) and layer.dtype == torch.float32
    prefix_mask = sum(mask for name, mask in _PREFIX_MASKS.items() if name in command.prefix)
    mask = flags.choice("forw", {"": prefix_mask} | {str(mask): mask for mask in range(8)})
    mask = mask or (1 if layer.is_scaled else 7)
    if layer.is_scaled and mask != 1:
        raise InvalidArgumentError(f"tridnn has only the forward convolution in {layer.precision}: --forw 1")
    problems = {name: replace(layer, direction=name, tf32=tf32) for name, bit in _DIRECTION_BITS.items() if mask & bit}
    if flags.integer("bias"):
        if "forward" in problems:
            epilogue = Epilogue(
                bias=TensorSpec.dense(layer.y.shape[1:2], torch.float32 if layer.is_scaled else layer.dtype)
            )
            problems["forward"] = replace(problems["forward"], epilogue=epilogue)
        if "backward_weights" in problems:
            problems["backward_bias"] = replace(layer, direction="backward_bias")
    return list(problems.values())


def forward_problem(
    command: DriverCommand,
    flags: Flags,
    transposed: bool = False,
    dtypes: tuple[torch.dtype, torch.dtype] | None = None,
) -> ConvProblem:
    """The plain forward convolution that `LAYER_FLAGS` describe. `dtypes` are those of its operands and its result."""
    dtype, result_dtype = dtypes or (command.dtype, command.dtype)
    axes = flags.choice("spatial_dim", {"2": "hw", "3": "dhw"})
    image, taps, padding, stride, dilation, output_padding = (
        [flags.integer(f"{name}_{axis}") for axis in axes] for name in _PER_AXIS
    )
    batch, channels, filters = map(flags.integer, ("batchsize", "in_channels", "out_channels"))
    groups = max(flags.integer("group_count"), 1)
    if transposed and command.is_logged:
        filters *= groups  # the logger writes the weight's second size, which counts the filters of one group
    if min(stride) < 1:
        raise InvalidArgumentError(f"the strides {tuple(stride)} must be positive")
    if channels % groups or filters % groups:
        raise InvalidArgumentError(f"{groups} groups do not divide {channels} and {filters} channels")
    pad_mode = flags.choice("pad_mode", {mode: mode for mode in ("default", "valid", "same")})
    # The driver keeps the given padding of a transposed or dilated layer, whatever the mode.
    if pad_mode != "default" and not transposed and (set(dilation) == {1} or set(taps) == {1}):
        padding = [*map(_half_of_same_padding, image, taps, stride)] if pad_mode == "same" else [0]

    def tensor(layout_flag: str, *shape: int) -> TensorSpec:
        return TensorSpec.dense(shape, dtype, flags.is_channels_last(layout_flag))

    x = tensor("in_layout", batch, channels, *image)
    w = tensor("fil_layout", *((channels, filters // groups) if transposed else (filters, channels // groups)), *taps)
    geometry = Geometry.of(w.shape, stride, padding, dilation, groups, transposed, output_padding)
    y = tensor("out_layout", *geometry.output_shape(x.shape, w.shape))
    return ConvProblem("forward", x, w, replace(y, dtype=result_dtype), geometry)


def _half_of_same_padding(size: int, taps: int, stride: int) -> int:
    return max((cdiv(size, stride) - 1) * stride + taps - size, 0) // 2
