"""The Decoder: common formats, orientation, boxes, bit depths, errors and the pixel limit."""

import pickle
import threading
import time
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageOps, TiffImagePlugin

from harness.images import compute_mean_difference, encode_image, make_noise_image, make_png
from serupa.errors import (
    ImageTooLargeError,
    InvalidValueError,
    NotAnImageError,
    UnreadableImageError,
)
from serupa.messages import Interface, format_message
from serupa.models.imaging import Box, decoder
from serupa.models.imaging.memory_limit import PixelLimiter
from tests.support.decoding import compute_correlation, compute_decode_error, decode_image

IMAGE = make_noise_image(1, (96, 64))
GRAY = np.asarray(IMAGE.convert("L"))


def encode_with_orientation(image, orientation, image_format="JPEG"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    quality = None if image_format == "TIFF" else 98
    return encode_image(image, image_format, exif=exif.tobytes(), quality=quality)


def decode_to_grayscale(data):
    return np.asarray(decode_image(data).pixels.convert("L"), int)


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True, "quality": 95, "subsampling": 0}),
        ("CMYK", "JPEG", {"quality": 95}),
        ("RGB", "MPO", {"save_all": True, "append_images": [make_noise_image(2)], "quality": 95}),
        (
            "RGB",
            "WEBP",
            {
                "lossless": True,
                "save_all": True,
                "append_images": [make_noise_image(2, IMAGE.size)],
            },
        ),
        ("RGB", "AVIF", {"quality": 95}),
        ("RGB", "HEIF", {"quality": 95}),
        ("RGB", "GIF", {"save_all": True, "append_images": [make_noise_image(2)]}),
        ("RGB", "BMP", {}),
        ("RGBA", "PNG", {}),
        ("CMYK", "TIFF", {"save_all": True, "append_images": [make_noise_image(2)]}),
        ("LAB", "TIFF", {}),
    ],
)
def test_decode_returns_first_frame(mode, image_format, options):
    data = encode_image(IMAGE.convert(mode), image_format, **options)
    assert compute_decode_error(data, IMAGE) < 11


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_and_box_match_pillow(image_format, orientation):
    data = encode_with_orientation(IMAGE, orientation, image_format)
    png = encode_with_orientation(IMAGE, orientation, "PNG")
    expected = ImageOps.exif_transpose(Image.open(BytesIO(png)))
    decoded = decode_image(data)
    assert (decoded.width, decoded.height) == expected.size
    assert compute_mean_difference(decoded.pixels, expected) < 8
    assert compute_decode_error(data, expected.crop((5, 10, 35, 30)), box=Box(5, 10, 30, 20)) < 8


def test_box_in_large_rotated_jpeg_is_decoded_at_reduced_size():
    image = make_noise_image(3, (2400, 1600))
    region = decode_image(encode_with_orientation(image, 6), 64, Box(100, 600, 800, 1200)).pixels
    expected = image.transpose(Image.Transpose.ROTATE_270).crop((100, 600, 900, 1800))
    assert 64 <= region.width < 200
    assert compute_mean_difference(region, expected.resize(region.size)) < 4


@pytest.mark.parametrize("box", [Box(0, 0, 97, 10), Box(90, 0, 10, 10)])
def test_out_of_bounds_box_is_rejected(box):
    with pytest.raises(InvalidValueError, match="96 x 64"):
        decode_image(encode_image(IMAGE), box=box)


@pytest.mark.parametrize(
    "values",
    [
        GRAY.astype(np.uint16) * 257,
        (GRAY.astype(np.uint16) * 257).astype(">u2"),
        GRAY.astype(np.uint16) * 16,
        GRAY.astype(np.int32) * 257,
        GRAY.astype(np.float32) / 255,
        GRAY.astype(np.float32),
    ],
    ids=["16-bit", "big-endian", "12-bit", "32-bit", "float 0..1", "float 0..255"],
)
def test_high_bit_depth_grayscale_matches_8_bit(values):
    actual = decode_to_grayscale(encode_image(Image.fromarray(values), "TIFF"))
    assert compute_mean_difference(actual, GRAY) < 1


def test_floats_with_arbitrary_range_and_nan_are_stretched():
    elevations = GRAY.astype(np.float32) * 1e4 - 5e5
    elevations[0, 0] = np.nan
    actual = decode_to_grayscale(encode_image(Image.fromarray(elevations), "TIFF"))
    assert compute_correlation(actual.ravel()[1:], GRAY.ravel()[1:]) > 0.999


@pytest.mark.parametrize("foreground", ["black", "white"])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_foreground_on_transparent_background_stays_visible(mode, foreground):
    image = Image.new("RGBA", (40, 40), foreground)
    image.putalpha(0)
    ImageDraw.Draw(image).rectangle((0, 0, 19, 39), fill=foreground)
    actual = decode_to_grayscale(encode_image(image.convert(mode)))
    assert abs(actual[20, 5] - actual[20, 35]) > 150


@pytest.mark.parametrize("size", [(1, 1), (30_000, 3), (2, 9000)])
@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_extreme_sizes_are_decoded(size, image_format):
    color = (200, 10, 10)
    decoded = decode_image(encode_image(Image.new("RGB", size, color), image_format))
    thumbnail = Image.open(BytesIO(decoded.encode_jpeg(256, 90)))
    assert (decoded.width, decoded.height) == size
    assert compute_mean_difference(thumbnail.getpixel((0, 0)), color) < 3


def test_reduction_in_strips_equals_single_reduction(monkeypatch):
    monkeypatch.setattr(decoder, "_MAX_STRIP_PIXELS", 5000)
    image = make_noise_image(4, (301, 203))
    assert compute_decode_error(encode_image(image), image.reduce(4), min_edge=50) == 0


def test_thumbnail_has_no_metadata():
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "secret"
    data = encode_image(IMAGE, "JPEG", exif=exif, comment="secret", xmp=b"secret")
    assert b"secret" not in decode_image(data).encode_jpeg(256, 80)


@pytest.mark.parametrize("data", [b"", b"not an image", b"BMW sells cars"])
def test_non_image_data_raises_not_an_image_error(data):
    with pytest.raises(NotAnImageError):
        decode_image(data)


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"]
)
def test_truncated_file_is_rejected(image_format):
    data = encode_image(make_noise_image(5, (300, 200)), image_format)
    with pytest.raises(UnreadableImageError):
        decode_image(data[: len(data) // 2])


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]),
    st.dictionaries(st.integers(0, 200), st.integers(0, 255)),
)
def test_corrupt_file_is_decoded_or_raises_unreadable_image_error(image_format, mutations):
    data = bytearray(encode_image(IMAGE, image_format))
    for offset, value in mutations.items():
        data[offset] = value
    try:
        decoded = decode_image(bytes(data), 64, max_megapixels=1)
    except UnreadableImageError:
        return
    assert decoded.pixels.mode == "RGB"


def test_pixel_limit_is_checked_before_decoding():
    header_only = make_png(1, (1100, 1000))[:100]
    with pytest.raises(ImageTooLargeError, match=r"1100 x 1000.*`max_megapixels=`"):
        decode_image(header_only, 64, max_megapixels=1)


@pytest.mark.parametrize("source", [IMAGE, encode_image(IMAGE)], ids=["Pillow image", "bytes"])
def test_pixel_limit_error_keeps_option_reference_when_pickled(source):
    with pytest.raises(ImageTooLargeError) as raised:
        decode_image(source, max_megapixels=0.001)
    error = pickle.loads(pickle.dumps(raised.value))
    assert format_message(error, Interface.CLI).endswith("increase SERUPA_MAX_MEGAPIXELS.")


def test_concurrent_reservations_never_exceed_pixel_limit():
    limiter, reservations, totals = PixelLimiter(100), [], []

    def hold_reservation(pixel_count):
        with limiter.reserve(pixel_count):
            reservations.append(pixel_count)
            totals.append(sum(reservations))
            time.sleep(0.005)
            reservations.remove(pixel_count)

    threads = [
        threading.Thread(target=hold_reservation, args=[pixel_count])
        for pixel_count in (60, 30, 100, 10, 50) * 4
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(totals) == 20
    assert max(totals) == 100


def test_all_dataset_files_are_decoded(data):
    paths = [path for name in ("formats", "photos") for path in (data / name).rglob("*.*")]
    assert len(paths) > 100
    black_files = [
        path.name for path in paths if not np.any(decode_image(path.read_bytes()).pixels)
    ]
    assert black_files == []


def test_dataset_exif_orientations_decode_to_same_image(data):
    first_path, *other_paths = (data / "formats/exif-orientation").iterdir()
    expected = decode_image(first_path.read_bytes()).pixels
    assert max(compute_decode_error(path.read_bytes(), expected) for path in other_paths) < 6


@pytest.mark.parametrize(
    ("dtype", "gain", "outlier_value"),
    [("u2", 20, 0), ("u2", 16, 65535), ("f4", 3, -9999), ("i4", 3, -32768), ("f4", 3, -3.4e38)],
)
def test_percentile_stretch_ignores_hot_pixel_and_nodata(dtype, gain, outlier_value):
    values = GRAY.astype(dtype) * gain
    values[0, : 1 if outlier_value > 0 else 90] = outlier_value
    actual = decode_to_grayscale(encode_image(Image.fromarray(values), "TIFF"))[1:]
    assert compute_correlation(actual, GRAY[1:]) > 0.999
    assert np.ptp(actual) > 200


def encode_planar_tiff(bands, photometric):
    """Return an uncompressed 16-bit TIFF with one strip per band."""
    band_count, height, width = bands.shape
    strip_bytes = 2 * width * height
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update(
        {
            TiffImagePlugin.IMAGEWIDTH: width,
            TiffImagePlugin.IMAGELENGTH: height,
            TiffImagePlugin.BITSPERSAMPLE: (16,) * band_count,
            TiffImagePlugin.COMPRESSION: 1,
            TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: photometric,
            TiffImagePlugin.SAMPLESPERPIXEL: band_count,
            # Pillow adds the end offset of the tags to these values.
            TiffImagePlugin.STRIPOFFSETS: tuple(range(0, band_count * strip_bytes, strip_bytes)),
            TiffImagePlugin.ROWSPERSTRIP: height,
            TiffImagePlugin.STRIPBYTECOUNTS: (strip_bytes,) * band_count,
            TiffImagePlugin.PLANAR_CONFIGURATION: 2,
        }
    )
    return b"II*\0\x08\0\0\0" + tags.tobytes(8) + bands.astype("<u2").tobytes()


def test_planar_16_bit_tiff_is_decoded():
    min_is_white, min_is_black, rgb = 0, 1, 2
    bands = np.asarray(IMAGE, int).transpose(2, 0, 1)
    assert compute_decode_error(encode_planar_tiff(bands * 257, rgb), IMAGE) < 1
    assert compute_decode_error(encode_planar_tiff(bands * 16, rgb), IMAGE) < 8
    inverted = encode_planar_tiff(65535 - bands[:1] * 257, min_is_white)
    assert compute_mean_difference(decode_to_grayscale(inverted), bands[0]) < 1
    multispectral = encode_planar_tiff(np.tile(bands, (4, 1, 1)), min_is_black)
    assert compute_decode_error(multispectral, IMAGE) < 1
