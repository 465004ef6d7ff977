"""Activations by PyTorch's own names, to hold ours against."""

import torch
from torch.nn import functional

ACTIVATIONS = {
    "identity": lambda x: x.clone(),
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "leaky_relu,slope:-0.5": lambda x: functional.leaky_relu(x, -0.5),
    "relu,lower:-0.3,upper:0.7": lambda x: functional.hardtanh(x, -0.3, 0.7),
    "relu,lower:0.5,slope:0.25": lambda x: functional.leaky_relu(x - 0.5, 0.25) + 0.5,
    "elu": functional.elu,
    "elu,alpha:0.3": lambda x: functional.elu(x, 0.3),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swish,beta:1.702": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "tanh,alpha:0.7,beta:-1.5": lambda x: -1.5 * torch.tanh(0.7 * x),
    "softplus": functional.softplus,
    "softplus,beta:2.5": lambda x: functional.softplus(x, 2.5),
    "abs": torch.abs,
    "hardswish": functional.hardswish,
}
