"""The ways in. A public function or an aten override only renames its arguments for an Op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from tridnn.bindings.fallback import fall_back
from tridnn.core import compat
from tridnn.core.compat import F
from tridnn.core.errors import InvalidArgumentError, UnsupportedError

BACKEND_KEYS = ("CPU", "CUDA")
AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")


class Route(NamedTuple):
    operator: str  # with its namespace and its overload
    serve: Callable[..., object]  # takes the operator's arguments; NotImplemented passes the call on, uncounted
    keys: tuple[str, ...]


ROUTES: list[Route] = []  # what `enable` overrides
REPLACEMENTS: dict[object, Callable[..., object]] = {}  # what a converted layer calls in place of PyTorch's function
COMPOSITES: dict[Callable[..., object], Callable[..., object]] = {}  # the functions that `enable` replaces, and ours
DECOMPOSITIONS: dict[str, Callable[..., object]] = {}  # what `enable` puts before PyTorch's of that name


def overrides(*operators: str, keys: tuple[str, ...] = BACKEND_KEYS) -> Callable[[F], F]:
    def register(serve: F) -> F:
        ROUTES.extend(Route(name if "::" in name else f"aten::{name}", serve, keys) for name in operators)
        return serve

    return register


def overrides_function(original: Callable[..., object]) -> Callable[[F], F]:
    """For a function of torch.nn.functional that has no operator."""

    def register(ours: F) -> F:
        COMPOSITES[original] = ours
        return ours

    return register


def replaces_decomposition(name: str) -> Callable[[F], F]:
    """Under `torch.use_deterministic_algorithms`, some of PyTorch's functions call a decomposition, and no operator.

    Under `enable`, the decorated function gets that call first. NotImplemented passes it on.
    """

    def register(serve: F) -> F:
        DECOMPOSITIONS[name] = serve
        return serve

    return register


def public(*replaced: Callable[..., object], in_layers: bool = True) -> Callable[[F], F]:
    """Gives a function the manners of PyTorch's: a subclass stays one, and what is no tensor is named.

    `replaced` are PyTorch's functions of the same meaning. With `in_layers`, converted layers call ours for them.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def wrapper(*args: object, **kwargs: object) -> object:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            if has_torch_function(given := (*args, *kwargs.values())):
                return handle_torch_function(wrapper, given, *args, **kwargs)
            try:
                return function(*args, **kwargs)
            except (AttributeError, TypeError, InvalidArgumentError):
                _check_tensors(function, args, kwargs)
                raise
            except UnsupportedError as refusal:  # of a setting: an Op answers for its tensors by itself
                if not replaced:
                    raise
                return fall_back(lambda: replaced[0](*args, **kwargs), function.__name__, given, refusal)

        REPLACEMENTS.update(dict.fromkeys(replaced if in_layers else (), wrapper))
        return wrapper  # type: ignore[return-value]

    return decorate


def _check_tensors(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    for name, value in (dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs).items():
        hint = function.__annotations__.get(name, "")
        if (
            hint in ("Tensor", "Tensor | None")
            and not isinstance(value, Tensor)
            and not (value is None and "None" in hint)
        ):
            advice = "" if value is None else ": torch.as_tensor makes one"
            raise InvalidArgumentError(f"{name} must be a tensor, not {type(value).__name__}{advice}") from None


def autocast(first: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The tensors as PyTorch's autocast would hand them to a matrix product."""
    tensors, kind = (first, *others), "cuda" if first.is_cuda else first.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t for t in tensors)


def widens_under_autocast(x: Tensor) -> bool:
    """Whether autocast runs a group norm or a softmax of `x` in fp32."""
    return x.is_cuda and x.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled("cuda")


def memoized(rename: F) -> F:
    """Remembers the attributes that a function makes of raw settings, which takes longer than a launch."""
    cached = functools.lru_cache(maxsize=1024, typed=True)(rename)

    def wrapper(*settings: Any) -> object:
        if not (is_dynamo_compiling() or compat.is_jit_tracing()) and Tensor not in map(type, settings):
            try:
                return cached(*[tuple(each) if type(each) is list else each for each in settings])
            except TypeError:  # nested lists and symbolic sizes have no hash
                pass
        return rename(*settings)

    return wrapper  # type: ignore[return-value]
