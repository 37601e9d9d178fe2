"""The commands for a collection as a whole: `status`, `notation`, `copy` and `sample`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serupa.app.cli.options import CollectionOption, JsonOption, open_collection
from serupa.app.cli.output import print_json, print_output, print_table
from serupa.errors import SerupaError
from serupa.options import DateOrder, DecimalMark

if TYPE_CHECKING:
    from serupa.collection import Collection

_LOCATION_HELP = "A collection's directory, or a postgresql:// URL."


def print_status(as_json: JsonOption = False, collection: CollectionOption = None) -> None:
    """Check a collection, and print its summary, its skipped files and its deleted images."""
    with open_collection(collection) as target:
        status = target.status()
    if as_json:
        skipped = [{"path": path, "reason": reason} for path, reason in status.skipped.items()]
        deleted = [{"id": image_id, "path": path} for image_id, path in status.deleted.items()]
        excluded = [{"id": image_id, "path": path} for path, image_id in status.excluded.items()]
        print_json(asdict(status) | {"skipped": skipped, "deleted": deleted, "excluded": excluded})
        return
    job = status.indexing
    summaries = {
        "labels": len(status.labels),
        "regions": "yes" if status.regions else "no",
        "encoders": ", ".join(encoder.name for encoder in status.encoders),
        "sources": ", ".join(source.name for source in status.sources) or "none",
        "indexing": f"{job.stage}, {job.done} of {job.total}" if job else "no",
        "fields": ", ".join(field.name for field in status.fields) or "none",
        "skipped": len(status.skipped),
        "deleted": len(status.deleted),
        "excluded": len(status.excluded),
    }
    print_table((vars(status) | summaries).items())
    for path, reason in status.skipped.items():
        print_output(f"  {path}: {reason}")
    for image_id, path in status.deleted.items():
        print_output(f"  {path}: Deleted; `serupa undelete {image_id}` restores it.")
    for path, image_id in status.excluded.items():
        if status.deleted.get(image_id) != path:
            print_output(f"  {path}: Kept out, as a copy of the deleted image {image_id}.")


def set_notation(
    decimal_mark: Annotated[DecimalMark | None, typer.Option(help="For 1.234.")] = None,
    date_order: Annotated[DateOrder | None, typer.Option(help="For 03/04/2024.")] = None,
    collection: CollectionOption = None,
) -> None:
    """Set how to parse the numbers and dates that their own fields leave ambiguous."""
    if not (decimal_mark or date_order):
        raise typer.BadParameter("Give --decimal-mark or --date-order.")
    with open_collection(collection) as target:
        target.set_notation(decimal_mark=decimal_mark, date_order=date_order)
    print_output("The notation is set.")


def copy_collection(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_LOCATION_HELP)],
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_LOCATION_HELP)],
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Overwrite the collection there, even while it is served."),
    ] = False,
) -> None:
    """Back up, restore or promote a collection, on SQLite or PostgreSQL."""
    from serupa.app.cli.progress import ProgressBars

    with (
        _open_location(source) as source_collection,
        _open_location(target) as target_collection,
        ProgressBars() as progress,
    ):
        count = source_collection.copy_to(target_collection, replace=replace, progress=progress)
    print_output(f"Copied {count} images to {target_collection.catalog.backend.name}.")


def _open_location(location: str) -> Collection:
    from serupa.collection import Collection

    return Collection(".", database_url=location) if "://" in location else Collection(location)


def write_sample(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new directory.")],
) -> None:
    """Generate a small set of batik-like patterns to try."""
    from serupa.models.imaging.synthetic import write_sample_images

    if directory.exists() and any(directory.iterdir()):
        raise SerupaError(f"{directory} is not empty; name a new directory.")
    print_output(f"Drew {write_sample_images(directory)} generated patterns in {directory}.")
