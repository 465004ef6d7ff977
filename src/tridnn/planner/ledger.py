"""What ran where in this process."""

from __future__ import annotations

from collections import defaultdict

from tridnn.runtime.plan import Plan

MAX_LAYERS = 16_384  # a server may meet new shapes for ever
FURTHER_LAYERS = "(further layers)"

Counts = defaultdict[tuple[str, str], int]  # `+=` on it runs no Python code, so threads need no lock

served: Counts = defaultdict(int)  # by problem and solver
fallbacks: Counts = defaultdict(int)  # calls left to PyTorch, by layer and reason


def count_served(plan: Plan) -> None:
    _count(served, plan.label, "(any)")


def count_fallback(layer: str, reason: str) -> None:
    _count(fallbacks, (layer, reason), "of various reasons")


def _count(counts: Counts, key: tuple[str, str], pooled: str) -> None:
    counts[key if len(counts) < MAX_LAYERS or key in counts else (FURTHER_LAYERS, pooled)] += 1
