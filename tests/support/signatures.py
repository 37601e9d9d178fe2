"""Formats type annotations for the contract snapshots."""

import re


def format_type(annotation):
    """Return the type without module paths, so that moving a class changes nothing."""
    name = annotation.__name__ if isinstance(annotation, type) else repr(annotation)
    return re.sub(r"\b(?:\w+\.)+(?=\w)", "", name)
