"""A filter before it is compiled, and the keys by which results are grouped."""

import dataclasses

from serupa.indexer.metadata.edits import LABEL_FIELD
from serupa.indexer.metadata.export_format import FIELD_PREFIX
from serupa.indexer.metadata.fields import Metadata, join_value_strings, normalize_field_name


@dataclasses.dataclass(frozen=True)
class Filter:
    """Conditions on images, combined by AND.

    Several labels, several directories, or several equality values of one field combine by OR.
    """

    labels: tuple[str, ...] = ()
    directories: tuple[str, ...] = ()
    exact_values: tuple[tuple[str, str], ...] = ()
    """`(field_name, text)` pairs."""
    expressions: tuple[str, ...] = ()
    """Unparsed expressions, such as `price<20`."""
    labeled_only: bool = False
    public_fields: frozenset[str] | None = dataclasses.field(default=None, compare=False)
    """The normalized names of the only fields that the filter may use, or None for all."""


MATCH_ALL = Filter()

GroupKey = str | int


def is_public_field(name: str, public_fields: frozenset[str] | None) -> bool:
    """Return whether `public_fields` lists the field `name`, or is None.

    There, `key` and `source` mean a record's own attributes. A field with such a name is listed as
    in an export, with FIELD_PREFIX.
    """
    if public_fields is None:
        return True
    name = normalize_field_name(name)
    is_attribute = name in ("key", "source")
    return FIELD_PREFIX + name in public_fields or (name in public_fields and not is_attribute)


def compute_group_key(
    image_id: int, label: str | None, metadata: Metadata, group_by: str | None
) -> GroupKey:
    """Return the image's label or value of the field `group_by`, or `image_id` if it has none."""
    if group_by is None:
        return image_id
    field_key = normalize_field_name(group_by)
    if field_key == LABEL_FIELD:
        return label or image_id
    values = (value for name, value in metadata.items() if normalize_field_name(name) == field_key)
    return join_value_strings(next(values, "")) or image_id
