"""Reverse image search: see `Collection`, `evaluate`, `train` and `make_model`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from serupa.errors import (
    CatalogUnavailableError,
    ConflictError,
    ImageTooLargeError,
    InvalidValueError,
    NotAnImageError,
    NotFoundError,
    SerupaError,
    UnreadableImageError,
)

if TYPE_CHECKING:
    from serupa.collection import Collection
    from serupa.custom_model import make_model
    from serupa.schemas import (
        Box,
        CrossValidation,
        Doubt,
        Duplicate,
        EncoderFacts,
        Evidence,
        Feedback,
        FieldFacts,
        Hit,
        IndexReport,
        LabelScores,
        Match,
        PlannedChange,
        Record,
        SearchResults,
        SourceFacts,
        Status,
        TuningReport,
        UnparsedValue,
    )
    from serupa.training import Scores, evaluate, train

__all__ = [
    "Box",
    "CatalogUnavailableError",
    "Collection",
    "ConflictError",
    "CrossValidation",
    "Doubt",
    "Duplicate",
    "EncoderFacts",
    "Evidence",
    "Feedback",
    "FieldFacts",
    "Hit",
    "ImageTooLargeError",
    "IndexReport",
    "InvalidValueError",
    "LabelScores",
    "Match",
    "NotAnImageError",
    "NotFoundError",
    "PlannedChange",
    "Record",
    "Scores",
    "SearchResults",
    "SerupaError",
    "SourceFacts",
    "Status",
    "TuningReport",
    "UnparsedValue",
    "UnreadableImageError",
    "evaluate",
    "make_model",
    "train",
]

# ONNX Runtime and Hugging Face Hub read these once, when they are first imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if not os.path.isdir(os.path.join(__path__[0], "indexer")):
    # In a checkout, the subpackages are siblings of this directory.
    __path__.append(os.path.dirname(__path__[0]))

# Loaded at first use, so that `serupa --help` is quick, and training never imports faiss.
_MODULE_BY_NAME = {
    "Collection": "collection",
    "make_model": "custom_model",
    **dict.fromkeys(("Scores", "evaluate", "train"), "training"),
}

if not TYPE_CHECKING:  # Else a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'serupa' has no attribute {name!r}")
        return getattr(import_module(f"serupa.{_MODULE_BY_NAME.get(name, 'schemas')}"), name)


def __dir__() -> list[str]:
    return __all__
