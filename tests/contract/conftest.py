"""Snapshot comparison for the contract tests."""

import os
from pathlib import Path

import pytest

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")


@pytest.fixture
def assert_snapshot():
    """Compare lines with a checked-in file. With UPDATE_SNAPSHOTS=1, rewrite the file first."""

    def compare(file_name, lines):
        path, text = SNAPSHOT_DIRECTORY / file_name, "".join(f"{line}\n" for line in lines)
        if os.environ.get("UPDATE_SNAPSHOTS"):
            path.write_text(text, "utf-8")
        assert text == path.read_text("utf-8"), (
            f"The public contract differs from {file_name}. If that is intended, run the test "
            "with UPDATE_SNAPSHOTS=1, and describe the change in CHANGELOG.md."
        )

    return compare
