"""What ran where in this process."""

from __future__ import annotations

from collections import Counter

from tridnn.runtime.plan import Plan

served: Counter[tuple[str, str]] = Counter()  # by problem and solver
fallbacks: Counter[tuple[str, str]] = Counter()  # calls left to PyTorch, by operation and reason


def count_served(plan: Plan) -> None:
    served[plan.label] += 1


def count_fallback(operation: str, reason: str) -> None:
    fallbacks[operation, reason] += 1
