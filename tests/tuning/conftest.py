import functools

import pytest

from support import planted
from tridnn.tuning import search


@pytest.fixture
def plant(monkeypatch):
    return functools.partial(planted.plant, monkeypatch=monkeypatch)


@pytest.fixture
def searches(monkeypatch):
    """The problems that have been searched in this process, so far."""
    searched, verifier = [], search.Verifier
    monkeypatch.setattr(
        search, "Verifier", lambda problem, device: searched.append(problem) or verifier(problem, device)
    )
    return searched
