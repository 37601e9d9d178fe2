"""The `serve` command."""

import time
from typing import Annotated

import typer

from serupa.app.cli.options import CollectionOption

_POLL_INTERVAL_SECONDS = 0.2


def serve_collection(
    host: Annotated[
        str, typer.Option(help="Beyond loopback, this needs SERUPA_API_KEY or SERUPA_PUBLIC.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    watch: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="Run `index --watch` on it meanwhile. Repeatable."),
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(metavar="NAME|MODEL.onnx", help="For --watch, as `index` takes it."),
    ] = None,
    collection: CollectionOption = None,
) -> None:
    """Answer searches over HTTP, and show the search page."""
    from serupa.app.api.auth import check_bind_address
    from serupa.app.api.server import run_server
    from serupa.app.cli.background_process import run_background_command
    from serupa.app.settings import read_settings

    settings = read_settings(collection)
    check_bind_address(settings, host)
    if not watch:
        if encoder:
            raise typer.BadParameter("--encoder requires --watch.")
        return run_server(settings, host, port)
    arguments = ["index", "--watch", f"--collection={settings.collection}"]
    if encoder:
        arguments.append(f"--encoder={encoder}")
    with run_background_command([*arguments, "--", *watch]):
        with settings.make_collection() as target:
            while not target.catalog.open():  # Until the indexer has created it.
                time.sleep(_POLL_INTERVAL_SECONDS)
        return run_server(settings, host, port)
