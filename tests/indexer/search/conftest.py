"""Fixtures for the tests of search."""

import pytest

from serupa.indexer.vectors import build


@pytest.fixture(params=["exact", "compressed"])
def min_recall(request, monkeypatch):
    """Run a test on each type of index, and give the recall that it must reach."""
    if request.param == "exact":
        return 1
    monkeypatch.setattr(build, "MAX_FLAT_INDEX_VALUES", 20_000)
    return 0.97
