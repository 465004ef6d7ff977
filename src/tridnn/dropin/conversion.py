"""Puts the layers of one model on our kernels, and leaves the rest of the process alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from tridnn.core import compat
from tridnn.core.errors import InvalidArgumentError
from tridnn.dropin import fusion
from tridnn.dropin.fused_calls import NORMS
from tridnn.dropin.routing import OurFunctions
from tridnn.nn.recurrent import adopt
from tridnn.nn.stand_in import StandIn

_RANKED = ("LazyBatchNorm", "LazyInstanceNorm", "MaxPool", "AvgPool", "AdaptiveAvgPool")
_LAYERS = (
    *(compat.ConvNd, nn.RNNBase, nn.Softmax, nn.Softmax2d, nn.LogSoftmax, *NORMS),
    *(getattr(nn, f"{name}{rank}d") for name in _RANKED for rank in (1, 2, 3)),
)


def convert(model: nn.Module) -> nn.Module:
    """Makes the model's layers run on tridnn, and fuses those that it safely can. Use what it returns.

    Parameters stay the same objects under the same state_dict keys, so an optimizer made earlier still holds.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    modules = list(model.modules())
    converted = {id(module): _convert_layer(module) for module in modules}
    for table in map(compat.children, modules):
        for name, child in table.items():  # a scripted module's table is no dict
            if (replacement := converted.get(id(child), child)) is not child:
                table[name] = replacement
    return converted[id(model)]


def _convert_layer(layer: Any) -> Any:
    """Changes its class in place, which keeps its hooks and every reference to it."""
    if (replacement := adopt(layer)) is not None:
        return replacement
    if isinstance(layer, _Converted) or not (isinstance(layer, _LAYERS) or fusion.may_fuse(layer)):
        return layer
    kind: Any = type(layer)
    if parametrize.is_parametrized(layer):  # its class is made for it, and gives way to its base when that is undone
        layer.__class__ = type(kind.__name__, (_converted(kind.__bases__[0]),), dict(vars(kind)))
    else:
        layer.__class__ = _converted(kind)
    return layer


class _Converted:
    stands_for: type[nn.Module]

    def _get_name(self) -> str:
        return f"tridnn.{type(self).__name__}"

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _blank, (self.stands_for,), self.__getstate__()  # the class has no name that pickle could import


@functools.cache
def _converted(original: Any) -> Any:
    metaclass = StandIn if type(original) is type else type("StandIn", (StandIn, type(original)), {})
    members = {"stands_for": original, "__module__": original.__module__, "forward": _routed(original)}
    if getattr(original, "cls_to_become", None):  # a lazy layer
        members["cls_to_become"] = _converted(original.cls_to_become)
    return metaclass(original.__name__, (_Converted, original), members)


def _routed(original: Any) -> Callable[..., Any]:
    """A layer's own `forward` on our functions, so that its subclasses work unchanged. A block's, with fusions."""
    mode, run_fused, forward = OurFunctions, fusion.run, original.forward

    def routed(self: nn.Module, *arguments: object, **keywords: object) -> Any:
        with mode():
            return forward(self, *arguments, **keywords)

    def fused(self: nn.Module, *arguments: object, **keywords: object) -> Any:
        if len(arguments) == 1 and not keywords:
            return run_fused(forward, self, arguments[0])
        return forward(self, *arguments, **keywords)

    # torch.jit.script compiles the source of what this wraps, and looks its names up in this function's globals.
    ours: Any = routed if issubclass(original, _LAYERS) else fused
    return functools.wraps(forward)(FunctionType(ours.__code__, forward.__globals__, closure=ours.__closure__))


def _blank(original: Any) -> nn.Module:
    """Saved models name this function."""
    return object.__new__(_converted(original))
