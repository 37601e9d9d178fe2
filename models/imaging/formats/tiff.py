"""TIFF reader. It selects the main page, an overview and a decoder.

A page is an image file directory (IFD). An overview is a reduced-resolution level of a pyramid.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from pkgutil import resolve_name
from typing import BinaryIO

from tifffile import PHOTOMETRIC, TiffFile, TiffFileError, TiffPage

from serupa.models.imaging.formats.tiff_page import (
    can_read_with_pillow,
    get_tiff_page_size,
    read_tiff_page,
)
from serupa.models.imaging.pillow_settings import open_with_libtiff
from serupa.models.imaging.raster import DecodeRequest, Raster

_RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_RAW_COMPRESSIONS = (32767, 32769, 32770, 34713, 65000, 65535)
_MAX_INSPECTED_PAGES = 32
_MAX_THUMBNAIL_EDGE = 256
_ASPECT_TOLERANCE_PIXELS = 1.5
_PARSE_ERRORS = (TiffFileError, IndexError, KeyError, TypeError, ValueError, struct.error)


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    try:
        tiff = TiffFile(file, name="image.tif", is_ome=False)
        pages = _list_leading_pages(tiff)
    except _PARSE_ERRORS:
        yield _decode_with_pillow(file, request)  # It accepts some files that tifffile rejects.
        return
    if tiff.pages.first.is_dng or any(map(_is_camera_raw, pages)):
        yield from resolve_name(f"{__package__}.raw:read_rasters")(file, request)
        return

    main_page = _select_main_page(pages)
    raster = _decode_main_page(file, main_page, pages, request)
    has_more_frames = True  # Assumed if the later pages are corrupt.
    with suppress(*_PARSE_ERRORS):
        has_more_frames = next(_iter_other_pages(tiff, main_page), None) is not None
    # ImageJ may store the later slices of a stack without IFDs.
    omits_slices = (
        main_page.is_imagej and "images=" in main_page.description and not has_more_frames
    )
    yield replace(
        raster,
        has_more_frames=has_more_frames,
        is_lossy_rendering=raster.is_lossy_rendering or omits_slices,
    )
    for page in _iter_other_pages(tiff, main_page):
        yield replace(read_tiff_page(page, page, None, request), has_more_frames=True)


def _decode_main_page(
    file: BinaryIO, main_page: TiffPage, pages: list[TiffPage], request: DecodeRequest
) -> Raster:
    """Decode `main_page`, or its smallest overview that satisfies `request`."""
    max_factor = request.compute_reduction_factor(get_tiff_page_size(main_page))
    usable_overviews = [
        overview
        for overview in _find_overviews(main_page, pages)
        if _has_same_sample_format(overview, main_page)
        and main_page.imagewidth // overview.imagewidth <= max_factor
    ]
    level = min(usable_overviews, key=lambda page: page.imagewidth, default=main_page)
    is_first_page = level.offset == main_page.parent.pages.first.offset
    if is_first_page and can_read_with_pillow(main_page, request.bands):
        # tifffile is the fallback, as for a compression that Pillow doesn't support.
        with suppress(OSError, SyntaxError, ValueError, KeyError):
            return _decode_with_pillow(file, request)
    size = get_tiff_page_size(level)
    mask_pages = (page for page in pages if page.is_mask and get_tiff_page_size(page) == size)
    return read_tiff_page(level, main_page, next(mask_pages, None), request)


def _decode_with_pillow(file: BinaryIO, request: DecodeRequest) -> Raster:
    image = open_with_libtiff(file)
    request.reserve_pixels(image.size)
    return Raster.from_image(image)


def _list_leading_pages(tiff: TiffFile) -> list[TiffPage]:
    """Return up to _MAX_INSPECTED_PAGES top-level pages, each followed by its SubIFDs."""
    first_page, pages = tiff.pages.first, []
    with suppress(*_PARSE_ERRORS):  # Keep the pages before a corrupt one.
        for page in islice(tiff.pages, _MAX_INSPECTED_PAGES):
            sub_ifds = islice(page.pages or (), _MAX_INSPECTED_PAGES)
            pages += [ifd.aspage() for ifd in (page, *sub_ifds)]
    valid_pages = (
        page
        for page in pages
        if page.imagewidth and page.imagelength and page.dtype and page.dataoffsets
    )
    return list({page.offset: page for page in (first_page, *valid_pages)}.values())


def _is_camera_raw(page: TiffPage) -> bool:
    return page.photometric in _RAW_PHOTOMETRICS or page.compression in _RAW_COMPRESSIONS


def _select_main_page(pages: list[TiffPage]) -> TiffPage:
    """Return the first page, unless it is a tagged or an untagged thumbnail of a later page."""
    first_page = pages[0]
    for page in pages:
        if page.is_reduced or page.is_mask or page.imagewidth <= first_page.imagewidth:
            continue
        max_thumbnail_edge = min(_MAX_THUMBNAIL_EDGE, max(get_tiff_page_size(page)) // 3)
        is_small = max(get_tiff_page_size(first_page)) <= max_thumbnail_edge
        if first_page.is_reduced or (
            is_small and (page.is_subifd or _has_same_aspect_ratio(first_page, page))
        ):
            return page
    return first_page


def _find_overviews(main_page: TiffPage, pages: list[TiffPage]) -> list[TiffPage]:
    """Return the overviews between `main_page` and the next full-resolution page."""

    def is_untagged_level(page: TiffPage) -> bool:
        is_half_or_less = 2 * page.imagewidth <= main_page.imagewidth + 1
        return page.is_tiled and main_page.is_tiled and is_half_or_less

    def is_auxiliary_page(page: TiffPage) -> bool:
        return page.is_mask or page.is_reduced or is_untagged_level(page) or main_page.is_svs

    candidates = [
        page
        for page in takewhile(is_auxiliary_page, pages[pages.index(main_page) + 1 :])
        if page.imagewidth < main_page.imagewidth and _has_same_aspect_ratio(page, main_page)
    ]
    # One untagged smaller page may be a different image; two or more form a pyramid.
    untagged_levels = [page for page in candidates if is_untagged_level(page)]
    is_pyramid = len(untagged_levels) > 1
    return [
        page for page in candidates if page.is_reduced or (is_pyramid and page in untagged_levels)
    ]


def _iter_other_pages(tiff: TiffFile, main_page: TiffPage) -> Iterator[TiffPage]:
    """Yield the top-level pages, except `main_page` and those tagged as an overview or a mask.

    Untagged overviews are included, since only the tag proves that a page is redundant.
    """
    for index, ifd in enumerate(tiff.pages):
        page = ifd.aspage()
        is_main_image = page.offset == main_page.offset or (index == 0 and main_page.is_subifd)
        if not (is_main_image or page.is_reduced or page.is_mask):
            yield page


def _has_same_aspect_ratio(small_page: TiffPage, large_page: TiffPage) -> bool:
    x_scale = small_page.imagewidth / large_page.imagewidth
    y_scale = small_page.imagelength / large_page.imagelength
    error_pixels = abs(x_scale - y_scale) * min(get_tiff_page_size(large_page))
    return bool(error_pixels <= _ASPECT_TOLERANCE_PIXELS)


def _has_same_sample_format(page: TiffPage, main_page: TiffPage) -> bool:
    main_format = main_page.dtype, main_page.samplesperpixel
    return not page.is_mask and (page.dtype, page.samplesperpixel) == main_format
