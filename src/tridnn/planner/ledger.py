"""What ran where in this process."""

from __future__ import annotations

import threading

from tridnn.runtime.plan import Plan

MAX_LAYERS = 16_384  # a server may meet new shapes for ever
FURTHER_LAYERS = "(further layers)"

Counts = dict[tuple[str, str], int]

served: Counts = {}  # by problem and solver
fallbacks: Counts = {}  # calls left to PyTorch, by layer and reason

_lock = threading.Lock()


def count_served(plan: Plan) -> None:
    try:
        served[plan.label] += 1
    except KeyError:
        _count(served, *plan.label, "(any)")


def count_fallback(layer: str, reason: str) -> None:
    _count(fallbacks, layer, reason, "(various reasons)")


def _count(counts: Counts, layer: str, outcome: str, pooled_outcome: str) -> None:
    with _lock:
        key = (layer, outcome)
        if key not in counts and len(counts) >= MAX_LAYERS:
            key = (FURTHER_LAYERS, pooled_outcome)
        counts[key] = counts.get(key, 0) + 1
