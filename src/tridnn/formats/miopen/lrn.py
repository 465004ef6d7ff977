"""MIOpenDriver's `lrn` command."""

from __future__ import annotations

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import TensorSpec
from tridnn.formats.miopen.command import DIRECTIONS, DriverCommand
from tridnn.ops.lrn.problem import LrnProblem

_FLAGS = {
    "-n --batchsize": 100,
    "-c --in_channels": 3,
    "-H --in_h": 32,
    "-W --in_w": 32,
    "-N --lrnN": 5,
    "-m --mode": "within",
    "-F --forw": 0,
}
_IGNORED = "-A --alpha -B --beta -K --lrnK -P --printconv"  # the constants are set at each call, and change no kernel


def read(command: DriverCommand) -> list[LrnProblem]:
    flags = command.flags(_FLAGS, _IGNORED)
    if flags.choice("mode", {"within": True, "cross": False}):
        raise InvalidArgumentError("tridnn has no lrn within a channel, the driver's default: it takes --mode cross")
    x = TensorSpec.dense([*map(flags.integer, ("batchsize", "in_channels", "in_h", "in_w"))], command.dtype)
    return [LrnProblem.of(direction, flags.integer("lrnN"), x) for direction in flags.choice("forw", DIRECTIONS)]
