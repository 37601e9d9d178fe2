"""Runs the application on Uvicorn."""

import gc
import logging
import shlex
import socket

import uvicorn

from serupa.app.api.app import create_app
from serupa.app.api.http_protocol import ConnectionManager, configure_connection_limit
from serupa.app.api.timeouts import DEFAULT_TIMEOUTS, ClientTimeouts
from serupa.app.api.uploads import MEGABYTE
from serupa.app.settings import Settings
from serupa.app.signals import exit_on_sigterm
from serupa.errors import SerupaError

_SHUTDOWN_TIMEOUT_SECONDS = 30

log = logging.getLogger("serupa")


def run_server(
    settings: Settings, host: str, port: int, timeouts: ClientTimeouts = DEFAULT_TIMEOUTS
) -> None:
    with settings.make_collection() as collection:
        max_unsent_bytes = round(settings.queue_mb * MEGABYTE / 4)
        connection_manager = ConnectionManager(
            configure_connection_limit(), max_unsent_bytes, timeouts
        )
        config = uvicorn.Config(
            create_app(settings, collection, timeouts),
            http=connection_manager.create_protocol,  # type: ignore[arg-type]
            ws="none",
            access_log=False,
            log_level="warning",
            server_header=False,
            headers=[("x-content-type-options", "nosniff")],
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        listener = _create_listener(host, port)
        base_url = f"http://{_format_host(host)}:{listener.getsockname()[1]}{settings.root_path}"
        log.info("Serving on %s/", base_url)
        example_path = collection.media.find_example_path() or "picture.jpg"
        log.info("Try: %s", _build_curl_command(base_url, settings, example_path))
        # Collect more often than the other commands do: an exception's reference cycle can retain
        # a whole request body.
        gc.freeze()
        gc.set_threshold(2000, 5)
        # Uvicorn re-raises the signal after its graceful shutdown.
        exit_on_sigterm()
        uvicorn.Server(config).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise SerupaError(
            f"Can't listen on {host}:{port} ({cause}); try another --port or --host."
        ) from None


def _format_host(host: str) -> str:
    """Return the host of a URL that reaches a socket bound to `host`."""
    if host in ("0.0.0.0", ""):
        return "127.0.0.1"
    return f"[{host}]" if ":" in host else host


def _build_curl_command(base_url: str, settings: Settings, path: str) -> str:
    """Return a shell command that searches with the image file at `path`."""
    key_variable = "SERUPA_API_KEY" if settings.api_key else "SERUPA_READ_KEY"
    headers = f' -H "Authorization: Bearer ${key_variable}"' if settings.has_key else ""
    if settings.allowed_hosts:
        headers += " -H " + shlex.quote(f"Host: {settings.allowed_hosts[0].replace('*', 'www')}")
    # curl treats these characters as delimiters in an unquoted file name.
    if any(character in path for character in ',;"'):
        path = '"{}"'.format(path.replace("\\", "\\\\").replace('"', '\\"'))
    return f"curl{headers} -F {shlex.quote(f'file=@{path}')} {base_url}/search"
