"""What ran where in this process."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from tridnn.runtime import native

MAX_LAYERS = 16_384  # a server may meet new shapes for ever
FURTHER_LAYERS = "(further layers)"

Counts = defaultdict[tuple[str, str], int]  # `+=` on it runs no Python code, so threads need no lock
served: Counts = defaultdict(int)  # by problem and solver
fallbacks: Counts = defaultdict(int)  # calls left to PyTorch, by layer and reason
fusions: Counts = defaultdict(int)  # by pattern, and why it was not fused or else ""


def count_served(labels: Iterable[tuple[str, str]], calls: int = 1) -> None:
    for label in labels:
        served[label if len(served) < MAX_LAYERS or label in served else (FURTHER_LAYERS, "(any)")] += calls


def count_fallback(layer: str, reason: str, calls: int = 1) -> None:
    has_row = len(fallbacks) < MAX_LAYERS or (layer, reason) in fallbacks
    fallbacks[(layer, reason) if has_row else (FURTHER_LAYERS, "of various reasons")] += calls


def collect_native() -> None:
    """Adds the calls that never came to Python."""
    for labels, calls, were_served in native.module.take_counts() if native.module else ():
        if were_served:
            count_served(labels, calls)
        else:
            for layer, reason in labels:
                count_fallback(layer, reason, calls)
