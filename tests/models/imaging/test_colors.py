"""Conversion to sRGB from color spaces given by an ICC profile, by CICP or by EXIF."""

import subprocess

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.ExifTags import Base

from harness.formats import (
    encode_bmp,
    encode_camera_jpeg,
    encode_jp2,
    encode_png_with_chunk,
    encode_tiff,
)
from harness.images import compute_mean_difference, encode_image
from serupa.errors import UnreadableImageError
from serupa.models.imaging import Decoder
from tests.support.decoding import SAMPLE_IMAGE, SAMPLE_RGB, compute_decode_error, decode_image
from tests.support.programs import require_program

# CICP code points: the transfer functions, and then the primaries.
LINEAR, PQ, HLG, SRGB_TRANSFER = 8, 16, 18, 13
SRGB, P3, BT2020 = 1, 12, 9
FROM_SRGB_MATRICES = {
    SRGB: np.eye(3),
    BT2020: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
    P3: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
}
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The tags of the red and blue primaries are swapped.
BGR_PROFILE = (
    SRGB_PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
)
BGR_IMAGE = Image.fromarray(SAMPLE_RGB[..., ::-1])
# cjxl can't represent this transfer function as an enum value, so it embeds the profile.
CUSTOM_CURVE_PROFILE = imagecodecs.cms_profile(
    "rgb",
    whitepoint=(0.3127, 0.329, 1),
    primaries=(0.15, 0.06, 1, 0.3, 0.6, 1, 0.64, 0.33, 1),
    transferfunction=np.uint16(65535 * (np.linspace(0, 1, 256) ** 3 + np.linspace(0, 1, 256)) / 2),
)
LINEAR_GRAY_PROFILE = imagecodecs.cms_profile("gray", gamma=1.0)


def convert_sample_to_color_space(primaries, transfer):
    """Return the sample image as signal values in [0, 1]. In HDR, its white is at 203 nits."""
    linear = np.where(
        SAMPLE_RGB <= 10, SAMPLE_RGB / 255 / 12.92, ((SAMPLE_RGB / 255 + 0.055) / 1.055) ** 2.4
    )
    linear = linear @ np.transpose(FROM_SRGB_MATRICES[primaries])
    if transfer == LINEAR:
        return linear
    if transfer == SRGB_TRANSFER:
        return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    if transfer == PQ:
        power = (203 * linear / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    display_light = 203 * linear / 1000 + 1e-9
    luminance = display_light @ [0.2627, 0.6780, 0.0593]
    scene_light = display_light * luminance[..., None] ** (-0.2 / 1.2)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)


def quantize_to_image(signal):
    return Image.fromarray((signal * 255).round().astype(np.uint8))


@pytest.fixture
def cjxl(tmp_path):
    """A function that converts an image file to JPEG XL with the reference encoder."""
    input_path, output_path = tmp_path / "input", tmp_path / "output.jxl"

    def convert_to_jpegxl(data, *arguments):
        input_path.write_bytes(data)
        command = require_program("cjxl"), input_path, output_path, *arguments
        subprocess.run(command, check=True, capture_output=True)
        return output_path.read_bytes()

    return convert_to_jpegxl


@pytest.mark.parametrize(
    ("primaries", "transfer", "max_error", "min_unconverted_error"),
    [
        (BT2020, PQ, 4, 15),
        (BT2020, HLG, 4, 15),
        (BT2020, SRGB_TRANSFER, 1.5, 9),
        (P3, SRGB_TRANSFER, 1.5, 4),
        (SRGB, LINEAR, 2, 30),
    ],
)
def test_cicp_color_space_is_converted(primaries, transfer, max_error, min_unconverted_error):
    signal = convert_sample_to_color_space(primaries, transfer)
    image = quantize_to_image(signal)
    nclx = {"color_primaries": primaries, "transfer_characteristics": transfer}
    avif_cicp = {"primaries": primaries, "transfer": transfer, "matrix": 9}
    lossless = {"quality": -1, "chroma": 444, "full_range_flag": 1, "matrix_coefficients": 9}
    assert compute_mean_difference(image, SAMPLE_IMAGE) > min_unconverted_error
    for data in (
        encode_png_with_chunk(image, b"cICP", bytes([primaries, transfer, 0, 1])),
        encode_image(image, "HEIF", **lossless, **nclx),
        imagecodecs.avif_encode(np.uint16(signal * 1023), 100, bitspersample=10, **avif_cicp),
    ):
        assert compute_decode_error(data) < max_error


@pytest.mark.parametrize(
    "data",
    [
        encode_image(BGR_IMAGE, icc_profile=BGR_PROFILE),
        encode_bmp(BGR_IMAGE, BGR_PROFILE),
        encode_jp2(np.asarray(BGR_IMAGE), BGR_PROFILE),
        # The brightest values overflow in Pillow, so imagecodecs decodes this file.
        encode_jp2(
            np.uint16(np.dstack([BGR_IMAGE, np.full(SAMPLE_RGB.shape[:2], 255)])) * 257, BGR_PROFILE
        ),
    ],
    ids=["PNG", "BMP", "JPEG 2000", "16-bit JPEG 2000"],
)
def test_icc_profile_is_applied(data):
    assert compute_decode_error(data) < 1


def test_corrupt_or_mismatched_icc_profile_is_ignored():
    mismatched = encode_image(SAMPLE_IMAGE.convert("RGBA"), icc_profile=LINEAR_GRAY_PROFILE)
    assert compute_decode_error(mismatched) == 0
    assert compute_decode_error(encode_image(SAMPLE_IMAGE, icc_profile=b"corrupt")) == 0


@pytest.mark.parametrize(
    ("source_format", "arguments"), [("PNG", ["-d", "0"]), ("PNG", ["-d", "0.3"]), ("JPEG", [])]
)
def test_jpegxl_with_icc_profile_matches_its_source_file(cjxl, source_format, arguments):
    for profile in (BGR_PROFILE, CUSTOM_CURVE_PROFILE):
        source = encode_image(BGR_IMAGE, source_format, icc_profile=profile, subsampling=0)
        expected = decode_image(source).pixels
        assert compute_mean_difference(expected, BGR_IMAGE) > 30
        assert compute_decode_error(cjxl(source, *arguments), expected) < 2


@pytest.mark.parametrize(
    ("color_space", "primaries", "transfer", "max_error"),
    [
        ("RGB_D65_DCI_Rel_SRG", P3, SRGB_TRANSFER, 1.5),
        ("RGB_D65_202_Rel_SRG", BT2020, SRGB_TRANSFER, 1.5),
        ("RGB_D65_SRG_Rel_Lin", SRGB, LINEAR, 1.5),
        ("RGB_D65_202_Rel_PeQ", BT2020, PQ, 4),
    ],
)
def test_jpegxl_enum_color_space_is_converted(cjxl, color_space, primaries, transfer, max_error):
    image = quantize_to_image(convert_sample_to_color_space(primaries, transfer))
    data = cjxl(encode_image(image, "PPM"), "-d", "0", "-x", f"color_space={color_space}")
    assert compute_decode_error(data) < max_error


@pytest.mark.parametrize("options", [{}, {"distance": 0.1}])
def test_float_jpegxl_is_decoded_as_linear_light(options):
    linear = np.float32(convert_sample_to_color_space(SRGB, LINEAR))
    assert compute_decode_error(imagecodecs.jpegxl_encode(linear, **options)) < 1.5


@pytest.mark.parametrize("options", [{}, {"distance": 0.1}])
def test_grayscale_jpegxl_applies_icc_profile_and_alpha(options):
    image = SAMPLE_IMAGE.convert("LA")
    image.paste((0, 0), (0, 0, 30, 30))
    data = imagecodecs.jpegxl_encode(np.asarray(image), iccprofile=LINEAR_GRAY_PROFILE, **options)
    expected = decode_image(encode_image(image, icc_profile=LINEAR_GRAY_PROFILE)).pixels
    assert compute_decode_error(data, expected) < 1


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
def test_grayscale_icc_profile_is_applied_to_image_with_alpha(image_format):
    options = {"icc_profile": LINEAR_GRAY_PROFILE, "lossless": True}
    opaque_image = SAMPLE_IMAGE.convert("L")
    expected = decode_image(encode_image(opaque_image, **options)).pixels
    alpha_image = opaque_image.convert("LA")
    alpha_image.putpixel((0, 0), (0, 0))
    assert compute_mean_difference(expected, opaque_image.convert("RGB")) > 30
    assert compute_decode_error(encode_image(alpha_image, image_format, **options), expected) < 0.1


def test_adobe_rgb_is_detected_from_exif_without_icc_profile():
    profile = imagecodecs.cms_profile("adobergb")
    srgb_pixels = decode_image(encode_image(SAMPLE_IMAGE, "JPEG")).pixels
    adobe_pixels = decode_image(encode_image(SAMPLE_IMAGE, "JPEG", icc_profile=profile)).pixels
    assert compute_mean_difference(srgb_pixels, adobe_pixels) > 4
    assert compute_decode_error(encode_camera_jpeg(SAMPLE_IMAGE, 0xFFFF, "R03"), adobe_pixels) == 0
    for color_space, interop_index in ((1, "R98"), (1, "R03"), (0xFFFF, "R98")):
        data = encode_camera_jpeg(SAMPLE_IMAGE, color_space, interop_index)
        assert compute_decode_error(data, srgb_pixels) == 0


def test_fourth_channel_of_cmyk_jpeg2000_is_not_alpha():
    profile = bytes(16) + b"CMYK" + bytes(108)  # Only the color space signature is needed.
    cmyk = np.dstack([~SAMPLE_RGB // 2, SAMPLE_RGB[..., 0] // 2])
    expected = Image.frombytes("CMYK", SAMPLE_IMAGE.size, cmyk.tobytes()).convert("RGB")
    assert compute_decode_error(encode_jp2(cmyk, profile), expected) == 0


def test_dark_image_with_icc_profile_is_not_stretched_or_posterized(cjxl, tmp_path):
    dark_pixels = SAMPLE_RGB // 4
    png = encode_image(Image.fromarray(dark_pixels), icc_profile=SRGB_PROFILE)
    tiff = encode_tiff(np.float32(dark_pixels / 255), photometric="rgb", iccprofile=SRGB_PROFILE)
    assert compute_decode_error(tiff, decode_image(png).pixels) == 0

    dark_pixels = SAMPLE_RGB // 12
    png = encode_image(Image.fromarray(dark_pixels), icc_profile=CUSTOM_CURVE_PROFILE)
    expected = decode_image(png).pixels
    profile_path = tmp_path / "custom.icc"
    profile_path.write_bytes(CUSTOM_CURVE_PROFILE)
    ppm_16_bit = b"P6 120 90 65535\n" + (np.uint16(dark_pixels) * 257).astype(">u2").tobytes()
    for source in (ppm_16_bit, encode_image(Image.fromarray(dark_pixels), "PPM")):
        data = cjxl(source, "-d", "0.1", "-x", f"icc_pathname={profile_path}")
        actual = decode_image(data).pixels
        assert compute_mean_difference(actual, expected) < 1.5
        assert len(np.unique(actual)) >= len(np.unique(expected))


def test_jpegxl_with_icc_profile_applies_orientation(cjxl):
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    rotated_image = BGR_IMAGE.rotate(90, expand=True)
    source = encode_image(rotated_image, "JPEG", icc_profile=BGR_PROFILE, exif=exif)
    assert compute_decode_error(cjxl(source)) < 6


def test_animated_jpegxl_with_icc_profile_yields_representative_frame_first(cjxl):
    options = {"save_all": True, "append_images": [BGR_IMAGE], "duration": 100}
    source = encode_image(Image.new("RGB", BGR_IMAGE.size), icc_profile=BGR_PROFILE, **options)
    primary_frame, blank_frame = Decoder().iter_frames(cjxl(source, "-d", "0"), 256)
    assert compute_mean_difference(primary_frame.pixels, SAMPLE_IMAGE) < 1
    assert not np.any(blank_frame.pixels)


def test_truncated_jpegxl_with_icc_profile_is_rejected(cjxl):
    data = cjxl(encode_image(BGR_IMAGE, icc_profile=BGR_PROFILE))
    for length in range(20, len(data), 101):
        with pytest.raises(UnreadableImageError, match="truncated"):
            decode_image(data[:length])
