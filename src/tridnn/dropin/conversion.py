"""Puts the layers of one model on our kernels, and leaves the rest of the process alone."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from tridnn.core.errors import InvalidArgumentError
from tridnn.dropin.declining import ask_pytorch, refusal
from tridnn.planner.routing import autocast
from tridnn.primitives.conv import aten, functions
from tridnn.primitives.conv.geometry import Geometry

_Model = TypeVar("_Model", bound=nn.Module)

_CONVOLUTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.conv1d: functions.conv1d,
    torch.conv2d: functions.conv2d,
    torch.conv3d: functions.conv3d,
    torch.conv_transpose1d: functions.conv_transpose1d,
    torch.conv_transpose2d: functions.conv_transpose2d,
    torch.conv_transpose3d: functions.conv_transpose3d,
}


def convert(model: _Model) -> _Model:
    """Makes the model's convolutions and recurrent layers run on tridnn. Use what it returns.

    Parameters stay the same objects under the same state_dict keys, so an optimizer made earlier still holds.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, _ConvNd) and not isinstance(module, _Converted):
            _change_class(module)
    return model


class _Converted:
    """Runs a layer's own `forward` with our functions for PyTorch's, so that its subclasses work unchanged."""

    original: type[nn.Module]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        with _OurFunctions():
            return super().forward(*arguments, **keywords)  # type: ignore[misc]

    def _get_name(self) -> str:
        return f"tridnn.{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self.original,), self.__getstate__()  # the class has no name that pickle could import


@functools.cache
def _converted(original: Any) -> Any:
    return type(original.__name__, (_Converted, original), {"original": original})


def _blank(original: Any) -> Any:
    return object.__new__(_converted(original))


def _change_class(layer: Any) -> None:
    """In place, which keeps the layer's hooks, and every reference to it."""
    kind: Any = type(layer)
    if parametrize.is_parametrized(layer):  # its class is made for it, and gives way to its base when that is undone
        layer.__class__ = type(kind.__name__, (_converted(kind.__bases__[0]),), dict(vars(kind)))
    else:
        layer.__class__ = _converted(kind)
    if isinstance(layer, LazyModuleMixin) and layer.cls_to_become:
        layer.cls_to_become = _converted(cast(Any, layer.cls_to_become))


class _OurFunctions(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _CONVOLUTIONS:
            return function(*args, **kwargs)
        ours = _CONVOLUTIONS[function]
        try:
            return ours(*args, **kwargs)
        except InvalidArgumentError:
            if (reason := refusal(lambda: _check(ours, **inspect.getcallargs(ours, *args, **kwargs)))) is None:
                raise
        return ask_pytorch(lambda: function(*args, **kwargs), function.__name__, (args, kwargs), reason)


def _check(ours: Callable[..., Any], input: Any, weight: Any, bias: Any, **settings: Any) -> None:
    geometry = Geometry.of(weight.shape, transposed="transpose" in ours.__name__, **settings)
    x, w, bias = autocast(input, weight, bias)
    functions.batched(int(ours.__name__[-2]), x, w, lambda x: aten.check(x, w, bias, geometry))
