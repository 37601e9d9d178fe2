"""Types and validation for an image's label, metadata fields and key."""

import re
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import date
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple

from serupa.errors import InvalidValueError
from serupa.indexer.metadata.value_parser import ValueFormat, parse_value

MAX_LABEL_LENGTH = 500
MAX_KEY_LENGTH = 255
LABEL_VALUE_NAME = ""
"""Stands for the label among the fields of a row, since no column has an empty name."""
_MAX_UPLOAD_NAME_LENGTH = 255
_INVALID_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_KEY_PATTERN = re.compile(rf"[^\x00-\x1f\x7f\ud800-\udfff]{{1,{MAX_KEY_LENGTH}}}")
_VOLATILE_FIELD_NAME = re.compile(
    r"avail|stock|stok|status|price|preis|prix|harga|cost\b|qty|quantity|sale|updated|modified",
    re.IGNORECASE,
)
_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}%?")

MetadataValue = str | list[str]
Metadata = dict[str, MetadataValue]


class NumericString(str):
    """Text that was formatted from a number, so a point in it is always a decimal point."""

    __slots__ = ()


class ImageAttributes(NamedTuple):
    """The descriptive attributes of an image, as opposed to its pixel content."""

    path: str
    label: str | None
    metadata: Metadata
    key: str | None = None
    source: str | None = None
    row_name: str | None = None
    """The name by which a row of a metadata file referred to this image, if one did."""

    def is_identical(self, other: ImageAttributes) -> bool:
        """Like `==`, but the number 1.125 differs from the string "1.125"."""
        return self == other and encode_metadata(self.metadata) == encode_metadata(other.metadata)


@lru_cache(4096)
def normalize_field_name(name: str) -> str:
    """Return the case-insensitive form by which field names are compared."""
    return unicodedata.normalize("NFC", name).casefold()


def resembles_thousands(text: str) -> bool:
    """Return whether `text` is a number such as 1.125, whose point may separate thousands."""
    return _THOUSANDS_PATTERN.fullmatch(text) is not None


def encode_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return JSON data that preserves each `NumericString` whose text alone is ambiguous."""
    return {
        name: value if type(value) is str else _encode_value(value)
        for name, value in metadata.items()
    }


def _encode_value(value: object) -> object:
    if isinstance(value, list):
        return list(map(_encode_value, value))
    is_ambiguous = isinstance(value, NumericString) and resembles_thousands(value)
    return {"number": value} if is_ambiguous else value


def decode_metadata(document: dict[str, Any]) -> dict[str, Any]:
    """Reverse `encode_metadata`, in place."""
    for name, value in document.items():
        if type(value) is not str:
            document[name] = _decode_value(value)
    return document


def _decode_value(value: object) -> object:
    if isinstance(value, list):
        return list(map(_decode_value, value))
    return NumericString(value["number"]) if isinstance(value, dict) else value


def get_value_strings(value: MetadataValue) -> Sequence[str]:
    return (value,) if isinstance(value, str) else value


def join_value_strings(value: MetadataValue) -> str:
    return "; ".join(get_value_strings(value))


def combine_values(label: str | None, metadata: Metadata) -> Metadata:
    """Return a copy of `metadata` that has `label`, if any, under LABEL_VALUE_NAME."""
    return {LABEL_VALUE_NAME: label, **metadata} if label else dict(metadata)


def is_identifying_value(field_name: str, value: MetadataValue) -> bool:
    """Return whether `value` may tell objects apart, unlike a price, a stock level or a date."""
    if _VOLATILE_FIELD_NAME.search(field_name):
        return False
    parsed = parse_value(join_value_strings(value))
    is_integer = parsed.value_format is ValueFormat.NUMBER and not parsed.unit
    return field_name == LABEL_VALUE_NAME or is_integer or parsed.value_format is ValueFormat.TEXT


def build_upload_attributes(
    name: str, label: object, metadata: object, key: str | None = None
) -> ImageAttributes:
    """Validate the attributes of an upload, and convert every value to text."""
    fields = {
        coerce_field_text(field): coerce_field_value(value)
        for field, value in validate_metadata_mapping(metadata).items()
    }
    path = _INVALID_CHARACTER.sub("", name)[:_MAX_UPLOAD_NAME_LENGTH] or "upload"
    return ImageAttributes(
        path, validate_label(label), fields, key if key is None else validate_key(key)
    )


def validate_metadata_mapping(metadata: object) -> Mapping[object, object]:
    if not isinstance(metadata, Mapping):
        raise InvalidValueError(
            "metadata",
            'Expected a mapping of field names to values, such as {"sku": "007"}; '
            f"got {reprlib.repr(metadata)}.",
        )
    return metadata


def validate_label(label: object) -> str | None:
    text = "" if label is None else coerce_field_text(label, "label").strip()
    if len(text) > MAX_LABEL_LENGTH:
        raise InvalidValueError(
            "label", f"A label has at most {MAX_LABEL_LENGTH} characters; got {len(text)}."
        )
    return text or None


def validate_key(key: str) -> str:
    if not _KEY_PATTERN.fullmatch(key := unicodedata.normalize("NFC", key.strip())):
        raise InvalidValueError(
            "key",
            f"A key is one line of 1 to {MAX_KEY_LENGTH} characters; got {reprlib.repr(key)}.",
        )
    return key


def validate_name(name: str | None) -> None:
    """Validate the name of an encoder or a source, unless it is None."""
    if name is not None and not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InvalidValueError(
            "name",
            "A name has 1 to 64 letters, digits, underscores, dots and hyphens; "
            f"got {reprlib.repr(name)}.",
        )


def select_id_or_key(image_id: int | None, key: str | None) -> int | str:
    if image_id is not None and key is None:
        return image_id
    if image_id is None and key is not None:
        return key
    raise InvalidValueError("id", "Give either an image's id or its key.")


def coerce_field_value(value: object) -> MetadataValue:
    return (
        list(map(coerce_field_text, value))
        if isinstance(value, list | tuple)
        else coerce_field_text(value)
    )


def coerce_field_text(value: object, parameter_name: str = "metadata") -> str:
    if isinstance(value, bool) or getattr(value, "dtype", None) == "bool":  # Or numpy.bool.
        return str(value).lower()
    # NaN, which pandas uses for an empty cell, is the only value that is unequal to itself.
    if (
        not isinstance(value, str | Number | date)
        or value != value
        or _INVALID_CHARACTER.search(str(value))
    ):
        raise InvalidValueError(
            parameter_name, f"{reprlib.repr(value)} is not a valid string, number or date."
        )
    return NumericString(value) if isinstance(value, NumericString | Number) else str(value)
