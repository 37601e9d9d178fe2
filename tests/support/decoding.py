"""A sample image to encode in each format, and helpers that decode and compare it."""

import numpy as np

from harness.images import compute_mean_difference, make_noise_image
from serupa.models.imaging import Decoder

SAMPLE_IMAGE = make_noise_image(1, (120, 90))
SAMPLE_RGB = np.asarray(SAMPLE_IMAGE)
SAMPLE_RGB_UINT16 = SAMPLE_RGB.astype(np.uint16)
INFRARED_BAND = np.random.default_rng(0).integers(20, 230, SAMPLE_RGB.shape[:2], np.uint8)
INTERLEAVED_TIFF_OPTIONS = {"photometric": "minisblack", "planarconfig": "contig"}
PLANAR_TIFF_OPTIONS = {"photometric": "minisblack", "planarconfig": "separate"}
_GDAL_METADATA_TAG = 42112


def decode_image(data, min_edge=256, box=None, **decoder_options):
    return Decoder(**decoder_options).decode(data, min_edge, box)


def compute_decode_error(data, expected=SAMPLE_RGB, **decode_options):
    """Decode `data`, and return the mean absolute difference of its pixels from `expected`."""
    return compute_mean_difference(decode_image(data, **decode_options).pixels, expected)


def compute_correlation(actual, expected):
    """Return the Pearson correlation of two images or arrays."""
    return np.corrcoef(np.ravel(actual), np.ravel(expected))[0, 1]


def make_color_interpretation_tags(*color_names):
    """Return the TIFF tags with which GDAL assigns `color_names` to the bands."""
    items = (
        f'<Item name="COLORINTERP" sample="{index}" role="colorinterp">{color_name}</Item>'
        for index, color_name in enumerate(color_names)
    )
    return [(_GDAL_METADATA_TAG, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>")]
