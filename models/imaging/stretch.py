"""Converts samples of any bit depth to uint8, by their nominal range or by percentile stretch.

All channels share one black point and one white point, which preserves the color balance.
"""

import numpy as np
from PIL import Image

_NOMINAL_WHITE_POINTS = (1, 255, 4095, 65535)
"""For floats, and for 8-, 12- and 16-bit data. Files seldom declare which of them they contain."""
_COMMON_NODATA_VALUES = (-9999, -32767, -32768)
_SAMPLE_GRID_SIZE = 512
_MAX_STRIP_VALUES = 1 << 20
_HOT_PIXEL_COUNT = 40
_OUTLIER_RANGE_RATIO = 4
_CLOUD_RANGE_RATIO = 16
"""If clouds widen the value range by more than this ratio, the terrain would render as black."""


def stretch_to_uint8(
    values: np.ndarray,
    nodata_mask: np.ndarray | None = None,
    *,
    has_profile: bool = False,
    is_geospatial: bool = False,
) -> np.ndarray:
    """Convert `values` of shape (height, width[, channels]) with estimated black and white points.

    Pixels in `nodata_mask` are excluded from the estimate and set to 0. uint8 `values` are
    returned unchanged.
    """
    if values.dtype == np.uint8:
        return values
    sample = sample_pixel_grid(values, _SAMPLE_GRID_SIZE)
    outlier_fraction = np.clip(_HOT_PIXEL_COUNT / (sample.shape[0] * sample.shape[1]), 0.001, 0.01)
    if nodata_mask is not None:
        sample = sample[~sample_pixel_grid(nodata_mask, _SAMPLE_GRID_SIZE)]
    black_point, white_point = _estimate_value_range(
        sample.astype(np.float64), outlier_fraction, is_geospatial
    )
    # An image with a color profile is display-referred, so its brightness is intentional.
    if has_profile and values.dtype == np.uint16 and white_point > 4095:
        black_point, white_point = 0, 65535
    elif has_profile and values.dtype.kind == "f" and white_point <= 1:
        black_point, white_point = 0, 1
    result = scale_to_uint8(values, black_point, white_point)
    if nodata_mask is not None:
        result[nodata_mask] = 0
    return result


def is_measurement_data(values: np.ndarray) -> bool:
    """Return whether `values` is neither uint8 nor uint16 that uses its full range.

    Stretching can map different measurements to identical pixels.
    """
    return values.dtype != np.uint8 and not (values.dtype == np.uint16 and values.max() >= 2**14)


def scale_to_uint8(values: np.ndarray, black_point: float, white_point: float) -> np.ndarray:
    """Map `black_point` to 0 and `white_point` to 255 linearly, with clipping. NaN maps to 0."""
    result = np.empty(values.shape, np.uint8)
    row_count = max(1, _MAX_STRIP_VALUES // values[0].size)
    # Stored embeddings of 16-bit color were computed from the high byte, without rounding.
    uses_high_byte = (
        values.dtype == np.uint16 and values.ndim == 3 and (black_point, white_point) == (0, 65535)
    )
    for top in range(0, len(values), row_count):
        strip = values[top : top + row_count]
        if uses_high_byte:
            result[top : top + row_count] = strip >> 8
        else:
            with np.errstate(all="ignore"):
                gain = 255 / (white_point - black_point)
                scaled = (strip.astype(np.float64) - black_point) * gain
            result[top : top + row_count] = np.nan_to_num(scaled).clip(0, 255).round()
    return result


def sample_pixel_grid(values: np.ndarray, grid_size: int) -> np.ndarray:
    """Subsample `values` on a regular grid of at most `grid_size` x `grid_size` pixels."""
    rows, columns = (
        ((np.arange(min(length, grid_size)) + 0.5) * length / min(length, grid_size)).astype(int)
        for length in values.shape[:2]
    )
    return values[rows[:, None], columns]


def _estimate_value_range(
    sample: np.ndarray, outlier_fraction: float, is_geospatial: bool
) -> tuple[float, float]:
    """Return the black point and the white point of `sample`.

    They are a nominal range if the data fits one, and otherwise the 0.1th and 99.9th percentiles.
    """
    values = sample[
        np.isfinite(sample) & ~np.isin(sample, _COMMON_NODATA_VALUES) & (np.abs(sample) < 1e30)
    ]
    if not values.size:
        return 0, 1
    percentiles = [0.1, 75, 100 * (1 - outlier_fraction), 99.9]
    low, upper_quartile, inlier_max, high = np.percentile(values, percentiles)
    # Exclude hot pixels and specular highlights, unless the remaining values are constant.
    if low < inlier_max and high - low > _OUTLIER_RANGE_RATIO * (inlier_max - low):
        high = inlier_max
    if (
        is_geospatial
        and low < upper_quartile
        and high - low > _CLOUD_RANGE_RATIO * (upper_quartile - low)
    ):
        high = low + _OUTLIER_RANGE_RATIO / 2 * (upper_quartile - low)
    if low == high:
        low, high = values.min(), values.max()
    for white_point in _NOMINAL_WHITE_POINTS:
        # The margins allow for the overshoot of resampled floats.
        min_high = white_point / (2 if is_geospatial else 4)
        is_in_range = low >= -white_point / 16 and min_high < high <= white_point * 1.05
        # A narrow range indicates measurements, such as elevations, rather than a photograph.
        if is_in_range and not 0 < high - low < white_point / 16:
            return 0, white_point
    return (low, high) if high > low else (0, max(high, 1))


def convert_array_to_uint8(values: np.ndarray) -> np.ndarray:
    """Convert a caller's pixel array to uint8.

    Values within [0, 1] or [0, 255] are scaled by that range, so a dark image stays dark.
    """
    min_value, max_value = np.nanmin(values), np.nanmax(values)
    if min_value >= 0 and max_value <= 1 and values.dtype.kind in "bf":
        return scale_to_uint8(values, 0, 1)
    if min_value >= 0 and max_value <= 255 and values.dtype != np.uint8:
        return scale_to_uint8(values, 0, 255)
    return stretch_to_uint8(values)


def needs_contrast_stretch(high_bytes: Image.Image) -> bool:
    """Return whether a 16-bit color image is too dark to use only `high_bytes`, as Pillow does."""
    sample = high_bytes.resize((_SAMPLE_GRID_SIZE, _SAMPLE_GRID_SIZE), Image.Resampling.NEAREST)
    return bool(np.percentile(np.asarray(sample.convert("RGB")), 99) < 64)
