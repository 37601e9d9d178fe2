"""Computes an image's vectors in one embedding space, for indexing and for queries."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from joblib import cpu_count
from PIL import Image

from serupa.indexer.catalog.records import RegionEmbeddings
from serupa.indexer.embedding.regions import compute_region_boxes, generate_rotations
from serupa.models.encoders.encoder import (
    Encoder,
    InferenceResult,
    compute_decode_min_edge,
    create_encoder,
)
from serupa.models.encoders.model import Model
from serupa.models.imaging import Box, DecodedImage, Decoder, DecoderInput
from serupa.models.imaging.border import find_content_box, trim_border

SINGLE_QUERY_THREADS = min(cpu_count(), 4)
_CONTENTION_COOLDOWN_SECONDS = 0.5
"""How long inference stays single-threaded after queries overlap: their other stages need cores."""


class ViewEmbeddings(NamedTuple):
    vectors: np.ndarray
    """A row for each view of one image."""
    local_descriptors: bytes = b""
    """Empty if the model has none, or if the space has regions."""


class Embedder:
    """Files and queries are decoded identically, so a stored file matches itself at distance 0."""

    def __init__(self, model: Model, has_regions: bool, decoder: Decoder) -> None:
        self._has_regions, self._decoder = has_regions, decoder
        self._trims_border = model.config.trims_border
        min_edge = compute_decode_min_edge(model.config.input_size)
        self.decode_min_edge = 2 * min_edge if has_regions else min_edge
        self._encoder = self._parallel_encoder = create_encoder(model)
        self._model_to_load = model if SINGLE_QUERY_THREADS > 1 else None
        self._active_query_count, self._cooldown_deadline = 0, 0.0
        self._query_count_lock = threading.Lock()

    def load_parallel_encoder(self) -> None:
        """Let an uncontended query use several cores, at the cost of a second model in memory."""
        if model := self._model_to_load:
            self._parallel_encoder = create_encoder(model, SINGLE_QUERY_THREADS)
            self._model_to_load = None

    def embed_regions(self, image: DecodedImage) -> RegionEmbeddings:
        """Embed the whole image and any regions. `image` must be decoded at `decode_min_edge`."""
        size = image.width, image.height
        boxes = [Box(0, 0, *size)]
        if self._has_regions:
            x, y, w, h = (self._trims_border and find_content_box(image.pixels, *size)) or boxes[0]
            boxes += [
                box._replace(x=box.x + x, y=box.y + y) for box in compute_region_boxes(w, h)[1:]
            ]
        crops = [image.pixels, *map(image.crop, boxes[1:])]
        return RegionEmbeddings(boxes, *self._embed_views(self._encoder, crops))

    def _embed_views(self, encoder: Encoder, views: Iterable[Image.Image]) -> ViewEmbeddings:
        results = list(map(encoder.infer, views))
        descriptors = b"" if self._has_regions else results[0].local_descriptors
        return ViewEmbeddings(np.stack([result.vector for result in results]), descriptors)

    def run_inference(self, image: DecoderInput, box: Box | None) -> InferenceResult:
        return self._encoder.infer(self._decoder.decode(image, self.decode_min_edge, box).pixels)

    def embed_query(
        self,
        image: DecoderInput,
        box: Box | None,
        record_stage: Callable[[str], None] = lambda _: None,
    ) -> ViewEmbeddings:
        """Embed one view, or each rotation if the space has regions.

        `record_stage` is called with the name of each stage when that stage ends.
        """
        with self._track_active_query():
            pixels = self._decoder.decode(image, self.decode_min_edge, box).pixels
            record_stage("decode")
            encoder = self._parallel_encoder if self._is_uncontended() else self._encoder
            views = [pixels]
            if self._has_regions:
                content = trim_border(pixels) if self._trims_border else pixels
                views += generate_rotations(content)[1:]
            embeddings = self._embed_views(encoder, views)
            record_stage("embed")
            return embeddings

    def _is_uncontended(self) -> bool:
        if self._active_query_count > 1:
            self._cooldown_deadline = time.monotonic() + _CONTENTION_COOLDOWN_SECONDS
        return time.monotonic() > self._cooldown_deadline

    @contextmanager
    def _track_active_query(self) -> Iterator[None]:
        with self._query_count_lock:
            self._active_query_count += 1
        try:
            yield
        finally:
            with self._query_count_lock:
                self._active_query_count -= 1
