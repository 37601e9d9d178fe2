"""The commands that report on many records: `fields`, `doubts`, `duplicates` and `export`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serupa.app.cli.options import CollectionOption, JsonOption, open_collection, with_options
from serupa.app.cli.output import (
    format_field_type,
    make_path_formatter,
    print_error,
    print_json,
    print_output,
    print_table,
)
from serupa.options import DoubtsOptions, ExportOptions, FieldType, ValuesOptions

if TYPE_CHECKING:
    from serupa.schemas import FieldFacts, UnparsedValue

_DUPLICATE_JSON_KEYS = ("id", "source", "path", "width", "height", "bytes", "confirmed")


@with_options(ValuesOptions)
def list_fields(
    field: Annotated[str | None, typer.Argument(metavar="[FIELD]", help="Or `label`.")] = None,
    set_type: Annotated[FieldType | None, typer.Option(help="Change the type of FIELD.")] = None,
    unparsed: Annotated[
        bool, typer.Option("--unparsed", help="List the values that don't parse as FIELD's type.")
    ] = False,
    as_json: JsonOption = False,
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """List the fields with their types, or one field's values with their counts."""
    if (set_type or unparsed) and (field is None or options.keys() - {"limit"}):
        raise typer.BadParameter("--set-type and --unparsed take a FIELD, and no filter.")
    with open_collection(collection) as target:
        if field is None:
            _print_fields(target.fields(), as_json)
        elif set_type:
            _print_fields([target.set_field_type(field, set_type)], as_json)
        elif unparsed:
            _print_unparsed_values(target.list_unparsed(field, **options), as_json)
        else:
            _print_value_counts(target.values(field, **options), as_json)


def _print_fields(fields: list[FieldFacts], as_json: bool) -> None:
    if as_json:
        return print_json({"fields": [asdict(field) for field in fields]})
    return print_table(
        (
            field.name,
            format_field_type(field),
            "1 value" if field.values == 1 else f"{field.values} values",
            field.ambiguity or "",
        )
        for field in fields
    )


def _print_unparsed_values(values: list[UnparsedValue], as_json: bool) -> None:
    if as_json:
        return print_json({"unparsed": [value._asdict() for value in values]})
    return print_table(values)


def _print_value_counts(counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        values = [{"value": value, "count": count} for value, count in counts.items()]
        return print_json({"values": values})
    return print_table((count, value) for value, count in counts.items())


@with_options(DoubtsOptions)
def list_label_issues(
    as_json: JsonOption = False, collection: CollectionOption = None, **options: Any
) -> None:
    """List the images whose neighbours disagree with their label, the most doubtful first."""
    from serupa.app.cli.progress import ProgressBars
    from serupa.app.responses import ResponseSerializer

    with open_collection(collection) as target, ProgressBars() as progress:
        issues = target.doubts(progress=progress, **options)
        format_path = make_path_formatter(target)
    if as_json:
        print_json(ResponseSerializer().serialize_label_issues(issues))
    elif issues:
        rows = [
            (f"{issue.doubt:.2f}", issue.id, format_path(issue), issue.label, issue.likelier)
            for issue in issues
        ]
        print_table([("doubt", "id", "path", "label", "likelier"), *rows])
    else:
        print_error("No label is in doubt.")


def list_duplicates(as_json: JsonOption = False, collection: CollectionOption = None) -> None:
    """List groups of duplicate images, the one with the most pixels first. Nothing is deleted."""
    from serupa.app.cli.progress import ProgressBars

    with open_collection(collection) as target, ProgressBars() as progress:
        groups, format_path = target.duplicates(progress=progress), make_path_formatter(target)
    if as_json:
        documents = [
            [{key: getattr(image, key) for key in _DUPLICATE_JSON_KEYS} for image in group]
            for group in groups
        ]
        print_json({"groups": documents})
        return
    for group in groups:
        if not group[0].confirmed:
            print_output("Unconfirmed: an original is unavailable, so thumbnails were compared.")
        print_table(
            (format_path(image), f"{image.width} x {image.height}", f"{image.bytes:,} bytes")
            for image in group
        )
        print_output()
    print_error(f"Groups of duplicates: {len(groups)}.")


@with_options(ExportOptions)
def export_records(
    out: Annotated[Path, typer.Argument(metavar="OUT.parquet|.csv")],
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Write a row for each matching image. Nothing is embedded."""
    from serupa.app.cli.progress import ProgressBars

    with open_collection(collection) as target, ProgressBars() as progress:
        row_count = target.export(out, progress=progress, **options)
    print_output(f"Wrote {row_count} images to {out}.")
