"""Fixtures for the tests of the HTTP API."""

import pytest
from PIL import Image

from harness.images import encode_image


@pytest.fixture(scope="session")
def slow_image():
    """A PNG with a small file size, which is slow to decode."""
    return encode_image(Image.new("RGB", (7000, 7000)), compress_level=1)
