"""Encoders for the file formats and variants that Pillow can't write."""

import struct
from io import BytesIO

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import IFD, Base, Interop
from PIL.PngImagePlugin import PngInfo

from harness.images import encode_image


def encode_tiff(*pages, **options):
    """Return a TIFF. Each page is an array, or a tuple of an array and overrides of `options`."""
    output = BytesIO()
    with tifffile.TiffWriter(output, byteorder=options.pop("byteorder", None)) as writer:
        for page in pages:
            values, page_options = page if isinstance(page, tuple) else (page, {})
            writer.write(values, metadata=None, **options | page_options)
    return output.getvalue()


def encode_dng(image, *, preview=None, orientation=1):
    """Return a DNG with a 12-bit RGGB Bayer mosaic of `image`.

    If `preview` is given, it is the first IFD, and the mosaic is its SubIFD.
    """
    linear = (np.asarray(image) / 255) ** 2.2 * 4095
    mosaic = linear[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = linear[::2, ::2, 0], linear[1::2, 1::2, 2]
    xyz_to_srgb = (3240, -1537, -499, -969, 1876, 42, 56, -204, 1057)
    color_matrix = [term for numerator in xyz_to_srgb for term in (numerator, 1000)]
    camera_tags = [
        (274, "H", 1, orientation),  # Orientation
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50708, "s", 0, "Generated"),  # UniqueCameraModel
        (50721, "2i", 9, color_matrix),  # ColorMatrix1
        (50728, "2I", 3, (1,) * 6),  # AsShotNeutral
        (50778, "H", 1, 21),  # CalibrationIlluminant1: D65
    ]
    sensor_tags = [
        (33421, "H", 2, (2, 2)),  # CFARepeatPatternDim
        (33422, "B", 4, (0, 1, 1, 2)),  # CFAPattern
        (50717, "H", 1, 4095),  # WhiteLevel
    ]
    samples = mosaic.astype(np.uint16)
    if preview is None:
        return encode_tiff(samples, photometric="cfa", extratags=camera_tags + sensor_tags)
    preview_options = {
        "subfiletype": 1,
        "subifds": 1,
        "extratags": camera_tags,
        "compression": "jpeg",
        "rowsperstrip": preview.height,
    }
    return encode_tiff(
        (np.asarray(preview), preview_options),
        (samples, {"photometric": "cfa", "extratags": sensor_tags}),
    )


def encode_psd(image, *, bit_depth=8, is_flattened=True):
    """Return a PSD without layers. `bit_depth` and `is_flattened` change only its headers."""
    planes = np.asarray(image).transpose(2, 0, 1)
    header = b"8BPS" + struct.pack(">H6xHIIHH", 1, *planes.shape, bit_depth, 3)
    version_info = b"8BIM" + struct.pack(">H2xII?x", 1057, 6, 1, is_flattened)
    resources = struct.pack(">II", 0, len(version_info)) + version_info
    return header + resources + bytes(6) + planes.tobytes()


def encode_bmp(image, icc_profile):
    """Return a BMP with a BITMAPV5HEADER that embeds `icc_profile`."""
    v3_file = encode_image(image, "BMP")
    fields, pixels = v3_file[18:54], v3_file[54:]
    profile_offset = 124 + len(pixels)
    header = struct.pack(
        "<I36s16x4s52xII4x", 124, fields, b"DEBM", profile_offset, len(icc_profile)
    )
    body = header + pixels + icc_profile
    return b"BM" + struct.pack("<I4xI", 14 + len(body), 14 + 124) + body


def encode_jp2(values, icc_profile):
    """Return a lossless JPEG 2000 file that embeds `icc_profile`."""

    def pack_box(box_type, payload):
        return struct.pack(">I4s", 8 + len(payload), box_type) + payload

    image_header = struct.pack(">IIHBB2x", *values.shape, values.itemsize * 8 - 1, 7)
    header_boxes = pack_box(b"ihdr", image_header) + pack_box(b"colr", b"\2\0\0" + icc_profile)
    return (
        pack_box(b"jP  ", b"\r\n\x87\n")
        + pack_box(b"ftyp", b"jp2 \0\0\0\0jp2 ")
        + pack_box(b"jp2h", header_boxes)
        + pack_box(b"jp2c", imagecodecs.jpeg2k_encode(values, codecformat="J2K", reversible=True))
    )


def encode_camera_jpeg(image, color_space, interop_index):
    """Return a JPEG with the EXIF tags ColorSpace and InteropIndex, and no ICC profile."""
    exif = Image.Exif()
    exif[IFD.Exif] = {
        Base.ColorSpace: color_space,
        IFD.Interop: {Interop.InteropIndex: interop_index},
    }
    return encode_image(image, "JPEG", exif=exif)


def encode_png_with_chunk(image, chunk_type, data):
    info = PngInfo()
    info.add(chunk_type, data)
    return encode_image(image, pnginfo=info)
