"""MIOpenDriver's `ctc` command, which computes the losses and their gradient."""

from __future__ import annotations

from tridnn.core.errors import InvalidArgumentError
from tridnn.core.problem import Problem
from tridnn.core.tensors import TensorSpec
from tridnn.formats.miopen.command import DriverCommand
from tridnn.ops.ctc.problem import CtcProblem
from tridnn.ops.softmax.problem import SoftmaxProblem

_FLAGS = {
    "-n --batchsize": 4,
    "-c --num_class": 9,  # without the blank
    "-k --input_len": 20,
    "-l --label_len": 5,
    "-b --blank_label_id": 0,
    "-m --apply_softmax_layer": 1,
    "-F --forw": 1,
}


def read(command: DriverCommand) -> list[Problem]:
    flags = command.flags(_FLAGS, ignored="-a --ctcalgo -v --verify_path -o --dump_output")
    flags.choice("forw", {"0": None, "1": None})
    if (samples := flags.integer("batchsize")) < 1:
        raise InvalidArgumentError(f"--batchsize must be positive, not {samples}")
    steps, labels = (max(flags.integers(name)[:samples]) for name in ("input_len", "label_len"))
    x = TensorSpec.dense((steps, samples, flags.integer("num_class") + 1), command.dtype)
    blank = min(max(flags.integer("blank_label_id"), 0), x.shape[2] - 1)  # MIOpen clamps it
    loss = CtcProblem("training", x, labels or 1, blank)
    return [SoftmaxProblem.of("forward", True, 2, x), loss] if flags.switch("apply_softmax_layer") else [loss]
