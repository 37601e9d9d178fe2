"""The subcommands of `serupa sources`."""

from dataclasses import asdict
from typing import Annotated

import typer

from serupa.app.cli.options import CollectionOption, JsonOption, open_collection
from serupa.app.cli.output import print_json, print_output, print_table


def list_sources(as_json: JsonOption = False, collection: CollectionOption = None) -> None:
    """Print where the collection's images come from."""
    with open_collection(collection) as target:
        sources = target.sources()
    if as_json:
        return print_json({"sources": [asdict(source) for source in sources]})
    return print_table(
        (source.name, source.kind, f"{source.images} images", source.location) for source in sources
    )


def remove_source(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As `serupa sources list` shows it.")],
    collection: CollectionOption = None,
) -> None:
    """Remove a source and its images from the collection. Its files aren't touched."""
    from serupa.app.cli.progress import ProgressBars

    with open_collection(collection) as target, ProgressBars() as progress:
        image_count = target.remove_source(name, progress=progress)
    print_output(f"{name} is removed, with its {image_count} images.")
