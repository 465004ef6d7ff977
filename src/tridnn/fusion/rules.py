"""Which nodes of a dataflow graph run as one call: a convolution or a norm, and what its epilogue has room for.

An epilogue is `activation(result * scale + bias + residual)`. A norm that measures its statistics may
follow a convolution, whose epilogue then takes its sums; it brings an epilogue of its own. In a backward graph the same
rules join a dgrad, the residual's gradient and a norm's gradient. A convolution of 8-bit operands also has a scale
for its input, and ends with one for its output. A Dataflow says what a graph's nodes are.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

N = TypeVar("N", bound=Hashable)


class Role(Enum):
    CONVOLUTION = auto()
    NORM = auto()
    FOLDED_NORM = auto()  # a batch norm on running statistics, which becomes a scale and a bias
    SCALE = auto()
    BIAS = auto()
    RESIDUAL = auto()
    ACTIVATION = auto()
    IDENTITY = auto()
    INPUT_SCALE = auto()
    OUTPUT_SCALE = auto()


_PER_CHANNEL = {Role.NORM, Role.FOLDED_NORM, Role.SCALE, Role.BIAS}  # only a convolution's epilogue has these
# What each role cannot follow. Only an output scale follows an activation, and nothing follows that.
_COMES_BEFORE = {
    Role.NORM: {Role.FOLDED_NORM, Role.SCALE},
    Role.FOLDED_NORM: {Role.RESIDUAL},
    Role.SCALE: {*_PER_CHANNEL, Role.RESIDUAL},
    Role.BIAS: {Role.FOLDED_NORM, Role.BIAS},
    Role.RESIDUAL: {Role.RESIDUAL},
    Role.INPUT_SCALE: {Role.INPUT_SCALE, Role.FOLDED_NORM, Role.BIAS, Role.RESIDUAL},
}


@dataclass
class Chain(Generic[N]):
    """A node, and those that its epilogue has absorbed. It runs in the place of the last."""

    nodes: list[N]
    roles: list[Role | None]  # the head's is None if it has no epilogue
    refused: tuple[N, str] | None = None  # a reader that the epilogue had room for, and why it stays apart

    @property
    def last_head(self) -> int:
        """The place of the node whose epilogue ends the chain: its norm, if it has one."""
        return self.roles.index(Role.NORM) if Role.NORM in self.roles else 0

    def has_room(self, role: Role) -> bool:
        head, *taken = self.roles[self.last_head :]
        if head is None or (role in _PER_CHANNEL and head is not Role.CONVOLUTION):
            return False
        later = () if role is Role.OUTPUT_SCALE else (Role.ACTIVATION, *_COMES_BEFORE.get(role, ()))
        return {Role.OUTPUT_SCALE, *later}.isdisjoint(taken)


class Dataflow(Protocol[N]):
    def sources(self, node: N) -> Iterable[N]:
        """The nodes whose results it reads."""

    def head(self, node: N) -> Role | None:
        """CONVOLUTION or NORM, if it has an epilogue."""

    def roles(self, node: N, source: N) -> Sequence[Role]:
        """What it could be in the epilogue that gives the result of `source`, cheapest first."""

    def refusal(self, chain: Chain[N], node: N, role: Role) -> str | None:
        """Why it must stay apart from the chain, whose result it reads."""


def match(order: Iterable[N], flow: Dataflow[N]) -> list[Chain[N]]:
    """Takes the nodes in running order, and returns the chains in running order. Each node is in one."""
    chains: dict[N, Chain[N]] = {}  # by their last nodes
    for node in order:
        absorbing = (each for each in flow.sources(node) if each in chains and _absorbs(chains[each], node, flow))
        source = next(absorbing, None)
        chains[node] = Chain([node], [flow.head(node)]) if source is None else chains.pop(source)
    return list(chains.values())


def _absorbs(chain: Chain[N], node: N, flow: Dataflow[N]) -> bool:
    role = next(filter(chain.has_room, flow.roles(node, chain.nodes[-1])), None)
    if role is None:
        return False
    if reason := flow.refusal(chain, node, role):
        chain.refused = node, reason
        return False
    chain.nodes.append(node)
    chain.roles.append(role)
    return True
