"""Several pointwise functions as one. An expression is data, which the one pointwise kernel unrolls as it compiles."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tridnn.core.epilogue import Activation
from tridnn.core.errors import InvalidArgumentError

# These give 1 or 0. The logical ones take any value but zero as true.
COMPARISONS = ("cmp_eq", "cmp_neq", "cmp_gt", "cmp_ge", "cmp_lt", "cmp_le")
PREDICATES = (*COMPARISONS, "logical_and", "logical_or", "logical_not")
# The functions besides the activations, with the number of their operands.
ARITY: Mapping[str, int] = {
    **dict.fromkeys(("neg", "exp", "log", "sqrt", "rsqrt", "reciprocal", "erf", "sin", "tan", "ceil", "floor"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "add_square", *PREDICATES), 2),
    "logical_not": 1,
    "binary_select": 3,
}
# These bound a kernel's registers and the time that it takes to compile.
MAX_TERMS, MAX_OPERANDS = 32, 8

_TERM = re.compile(r"(?:index:(-\d)|([^()]+))\(([xt]\d\d?(?:,[xt]\d\d?)*)\)")


class Term(NamedTuple):
    """A function of earlier values. An activation of two is its gradient, from `dy` and its input.

    `index` gives each element's coordinate along `axis`, in the shape of its argument.
    """

    function: Activation | str
    arguments: tuple[int, ...]  # they count through the expression's operands, and then its terms
    axis: int = 0  # from the end, so negative


@dataclass(frozen=True)
class Expression:
    """Its value is that of its last term. In text, such as `mul(x0,x1);relu(t0)`, x is an operand and t a term."""

    operand_count: int
    terms: tuple[Term, ...]

    def __post_init__(self) -> None:
        if not (1 <= len(self.terms) <= MAX_TERMS and 1 <= self.operand_count <= MAX_OPERANDS):
            raise InvalidArgumentError(f"an expression has 1 to {MAX_TERMS} terms, and 1 to {MAX_OPERANDS} operands")
        for place, (function, arguments, axis) in enumerate(self.terms):
            counts = (1, 2) if isinstance(function, Activation) else (1 if axis < 0 else ARITY.get(function),)
            if len(arguments) not in counts or (function == "index") != (axis < 0):
                raise InvalidArgumentError(f"there is no function {function} of {len(arguments)} operands")
            if not all(0 <= each < self.operand_count + place for each in arguments):
                raise InvalidArgumentError(f"term {place} of an expression reads a value that does not precede it")
        read = {each for term in self.terms for each in term.arguments}
        if len(read) != self.operand_count + len(self.terms) - 1:
            raise InvalidArgumentError("an expression must read every operand, and every term but the last")

    @property
    def operand_names(self) -> tuple[str, ...]:
        return tuple(f"x{place}" for place in range(self.operand_count))

    @staticmethod
    def parse(text: str) -> Expression:
        count, terms = 1 + max(map(int, re.findall(r"[(,]x(\d\d?)", text)), default=0), []
        for part in text.split(";"):
            if not (match := _TERM.fullmatch(part)):
                raise InvalidArgumentError(f"{part!r} is no term: expected the likes of mul(x0,x1);relu(t0)")
            axis, name, names = match.groups()
            function = "index" if axis else name if name in ARITY else Activation.parse(name)
            arguments = tuple(int(each[1:]) + count * each.startswith("t") for each in names.split(","))
            terms.append(Term(function, arguments, int(axis or 0)))
        return Expression(count, tuple(terms))

    def __str__(self) -> str:
        names = (*self.operand_names, *(f"t{place}" for place in range(len(self.terms))))
        return ";".join(
            f"{function}{f':{axis}' if axis else ''}({','.join(names[each] for each in arguments)})"
            for function, arguments, axis in self.terms
        )
