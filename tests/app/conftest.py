"""Fixtures for the tests of the command line, the API and the page."""

import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from harness.browser import launch_chromium
from harness.programs import run_cli, start_server
from tests.support.programs import require_program

BROWSER_TIMEOUT_MS = 30_000
"""Rendering the API reference takes over 6 seconds on a loaded machine."""
METADATA_CSV = """path,SKU,cost
kawung,001,secret-cost
parang,<b>002</b>,secret-cost
"""


@pytest.fixture(scope="session")
def indexed(sample, tmp_path_factory):
    """The directory of the sample's collection. Tests share it, so none may change it."""
    directory = tmp_path_factory.mktemp("indexed")
    (directory / "m.csv").write_text(METADATA_CSV)
    run_cli(
        "index",
        sample,
        "--encoder",
        "ltp",
        "--metadata",
        directory / "m.csv",
        collection=directory / "c",
    )
    return directory / "c"


@pytest.fixture
def collection_copy(indexed, tmp_path):
    return shutil.copytree(indexed, tmp_path / "copy")


@pytest.fixture(scope="session")
def service(indexed):
    """A client of a service with default settings."""
    with start_server(indexed) as client:
        yield client


@pytest.fixture(scope="session")
def query_file(sample):
    return sample / "parang/generated-soga-1.jpg"


@pytest.fixture(scope="session")
def query(query_file):
    return query_file.read_bytes()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)  # It ignores a page's default timeout.
    with launch_chromium(require_program("chromium")) as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error, or on a request to another machine."""
    with browser.new_context(ignore_https_errors=True) as context:
        page, errors, urls = context.new_page(), [], []
        page.set_default_timeout(BROWSER_TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        yield page
    assert errors == []
    assert [
        url
        for url in urls
        if not url.startswith(
            ("http://127.0.0.1", "https://127.0.0.1", "http://localhost", "data:")
        )
    ] == []


@pytest.fixture
def other_origin(tmp_path_factory):
    """The URL of a web server that is not Serupa."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def axe(tmp_path_factory):
    """The source of axe-core."""
    directory = tmp_path_factory.mktemp("axe")
    command = [
        require_program("npm"),
        "install",
        "--silent",
        "--no-audit",
        "--no-fund",
        "axe-core@4",
    ]
    subprocess.run([*command, "--prefix", directory], check=True)
    return (directory / "node_modules/axe-core/axe.min.js").read_text("utf-8")
