"""Edits: overrides of a label or fields, which persist when the source's own values change."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from serupa.errors import InvalidValueError
from serupa.indexer.metadata.fields import (
    ImageAttributes,
    Metadata,
    MetadataValue,
    coerce_field_text,
    coerce_field_value,
    decode_metadata,
    encode_metadata,
    normalize_field_name,
    validate_label,
    validate_metadata_mapping,
)

LABEL_FIELD = "label"


class ImageEdit(NamedTuple):
    """The overrides of one image. A value of None removes the label or the field."""

    sets_label: bool = False
    label: str | None = None
    fields: Mapping[str, MetadataValue | None] = {}

    @staticmethod
    def from_merge_patch(patch: object, current_fields: Metadata) -> ImageEdit:
        """Parse a JSON merge patch, in which a null `metadata` removes all `current_fields`."""
        if not isinstance(patch, Mapping):
            raise InvalidValueError("body", 'Send an object, such as {"label": "parang"}.')
        if unknown_keys := sorted(patch.keys() - {LABEL_FIELD, "metadata"}):
            name = unknown_keys[0].encode(errors="replace").decode()
            raise InvalidValueError(name, "Only `label` and `metadata` can be changed.")
        if (metadata := patch.get("metadata", {})) is None:
            metadata = dict.fromkeys(current_fields)
        fields = {
            coerce_field_text(name): None if value is None else coerce_field_value(value)
            for name, value in validate_metadata_mapping(metadata).items()
        }
        assigned_names = (name for name, value in fields.items() if value is not None)
        if {"", LABEL_FIELD} & set(map(normalize_field_name, assigned_names)):
            raise InvalidValueError("metadata", "A field name must be neither empty nor `label`.")
        return ImageEdit(LABEL_FIELD in patch, validate_label(patch.get(LABEL_FIELD)), fields)

    def to_json(self) -> list[Any]:
        return [self.sets_label, self.label, encode_metadata(self.fields)]

    @staticmethod
    def from_json(document: list[Any]) -> ImageEdit:
        sets_label, label, fields = document
        return ImageEdit(sets_label, label, decode_metadata(fields))

    @property
    def field_names(self) -> list[str]:
        return [LABEL_FIELD] * self.sets_label + list(self.fields)

    def merge(self, newer_edit: ImageEdit) -> ImageEdit:
        label_edit = newer_edit if newer_edit.sets_label else self
        fields = _merge_fields(self.fields, newer_edit.fields)
        return ImageEdit(label_edit.sets_label, label_edit.label, fields)

    def exclude_fields(self, names: Collection[str]) -> ImageEdit:
        """Return this edit without the overrides of `names`, which may include `label`."""
        excluded = set(map(normalize_field_name, names))
        fields = {
            name: value
            for name, value in self.fields.items()
            if normalize_field_name(name) not in excluded
        }
        return ImageEdit(fields=fields) if LABEL_FIELD in excluded else self._replace(fields=fields)

    def apply_to(self, attributes: ImageAttributes) -> ImageAttributes:
        fields = _merge_fields(attributes.metadata, self.fields)
        return attributes._replace(
            label=self.label if self.sets_label else attributes.label,
            metadata={name: value for name, value in fields.items() if value is not None},
        )


def _merge_fields(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge by normalized name. A field keeps its position and its spelling from `base`."""
    spellings = {normalize_field_name(name): name for name in base}
    merged = dict(base)
    for name, value in overrides.items():
        merged[spellings.setdefault(normalize_field_name(name), name)] = value
    return merged
