"""`quantize`: a model for inference whose convolutions run in 8 bits."""

from tridnn.dropin.quantization.model import quantize

__all__ = ["quantize"]
