"""TIFF decoding: bands, bit depths, nodata, pyramids and pages."""

import tracemalloc
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from PIL.ExifTags import Base

from harness.formats import encode_dng, encode_tiff
from harness.images import compute_mean_difference, encode_image, make_noise_image
from serupa.errors import ImageTooLargeError, UnreadableImageError
from serupa.models.imaging import Box, Decoder
from tests.support.decoding import (
    INFRARED_BAND,
    INTERLEAVED_TIFF_OPTIONS,
    PLANAR_TIFF_OPTIONS,
    SAMPLE_IMAGE,
    SAMPLE_RGB,
    SAMPLE_RGB_UINT16,
    compute_correlation,
    compute_decode_error,
    decode_image,
)

GDAL_NODATA_TAG = 42113
GEOREFERENCING_TAGS = [(33550, "d", 3, (1, 1, 0))]  # ModelPixelScale


def make_alpha_masks():
    cutout = Image.new("L", SAMPLE_IMAGE.size)
    ImageDraw.Draw(cutout).ellipse((20, 10, 100, 80), fill=255)
    feathered = cutout.filter(ImageFilter.GaussianBlur(12))
    gradient = Image.linear_gradient("L").rotate(90).resize(SAMPLE_IMAGE.size)
    return [cutout, feathered, gradient, Image.new("L", SAMPLE_IMAGE.size, 128)]


def fill_left_columns(values, fill_value):
    values[:, :20] = fill_value
    return values


@pytest.mark.parametrize("alpha", make_alpha_masks())
@pytest.mark.parametrize("gain", [np.uint8(1), np.uint16(257)])
def test_alpha_band_is_composited_on_white(alpha, gain):
    expected = Image.composite(SAMPLE_IMAGE, Image.new("RGB", SAMPLE_IMAGE.size, "white"), alpha)
    data = encode_tiff(np.dstack([SAMPLE_RGB, alpha]) * gain, photometric="rgb")
    assert compute_decode_error(data, expected) < 1


@pytest.mark.parametrize("channels", [slice(0, 3), 0])
def test_percentile_stretch_ignores_hot_pixels_and_declared_nodata(channels):
    values = (SAMPLE_RGB_UINT16 * 10 + 300)[..., channels]
    values[40:44, 40:44] = 65535
    values[:, :30] = 60000
    options = INTERLEAVED_TIFF_OPTIONS if values.ndim == 3 else {}
    data = encode_tiff(values, **options, extratags=[(GDAL_NODATA_TAG, "s", 0, "60000")])
    pixels = np.asarray(decode_image(data).pixels)
    assert not pixels[:, :30].any()
    assert compute_correlation(pixels[50:, 30:, channels], values[50:, 30:]) > 0.999
    assert pixels[50:, 30:].std() > 25


def make_hyperspectral_array():
    """Return 200 bands, of which the last three are the sample image's blue, green and red."""
    return np.dstack([np.zeros((90, 120, 197), np.uint16), SAMPLE_RGB_UINT16[..., ::-1]])


def test_only_requested_bands_are_loaded():
    values = make_hyperspectral_array()
    for data in (
        encode_tiff(values, **INTERLEAVED_TIFF_OPTIONS, rowsperstrip=2),
        encode_tiff(values.transpose(2, 0, 1), **PLANAR_TIFF_OPTIONS),
    ):
        tracemalloc.start()
        decoded = decode_image(data, bands=(200, 199, 198))
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes < values.nbytes / 2
        assert compute_mean_difference(decoded.pixels, SAMPLE_IMAGE) == 0
        grayscale = decode_image(data, bands=(200,)).pixels.convert("L")
        assert compute_mean_difference(grayscale, SAMPLE_RGB[..., 0]) == 0


def test_requested_bands_apply_only_if_file_has_them():
    four_band_tiff = encode_tiff(np.dstack([SAMPLE_RGB, INFRARED_BAND]), photometric="rgb")
    false_color = np.dstack([INFRARED_BAND, SAMPLE_RGB[..., :2]])
    assert compute_decode_error(four_band_tiff, false_color, bands=(4, 1, 2)) == 0
    assert compute_decode_error(encode_tiff(SAMPLE_RGB), bands=(4, 1, 2)) == 0


def test_pixel_limit_is_weighted_by_bytes_per_pixel():
    data = encode_tiff(make_hyperspectral_array(), **INTERLEAVED_TIFF_OPTIONS, rowsperstrip=90)
    with pytest.raises(ImageTooLargeError, match="counted 34 times"):
        decode_image(data, max_megapixels=0.1)


@pytest.mark.parametrize("main_page_options", [{}, {"subifds": 2}])
def test_smallest_sufficient_overview_is_decoded(main_page_options):
    levels = [make_noise_image(level, (1001 >> level, 801 >> level)) for level in range(3)]
    overviews = ((np.asarray(image), {"subfiletype": 1}) for image in levels[1:])
    data = encode_tiff((np.asarray(levels[0]), main_page_options), *overviews, tile=(128, 128))
    for min_edge, expected_level in ((200, 2), (300, 1), (500, 0)):
        decoded = decode_image(data, min_edge)
        assert (decoded.width, decoded.height, decoded.has_more_frames) == (1001, 801, False)
        assert compute_mean_difference(decoded.pixels, levels[expected_level]) == 0
    region = decode_image(data, 200, Box(400, 200, 600, 400)).pixels.resize((300, 200))
    assert compute_mean_difference(region, levels[1].crop((200, 100, 500, 300))) < 3
    assert decode_image(data, 200, max_megapixels=0.1).width == 1001


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_to_16_bit_tiff_and_raw(orientation):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    expected = ImageOps.exif_transpose(Image.open(BytesIO(encode_image(SAMPLE_IMAGE, exif=exif))))
    for data in (
        encode_tiff(SAMPLE_RGB_UINT16 * 257, extratags=[(Base.Orientation, "H", 1, orientation)]),
        encode_dng(SAMPLE_IMAGE, orientation=orientation),
        encode_dng(SAMPLE_IMAGE, preview=SAMPLE_IMAGE, orientation=orientation),
    ):
        decoded = decode_image(data)
        assert (decoded.width, decoded.height) == expected.size
        assert compute_correlation(decoded.pixels, expected) > 0.95


def test_noisy_fourth_band_over_solid_color_is_alpha():
    data = encode_tiff(np.dstack([np.zeros_like(SAMPLE_RGB), INFRARED_BAND]), photometric="rgb")
    assert compute_mean_difference(decode_image(data).pixels.convert("L"), 255 - INFRARED_BAND) < 1


def test_low_contrast_infrared_band_is_not_alpha():
    infrared = np.random.default_rng(0).integers(11, 14, SAMPLE_RGB.shape[:2], np.uint8)
    data = encode_tiff(np.dstack([SAMPLE_RGB, infrared]), photometric="rgb")
    assert compute_decode_error(data) == 0
    infrared[:, :60] = 0
    geotiff = encode_tiff(
        np.dstack([SAMPLE_RGB, infrared]), photometric="rgb", extratags=GEOREFERENCING_TAGS
    )
    assert compute_decode_error(geotiff) == 0


@pytest.mark.parametrize(
    "data",
    [
        encode_tiff(
            fill_left_columns(SAMPLE_RGB_UINT16 * 2 + 200, 17_000),
            **INTERLEAVED_TIFF_OPTIONS,
            extratags=GEOREFERENCING_TAGS,
        ),
        encode_tiff(np.float32(SAMPLE_RGB / 10 + 1200), **INTERLEAVED_TIFF_OPTIONS),
        encode_tiff(SAMPLE_RGB_UINT16 * 4 + 29_000, **INTERLEAVED_TIFF_OPTIONS),
        encode_tiff(
            fill_left_columns(SAMPLE_RGB / 255, -999.9),
            **INTERLEAVED_TIFF_OPTIONS,
            extratags=[(GDAL_NODATA_TAG, "s", 0, "-999.9")],
        ),
        encode_tiff(
            (fill_left_columns(SAMPLE_RGB_UINT16 * 10, 65535), INTERLEAVED_TIFF_OPTIONS),
            (
                fill_left_columns(np.ones(SAMPLE_RGB.shape[:2], bool), 0),
                {"subfiletype": 4, "photometric": "mask"},
            ),
        ),
        imagecodecs.jpegxl_encode(SAMPLE_RGB_UINT16, lossless=True),
        imagecodecs.jpeg2k_encode(
            SAMPLE_RGB, reversible=True, colorspace=imagecodecs.JPEG2K.CLRSPC.GRAY, mct=False
        ),
    ],
    ids=["cloud", "elevation", "thermal", "float nodata", "mask", "JPEG XL", "untagged bands"],
)
def test_stretch_preserves_contrast(data):
    pixels = np.asarray(decode_image(data).pixels)[:, 20:]
    assert compute_correlation(pixels, SAMPLE_RGB[:, 20:]) > 0.99
    assert pixels.std() > 25


def test_small_foreground_on_dark_background_is_not_clipped_as_outlier():
    values = np.random.default_rng(0).integers(1500, 2500, (1000, 1200, 3), np.uint16)
    values[:90, :120] = SAMPLE_RGB_UINT16 * 257
    assert compute_decode_error(encode_tiff(values), values >> 8, min_edge=1000) == 0


def test_untagged_pages_of_different_sizes_are_separate_frames():
    small_page = np.asarray(make_noise_image(2, (360, 270)))
    large_page = np.asarray(make_noise_image(3, (1440, 1080)))
    for pages, options in (
        ((small_page, large_page), {}),
        ((large_page, small_page), {"tile": (64, 64)}),
    ):
        data = encode_tiff(*pages, **options)
        frame_widths = [frame.width for frame in Decoder().iter_frames(data, 100)]
        assert frame_widths == [page.shape[1] for page in pages]
        actual = decode_image(data, 100).pixels
        assert compute_correlation(actual, Image.fromarray(pages[0]).resize(actual.size)) > 0.95


def test_first_page_is_decoded_if_second_page_is_corrupt():
    data = encode_tiff(SAMPLE_RGB, SAMPLE_RGB)
    offset = tifffile.TiffFile(BytesIO(data)).pages[1].offset
    for corrupt_ifd in (b"", b"\x0e", data[offset : offset + 20], bytes(300), b"\xff" * 300):
        assert compute_decode_error(data[:offset] + corrupt_ifd) == 0


def test_tile_larger_than_declared_is_rejected():
    oversized_tile = imagecodecs.png_encode(np.zeros((900, 900), np.uint16))
    data = encode_tiff(
        iter([oversized_tile]), shape=(16, 16), dtype=np.uint16, tile=(16, 16), compression="png"
    )
    with pytest.raises(UnreadableImageError, match="810000 pixels exceeds its declared size"):
        decode_image(data)
