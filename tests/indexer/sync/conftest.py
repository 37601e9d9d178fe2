"""Fixtures for the tests of synchronization."""

import pytest

from harness.images import make_png, write_files
from harness.web_server import MockWebServer


@pytest.fixture
def index_feed(collection, tmp_path):
    """A function that indexes a URL manifest with the given rows, in which `@N` is image N's URL.

    Four constant rows keep the changes below the threshold of the safety checks.
    """
    with MockWebServer() as server:
        server.routes = {f"/shop/{seed}": make_png(seed) for seed in range(20)}
        server.routes |= {f"/shop/0?{query}": make_png(0) for query in "ab"}

        def index_rows(*rows, header="url,sku,name,price", **options):
            lines = [header, *rows, *(f"@{seed},fixed{seed},Fixed,1" for seed in range(16, 20))]
            text = "\n".join(lines).replace("@", f"{server.url}/shop/")
            path = write_files(tmp_path, {"feed.csv": text.encode()}) / "feed.csv"
            return collection.index(path, encoder="lbp", allow_private=True, **options)

        index_rows.url = server.url
        yield index_rows


@pytest.fixture
def index_metadata(collection, indexed_directory, write_metadata):
    """A function that indexes `indexed_directory` with a metadata file of the given text."""
    return lambda text, **options: collection.index(
        indexed_directory, metadata=write_metadata(text), **options
    )
