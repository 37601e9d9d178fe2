"""Decodes one TIFF page of any bit depth and band count, with tifffile."""

import re
import struct
from contextlib import suppress
from io import BytesIO
from math import prod
from pkgutil import resolve_name

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TIFF, TiffPage

from serupa.models.imaging.bands import (
    GEOTIFF_TAGS,
    convert_alpha_to_uint8,
    convert_array_to_image,
    extract_alpha,
    select_display_bands,
)
from serupa.models.imaging.formats import make_unsupported_format_error
from serupa.models.imaging.orientation import Orientation
from serupa.models.imaging.raster import Bands, DecodeRequest, ImageSize, Raster
from serupa.models.imaging.stretch import is_measurement_data, scale_to_uint8, stretch_to_uint8

_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)
_PILLOW_UNSUPPORTED_COMPRESSIONS = (
    COMPRESSION.WEBP,
    COMPRESSION.LERC,
    COMPRESSION.JPEGXL,
    COMPRESSION.JPEG2000,
)
"""Pillow isn't tried on these, since its libtiff would print an error to stderr."""
_ALPHA_EXTRA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MULTIBAND_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
_MODES_BY_PHOTOMETRIC = {
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.CIELAB: "LAB",
    PHOTOMETRIC.YCBCR: "YCbCr",
}
_GDAL_BAND_COLOR_PATTERN = re.compile(
    r'<Item\b(?=[^>]*\brole="(?:colorinterp|description)")'
    r'[^>]*\bsample="(\d+)"[^>]*>\s*(red|green|blue)\s*<',
    re.IGNORECASE,
)


def get_tiff_page_size(page: TiffPage) -> ImageSize:
    return page.imagewidth, page.imagelength


def can_read_with_pillow(page: TiffPage, requested_bands: Bands) -> bool:
    """Return whether Pillow decodes `page` correctly. It is faster and has more color spaces."""
    if page.bitspersample > 8 or page.sampleformat != SAMPLEFORMAT.UINT:
        return False
    if page.compression in _PILLOW_UNSUPPORTED_COMPRESSIONS:
        return False
    if page.photometric not in _MULTIBAND_PHOTOMETRICS:
        return True
    default_indices = (0, 1, 2) if page.photometric == PHOTOMETRIC.RGB else (0,)
    has_extra_bands = (
        page.samplesperpixel > len(default_indices) + 1
        or EXTRASAMPLE.UNSPECIFIED in page.extrasamples
    )
    return _select_band_indices(page, requested_bands) == default_indices and not has_extra_bands


def _select_band_indices(page: TiffPage, requested_bands: Bands) -> tuple[int, ...]:
    """Return the display bands, by default those that GDAL metadata tags as red, green and blue."""
    matches = _GDAL_BAND_COLOR_PATTERN.findall(str(page.tags.valueof("GDAL_METADATA", "")))
    index_by_color = {
        color.lower(): int(index) for index, color in matches if int(index) < page.samplesperpixel
    }
    tagged_indices: tuple[int, ...] = ()
    if len(index_by_color) == 3:
        tagged_indices = index_by_color["red"], index_by_color["green"], index_by_color["blue"]
    return select_display_bands(page.samplesperpixel, requested_bands, tagged_indices)


def read_tiff_page(
    page: TiffPage, main_page: TiffPage, mask_page: TiffPage | None, request: DecodeRequest
) -> Raster:
    """Decode `page`, which is `main_page` or one of its overviews.

    Most tags are read from `main_page`, since overviews omit them.
    """
    if page.dtype is None or page.dtype.kind == "c":
        raise make_unsupported_format_error("a TIFF with a complex or unknown sample format")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise make_unsupported_format_error(
            f"a TIFF with compression {getattr(page.compression, 'name', page.compression)}"
        )
    size = get_tiff_page_size(page)
    # One segment (a strip or a tile) is in memory with all its bands, and it may cover the page.
    segment_bytes = prod(page.chunks) * page.dtype.itemsize
    request.reserve_pixels(size, bytes_per_pixel=segment_bytes // prod(size))

    icc_profile, is_lossy_rendering = main_page.tags.valueof("InterColorProfile"), False
    is_decoded_to_rgb = (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS
    )
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        palette = stretch_to_uint8(page.colormap.T[None], has_profile=True)[0]
        image = Image.fromarray(palette[_read_bands(page, (0,))[..., 0].astype(np.uint16)])
    elif page.photometric in _MODES_BY_PHOTOMETRIC and not is_decoded_to_rgb:
        mode = _MODES_BY_PHOTOMETRIC[PHOTOMETRIC(page.photometric)]
        values = _read_bands(page, tuple(range(Image.getmodebands(mode))))
        high_bytes = values >> 8 if values.dtype.itemsize == 2 else values
        image = Image.frombytes(mode, size, high_bytes.astype(np.uint8).tobytes())
    else:
        image, is_lossy_rendering = _render_bands(page, main_page, mask_page, request.bands)
    # The orientation is applied here, to match the TIFFs that Pillow decodes.
    orientation = Orientation.from_exif_value(main_page.tags.valueof("Orientation"))
    return Raster(
        orientation.apply(image),
        orientation.get_upright_size(get_tiff_page_size(main_page)),
        downscale_factor=main_page.imagewidth / page.imagewidth,
        icc_profile=icc_profile,
        is_lossy_rendering=is_lossy_rendering,
    )


def _render_bands(
    page: TiffPage, main_page: TiffPage, mask_page: TiffPage | None, requested_bands: Bands
) -> tuple[Image.Image, bool]:
    """Return the display bands as an 8-bit image, and the value for `is_lossy_rendering`."""
    band_indices = _select_band_indices(main_page, requested_bands)
    last_index = page.samplesperpixel - 1
    has_extra_sample = page.extrasamples and last_index not in band_indices
    alpha_type = page.extrasamples[-1] if has_extra_sample else None
    values = _read_bands(
        page, (*band_indices, last_index) if alpha_type in _ALPHA_EXTRA_SAMPLES else band_indices
    )
    colors = values[..., : len(band_indices)]
    is_multispectral = main_page.photometric != PHOTOMETRIC.RGB and page.samplesperpixel >= 3
    is_geospatial = is_multispectral or any(tag in main_page.tags for tag in GEOTIFF_TAGS)
    alpha = None
    if alpha_type == EXTRASAMPLE.ASSOCALPHA:
        alpha = convert_alpha_to_uint8(values[..., -1])
    elif alpha_type == EXTRASAMPLE.UNASSALPHA:
        alpha = extract_alpha(values[..., -1], colors, is_geospatial=is_geospatial)
    omits_bands = len(band_indices) + (alpha is not None) < page.samplesperpixel
    is_lossy_rendering = omits_bands or is_measurement_data(colors)

    if page.bitspersample < 8:
        pixels = scale_to_uint8(colors, 0, 2**page.bitspersample - 1)
    else:
        is_lossy_rendering |= is_geospatial and colors.dtype != np.uint8
        pixels = np.atleast_3d(
            stretch_to_uint8(
                colors[..., 0] if len(band_indices) == 1 else colors,
                _compute_nodata_mask(colors, main_page, mask_page, alpha),
                has_profile="InterColorProfile" in main_page.tags,
                is_geospatial=is_geospatial,
            )
        )
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    image = convert_array_to_image(~pixels if is_inverted else pixels, alpha)
    if alpha_type == EXTRASAMPLE.ASSOCALPHA:
        premultiplied_mode = image.mode[:-1] + "a"
        image = Image.frombytes(premultiplied_mode, image.size, image.tobytes()).convert(image.mode)
    return image, is_lossy_rendering


def _compute_nodata_mask(
    colors: np.ndarray, main_page: TiffPage, mask_page: TiffPage | None, alpha: np.ndarray | None
) -> np.ndarray:
    """Return True where `alpha` is 0, `mask_page` is 0, or `colors` has the GDAL_NODATA value."""
    nodata_mask = np.zeros(colors.shape[:2], bool) if alpha is None else alpha == 0
    if mask_page is not None:
        nodata_mask |= _read_bands(mask_page, (0,))[..., 0] == 0
    with suppress(AttributeError, ValueError, OverflowError), np.errstate(over="ignore"):
        tag_value = float(main_page.tags.valueof("GDAL_NODATA").strip("\0").replace(",", "."))
        nodata_value = colors.dtype.type(tag_value) if colors.dtype.kind == "f" else tag_value
        is_nodata = colors == nodata_value
        # A non-negative value must be in all bands: in one, it may be a shadow or a highlight.
        nodata_mask |= is_nodata.any(axis=2) if tag_value < 0 else is_nodata.all(axis=2)
    return nodata_mask


def _check_segment_size(data: bytes, page: TiffPage) -> None:
    """Raise ValueError if the compressed segment `data` is a decompression bomb.

    An image codec allocates the size in its own header, regardless of the TIFF's tags.
    """
    if not data or page.compression not in TIFF.IMAGE_COMPRESSIONS:
        return
    if page.compression in _JPEG_COMPRESSIONS:
        frame_header = re.search(rb"\xff[\xc0-\xc3]\0..(....)", data, re.DOTALL)
        size = struct.unpack(">HH", frame_header[1]) if frame_header else (0, 0)
    elif page.compression in (COMPRESSION.JPEGXL, COMPRESSION.JPEGXL_DNG):
        size = resolve_name(f"{__package__}.jpegxl:read_jpegxl_size")(data)
    elif page.compression in (COMPRESSION.JPEGXR, COMPRESSION.JPEGXR_NDPI, COMPRESSION.JETRAW):
        raise make_unsupported_format_error("a TIFF with JPEG XR or Jetraw compression")
    else:
        size = Image.open(BytesIO(data), formats=("PNG", "WEBP", "JPEG2000")).size
    if prod(size) > 2 * max(prod(page.chunks), 1024):
        raise ValueError(f"a strip or tile of {prod(size)} pixels exceeds its declared size")


def _read_bands(page: TiffPage, band_indices: tuple[int, ...]) -> np.ndarray:
    """Return the samples of `band_indices`, with shape (height, width, len(band_indices)).

    Other bands are discarded after each segment, and aren't decoded in a planar layout.
    """
    assert page.dtype
    plane_count, _, height, width, _ = page.shaped
    dtype = np.float32 if page.dtype.itemsize > 4 else page.dtype
    values = np.zeros((height, width, len(band_indices)), dtype)
    segment_count, file = prod(page.chunked), page.parent.filehandle
    if len(page.dataoffsets) < segment_count:
        raise EOFError(f"expected {segment_count} strips or tiles, found {len(page.dataoffsets)}")
    jpeg_options = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
    for index in range(segment_count):
        plane, byte_count = index // (segment_count // plane_count), page.databytecounts[index]
        if plane_count > 1 and plane not in band_indices:
            continue
        file.seek(page.dataoffsets[index])
        if byte_count > file.size or len(data := file.read(byte_count)) < byte_count:
            raise EOFError("unexpected end of file")
        _check_segment_size(data, page)
        segment, (_, depth, top, left, _), shape = page.decode(data or None, index, **jpeg_options)
        if depth:  # Only the first slice of a volume is used.
            continue
        if segment is None:  # A sparse file omits the segments that have no data.
            segment = np.full(shape, page.nodata, page.dtype)
        segment = segment[0, : height - top, : width - left]
        destination = values[top : top + segment.shape[0], left : left + segment.shape[1]]
        with np.errstate(over="ignore"):
            for channel, band in enumerate(band_indices):
                if plane_count == 1 or band == plane:
                    destination[..., channel] = segment[..., band if plane_count == 1 else 0]
    return values
