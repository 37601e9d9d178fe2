"""Fixtures for the tests of synchronization and of embedding spaces.

The tests of `evaluation/` load this file too, so it imports faiss only inside its fixtures.
"""

import pytest

from harness.images import make_png, write_files
from harness.web_server import MockWebServer


@pytest.fixture
def indexed_directory(tmp_path, collection):
    """A directory named `images` with the 9 images of `FILES`, indexed into `collection`."""
    from tests.support.collections import FILES, get_counts, index_images

    directory = write_files(tmp_path / "images", FILES)
    assert get_counts(index_images(collection, directory)) == {"added": 9}
    return directory


@pytest.fixture
def write_metadata(tmp_path):
    """A function that writes its text to `metadata.csv`, and returns the path of that file."""

    def write_csv(text):
        return write_files(tmp_path, {"metadata.csv": text.encode()}) / "metadata.csv"

    return write_csv


@pytest.fixture
def embed_calls(monkeypatch):
    """A list that gets one item whenever an image is embedded for storage in one space."""
    from serupa.indexer.embedding.embedder import Embedder

    calls, embed_regions = [], Embedder.embed_regions

    def record_call(embedder, image):
        calls.append((image.width, image.height))
        return embed_regions(embedder, image)

    monkeypatch.setattr(Embedder, "embed_regions", record_call)
    return calls


@pytest.fixture
def server(monkeypatch):
    """A web server with a distinct image at each of `/0` to `/11`."""
    from serupa.indexer.sources import http_client

    monkeypatch.setattr(http_client, "_RETRY_DELAYS_SECONDS", (0.01, 0.01))
    with MockWebServer() as web_server:
        web_server.routes = {f"/{seed}": make_png(seed) for seed in range(12)}
        yield web_server


@pytest.fixture
def write_manifest(server, tmp_path):
    """A function that writes a manifest, with each `@/` replaced by the URL of `server`."""

    def write_rows(*rows, header="url", name="feed.csv"):
        lines = [header, *(row.replace("@/", f"{server.url}/") for row in rows)]
        return write_files(tmp_path, {name: "\n".join(lines).encode()}) / name

    return write_rows
