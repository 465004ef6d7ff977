"""Rewrites a converted block's `forward` by the fusion rules. Each call looks anew, as modules can change."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx, nn

from tridnn.core import compat
from tridnn.dropin.activations import ACTIVATIONS, activation_layer, is_activation
from tridnn.dropin.fused_calls import BATCH_NORMS, CONVOLUTIONS, NORMS, Link, run_chain, runs_fused
from tridnn.dropin.tracing import CONSTANTS, VARIABLES, UntraceableError, attribute_names, trace
from tridnn.fusion.rules import Chain, Role, match
from tridnn.nn.stand_in import original
from tridnn.runtime import stats

_ROLES: dict[type, Role] = {
    **dict.fromkeys(CONVOLUTIONS, Role.CONVOLUTION),
    **dict.fromkeys(NORMS, Role.NORM),
    **dict.fromkeys(ACTIVATIONS, Role.ACTIVATION),
    nn.Identity: Role.IDENTITY,
}
# Their results are new tensors, and autograd saves their inputs.
_HEADS = (Role.CONVOLUTION, Role.NORM, Role.FOLDED_NORM)
_ADDITIONS = (operator.add, operator.iadd)
_CLASS_HOOKS = {"__reduce__", "__reduce_ex__", "__init_subclass__"}


def may_fuse(module: nn.Module) -> bool:
    """Whether it has a convolution or a norm as a child, and a `forward` that can be rewritten."""
    kind = type(module)
    if not any(isinstance(child, (*CONVOLUTIONS, *NORMS)) for child in module.children()):
        return False
    # A subclass would upset a class that pickles itself or registers its subclasses.
    if kind.forward is nn.Module.forward or any(_CLASS_HOOKS & vars(base).keys() for base in kind.__mro__[:-1]):
        return False
    try:
        _attributes(kind.forward, module)
        _check_norms_have_one_name(module)
    except UntraceableError as error:
        stats.fusions[_untraceable(kind.__name__, error)] += 1
        return False
    return True


def _check_norms_have_one_name(block: nn.Module) -> None:
    """A fused norm may run later than it is written, and must not pass another call of itself."""
    norms = [each for _, each in block.named_modules(remove_duplicate=False) if isinstance(each, NORMS)]
    if type(block).forward is not nn.Sequential.forward and len(set(norms)) < len(norms):
        raise UntraceableError("may call a norm by two names")


def run(forward: Callable[..., Any], block: nn.Module, x: Any) -> Any:
    if not runs_fused(x):
        return forward(block, x)
    try:
        attributes = _attributes(forward, block)
    except UntraceableError as error:
        stats.fusions[_untraceable(type(block).__name__, error)] += 1
        return forward(block, x)
    values = attributes.values()
    rewritten, refusals = _rewritten(forward, type(block).__name__, tuple(attributes), *map(kind_of, values))
    for refusal in refusals:
        stats.fusions[refusal] += 1
    return rewritten(x, *values) if rewritten else forward(block, x)


def _untraceable(block: str, error: UntraceableError) -> tuple[str, str]:
    """Its row in the report."""
    return block, f"its forward {error}"


def _attributes(forward: Callable[..., Any], block: nn.Module) -> dict[str, Any]:
    if forward is nn.Sequential.forward:
        return {str(place): layer for place, layer in enumerate(block)}  # type: ignore[arg-type, var-annotated]
    attributes = {name: getattr(block, name, ...) for name in attribute_names(forward)}
    for name, value in attributes.items():
        if type(value) not in CONSTANTS and not isinstance(value, VARIABLES):
            raise UntraceableError(f"uses `self.{name}`, which is no layer, tensor or constant")
    return attributes


def kind_of(value: Any) -> Any:
    """All that the rewriting depends on: a constant's value, or a layer's role."""
    if type(value) in CONSTANTS:
        return type(value), value
    kind = original(type(value))  # a subclass has no role
    if kind not in _ROLES or compat.is_hooked(value) or "forward" in vars(value):
        return None
    is_frozen = kind in BATCH_NORMS and not value.training and value.running_var is not None
    return Role.FOLDED_NORM if is_frozen else _ROLES[kind]


class BlockDataflow:
    """A block's graph as the fusion rules see it. A layer without a role may write to its inputs."""

    def __init__(self, attributes: Sequence[fx.Node], names: Sequence[str], kinds: Sequence[Hashable]) -> None:
        self._names = dict(zip(attributes, names, strict=True))
        self._kinds = dict(zip(attributes, kinds, strict=True))

    def role(self, node: fx.Node) -> Role | None:
        if _is_layer_call(node):
            kind = self._kinds.get(_layer(node))
            return kind if isinstance(kind, Role) else None
        if node.target in _ADDITIONS:
            return Role.RESIDUAL if list(node.args) == node.all_input_nodes else None
        return Role.ACTIVATION if is_activation(node) else None

    def name(self, node: fx.Node) -> str:
        """For the report. A layer that has only a number goes by its role."""
        if not _is_layer_call(node):
            return "add" if node.target in _ADDITIONS else getattr(node.target, "__name__", str(node.target))
        name, role = self._names[_layer(node)], self.role(node)
        return role.name.lower().removeprefix("folded_") if name.isdecimal() and role else name

    def sources(self, node: fx.Node) -> Sequence[fx.Node]:
        return node.all_input_nodes

    def head(self, node: fx.Node) -> Role | None:
        role = self.role(node)
        return Role.NORM if role is Role.FOLDED_NORM else role if role in _HEADS else None

    def roles(self, node: fx.Node, source: fx.Node) -> Sequence[Role]:
        role = self.role(node)
        writes_the_other = node.target is operator.iadd and node.args[0] is not source
        is_head = role is Role.CONVOLUTION or (role is Role.NORM and self.role(source) is not Role.CONVOLUTION)
        return () if role is None or is_head or writes_the_other else [role]

    def refusal(self, chain: Chain[fx.Node], node: fx.Node, role: Role) -> str | None:
        last = chain.nodes[-1]
        if len(last.users) > 1:
            return "the result between them has another reader"
        if last.next is not node and not self._may_run_later(chain):
            return "something that runs between them could change an operand"
        if role is Role.NORM and self._waits_for_residual(node) and not self._may_run_later(chain):
            return "the norm gains more by waiting for its residual, and the convolution cannot wait"
        has_norm = not {Role.NORM, Role.FOLDED_NORM}.isdisjoint(chain.roles)
        if role is Role.RESIDUAL and has_norm and not self._stays(_residual(node, last)):
            return "the gradient would need the residual, which could change later"
        return None

    def _waits_for_residual(self, norm: fx.Node) -> bool:
        return any(self.role(reader) is Role.RESIDUAL and reader is not norm.next for reader in norm.users)

    def _may_run_later(self, chain: Chain[fx.Node]) -> bool:
        are_called_once = all(len(_layer(node).users) == 1 for node in chain.nodes if self.role(node) in _HEADS)
        return Role.RESIDUAL not in chain.roles and are_called_once and self._is_private(_input(chain.nodes[0]))

    def _is_private(self, node: fx.Node) -> bool:
        """Whether it gives a tensor that only its one reader can reach."""
        if len(node.users) > 1 or (role := self.role(node)) is None:
            return False
        return role in _HEADS or node.target is operator.add or self._is_private(_input(node))

    def _stays(self, node: fx.Node) -> bool:
        """Whether the tensor is private, or one that autograd already forbids to change, or a layer's result of one."""
        if self._is_private(node) or any(self.role(user) in _HEADS for user in node.users):
            return True
        return _is_layer_call(node) and len(node.users) == 1 and self._stays(_input(node))


def _is_layer_call(node: fx.Node) -> bool:
    return node.target == "__call__" and len(node.args) == 2 and isinstance(node.args[1], fx.Node) and not node.kwargs


def _layer(call: fx.Node) -> Any:
    return call.args[0]


def _input(node: fx.Node) -> Any:
    return node.args[1 if _is_layer_call(node) else 0]


def _residual(addition: fx.Node, source: fx.Node) -> Any:
    return next(each for each in addition.args if each is not source)


@functools.lru_cache(maxsize=1024)
def _rewritten(
    forward: Callable[..., Any], block: str, names: tuple[str, ...], *kinds: Hashable
) -> tuple[Callable[..., Any] | None, list[tuple[str, str]]]:
    """A function of the input and the attributes, unless nothing fuses. Also the patterns that stay apart, and why."""
    constants = {name: kind[1] for name, kind in zip(names, kinds, strict=True) if isinstance(kind, tuple)}
    try:
        graph = trace(forward, names, constants)
    except UntraceableError as error:
        return None, [_untraceable(block, error)]
    flow = BlockDataflow(graph.find_nodes(op="placeholder")[1:], names, kinds)
    chains = match(list(graph.nodes), flow)
    refusals = [
        (f"{block}: {' + '.join(map(flow.name, [*chain.nodes, chain.refused[0]]))}", chain.refused[1])
        for chain in chains
        if chain.refused
    ]
    fused = [chain for chain in chains if len(chain.nodes) > 1]
    for chain in fused:
        _replace(chain, flow, block)
    return fx.GraphModule({}, graph).forward if fused else None, refusals


def _replace(chain: Chain[fx.Node], flow: BlockDataflow, block: str) -> None:
    """Puts one call in the place of the chain's last node."""
    links, operands, last = [], list[Any](), chain.nodes[-1]
    for source, node in zip([None, *chain.nodes], chain.nodes, strict=False):
        role: Any = flow.role(node)
        if source and role is Role.RESIDUAL:
            links.append(Link(role, "add", node.target, node.args[0] is not source))  # type: ignore[arg-type]
            operands.append(_residual(node, source))
        else:
            links.append(Link(role, flow.name(node)))
            operands.append(_layer(node) if _is_layer_call(node) else activation_layer(node))

    def fused(x: Any, *variables: Any) -> Any:
        given = iter(variables)
        return run_chain(block, links, x, *[next(given) if isinstance(each, fx.Node) else each for each in operands])

    with last.graph.inserting_after(last):
        variables = (each for each in operands if isinstance(each, fx.Node))
        last.replace_all_uses_with(last.graph.call_function(fused, (_input(chain.nodes[0]), *variables)))
    for node in reversed(chain.nodes):
        last.graph.erase_node(node)
