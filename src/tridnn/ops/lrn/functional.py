"""Local response norm with torch.nn.functional's signature, and what `enable` puts in its place."""

from __future__ import annotations

import math

from torch import Tensor
from torch.nn import functional

from tridnn.bindings.entries import overrides_function, public, widens_under_autocast
from tridnn.core.errors import InvalidArgumentError, UnsupportedError
from tridnn.core.numbers import as_integer, as_real
from tridnn.ops.lrn.op import FORWARD, Inputs, Lrn


@overrides_function(functional.local_response_norm)
@public(functional.local_response_norm)
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides by `(k + alpha * mean(input^2)) ^ beta`, with the mean over `size` channels. Under autocast, in fp32."""
    if any(isinstance(each, Tensor) for each in (alpha, beta, k)):
        raise UnsupportedError("alpha, beta or k is a tensor, which may be learned")
    size, alpha, beta, k = as_integer("size", size), as_real("alpha", alpha), as_real("beta", beta), as_real("k", k)
    if input.dim() < 3:
        raise InvalidArgumentError(f"the input needs at least 3 dimensions, and has shape {tuple(input.shape)}")
    if size < 1:
        raise InvalidArgumentError(f"size must be at least 1, not {size}")
    if not (0 <= alpha < math.inf and 0 <= k < math.inf and 0 < abs(beta) < math.inf):  # the kernels take a logarithm
        raise UnsupportedError("alpha or k is negative, beta is 0, or one of them is not finite")
    return FORWARD(Inputs(input), Lrn(size, widens_under_autocast(input), alpha, beta, k))[0]
