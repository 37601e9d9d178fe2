"""Preprocessing: converts a decoded image to an encoder's input.

Stored collections refer to these steps by name, so a step's output must never change. Add a new
version of the step instead.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image

from serupa.models.descriptors.patterns import compute_lbp_grid
from serupa.models.encoders.model import (
    FeatureStep,
    ModelConfig,
    PreprocessingStep,
    ResizeCropConfig,
)
from serupa.models.imaging.border import trim_border
from serupa.models.imaging.decoded_image import shrink_to_max_edge

_MIN_EDGE = 8


def _resize_to_square(image: Image.Image, size: int) -> Image.Image:
    """Resize to `size` x `size`, without cropping or preserving the aspect ratio."""
    return image.resize((size, size), Image.Resampling.BICUBIC)


def _resize_to_fit(image: Image.Image, max_edge: int) -> Image.Image:
    """Downscale to at most `max_edge`, preserving the aspect ratio; enforce `_MIN_EDGE`."""
    resized = shrink_to_max_edge(image, max_edge)
    return resized.resize((max(resized.width, _MIN_EDGE), max(resized.height, _MIN_EDGE)))


def resize_and_center_crop(
    image: Image.Image, crop_size: int, config: ResizeCropConfig
) -> Image.Image:
    """Resize as `config` specifies and crop the center, with the rounding of transformers.

    Only the cropped area is resampled, so an extreme aspect ratio costs no extra memory.
    """

    def compute_crop_range(length: int) -> tuple[float, float]:
        """Return the crop's start and end in `image`, along an axis of `length` pixels."""
        resized_length = config.resize_size
        if config.preserves_aspect_ratio:
            resized_length = config.resize_size * length // min(image.size)
        start = (resized_length - crop_size) // 2
        return start * length / resized_length, (start + crop_size) * length / resized_length

    (left, right), (top, bottom) = map(compute_crop_range, image.size)
    return image.resize((crop_size, crop_size), config.resample, (left, top, right, bottom))


def _compute_pooled_sift(pixels: np.ndarray) -> np.ndarray:
    # A lazy import: OpenCV is slow to load, and few models need it.
    from serupa.models.descriptors.sift import compute_pooled_sift

    return compute_pooled_sift(pixels)


_PREPROCESSING_STEPS: dict[PreprocessingStep, Callable[[Image.Image, int], Image.Image]] = {
    "squash-1": _resize_to_square,
    "fit-1": _resize_to_fit,
}
_FEATURE_STEPS: dict[FeatureStep, Callable[[np.ndarray], np.ndarray]] = {
    "lbp-grid-1": compute_lbp_grid,
    "sift-pooled-1": _compute_pooled_sift,
}


def preprocess_image(
    image: Image.Image, size: int, step: PreprocessingStep = "squash-1"
) -> np.ndarray:
    """Apply `step` at `size`, and return a uint8 array of shape (height, width, 3)."""
    return np.asarray(_PREPROCESSING_STEPS[step](image, size))


def preprocess_for_model(config: ModelConfig, image: Image.Image) -> np.ndarray:
    """Like `preprocess_image`, with the preprocessing that `config` specifies."""
    if config.trims_border:
        image = trim_border(image)
    if config.resize_crop:
        return np.asarray(resize_and_center_crop(image, config.input_size, config.resize_crop))
    return preprocess_image(image, config.input_size, config.preprocessing)


def compute_handcrafted_features(pixels: np.ndarray, steps: tuple[FeatureStep, ...]) -> np.ndarray:
    """Concatenate the features that each of `steps` computes from the preprocessed `pixels`."""
    return np.concatenate([_FEATURE_STEPS[step](pixels) for step in steps], dtype=np.float32)
