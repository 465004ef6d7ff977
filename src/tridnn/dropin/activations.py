"""PyTorch's activations, as layers and as the nodes of a traced graph, and what an epilogue calls them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

ACTIVATIONS: dict[type, Callable[[Any], str]] = {
    nn.ReLU: lambda _: "relu",
    **dict.fromkeys((nn.ReLU6, nn.Hardtanh), lambda module: f"relu,lower:{module.min_val},upper:{module.max_val}"),
    nn.LeakyReLU: lambda module: f"relu,slope:{module.negative_slope}",
    nn.ELU: lambda module: f"elu,alpha:{module.alpha}",
    nn.GELU: lambda module: "gelu" if module.approximate == "none" else f"gelu_{module.approximate}",
    nn.SiLU: lambda _: "silu",
    nn.Hardswish: lambda _: "hardswish",
    nn.Sigmoid: lambda _: "sigmoid",
    nn.Tanh: lambda _: "tanh",
}
# Each function, or a tensor's method, with the layer that takes the same further arguments.
_LAYERS: dict[object, Callable[..., nn.Module]] = {
    **dict.fromkeys((functional.relu, torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys((torch.relu_, "relu_"), lambda: nn.ReLU(inplace=True)),
    **dict.fromkeys((torch.sigmoid, "sigmoid"), nn.Sigmoid),
    **dict.fromkeys((torch.tanh, "tanh"), nn.Tanh),
    functional.relu6: nn.ReLU6,
    functional.hardtanh: nn.Hardtanh,
    functional.leaky_relu: nn.LeakyReLU,
    functional.elu: nn.ELU,
    functional.gelu: nn.GELU,
    functional.silu: nn.SiLU,
    functional.hardswish: nn.Hardswish,
}


def is_activation(node: fx.Node) -> bool:
    takes_constants = bool(node.args) and node.all_input_nodes == [node.args[0]] and "out" not in node.kwargs
    return node.op.startswith("call") and node.target in _LAYERS and takes_constants


def activation_layer(call: fx.Node) -> nn.Module:
    return _LAYERS[call.target](*call.args[1:], **call.kwargs)
