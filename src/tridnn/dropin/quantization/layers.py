"""The layers of a quantised model. Each convolution has its batch norm, residual and activation in its epilogue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from tridnn.core.tensors import EIGHT_BIT_NAMES, rounded_to
from tridnn.dropin.quantization.calibration import Observer, weight_scales
from tridnn.ops.conv.eager import along_first
from tridnn.ops.conv.functional import conv_bias_activation, scaled_conv
from tridnn.ops.quantize.op import QUANTIZE, Inputs, Quantize


class Scaled(NamedTuple):
    """What passes between 8-bit layers. A real value is the stored one times the scale."""

    values: Tensor
    scale: Tensor


class FoldedConv(nn.Module):
    """A convolution in the model's own dtype."""

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self, name: str, settings: dict[str, Any], weight: Tensor, scale: Tensor | None, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.name = name  # of the convolution in the original model
        self.settings = settings
        self.refusal: str | None = None  # why it is not in 8 bits
        for key, tensor in {"weight": weight, "scale": scale, "bias": bias}.items():
            self.register_buffer(key, tensor)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return conv_bias_activation(x, self.weight, self.bias, scale=self.scale, residual=residual, **self.settings)


class Quantizer(nn.Module):
    """Rounds the input of the first of a run of 8-bit layers."""

    scale: Tensor

    def __init__(self, scale: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Scaled:
        return Scaled(QUANTIZE(Inputs(x.detach(), self.scale), Quantize(self.dtype))[0], self.scale)


class QuantizedConv(nn.Module):
    """A convolution in 8 bits. The graph calls its `quantizer` where its input is wide.

    After a ReLU the input has a mean, so the weights' rounding errors shift each output channel. The bias undoes that.
    """

    weight_scale: Tensor
    bias: Tensor
    output_scale: Tensor
    error: Tensor
    effect: Tensor

    def __init__(self, folded: FoldedConv, observer: Observer, dtype: torch.dtype) -> None:
        super().__init__()
        self.writes_8_bits = False
        self.name, self.settings, self.dtype, self.wide_dtype = folded.name, folded.settings, dtype, folded.weight.dtype
        # `load_state_dict` would convert one 8-bit type to another in silence, so the type is in the key.
        self._weight_key = f"weight_{EIGHT_BIT_NAMES[dtype]}"
        scales = weight_scales(folded.weight, dtype)
        unrounded = folded.weight.float() / along_first(scales, folded.weight.dim())
        weight = rounded_to(unrounded, dtype)
        scales = scales if folded.scale is None else scales * folded.scale
        shift = observer.mean_response(weight.float() - unrounded, self.settings["groups"]) * scales
        self.register_buffer(self._weight_key, weight)
        self.register_buffer("weight_scale", scales)
        self.register_buffer("bias", -shift if folded.bias is None else folded.bias - shift)
        self.register_buffer("output_scale", observer.output.scale(dtype).to(scales.device))
        self.register_buffer("error", scales.new_zeros(()))
        self.register_buffer("effect", scales.new_zeros(()))
        self.quantizer = Quantizer(observer.input.scale(dtype).to(scales.device), dtype)

    @property
    def weight(self) -> Tensor:
        return getattr(self, self._weight_key)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast of the model changes what this layer writes, and spares its scales and its fp8 weight."""

        def uncast(tensor: Tensor) -> Tensor:
            found = fn(tensor)
            return found if found.dtype == tensor.dtype else torch.empty_like(found, dtype=tensor.dtype).copy_(tensor)

        self.wide_dtype = fn(self.bias.to(self.wide_dtype)).dtype
        return super()._apply(uncast, recurse)

    def on_wide(self, x: Tensor, *residual: Tensor) -> Tensor:
        """What it gives in the place of its wide twin, as real values."""
        y = self(self.quantizer(x), *residual)
        return y.values.float() * y.scale if isinstance(y, Scaled) else y

    def forward(self, x: Scaled, residual: Scaled | Tensor | None = None) -> Scaled | Tensor:
        residual, residual_scale = residual if isinstance(residual, Scaled) else (residual, None)
        device, output_scale = x.values.device.type, self.output_scale if self.writes_8_bits else None
        wide_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.wide_dtype
        y = scaled_conv(
            x.values,
            self.weight,
            x.scale,
            self.weight_scale,
            self.bias,
            residual=residual,
            residual_scale=residual_scale,
            out_dtype=wide_dtype if output_scale is None else self.dtype,
            output_scale=output_scale,
            **self.settings,
        )
        return y if output_scale is None else Scaled(y, output_scale)
