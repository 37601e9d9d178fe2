"""Pytest plugin that splits the tests into the fast tier and the rest.

A test is in the fast tier, and gets the marker `fast`, if it has none of `TIER_MARKERS`.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

TIER_MARKERS = {
    "browser": "drives Chromium or Firefox",
    "dataset": "reads real images from SERUPA_TEST_DATA",
    "install": "builds or installs the package, or resolves its dependencies",
    "postgres": "starts PostgreSQL",
    "pretrained": "downloads and exports a pretrained model",
    "programs": "runs another program, such as curl, nginx, npm or docker-compose",
    "ray": "starts a Ray cluster",
    "s3": "starts SeaweedFS",
    "slow": "needs only the Python packages, but takes too long for the fast tier",
}
_MARKERS_BY_FIXTURE = {
    "browser": "browser",
    "cjxl": "programs",
    "cluster": "ray",
    "data": "dataset",
    "disk": "programs",
    "firefox": "browser",
    "postgres": "postgres",
    "store": "s3",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "fast: has no other tier marker; set automatically")
    for marker, description in TIER_MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {description}")


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects.
def pytest_collection_modifyitems(items):
    for item in items:
        for marker in _infer_markers(item):
            item.add_marker(marker)
        if not any(marker.name in TIER_MARKERS for marker in item.iter_markers()):
            item.add_marker("fast")


def _infer_markers(item):
    """Return the markers that follow from the fixtures of `item`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    # A parameter with the name of a fixture replaces that fixture.
    fixture_names = set(item.fixturenames) - parameters.keys()
    return [marker for name, marker in _MARKERS_BY_FIXTURE.items() if name in fixture_names]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide other programs and pretrained models from a fast test, so a missing marker shows."""
    if not item.get_closest_marker("fast"):
        return (yield)
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = {
            "PATH": str(Path(sys.executable).parent),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": empty_cache,
            "SERUPA_CACHE": empty_cache,
        }
        with mock.patch.dict(os.environ, environment):
            return (yield)
