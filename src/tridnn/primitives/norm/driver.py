"""MIOpenDriver's `bnorm` command."""

from __future__ import annotations

import math

from tridnn.core.driver import DriverCommand
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import TensorSpec, accumulator_dtype

_FLAGS = {
    "-n --batchsize": 32,
    "-c --in_channels": 3,
    "-D --in_d": 0,
    "-H --in_h": 32,
    "-W --in_w": 32,
    "-m --mode": 0,
    "-F --forw": "",
    "-b --back": 0,
    "-r --run": 0,
    "-L --layout": "NCHW",
}
_STEERING = "-s --save -P --printconv -A --alpha -B --beta -I --inverse_variance"


def read(command: DriverCommand) -> list[tuple[str, str, dict[str, TensorSpec]]]:
    """The direction, the kind of statistics and the operands of each problem."""
    flags = command.flags(_FLAGS, _STEERING)
    batch, channels, depth, *image = map(flags.integer, ("batchsize", "in_channels", "in_d", "in_h", "in_w"))
    shape = (batch, channels, *([depth] if depth else []), *image)
    x = TensorSpec.dense(shape, command.dtype, flags.is_channels_last("layout"))
    if not flags.switch("mode"):  # per activation: each element of a sample is a channel
        x = TensorSpec.dense((batch, math.prod(shape[1:])), x.dtype)
    per_channel = TensorSpec.dense(x.shape[1:2], accumulator_dtype(x.dtype))
    layer = {"x": x, "weight": per_channel, "bias": per_channel}
    tracked = layer | {"running_mean": per_channel, "running_var": per_channel}
    backward = flags.switch("back")
    forward = flags.choice("forw", {"": None if backward else "batch", "0": None, "1": "batch", "2": "running"})
    if not forward and not backward:
        raise InvalidArgumentError("bnorm with --forw 0 and --back 0 runs nothing")
    operands = tracked if forward == "running" or flags.integer("run") else layer
    problems = [("forward", forward, operands)] if forward else []
    return problems + [("backward", "batch", {"x": x, "weight": per_channel})] * backward
