"""MIOpenDriver's `layernorm` command, and `t5layernorm`, which is an RMS norm."""

from __future__ import annotations

import math

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.tensors import TensorSpec
from tridnn.formats.miopen.command import DIRECTIONS, DriverCommand
from tridnn.ops.layer_norm.problem import LayerNormProblem

_FLAGS = {"-X --input": "100x3x32x32", "-F --forw": 0}


def read(command: DriverCommand) -> list[LayerNormProblem]:
    rms = command.base == "t5layernorm"
    own = {"-m --mode": 5} if rms else {"-m --mode": 0, "-o --normalized_dim": 3}
    flags = command.flags(_FLAGS | own, ignored="-e --eps")  # eps is set at each call, and changes no kernel
    shape = TensorSpec.parse(flags["input"], command.dtype).shape
    if ":" in flags["input"]:
        raise InvalidArgumentError(f"--input must be sizes, such as 32x512x768, not {flags['input']!r}")
    first = len(shape) - 1 if rms else flags.integer("normalized_dim")
    if not 0 <= first < len(shape):
        raise InvalidArgumentError(f"--normalized_dim must be from 0 to {len(shape) - 1}, not {first}")
    x = TensorSpec.dense((math.prod(shape[:first]), math.prod(shape[first:])), command.dtype)
    names = flags.choice("mode", {"5": [], "6": ["weight"]} if rms else {"0": [], "1": ["weight", "bias"]})
    forward = LayerNormProblem.of("forward", rms, x=x, **dict.fromkeys(names, x.densified(x.shape[1:])))
    problems = {"forward": forward, "backward": forward.gradients(names)[0]}
    return [problems[direction] for direction in flags.choice("forw", DIRECTIONS)]
