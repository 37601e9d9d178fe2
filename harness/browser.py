"""Launches Chromium, restricted to loopback."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_NO_BACKGROUND_NETWORK_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
)
_LOOPBACK_ONLY_FLAG = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"


@contextmanager
def launch_chromium(path):
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=path, args=[*_NO_BACKGROUND_NETWORK_FLAGS, _LOOPBACK_ONLY_FLAG]
        ) as browser,
    ):
        yield browser
