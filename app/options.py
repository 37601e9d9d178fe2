"""Reads the option classes of `serupa.options` for the two interfaces whose input is text."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

from annotated_types import BaseMetadata

from serupa.options import Option


@dataclass(frozen=True)
class TextOption:
    """One option, as the command line and a URL query take it."""

    name: str
    value_type: Any
    """The type of one value, without None and without limits."""
    limits: tuple[BaseMetadata, ...]
    """The limits on one value."""
    is_repeatable: bool
    default: Any
    """MISSING for a required option."""
    declaration: Option


def list_text_options(options_class: type) -> list[TextOption]:
    """Return the fields of `options_class` that are annotated with an `Option`."""
    text_options = []
    for field in fields(options_class):
        declaration = next((arg for arg in get_args(field.type) if isinstance(arg, Option)), None)
        if declaration is None:
            continue
        value_type, limits = _split_limits(declaration.text_type or field.type)
        is_repeatable = get_origin(value_type) is list
        default = field.default if declaration.text_default is ... else declaration.text_default
        if is_repeatable:
            (value_type, limits), default = _split_limits(get_args(value_type)[0]), None
        text_options.append(
            TextOption(field.name, value_type, limits, is_repeatable, default, declaration)
        )
    return text_options


def _split_limits(annotation: Any) -> tuple[Any, tuple[BaseMetadata, ...]]:
    """Unwrap Annotated and Optional, and return the bare type with the limits found on the way."""
    if get_origin(annotation) is Annotated:
        wrapped, *metadata = get_args(annotation)
        value_type, limits = _split_limits(wrapped)
        return value_type, (*limits, *(item for item in metadata if isinstance(item, BaseMetadata)))
    if get_origin(annotation) is Union:
        [member] = (member for member in get_args(annotation) if member is not NoneType)
        return _split_limits(member)
    return annotation, ()


def to_keywords(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for a `Collection` method, without the options left unset."""
    keywords = {name: value for name, value in values.items() if value not in (None, [])}
    if "box" in keywords:
        from serupa.models.imaging.decoded_image import parse_box  # It imports Pillow.

        keywords["box"] = tuple(parse_box(keywords["box"]))
    return keywords
