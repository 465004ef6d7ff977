"""Reads MIOpenDriver's command lines, alone or as MIOpen logs them."""

from collections.abc import Sequence

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.problem import Problem
from tridnn.formats.miopen import activation, conv, ctc, fused, layer_norm, lrn, norm, pool, rnn, softmax
from tridnn.formats.miopen.command import AFTER_HEADER, DriverCommand

__all__ = ["AFTER_HEADER", "DriverCommand", "problems_in"]


def problems_in(line: str) -> Sequence[Problem]:
    """The problems that the line's command runs. A line about something else has none."""
    if (command := DriverCommand.find(line)) is None:
        return []
    match command.base:
        case "conv":
            return conv.read(command)
        case "CBAInfer" | "CAInfer":
            return fused.read(command)
        case "bnorm":
            return norm.read(command)
        case "layernorm" | "t5layernorm":
            return layer_norm.read(command)
        case "lrn":
            return lrn.read(command)
        case "pool":
            return pool.read(command)
        case "softmax":
            return softmax.read(command)
        case "ctc":
            return ctc.read(command)
        case "activ":
            return activation.read(command)
        case "rnn" | "rnn_seq":
            return rnn.read(command)
    raise InvalidArgumentError(f"tridnn has no {command.base} primitive")
