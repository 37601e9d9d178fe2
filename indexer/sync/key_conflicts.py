"""Finds the planned changes that would give an image a key that another one has."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from serupa.errors import ConflictError
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.sources.paths import format_path
from serupa.indexer.sync.identity import KnownImage
from serupa.indexer.sync.metadata_loader import MetadataLoader
from serupa.indexer.sync.plan import Action, Assignment, AttributeUpdate
from serupa.messages import Message

_REMEDY = "delete that image, or change the key in the metadata file"


class _KeyHolder(NamedTuple):
    image_id: int | None
    description: str


def find_key_conflicts(
    reader: CatalogReader,
    metadata: MetadataLoader,
    assignments: Sequence[Assignment],
    updates: Mapping[int, AttributeUpdate],
) -> dict[bytes, Message]:
    """Return the reason for each path to withhold, or raise if a new row assigns a taken key.

    A returning image, or a file with a stored row, is only withheld: no new table is at fault.
    """
    claims = list(_iter_claims(assignments, updates))
    holders = {
        key: _KeyHolder(
            image_id, f"image {image_id} of {source}" if source else f"upload {image_id}"
        )
        for key, image_id, source in reader.find_key_owners({key for key, _, _ in claims})
        if image_id not in updates or updates[image_id].attributes.key == key
    }
    reasons = {}
    for key, path, image in claims:
        claimant = _KeyHolder(image.id if image else None, format_path(path))
        holder = holders.setdefault(key, claimant)
        if holder is claimant or (image and holder.image_id == image.id):
            continue
        new_table = metadata.get_metadata(path).new
        if new_table and (image.is_live if image else metadata.get_new_row(path)):
            raise ConflictError(
                f"{new_table.table.name} assigns the key {key!r} to {format_path(path)}, but "
                f"{holder.description} has it; {_REMEDY}."
            )
        reasons[path] = Message(
            f"{format_path(path)} was not indexed, because {holder.description} has its key "
            f"{key!r}; {_REMEDY}."
        )
    return reasons


def _iter_claims(
    assignments: Sequence[Assignment], updates: Mapping[int, AttributeUpdate]
) -> Iterator[tuple[str, bytes, KnownImage | None]]:
    """Yield `(key, path, image)` for each image that is to have a key."""
    for image, attributes in updates.values():
        if image.is_live and attributes.key and attributes.key != image.attributes.key:
            yield attributes.key, image.path, image
    for assignment in assignments:
        if assignment.attributes.key and assignment.action is not Action.EXCLUDE:
            yield assignment.attributes.key, assignment.path, assignment.image
