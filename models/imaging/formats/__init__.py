"""Detects a file's format from its signature. Each format's reader is imported on first use."""

import binascii
import re
from base64 import b64decode
from contextlib import suppress
from pkgutil import resolve_name
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote_to_bytes

from serupa.errors import NotAnImageError, UnsupportedFormatError
from serupa.models.imaging.raster import FormatReader

_HEADER_BYTES = 4096


class ImageFormat(NamedTuple):
    name: str
    signature: bytes
    """A regular expression that matches the start of the file."""
    extensions: str
    """Separated by spaces."""
    media_type: str = ""
    reader_module: str = ""
    """The module of this package that defines `read_rasters`. Empty if unsupported."""

    def load_reader(self) -> FormatReader:
        return resolve_name(f"{__name__}.{self.reader_module}:read_rasters")


_HEIF_BRANDS = rb"hei[cxms]|hev[cxms]|mif1|msf1"
_RAW_SIGNATURE = (
    rb"IIR[OS]|MMOR|IIU\0|II\*\0....CR|II.{4}HEAPCCDR|FUJIFILMCCD|\0MRM|FOVb|....ftypcrx "
)
_RAW_EXTENSIONS = (
    "dng cr2 cr3 crw nef nrw arw srf sr2 raf orf rw2 rwl pef srw x3f mrw 3fr iiq erf kdc"
)
# TGA has no signature, but its header fields have few valid values.
_TGA_HEADER = (
    rb".(\0[\x02\x03\x0a\x0b]\0{4}|\x01[\x01\x02\x09\x0a]....)"
    rb"[\0\x0f\x10\x18\x20].{8}[\x01\x08\x0f\x10\x18\x20]"
)
_XML_PROLOG = rb"(\xef\xbb\xbf)?(\s|<\?[^>]*>|<!--.*?-->|<!DOCTYPE[^>\[]*(\[.*?\])?\s*>)*+"

IMAGE_FORMATS = (
    ImageFormat("JPEG", rb"\xff\xd8\xff", "jpg jpeg jpe jfif mpo", "image/jpeg", "jpeg"),
    ImageFormat("PNG", rb"\x89PNG", "png apng", "image/png", "png"),
    ImageFormat("WebP", rb"RIFF....WEBP", "webp", "image/webp", "pillow"),
    ImageFormat("GIF", rb"GIF8[79]a", "gif", "image/gif", "pillow"),
    ImageFormat("camera RAW", _RAW_SIGNATURE, _RAW_EXTENSIONS, "image/x-dcraw", "raw"),
    ImageFormat(
        "TIFF", rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0", "tif tiff btf ptif svs", "image/tiff", "tiff"
    ),
    ImageFormat(
        "AVIF", rb"....ftyp((mif1|msf1)(....){1,6}?)?avi[fs]", "avif", "image/avif", "heif"
    ),
    ImageFormat("HEIC", rb"....ftyp(%b)" % _HEIF_BRANDS, "heic heif hif", "image/heif", "heif"),
    ImageFormat(
        "JPEG 2000",
        rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
        "jp2 j2k jpx jpf j2c",
        "image/jp2",
        "jpeg2000",
    ),
    ImageFormat("JPEG XL", rb"\xff\x0a|\0\0\0\x0cJXL ", "jxl", "image/jxl", "jpegxl"),
    ImageFormat("PSD", rb"8BPS\0\x01", "psd", "image/vnd.adobe.photoshop", "psd"),
    ImageFormat("BMP", rb"BM", "bmp", "image/bmp", "bmp"),
    ImageFormat("PPM", rb"P[1-6f]\s", "ppm pgm pbm pnm", "image/x-portable-anymap", "netpbm"),
    ImageFormat("TGA", _TGA_HEADER, "tga", "image/x-tga", "pillow"),
    # Unsupported formats, which are detected so that the error message can name them.
    ImageFormat("SVG", _XML_PROLOG + rb"<(\w+:)?svg\b", "svg svgz"),
    ImageFormat("PDF", rb"%PDF-", "pdf ai"),
    ImageFormat("PostScript", rb"%!PS|\xc5\xd0\xd3\xc6", "eps"),
    ImageFormat("Photoshop's large format", rb"8BPS\0\x02", "psb"),
    ImageFormat("GIMP's XCF", rb"gimp xcf", "xcf"),
    ImageFormat(
        "OpenRaster or Krita", rb"PK.{28}mimetype(image/openraster|application/x-k)", "ora kra"
    ),
    ImageFormat("OpenEXR", rb"v/1\x01", "exr"),
    ImageFormat("Radiance HDR", rb"#\?(RADIANCE|RGBE)", ""),
    ImageFormat("JPEG XR", rb"II\xbc", "jxr wdp"),
    ImageFormat("DjVu", rb"AT&TFORM", "djvu"),
    ImageFormat("DICOM", rb".{128}DICM", "dcm"),
    ImageFormat("FITS", rb"SIMPLE  =", "fits"),
    ImageFormat("MrSID", rb"msid", "sid"),
    ImageFormat("ECW", rb"e[\x02\x03]\x01\x02", "ecw"),
    ImageFormat("ERDAS Imagine", rb"EHFA_HEADER_TAG", ""),
    ImageFormat("NITF", rb"NITF0", "ntf"),
    ImageFormat("a Windows metafile", rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF", "wmf emf"),
    ImageFormat("an icon", rb"\0\0[\x01\x02]\0[^\0]\0...\0|icns", "ico icns"),
    ImageFormat("PCX", rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]", "pcx"),
    ImageFormat("DDS", rb"DDS \x7c", "dds"),
    ImageFormat("QOI", rb"qoif", "qoi"),
    ImageFormat("SGI", rb"\x01\xda[\0\x01][\x01\x02]", "sgi"),
    ImageFormat("Sun raster", rb"\x59\xa6\x6a\x95", ""),
    ImageFormat("XPM", rb"/\* XPM", "xpm"),
    ImageFormat("PAM or PFM", rb"P[7F]\n", "pam pfm"),
)
FORMATS_BY_EXTENSION = {
    extension.encode(): image_format
    for image_format in IMAGE_FORMATS
    for extension in image_format.extensions.split()
}
_SUPPORTED_FORMAT_NAMES = ", ".join(
    image_format.name for image_format in IMAGE_FORMATS if image_format.reader_module
)
BASE64_IMAGE_MESSAGE = (
    "This is a base64-encoded image or a data URL; decode it, and send the bytes."
)


def detect_image_format(file: BinaryIO) -> ImageFormat:
    """Return the format of `file`, and rewind it.

    Raises NotAnImageError if the format is unknown, and UnsupportedFormatError if it has no reader.
    """
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    if not header:
        raise NotAnImageError("The file is empty; save the image again.")
    if (image_format := _match_signature(header)) is None:
        if is_base64_image(header):
            raise NotAnImageError(BASE64_IMAGE_MESSAGE)
        raise NotAnImageError(
            f"This is not an image, or its header is corrupt; use one of {_SUPPORTED_FORMAT_NAMES}."
        )
    if not image_format.reader_module:
        raise make_unsupported_format_error(image_format.name)
    return image_format


def make_unsupported_format_error(format_name: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"This is {format_name}, which Serupa doesn't support; export it as PNG or JPEG."
    )


def is_base64_image(header: bytes) -> bool:
    """Return whether `header` has a base64 image or a data URL, also inside JSON or form data."""
    text = unquote_to_bytes(header).replace(b"\\/", b"/")
    if b"data:image/" in text:
        return True
    if base64_match := re.search(rb"[\w+/-]{48}", text):
        with suppress(binascii.Error):
            return _match_signature(b64decode(base64_match[0], b"-_")) is not None
    return False


def _match_signature(header: bytes) -> ImageFormat | None:
    for image_format in IMAGE_FORMATS:
        if re.match(image_format.signature, header, re.DOTALL):
            return image_format
    return None
