"""The commands that make or update a collection: `index` and `create`."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serupa.app.cli.options import CollectionOption, open_collection, with_options
from serupa.app.cli.output import format_field_type, print_error, print_output, print_table
from serupa.app.signals import exit_on_sigterm
from serupa.errors import SerupaError
from serupa.options import CreateOptions, IndexCommandOptions

if TYPE_CHECKING:
    from serupa.schemas import IndexReport

EXIT_STATUS_BLOCKED = 3
"""A safety check blocked some removals or changes, and the rest of the run was applied."""


@with_options(IndexCommandOptions)
def index_sources(
    images: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE...",
            help="Directories, s3://bucket/prefix, or URL manifests. [default: the collection's]",
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep the collection synchronised until stopped.")
    ] = False,
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Embed sources into a collection, or bring it up to date."""
    from serupa.app.cli.progress import ProgressBars
    from serupa.app.settings import read_settings

    if "every" in options and not watch:
        raise typer.BadParameter("--every requires --watch.")
    if (dry_run := options.pop("dry_run", False)) and watch:
        raise typer.BadParameter("--dry-run can't be combined with --watch.")
    settings = read_settings(collection)
    if "max_upload_mb" in settings.model_fields_set:
        options["max_download_mb"] = settings.max_upload_mb
    with settings.make_collection() as target, ProgressBars() as progress:
        if watch:
            exit_on_sigterm()
            for report in target.watch(images or (), progress=progress, **options):
                _print_summary(report)
            return
        try:
            report = target.index(images or (), progress=progress, dry_run=dry_run, **options)
        except KeyboardInterrupt:
            print_error("Interrupted; run the same command again to resume.")
            raise
    if dry_run:
        print_table(
            (action, image_id or "", f"{old_path} -> {path}" if old_path else path)
            for action, image_id, path, old_path in report.plan
        )
        print_output("This is a dry run, and nothing was written. A real run would report:")
    _print_summary(report)
    if report.withheld:
        raise typer.Exit(EXIT_STATUS_BLOCKED)
    if not (report.images or report.removed or report.excluded):
        locations = " and ".join(report.file_counts)
        if any(report.file_counts.values()):
            raise SerupaError(f"No readable image was found in {locations}; check the path.")
        print_error(f"{locations} is empty, so the collection has only what is uploaded to it.")


def _print_summary(report: IndexReport) -> None:
    print_output(
        f"{report.added} added, {report.changed} changed, {report.moved} moved, "
        f"{report.removed} removed, {report.skipped} skipped; {report.images} in the collection."
    )
    if report.described:
        print_output(f"The metadata file changed the label or fields of {report.described} images.")
    if report.without_row:
        print_output(
            f"{report.without_row} images have no row in the metadata file, and keep their values; "
            "--replace-metadata erases them."
        )
    if report.excluded:
        print_output(f"Deletions keep out {report.excluded} files; `serupa status` lists them.")
    if report.new_fields:
        descriptions = (f"{field.name}: {format_field_type(field)}" for field in report.new_fields)
        print_output(f"New fields: {'; '.join(descriptions)}.")
    if report.added and report.image_columns:
        print_output(f"The images come from these columns: {', '.join(report.image_columns)}.")
    if unused_columns := report.unused_image_columns:
        flags = (
            f"--path-column {shlex.quote(name)}" for name in report.image_columns + unused_columns
        )
        print_output(
            f"These columns have image URLs too: {', '.join(unused_columns)}. "
            f"To index them as well, give {' '.join(flags)}"
        )
    if report.guess:
        print_output(report.guess)
    sys.stdout.flush()
    if report.withheld:
        print_error(report.withheld)


@with_options(CreateOptions)
def create_collection(collection: CollectionOption = None, **options: Any) -> None:
    """Create an empty collection, for uploads."""
    from serupa.app.cli.progress import ProgressBars

    with open_collection(collection) as target, ProgressBars() as progress:
        target.create(progress=progress, **options)
    print_output(
        f"Made an empty collection in {target.catalog.backend.name}. "
        "Next: serupa add IMAGE, or serupa serve"
    )
