"""The first stage of a search: embed the query's inputs, and combine them into query vectors."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from serupa.errors import InvalidValueError
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import EmbeddingSpace
from serupa.indexer.embedding.embedder import ViewEmbeddings
from serupa.indexer.search.resource_cache import ResourceCache
from serupa.indexer.search.results import Stopwatch
from serupa.messages import OptionRef
from serupa.models.encoders.metric import Metric
from serupa.models.imaging import Box, DecoderInput
from serupa.options import MAX_EXAMPLES, MAX_TEXT_LENGTH

MAX_VECTOR_COMPONENT = 1e12
"""The limit for a query vector, so that its squared norm fits float32 in any dimension."""

_TEXT_WEIGHT = 3.0
"""Text-to-image cosines vary much less than image-to-image cosines."""
_NEGATIVE_WEIGHT = 1.0
"""The step away from the negative examples, as a fraction of the distance to their centroid."""
_NEGATIVE_WEIGHT_WITHOUT_POSITIVES = 0.3
"""Without a positive example, a larger step would also move the results away from the text."""


@dataclass(frozen=True)
class Query:
    """The inputs of a search, in any combination."""

    image: DecoderInput | None = None
    box: Box | None = None
    vector: np.ndarray | None = field(default=None, compare=False)
    text: str | None = None
    positive_ids: tuple[int, ...] = ()
    negative_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # An empty search box sends blank text, which counts as none.
        object.__setattr__(self, "text", (self.text or "").strip() or None)
        if self.box and self.image is None:
            raise InvalidValueError(
                "box", f"The box {tuple(self.box)} crops a query image, but there is none."
            )
        if not (self.has_visual_query or self.negative_ids or self.text):
            text, like = OptionRef("text"), OptionRef("like")
            raise InvalidValueError(
                "query", t"The query is empty; give an image, {text}, or an image id as {like}."
            )
        if self.text and len(self.text) > MAX_TEXT_LENGTH:
            raise InvalidValueError(
                "text", f"Expected at most {MAX_TEXT_LENGTH} characters; got {len(self.text)}."
            )
        if (example_count := len(self.example_ids)) > MAX_EXAMPLES:
            raise InvalidValueError(
                "like", f"Expected at most {MAX_EXAMPLES} examples in all; got {example_count}."
            )
        if shared_ids := set(self.positive_ids) & set(self.negative_ids):
            raise InvalidValueError(
                "unlike", t"Image {min(shared_ids)} is also in {OptionRef('like')}; remove one."
            )

    @property
    def example_ids(self) -> frozenset[int]:
        return frozenset(self.positive_ids + self.negative_ids)

    @property
    def has_visual_query(self) -> bool:
        """Whether it has an image, a vector or a positive example."""
        return self.image is not None or self.vector is not None or bool(self.positive_ids)

    @property
    def is_image_only(self) -> bool:
        has_others = self.vector is not None or self.text or self.example_ids
        return self.image is not None and not has_others

    @property
    def is_out_of_distribution(self) -> bool:
        """Whether its vector may be far from the vector of every image."""
        return self.text is not None or bool(self.negative_ids)


class InputEmbeddings(NamedTuple):
    """The embeddings of a query's image and text; None for an input that it lacks."""

    image_views: ViewEmbeddings | None
    text: np.ndarray | None


class QueryEmbedder:
    """Selects a query's embedding space, and loads only the models that its inputs need."""

    def __init__(
        self,
        reader: CatalogReader,
        resources: ResourceCache,
        query: Query,
        encoder_name: str | None,
    ) -> None:
        self._query = query
        has_image, has_text = query.image is not None, query.text is not None
        self.space = resources.get_space(reader, encoder_name, requires_text=has_text)
        self._image_embedder = resources.get_embedder(reader, self.space) if has_image else None
        self._text_encoder = resources.get_text_encoder(reader, self.space) if has_text else None

    def embed_inputs(self, stopwatch: Stopwatch) -> InputEmbeddings:
        """Run the models. This needs no catalog snapshot."""
        query = self._query
        image_views = text_vector = None
        if self._text_encoder and query.text is not None:
            text_vector = self._text_encoder.infer(query.text)
            stopwatch.record_stage("embed")
        if self._image_embedder and query.image is not None:
            image_views = self._image_embedder.embed_query(
                query.image, query.box, stopwatch.record_stage
            )
        return InputEmbeddings(image_views, text_vector)


def encode_query(
    reader: CatalogReader, space: EmbeddingSpace, query: Query, embeddings: InputEmbeddings
) -> ViewEmbeddings:
    """Return the query's vectors; and its local descriptors, if it consists of one image."""
    vectors = _combine_vectors(reader, space, query, embeddings)
    if query.is_out_of_distribution or query.vector is not None:
        return ViewEmbeddings(vectors)
    if embeddings.image_views:
        return ViewEmbeddings(vectors) if query.positive_ids else embeddings.image_views
    content_ids = [*{reader.get_image(image_id).content_id for image_id in query.positive_ids}]
    if len(content_ids) > 1:
        return ViewEmbeddings(vectors)
    return ViewEmbeddings(vectors, *reader.vectors.get_local_descriptors(space, content_ids))


def _combine_vectors(
    reader: CatalogReader, space: EmbeddingSpace, query: Query, embeddings: InputEmbeddings
) -> np.ndarray:
    """Return the query's vectors: a row for each view of its image, or else one row.

    A single input is returned unchanged. Several are combined by Rocchio relevance feedback
    (Rocchio, 1971): the positives' centroid, moved away from the negatives' centroid.
    """
    positives = [] if embeddings.image_views is None else [embeddings.image_views.vectors]
    if query.vector is not None:
        positives.append(_validate_vector(query.vector, space)[None])
    positives += _read_example_vectors(reader, space, query.positive_ids)
    negatives = _read_example_vectors(reader, space, query.negative_ids)
    if embeddings.text is not None and not (positives or negatives):
        return embeddings.text[None]
    if len(positives) == 1 and not query.is_out_of_distribution:
        return positives[0]
    if not positives and embeddings.text is None and space.metric != "cosine":
        raise InvalidValueError(
            "unlike",
            t"Negative examples alone require the metric 'cosine', but encoder {space.name!r} "
            t"uses {space.metric!r}. Add an image or {OptionRef('like')}.",
        )

    if positives:
        vectors, negative_weight = _compute_centroid(positives, space.metric), _NEGATIVE_WEIGHT
    else:
        vectors = np.zeros((1, space.model_config.dimension), np.float32)
        negative_weight = _NEGATIVE_WEIGHT_WITHOUT_POSITIVES
    if negatives:
        vectors = vectors + negative_weight * (vectors - _compute_centroid(negatives, space.metric))
    return vectors if embeddings.text is None else vectors + _TEXT_WEIGHT * embeddings.text


def _validate_vector(vector: np.ndarray, space: EmbeddingSpace) -> np.ndarray:
    """Return `vector` as float32, or raise if its shape or its values don't suit `space`."""
    dimension = space.model_config.dimension
    if vector.shape != (dimension,):
        raise InvalidValueError(
            "vector", f"The vector must have {dimension} values; got the shape {vector.shape}."
        )
    if vector.dtype.kind not in "uif" or not (np.abs(vector) <= MAX_VECTOR_COMPONENT).all():
        raise InvalidValueError(
            "vector",
            f"Its values must be numbers up to {MAX_VECTOR_COMPONENT:g} in magnitude; "
            f"got {np.array2string(vector, threshold=6)}.",
        )
    return vector.astype(np.float32)


def _read_example_vectors(
    reader: CatalogReader, space: EmbeddingSpace, image_ids: tuple[int, ...]
) -> list[np.ndarray]:
    """Return the global vector of each distinct content of `image_ids`, as a one-row matrix."""
    content_ids = (reader.get_image(image_id).content_id for image_id in image_ids)
    vectors = reader.vectors.get_global_vectors(space, content_ids)
    return [vector[None] for vector in vectors.values()]


def _compute_centroid(matrices: list[np.ndarray], metric: Metric) -> np.ndarray:
    """Return the mean of `matrices`. A one-row matrix is broadcast over the views of the others."""
    if metric == "cosine":
        matrices = [_normalize_rows(matrix) for matrix in matrices]
    return sum(matrices[1:], start=matrices[0]) / len(matrices)


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-30))
