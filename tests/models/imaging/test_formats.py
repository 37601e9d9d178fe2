"""Archival and geospatial formats, animations, and truncated or unsupported files."""

import base64
import json
from urllib.parse import urlencode

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngInfo

from harness.formats import encode_dng, encode_psd, encode_tiff
from harness.images import compute_mean_difference, encode_image, make_noise_image
from serupa.errors import (
    ImageTooLargeError,
    NotAnImageError,
    UnreadableImageError,
    UnsupportedFormatError,
)
from serupa.messages import Interface, format_message
from serupa.models.imaging import Decoder
from serupa.models.imaging.formats.jpegxl import read_jpegxl_size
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
    make_color_interpretation_tags,
)


def encode_png_with_large_text():
    info = PngInfo()
    info.add_text("workflow", "x" * 3_000_000, zip=True)
    return encode_image(SAMPLE_IMAGE, pnginfo=info)


LOSSLESS_SAMPLE_FILES = {
    "infrared as alpha": encode_tiff(np.dstack([SAMPLE_RGB, INFRARED_BAND]), photometric="rgb"),
    "12-bit infrared as alpha": encode_tiff(
        np.dstack([SAMPLE_RGB_UINT16, INFRARED_BAND]) * 16, photometric="rgb"
    ),
    "infrared in JPEG 2000": encode_image(
        Image.fromarray(np.dstack([SAMPLE_RGB, INFRARED_BAND])), "JPEG2000"
    ),
    "8-bit values in 16-bit TIFF": encode_tiff(SAMPLE_RGB_UINT16, photometric="rgb"),
    "12-bit values in PNG": imagecodecs.png_encode(SAMPLE_RGB_UINT16 * 16),
    "12-bit values in JPEG 2000": imagecodecs.jpeg2k_encode(
        SAMPLE_RGB_UINT16 * 16, reversible=True
    ),
    "16-bit JPEG 2000": imagecodecs.jpeg2k_encode(SAMPLE_RGB_UINT16 * 257, reversible=True),
    "planar TIFF": encode_tiff(
        SAMPLE_RGB_UINT16.transpose(2, 0, 1) * 16, **PLANAR_TIFF_OPTIONS, compression="zlib"
    ),
    "8-bit three-band TIFF": encode_tiff(SAMPLE_RGB, **INTERLEAVED_TIFF_OPTIONS),
    "big-endian": encode_tiff(
        SAMPLE_RGB_UINT16 * 257, photometric="rgb", byteorder=">", compression="lzw", predictor=True
    ),
    "tiled float TIFF": encode_tiff(
        np.tile(SAMPLE_RGB / 255, 4), **INTERLEAVED_TIFF_OPTIONS, tile=(32, 32), compression="zstd"
    ),
    "signed": encode_tiff(np.tile(SAMPLE_RGB, 2).astype(np.int16) * 16, **INTERLEAVED_TIFF_OPTIONS),
    "GDAL-tagged bands": encode_tiff(
        np.dstack([INFRARED_BAND, SAMPLE_RGB[..., ::-1]]),
        **INTERLEAVED_TIFF_OPTIONS,
        extratags=make_color_interpretation_tags("Undefined", "Blue", "Green", "Red"),
    ),
    "WebP in TIFF": encode_tiff(SAMPLE_RGB, compression="webp", compressionargs={"lossless": True}),
    "LERC": encode_tiff(SAMPLE_RGB, compression="lerc"),
    "16-bit CMYK": encode_tiff(
        np.asarray(SAMPLE_IMAGE.convert("CMYK")).astype(np.uint16) * 257, photometric="separated"
    ),
    "thumbnail as first page": encode_tiff((SAMPLE_RGB[::2, ::2], {"subfiletype": 1}), SAMPLE_RGB),
    "thumbnail as parent IFD": encode_tiff((SAMPLE_RGB[::6, ::6], {"subifds": 1}), SAMPLE_RGB),
    "large PNG text chunk": encode_png_with_large_text(),
    "JPEG 2000": encode_image(SAMPLE_IMAGE, "JPEG2000"),
    "JPEG 2000 codestream": encode_image(SAMPLE_IMAGE, "JPEG2000", no_jp2=True),
    "JPEG XL": imagecodecs.jpegxl_encode(SAMPLE_RGB, lossless=True),
    "10-bit JPEG XL": imagecodecs.jpegxl_encode(
        SAMPLE_RGB_UINT16 * 4, lossless=True, bitspersample=10, usecontainer=True
    ),
    "float JPEG XL": imagecodecs.jpegxl_encode(np.float32(SAMPLE_RGB / 255), transfer="SRGB"),
    "PSD": encode_psd(SAMPLE_IMAGE),
    "TGA": encode_image(SAMPLE_IMAGE, "TGA", compression="tga_rle"),
    "PPM": encode_image(SAMPLE_IMAGE, "PPM"),
    "10-bit PPM": b"P6 120 90 1020\n" + (SAMPLE_RGB_UINT16 * 4).astype(">u2").tobytes(),
    "ASCII PPM": b"P3\n# Comment\n120 90 255\n" + " ".join(map(str, SAMPLE_RGB.ravel())).encode(),
}
ALL_SAMPLE_FILES = LOSSLESS_SAMPLE_FILES | {
    "RAW": encode_dng(SAMPLE_IMAGE),
    "HEIC": encode_image(SAMPLE_IMAGE, "HEIF"),
}


@pytest.mark.parametrize("variant", LOSSLESS_SAMPLE_FILES)
def test_lossless_file_decodes_to_sample_image(variant):
    decoded = decode_image(LOSSLESS_SAMPLE_FILES[variant])
    assert (decoded.width, decoded.height, decoded.has_more_frames) == (120, 90, False)
    assert compute_mean_difference(decoded.pixels, SAMPLE_IMAGE) < 1.5


@pytest.mark.parametrize("variant", ALL_SAMPLE_FILES)
def test_pixel_limit_error_refers_to_option(variant):
    with pytest.raises(ImageTooLargeError) as raised:
        decode_image(ALL_SAMPLE_FILES[variant], max_megapixels=0.01)
    assert "SERUPA_MAX_MEGAPIXELS" in format_message(raised.value, Interface.CLI)


@pytest.mark.parametrize("variant", ALL_SAMPLE_FILES)
def test_truncated_file_is_rejected(variant):
    data = ALL_SAMPLE_FILES[variant]
    with pytest.raises(UnreadableImageError):
        decode_image(data[: len(data) // 2])


@given(
    st.sampled_from(sorted(ALL_SAMPLE_FILES)),
    st.dictionaries(st.integers(4, 300), st.integers(0, 255)),
)
def test_corrupt_file_is_decoded_or_raises_unreadable_image_error(variant, mutations):
    data = bytearray(ALL_SAMPLE_FILES[variant])
    for offset, value in mutations.items():
        data[offset] = value
    try:
        decoded = decode_image(bytes(data), max_megapixels=1)
    except UnreadableImageError:
        return
    assert decoded.pixels.mode == "RGB"


def test_reported_files_match_expected_images(data):
    expected_paths = list((data / "reported").glob("*/*.expected.png"))
    assert len(expected_paths) >= 16
    for expected_path in expected_paths:
        pattern = expected_path.name.replace("expected.png", "*")
        [path] = set(expected_path.parent.glob(pattern)) - {expected_path}
        expected = Image.open(expected_path)
        actual = decode_image(path.read_bytes()).pixels.resize(expected.size)
        assert compute_correlation(actual, expected) > 0.96, path
        assert compute_mean_difference(actual, expected) < 30, path


def test_raw_preview_is_used_only_if_large():
    sensor_image, preview = make_noise_image(1, (600, 400)), make_noise_image(2, (600, 400))
    decoded = decode_image(encode_dng(sensor_image, preview=preview))
    assert compute_correlation(decoded.pixels, preview) > 0.99
    decoded = decode_image(encode_dng(sensor_image, preview=preview.reduce(4)), min_edge=100)
    assert (decoded.width, decoded.height) == (600, 400)
    assert compute_correlation(decoded.pixels, sensor_image.resize(decoded.pixels.size)) > 0.95


@pytest.mark.parametrize("size", [(801, 403), (1025, 1027)])
@pytest.mark.parametrize("resolution_count", [2, 6])
def test_jpeg2000_is_decoded_at_lower_resolution(size, resolution_count):
    image = make_noise_image(1, size)
    data = encode_image(image, "JPEG2000", num_resolutions=resolution_count)
    decoded = decode_image(data, min_edge=100)
    assert (decoded.width, decoded.height) == size
    assert compute_mean_difference(decoded.pixels, image.resize(decoded.pixels.size)) < 6


@given(st.integers(1, 600), st.integers(1, 40), st.sampled_from([1, 2, 3, 4]))
def test_jpegxl_size_is_read_from_header(width, block_row_count, channel_count):
    height = block_row_count * 8
    pixels = np.zeros((height, width, channel_count), np.uint8)
    data = imagecodecs.jpegxl_encode(
        pixels.squeeze(2 if channel_count == 1 else ()), usecontainer=False, effort=1, planar=False
    )
    assert read_jpegxl_size(data) == (width, height)


@pytest.mark.parametrize("tile_size", [0, 64])
def test_heic_truncated_at_any_offset_is_rejected(tile_size):
    data = encode_image(make_noise_image(1, (256, 192)), "HEIF", tile_size=tile_size)
    assert decode_image(data + b"a trailer, as phones add").width == 256
    for length in range(16, len(data), 97):
        with pytest.raises(UnreadableImageError):
            decode_image(data[:length])


def test_truncated_dataset_heic_is_rejected(data):
    [heic] = (path.read_bytes() for path in (data / "photos").glob("*.HEIC"))
    for length in (*range(100_000, len(heic), 300_000), len(heic) - 1):
        with pytest.raises(UnreadableImageError, match="truncated"):
            decode_image(heic[:length])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("load_truncated_images", [False, True])
def test_jpeg_without_end_marker_is_accepted_unless_truncated(
    options, load_truncated_images, monkeypatch
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated_images)
    noisy_pixels = np.random.default_rng(1).normal(SAMPLE_RGB, 20).clip(0, 255).astype(np.uint8)
    data = encode_image(Image.fromarray(noisy_pixels), "JPEG", **options)
    expected = decode_image(data).pixels
    binary_trailers = [np.random.default_rng(seed).bytes(20_000) for seed in range(20)]
    text_trailer = b"\0\0\x01\x0aImage_UTC_Data1500000000000SEFHSEFT"
    for trailer in (b"", text_trailer, b"\xff" * 5000, data, *binary_trailers):
        assert compute_decode_error(data[:-2] + trailer, expected) == 0
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(data[: len(data) // 2] + text_trailer + data)
    scan_offsets = [
        offset for offset in range(700, len(data)) if data.startswith(b"\xff\xda", offset)
    ]
    for length in (*range(700, len(data) - 40, 53), *scan_offsets):
        with pytest.raises(UnreadableImageError, match="truncated"):
            decode_image(data[:length])
    assert ImageFile.LOAD_TRUNCATED_IMAGES is load_truncated_images


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP"])
@pytest.mark.parametrize("background", ["black", "white"])
def test_fade_in_animation_decodes_to_highest_contrast_frame(image_format, background):
    blank_image = Image.new("RGB", SAMPLE_IMAGE.size, background)
    frames = [Image.blend(blank_image, SAMPLE_IMAGE, opacity) for opacity in (0, 0.3, 0.6, 1, 0.4)]
    data = encode_image(
        frames[0], image_format, save_all=True, append_images=frames[1:], lossless=True
    )
    assert compute_decode_error(data) < 11
    assert len(list(Decoder().iter_frames(data, 256))) == 5


def test_fade_in_jpegxl_decodes_to_highest_contrast_frame():
    frames = np.stack([SAMPLE_RGB * 0, SAMPLE_RGB // 2, SAMPLE_RGB])
    data = imagecodecs.jpegxl_encode(frames, lossless=True)
    assert compute_decode_error(data) == 0
    matches_sample = [
        np.array_equal(frame.pixels, SAMPLE_RGB) for frame in Decoder().iter_frames(data, 256)
    ]
    assert matches_sample == [True, False, False]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b'<?xml version="1.0"?>\n<!-- a -->\n<!DOCTYPE svg [<!ENTITY a "b">]>\n<svg/>', "SVG"),
        (encode_image(SAMPLE_IMAGE, "PDF"), "PDF"),
        (encode_image(SAMPLE_IMAGE, "EPS"), "PostScript"),
        (encode_image(SAMPLE_IMAGE, "ICO"), "an icon"),
        (imagecodecs.jpegxr_encode(SAMPLE_RGB), "JPEG XR"),
        (encode_psd(SAMPLE_IMAGE, bit_depth=16), "PSD with 16 bits"),
        (encode_psd(SAMPLE_IMAGE, is_flattened=False), "Maximize Compatibility"),
        (encode_tiff(np.zeros((9, 9), np.complex64)), "complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_error_names_format(data, expected_message):
    with pytest.raises(UnsupportedFormatError, match=expected_message):
        decode_image(data)


def test_base64_image_error_requests_raw_bytes():
    text = base64.b64encode(encode_image(SAMPLE_IMAGE, "JPEG")).decode()
    data_url = f"data:image/jpeg;base64,{text}"
    for body in (text, data_url, json.dumps({"image": text}), urlencode({"file": data_url})):
        with pytest.raises(NotAnImageError, match="send the bytes"):
            decode_image(body.encode())
