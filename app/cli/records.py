"""The commands that change records: `add`, `edit`, `revert`, `delete` and `undelete`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serupa.app.cli.options import CollectionOption, open_collection, with_options
from serupa.app.cli.output import print_json, print_output
from serupa.options import MAX_ID, DeleteOptions

if TYPE_CHECKING:
    from serupa.schemas import Record

IdArgument = Annotated[int | None, typer.Argument(metavar="[ID]", min=0, max=MAX_ID)]
KeyOption = Annotated[str | None, typer.Option(help="Your own id for the image.")]
LabelOption = Annotated[str | None, typer.Option(help="The label; an empty one removes it.")]
AssignmentsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Repeatable; repeat a field for a list."),
]
FieldNamesOption = Annotated[list[str] | None, typer.Option(metavar="FIELD", help="Repeatable.")]


def add_image(
    image: Annotated[Path, typer.Argument(metavar="IMAGE")],
    key: KeyOption = None,
    label: LabelOption = None,
    metadata: AssignmentsOption = None,
    collection: CollectionOption = None,
) -> None:
    """Store an image in the collection itself, replacing any upload with the same key."""
    fields = _parse_assignments(metadata)
    with open_collection(collection) as target:
        _print_record(target.add(image, key=key, label=label, metadata=fields))


def edit_image(
    image_id: IdArgument = None,
    key: KeyOption = None,
    label: LabelOption = None,
    metadata: AssignmentsOption = None,
    unset: FieldNamesOption = None,
    collection: CollectionOption = None,
) -> None:
    """Change an image's label or fields, and print its record. Re-indexing keeps the edit."""
    fields = dict.fromkeys(unset or ()) | _parse_assignments(metadata)
    with open_collection(collection) as target:
        if label is None and not fields:
            _print_record(target.get(image_id, key=key))
        else:
            _print_record(target.edit(image_id, key=key, label=label, metadata=fields))


def revert_edits(
    image_id: IdArgument = None,
    key: KeyOption = None,
    field: FieldNamesOption = None,
    collection: CollectionOption = None,
) -> None:
    """Discard the edits of some of an image's fields, or all of them."""
    with open_collection(collection) as target:
        _print_record(target.revert(image_id, key=key, fields=field or ()))


@with_options(DeleteOptions)
def delete_images(
    image_id: IdArgument = None,
    key: KeyOption = None,
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Delete one image, or all that match a filter. Files are never touched."""
    has_filter = bool(options.keys() - {"confirm"})
    if has_filter and (image_id is not None or key is not None):
        raise typer.BadParameter("Give one image or a filter, not both.")
    with open_collection(collection) as target:
        if has_filter:
            print_output(f"{target.remove_matching(**options)} deleted.")
        else:
            target.remove(image_id, key=key)
            print_output("1 deleted.")


def undelete_images(
    image_ids: Annotated[
        list[int],
        typer.Argument(metavar="ID...", min=0, max=MAX_ID, help="As `serupa status` lists them."),
    ],
    collection: CollectionOption = None,
) -> None:
    """Restore deleted images of a source, under their ids."""
    with open_collection(collection) as target:
        for image_id in image_ids:
            if record := target.undelete(image_id):
                print_output(f"Image {image_id} is back: {record.path}")
            else:
                print_output(f"Image {image_id} will be back after the next indexing.")


def _parse_assignments(assignments: list[str] | None) -> dict[str, str | list[str]]:
    """Parse the FIELD=VALUE arguments. A field that is repeated gets a list."""
    values_by_field: dict[str, list[str]] = {}
    for assignment in assignments or ():
        name, separator, value = assignment.partition("=")
        if not (name and separator):
            raise typer.BadParameter(f"--set takes FIELD=VALUE, not {assignment!r}.")
        values_by_field.setdefault(name, []).append(value)
    return {
        name: values if len(values) > 1 else values[0] for name, values in values_by_field.items()
    }


def _print_record(record: Record) -> None:
    from serupa.app.responses import ResponseSerializer

    print_json(ResponseSerializer().serialize_image(record))
