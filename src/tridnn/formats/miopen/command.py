"""The syntax of MIOpenDriver's command lines: `[prefix] BASE (FLAG VALUE)*`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from tridnn.core.errors import InvalidArgumentError

T = TypeVar("T")

# Where a line's own text may begin: at its start, or after a logger's header, such as `[rank0]:` or `job-1 |`.
AFTER_HEADER = r"(?:^|[:\]|])\s*"
# What `--forw` means to the commands that have two directions.
DIRECTIONS = {"0": ["forward", "backward"], "1": ["forward"], "2": ["backward"]}

_TYPES = {
    "": torch.float32,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bfp16": torch.bfloat16,
    "fp64": torch.float64,
}
_SUFFIX = r"(?:b?fp\d+|int8(?:x4)?)*"
_BASE = re.compile(rf"(\w+?)({_SUFFIX})")
_PROGRAM = re.compile(r"""MIOpenDriver(?:\.exe)?["':]?\s+(?=[A-Za-z]\w*(?:\s+-|\s*$))""")
# Where the program is not named, these words before a flag still make a line a command.
_BARE = re.compile(
    rf"(?:^\s*(?:\w+=\S*\s+)+|{AFTER_HEADER})"
    r"(?=(?:conv|CB?AInfer|rnn|rnn_seq|bnorm|pool|softmax|activ|lrn|gemm|ctc|dropout|tensorop|reduce"
    r"|(?:t5)?layernorm|groupnorm)"
    rf"{_SUFFIX}\s+--?[A-Za-z_!@#$%^&~])"
)
_LOG_HEADER = re.compile(r"Command \[|LogCmd|_logging_cmd")
_SHELL_TAIL = re.compile(r"\s(?:[#|]|[\d&]?>)")  # a comment, a pipe or a redirection
_ALWAYS_IGNORED = (
    "-i --iter -V --verify -t --time -w --wall -~ --gpubuffer_check -& --tuning_policy -J -Q --use_hip_graph"
)


def per_axis_flags(settings: Mapping[str, tuple[str, int]]) -> dict[str, object]:
    """Defaults for `NAME_d`, `NAME_h` and `NAME_w`, from each name's three short flags and its one default."""
    return {
        f"-{letter} --{name}_{axis}": default
        for name, (letters, default) in settings.items()
        for letter, axis in zip(letters, "dhw", strict=True)
    }


@dataclass(frozen=True)
class Flags:
    """A command's values by their long names, with the defaults filled in."""

    values: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.values[name]

    def integers(self, name: str) -> list[int]:
        """Reads the likes of `4,4,3`. The driver reads `1.` as 1."""
        if not re.fullmatch(r"-?\d{1,18}(\.0*)?(,\d{1,18})*", self[name]):
            raise InvalidArgumentError(f"--{name} must be an integer, not {self[name]!r}")
        return [int(item.partition(".")[0]) for item in self[name].split(",")]

    def integer(self, name: str) -> int:
        first, *others = self.integers(name)
        if others:
            raise InvalidArgumentError(f"--{name} must be one integer, not {self[name]!r}")
        return first

    def number(self, name: str) -> float:
        try:
            return float(self[name])
        except ValueError:
            raise InvalidArgumentError(f"--{name} must be a number, not {self[name]!r}") from None

    def choice(self, name: str, meanings: Mapping[str, T]) -> T:
        if (value := self[name].removesuffix(".")) not in meanings:
            raise InvalidArgumentError(f"--{name} must be one of {', '.join(filter(None, meanings))}, not {value!r}")
        return meanings[value]

    def switch(self, name: str) -> bool:
        return self.choice(name, {"0": False, "1": True})

    def require(self, name: str, default: float) -> None:
        """Refuses any other value of a flag that changes the result in a way that tridnn lacks."""
        try:
            is_default = float(self[name]) == default
        except ValueError:
            is_default = False
        if not is_default:
            raise InvalidArgumentError(f"tridnn has no --{name} {self[name]}: it takes only {default:g}")

    def is_channels_last(self, name: str) -> bool:
        return self.choice(name, {"NCHW": False, "NHWC": True, "NCDHW": False, "NDHWC": True})


@dataclass(frozen=True)
class DriverCommand:
    prefix: str  # where old logs name the direction
    base: str  # such as "conv" or "rnn_seq"
    type_suffix: str
    words: Sequence[str]

    @staticmethod
    def find(line: str) -> DriverCommand | None:
        """The command in a line of a log, or None where the line is about something else."""
        start = _PROGRAM.search(line) or _BARE.search(line)
        if start is None:
            return None
        name, *words = _SHELL_TAIL.split(line[start.end() :], maxsplit=1)[0].split()
        base = _BASE.fullmatch(name)
        return base and DriverCommand(line[: start.end()], base[1], base[2], words)

    @property
    def dtype(self) -> torch.dtype:
        if self.type_suffix not in _TYPES:
            raise InvalidArgumentError(f"tridnn has no {self.type_suffix} type")
        return _TYPES[self.type_suffix]

    @property
    def is_logged(self) -> bool:
        """Whether MIOpen's logger wrote the line. It then records one call, which a replay does not always match."""
        return bool(_LOG_HEADER.search(self.prefix))

    @property
    def arguments(self) -> dict[str, str]:
        """Each flag's last value, by its spelling in the line."""
        return dict(zip(self.words[::2], self.words[1::2], strict=False))

    def respelled(self, spellings: Mapping[str, str]) -> DriverCommand:
        """The same command with some flags renamed, for a short flag that has two meanings."""
        words = [word if index % 2 else spellings.get(word, word) for index, word in enumerate(self.words)]
        return replace(self, words=words)

    def flags(self, defaults: Mapping[str, object], ignored: str = "") -> Flags:
        """Reads the flags; the last repeat wins. A flag that is in neither argument is an error.

        A key of `defaults` lists one flag's spellings, the long one last: `"-n --batchsize"`. `ignored` lists the
        spellings of those that steer the driver and not the problem, beside the ones that every command has.
        """
        names = {spelling: key.rpartition("--")[2] for key in defaults for spelling in key.split()}
        values = {key.rpartition("--")[2]: str(default) for key, default in defaults.items()}
        if len(self.words) % 2:
            raise InvalidArgumentError(f"every flag takes one value, and {self.words[-1]!r} is left over")
        for flag, value in zip(self.words[::2], self.words[1::2], strict=True):
            if flag in names:
                values[names[flag]] = value
            elif flag not in f"{ignored} {_ALWAYS_IGNORED}".split():
                raise InvalidArgumentError(f"{self.base} has no flag {flag!r} that tridnn knows")
        return Flags(values)
