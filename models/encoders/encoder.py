"""Image encoders: they compute the embedding of an image, for indexing and for queries."""

from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from serupa.models.descriptors import DESCRIPTORS
from serupa.models.encoders.local_descriptors import pack_local_descriptors
from serupa.models.encoders.model import (
    FEATURES_INPUT,
    LOCAL_DESCRIPTORS_OUTPUT,
    PIXELS_INPUT,
    Model,
    ModelConfig,
)
from serupa.models.encoders.preprocessing import compute_handcrafted_features, preprocess_for_model
from serupa.models.encoders.runtime import create_onnx_session

_MIN_DECODE_EDGE = 224


class InferenceResult(NamedTuple):
    vector: np.ndarray
    scores: np.ndarray = np.empty(0)
    """The probability of each of `ModelConfig.classes`; empty if the model has no classes."""
    local_descriptors: bytes = b""
    """Packed by `pack_local_descriptors`; empty if the model has none."""


class Encoder(Protocol):
    """A thread-safe encoder. It takes one image per call, so a vector never depends on a batch."""

    def infer(self, image: Image.Image) -> InferenceResult: ...


class OnnxEncoder:
    """Runs an ONNX graph in ONNX Runtime."""

    def __init__(self, config: ModelConfig, graph: bytes, thread_count: int) -> None:
        self._config = config
        self._session = create_onnx_session(graph, thread_count)
        self._output_names = [output.name for output in self._session.get_outputs()]

    def infer(self, image: Image.Image) -> InferenceResult:
        pixels = preprocess_for_model(self._config, image)
        inputs = {PIXELS_INPUT: pixels[None]}
        if self._config.features:
            features = compute_handcrafted_features(pixels, self._config.features)
            inputs[FEATURES_INPUT] = features[None]
        # Copy each output, since a view would pin a block of the session's memory arena.
        values = (output[0].copy() for output in self._session.run(None, inputs))
        outputs = dict(zip(self._output_names, values, strict=True))
        descriptors = outputs.pop(LOCAL_DESCRIPTORS_OUTPUT, None)
        packed_descriptors = b"" if descriptors is None else pack_local_descriptors(descriptors)
        return InferenceResult(*outputs.values())._replace(local_descriptors=packed_descriptors)


class HandcraftedEncoder:
    """Computes a handcrafted descriptor, such as LBP or Gabor features."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._compute_features = DESCRIPTORS[config.architecture].compute_features

    def infer(self, image: Image.Image) -> InferenceResult:
        pixels = preprocess_for_model(self._config, image)
        return InferenceResult(self._compute_features(pixels).astype(np.float32))


def create_encoder(model: Model, thread_count: int = 1) -> Encoder:
    if model.graph is None:
        return HandcraftedEncoder(model.config)
    return OnnxEncoder(model.config, model.graph, thread_count)


def compute_decode_min_edge(input_size: int) -> int:
    """Return the shorter edge, in pixels, at which to decode images for a model of `input_size`.

    Stored vectors depend on the result, so the formula must not change.
    """
    return max(input_size * 3 // 2, _MIN_DECODE_EDGE)
