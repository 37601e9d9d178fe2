"""Selects the display bands of a multi-band raster, and distinguishes alpha from data bands."""

import re
from collections.abc import Sequence

import numpy as np
from PIL import Image

from serupa.errors import InvalidValueError
from serupa.models.imaging.stretch import sample_pixel_grid, scale_to_uint8, stretch_to_uint8

GEOTIFF_TAGS = (33550, 33922, 34264, 34735)
"""ModelPixelScale, ModelTiepoint, ModelTransformation and GeoKeyDirectory."""
_SAMPLE_GRID_SIZE = 64
_CUTOUT_TRANSPARENT_FRACTION = 0.25
_NOISE_SECOND_DIFFERENCE = 3
_MAX_NOISY_FRACTION = 0.2
_LOW_CONTRAST_RANGE = 64


def parse_bands(bands: str | Sequence[int]) -> tuple[int, ...]:
    """Parse 1-based band numbers such as `4,3,2`. Return () for `auto` or an empty string."""
    text = bands if isinstance(bands, str) else ",".join(map(str, bands))
    if text.strip() in ("", "auto"):
        return ()
    parts = re.split(r"\s*,\s*|\s+", text.strip())
    if len(parts) not in (1, 3) or not all(re.fullmatch("[1-9][0-9]{0,4}", part) for part in parts):
        raise InvalidValueError(
            "bands",
            "Expected three 1-based band numbers for red, green and blue (such as 4,3,2), "
            f"one band number, or auto; got {text!r}.",
        )
    return tuple(map(int, parts))


def select_display_bands(
    band_count: int, requested_bands: tuple[int, ...], tagged_indices: tuple[int, ...] = ()
) -> tuple[int, ...]:
    """Return the 0-based indices of the bands to display.

    The 1-based `requested_bands` apply if the file has all of them. The fallback is
    `tagged_indices`, from the file's metadata, and then the first three bands or the first one.
    """
    if requested_bands and max(requested_bands) <= band_count:
        return tuple(band - 1 for band in requested_bands)
    return tagged_indices or ((0, 1, 2) if band_count >= 3 else (0,))


def is_alpha_band(band: np.ndarray, colors: np.ndarray, *, is_geospatial: bool = False) -> bool:
    """Return whether the uint8 `band` holds opacity rather than sensor data.

    GIS tools tag any fourth band as alpha, although it is often near-infrared.
    """
    sample = sample_pixel_grid(band, _SAMPLE_GRID_SIZE).astype(int)
    is_visible = sample > 0
    is_translucent = is_visible & (sample < 255)
    if 2 * is_translucent.sum() <= is_visible.sum():
        return True  # At least half of the visible pixels are opaque.
    if is_geospatial:
        return False
    visible_colors = sample_pixel_grid(colors, _SAMPLE_GRID_SIZE)[is_visible]
    is_solid_color = np.ptp(visible_colors, axis=0).max() <= 1
    if is_solid_color or (sample == 0).mean() > _CUTOUT_TRANSPARENT_FRACTION:
        return True
    # Rendered alpha has no sensor noise, and reaches 0 or 255 unless it is a linear gradient.
    second_differences = np.abs(np.diff(sample, 2, axis=1))[is_translucent[:, 1:-1]]
    if is_translucent.all():
        return bool((second_differences <= 1).all())
    noisy_count = (second_differences >= _NOISE_SECOND_DIFFERENCE).sum()
    return bool(noisy_count <= _MAX_NOISY_FRACTION * second_differences.size)


def convert_alpha_to_uint8(band: np.ndarray) -> np.ndarray:
    """Scale an alpha band of any dtype to uint8, inferring its range from its maximum."""
    if band.dtype == np.uint8:
        return band
    max_value = float(np.nanmax(band))
    if band.dtype.kind == "f" and max_value <= 1:
        return scale_to_uint8(band, 0, 1)
    return scale_to_uint8(band, 0, 255 if max_value <= 255 else max(max_value, 65535))


def extract_alpha(
    band: np.ndarray, colors: np.ndarray, *, is_geospatial: bool = False
) -> np.ndarray | None:
    """Return `band` as uint8 alpha, or None if it holds sensor data."""
    alpha = convert_alpha_to_uint8(band)
    candidates = [alpha]
    # Infrared may use a small part of its bit depth, so that its noise shows only when stretched.
    if np.ptp(alpha) <= _LOW_CONTRAST_RANGE and np.ptp(band):
        candidates.append(stretch_to_uint8(band))
    is_alpha = all(
        is_alpha_band(candidate, colors, is_geospatial=is_geospatial) for candidate in candidates
    )
    return alpha if is_alpha else None


def convert_array_to_image(colors: np.ndarray, alpha: np.ndarray | None = None) -> Image.Image:
    """Convert uint8 `colors` of shape (height, width, 1 or 3) to a Pillow image."""
    image = Image.fromarray(colors[..., 0] if colors.shape[2] == 1 else colors)
    if alpha is not None:
        image.putalpha(Image.fromarray(alpha))
    return image
