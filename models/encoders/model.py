"""A model: its ONNX graphs, and the configuration that is stored in their metadata."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from serupa.errors import SerupaError
from serupa.models.encoders.metric import Metric, Ranking

# The names of a model file's inputs, outputs and metadata properties.
PIXELS_INPUT = "pixels"
FEATURES_INPUT = "features"
TOKENS_INPUT = "tokens"
EMBEDDINGS_INPUT = "embeddings"
VECTOR_OUTPUT = "vector"
SCORES_OUTPUT = "scores"
LOCAL_DESCRIPTORS_OUTPUT = "local_descriptors"
MODEL_CONFIG_KEY = "serupa.card"
TOKENIZER_KEY = "serupa.tokenizer"

_OMIT_IF_UNSET = Field(exclude_if=lambda value: not value)
"""For a new field, so that it doesn't change the fingerprint of a model that doesn't use it."""

MODEL_CONFIG_VERSION = 2
_DIGEST_PREFIX_BYTES = 8

PreprocessingStep = Literal["squash-1", "fit-1"]
FeatureStep = Literal["lbp-grid-1", "sift-pooled-1"]


class _StoredModel(BaseModel):
    """A record stored as JSON. A field's alias is its stored key, and must never change."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class TrainingMetadata(_StoredModel):
    """The options and the images that a model was trained with."""

    recipe: str
    epochs: int
    seed: int
    holdout: float
    parts: tuple[str, ...]
    image_digests: Annotated[tuple[str, ...], Field(alias="images")]
    """The SHA-256 of each training file, shortened by `truncate_digest`."""


class ResizeCropConfig(_StoredModel):
    """A resize to `resize_size`, followed by a center crop to the model's input size."""

    resize_size: Annotated[int, Field(alias="side")]
    preserves_aspect_ratio: Annotated[bool, Field(alias="keeps_proportions")]
    """If true, `resize_size` is the length of the shorter edge; otherwise, of both edges."""
    resample: int
    """A value of `PIL.Image.Resampling`."""


class ModelConfig(_StoredModel):
    """A model's input, preprocessing, output and provenance."""

    format: int = MODEL_CONFIG_VERSION
    architecture: Annotated[str, Field(alias="kind")]
    input_size: int
    preprocessing: PreprocessingStep = "squash-1"
    resize_crop: Annotated[ResizeCropConfig | None, Field(alias="frame")] = None
    """Overrides `preprocessing`, for a network that specifies its own."""
    features: tuple[FeatureStep, ...] = ()
    """The handcrafted features that the graph takes as `FEATURES_INPUT`."""
    dimension: int
    metric: Metric
    classes: tuple[str, ...] = ()
    source: str | None = None
    """The pretrained checkpoints that the weights come from."""
    training: TrainingMetadata | None = None
    supports_text: Annotated[bool, Field(alias="takes_words")] = False
    has_vocabulary: Annotated[bool, _OMIT_IF_UNSET] = False
    """Whether the text graph takes `EMBEDDINGS_INPUT` from `Model.vocabulary`."""
    trims_border: Annotated[bool, _OMIT_IF_UNSET] = False
    """Whether a plain border is cropped before the preprocessing."""
    export_version: Annotated[int | None, _OMIT_IF_UNSET] = None
    """The `PretrainedSpec.version` of a built-in encoder; None if exported before it was stored."""

    def get_default_ranking(self, regions: bool = False) -> Ranking:
        """Return `context` for a pretrained model without `regions`, and `plain` otherwise.

        A trained model has already learned the collection's structure, so reranking adds nothing.
        """
        return "context" if self.source and not (self.training or regions) else "plain"


class _VersionHeader(BaseModel):
    format: int


def parse_model_config(config_json: str) -> ModelConfig:
    """Parse a stored configuration. Raises SerupaError if its format version is too new."""
    version = _VersionHeader.model_validate_json(config_json).format
    if version > MODEL_CONFIG_VERSION:
        raise SerupaError(
            f"This model was made by a newer Serupa (format {version}; the latest supported is "
            f"{MODEL_CONFIG_VERSION}). Upgrade Serupa to use it."
        )
    return ModelConfig.model_validate_json(config_json)


def truncate_digest(digest: bytes) -> str:
    """Return the hexadecimal prefix of a SHA-256 `digest` that identifies a training file."""
    return digest[:_DIGEST_PREFIX_BYTES].hex()


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    graph: bytes | None = field(default=None, repr=False)
    """The serialized ONNX graph of the image encoder; None for a handcrafted descriptor."""
    text_graph: bytes | None = field(default=None, repr=False)
    """The graph of the text encoder, with its tokenizer in the `TOKENIZER_KEY` property."""
    vocabulary: bytes | None = field(default=None, repr=False)
    """The text encoder's token embeddings, if they aren't in its graph; see `vocabulary.py`."""

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 that is equal for two models only if they produce the same vectors."""
        identity = self.graph or f"{self.config.architecture} {self.config.preprocessing}".encode()
        return hashlib.sha256(identity).hexdigest()


def get_text_model_path(model_path: Path) -> Path:
    """Return the path of the text encoder that belongs to the image encoder at `model_path`."""
    return model_path.with_suffix(".words.onnx")


def get_vocabulary_path(model_path: Path) -> Path:
    return model_path.with_suffix(".vocabulary.bin")
