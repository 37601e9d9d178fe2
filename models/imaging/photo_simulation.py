"""Seeded data augmentation that simulates a handheld photograph of part of an image."""

from io import BytesIO

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

SIMULATED_PHOTO_SIZE = 256


def simulate_photo(image: Image.Image, generator: np.random.Generator, *, hard: bool) -> bytes:
    """Return a JPEG of a random rotated crop of `image`, with color jitter of up to 25%.

    If `hard` is true, perspective distortion, blur, a shadow and Gaussian noise are added.
    """
    photo = _crop_random_region(image.convert("RGB"), generator, max_skew=0.12 if hard else 0)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        photo = enhancer(photo).enhance(generator.uniform(0.75, 1.25))
    if hard:
        blurred = np.asarray(photo.filter(ImageFilter.GaussianBlur(generator.uniform(0.5, 1.5))))
        shadow_mask = _generate_shadow_mask(generator)
        noise = generator.normal(0, generator.uniform(2, 8), blurred.shape)
        photo = Image.fromarray((blurred * shadow_mask + noise).clip(0, 255).astype(np.uint8))
    output = BytesIO()
    photo.save(output, "JPEG", quality=80 if hard else 90)
    return output.getvalue()


def _crop_random_region(
    image: Image.Image, generator: np.random.Generator, max_skew: float
) -> Image.Image:
    """Crop a randomly rotated square whose edge is 25% to 49% of the shorter edge of `image`.

    Each corner is displaced by up to `max_skew` times that edge, for perspective distortion.
    """
    size = SIMULATED_PHOTO_SIZE
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    angle = generator.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    crop_size = generator.uniform(0.25, 0.49) * min(image.size)
    corners = (unit_square + generator.uniform(-max_skew, max_skew, (4, 2))) @ rotation * crop_size
    corners -= corners.min(0)
    corners += generator.uniform(0, image.size - corners.max(0))
    homography = cv2.getPerspectiveTransform(corners.astype(np.float32), unit_square * size)
    return Image.fromarray(cv2.warpPerspective(np.asarray(image), homography, (size, size)))


def _generate_shadow_mask(generator: np.random.Generator) -> np.ndarray:
    """Return per-pixel gains that darken a random half-plane by 15% to 40%, with a soft edge."""
    size = SIMULATED_PHOTO_SIZE
    y, x = np.mgrid[:size, :size] / size - 0.5
    angle = generator.uniform(0, 2 * np.pi)
    signed_distance = x * np.cos(angle) + y * np.sin(angle) - generator.uniform(-0.2, 0.3)
    return (1 - generator.uniform(0.15, 0.4) / (1 + np.exp(-signed_distance / 0.05)))[..., None]
