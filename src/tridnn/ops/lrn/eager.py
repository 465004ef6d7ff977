"""Local response norm by PyTorch's operators: the fallback, and the source of higher derivatives."""

from torch import Tensor
from torch.nn import functional


def normalize(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    """Unlike PyTorch's function, it pools nothing, so its gradient is deterministic."""
    padded = functional.pad(x.square().movedim(1, -1), (size // 2, (size - 1) // 2))
    return x / (k + alpha * padded.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta
