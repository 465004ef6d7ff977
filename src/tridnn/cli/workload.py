"""Reads problems: our text form and MIOpenDriver's commands, alone or among the lines of a log, and graph files."""

from __future__ import annotations

import functools
import io
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from tridnn.core.driver import DriverCommand
from tridnn.core.errors import InvalidArgumentError
from tridnn.core.problem import Problem
from tridnn.graph import Graph
from tridnn.graph.hipdnn import MAX_JSON_BYTES

MAX_LINE = 2**16  # characters; a longer line of a log is no command, and is passed over
MAX_ELEMENTS = 2**40  # of one operand: no GPU holds that many


@dataclass
class Workload:
    counts: Counter[Problem] = field(default_factory=Counter)  # in the order of first appearance
    graphs: list[Graph] = field(default_factory=list)
    _faults: dict[tuple[str, str], tuple[str, int]] = field(default_factory=dict)  # by line and cause: where, how often

    @property
    def faults(self) -> list[str]:
        """Each line that could not be used, where it first appears."""
        return [
            f"{place}: {cause}" + (f" (this line appears {count} times)" if count > 1 else "")
            for (_, cause), (place, count) in self._faults.items()
        ]

    def read_arguments(self, arguments: Sequence[str]) -> None:
        """Each is a problem, a file, or `-` for standard input. Together they may also be one unquoted problem."""
        if len(arguments) > 1 and _is_unquoted_line(arguments):
            arguments = [" ".join(arguments)]
        for number, argument in enumerate(arguments, 1):
            if argument == "-":
                self._read_stream(sys.stdin.buffer, "standard input")
            elif os.path.exists(argument):  # noqa: PTH110 - Path.exists raises on a line that is too long for a name
                with Path(argument).open("rb") as file:
                    self._read_stream(file, argument)
            elif not self._read_line(argument, f"argument {number}"):
                raise InvalidArgumentError(
                    f"{argument!r} is neither a file nor a problem, such as 'conv forward bf16 x=8x64x9x9 w=64x64x3x3'"
                )

    def _read_stream(self, stream: BinaryIO, source: str) -> None:
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
        pieces = iter(lambda: text.readline(MAX_LINE), "")
        start = []
        for piece in pieces:
            start.append(piece)
            if piece.strip():
                break
        if "".join(start).lstrip().startswith("{") or source.endswith(".json"):
            self._read_graph("".join(start) + text.read(MAX_JSON_BYTES), source)
        else:
            self._read_log(itertools.chain(start, pieces), source)
        text.detach()

    def _read_log(self, pieces: Iterable[str], source: str) -> None:
        number, starts_a_line = 0, True
        for piece in pieces:
            number += starts_a_line
            if starts_a_line and len(piece) < MAX_LINE:
                self._read_line(piece, f"{source}, line {number}")
            starts_a_line = piece.endswith("\n")

    def _read_graph(self, text: str, source: str) -> None:
        try:
            graph = Graph.from_json(text)
            self.counts.update(_within_limit(graph.problems()))
            self.graphs.append(graph)
        except InvalidArgumentError as error:
            self._faults[source, str(error)] = source, 1

    def _read_line(self, line: str, place: str) -> bool:
        """Whether the line was meant as a problem."""
        found = _problems_in(line.strip())
        if isinstance(found, str):
            first, count = self._faults.get((line.strip(), found), (place, 0))
            self._faults[line.strip(), found] = first, count + 1
        else:
            self.counts.update(found)
        return bool(found)


@functools.lru_cache(maxsize=4096)  # a log repeats a line for every call
def _problems_in(line: str) -> Sequence[Problem] | str:
    """A line's problems, of which an unrelated line has none, or else what is wrong with it."""
    if not line or line.startswith("#"):
        return ()
    try:
        if command := DriverCommand.find(line):
            kind = next((kind for kind in Problem.kinds().values() if command.base in kind.driver_commands), Problem)
            return _within_limit(kind.from_driver(command))
        is_ours = line.split(maxsplit=1)[0] in Problem.kinds()
        return _within_limit([Problem.parse(line.partition("#")[0])]) if is_ours else ()
    except (InvalidArgumentError, ValueError) as error:  # Python refuses a number of thousands of digits
        return str(error)


def _within_limit(problems: Sequence[Problem]) -> Sequence[Problem]:
    for problem in problems:
        for name, spec in {**problem.inputs, **problem.outputs}.items():
            if max(spec.numel, spec.span, *spec.shape) > MAX_ELEMENTS:
                raise InvalidArgumentError(f"{name} is past the limit of 2^40 elements")
    return problems


def _is_unquoted_line(arguments: Sequence[str]) -> bool:
    are_words = all(len(argument.split()) == 1 for argument in arguments)
    return are_words and (arguments[0] in Problem.kinds() or DriverCommand.find(" ".join(arguments)) is not None)
