"""Calibration chooses the 8-bit layers, so a state dict can hold another choice than the model that loads it."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import fx, nn

from tridnn.dropin.quantization import chaining
from tridnn.dropin.quantization.calibration import Observer
from tridnn.dropin.quantization.layers import FoldedConv, QuantizedConv


def follow_choices(model: nn.Module, dtype: torch.dtype, keys: Container[str], prefix: str) -> None:
    """Gives each layer the form that it has among `keys`. A new form holds NaN until the load fills it."""
    for path, module in list(model.named_modules(prefix=prefix)):
        if not isinstance(module, fx.GraphModule):
            continue
        changes: dict[str, nn.Module] = {}
        for name, layer in module.named_children():
            if isinstance(layer, FoldedConv) and f"{path}.{name}.weight_scale" in keys:
                changes[name] = _blank_in_8_bits(layer, dtype)
            elif isinstance(layer, QuantizedConv) and f"{path}.{name}.weight" in keys:
                changes[name] = _blank_wide(layer, *(f"{path}.{name}.{key}" in keys for key in ("scale", "bias")))
        if changes:
            chaining.unwire(module)
            for name, layer in changes.items():
                setattr(module, name, layer.eval())
            chaining.rewire(module)


def _blank_in_8_bits(layer: FoldedConv, dtype: torch.dtype) -> QuantizedConv:
    blank = QuantizedConv(layer, Observer(rank=layer.weight.dim() - 2), dtype)
    blank.weight_scale.fill_(torch.nan)
    return blank


def _blank_wide(layer: QuantizedConv, has_scale: bool, has_bias: bool) -> FoldedConv:
    scale, bias = (torch.full_like(layer.bias, torch.nan) if has else None for has in (has_scale, has_bias))
    weight = torch.full_like(layer.weight, torch.nan, dtype=layer.wide_dtype)
    blank = FoldedConv(layer.name, layer.settings, weight, scale, bias)
    blank.refusal = "the model that was saved had it so"
    return blank
