"""HEIC and AVIF reader. Both formats use the HEIF container."""

import os
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, BinaryIO

import pillow_heif

from serupa.errors import UnreadableImageError
from serupa.models.imaging.cicp import CicpColorSpace, parse_cicp_color_space
from serupa.models.imaging.formats import detect_image_format
from serupa.models.imaging.formats.boxes import read_container_box
from serupa.models.imaging.formats.pillow import iter_pillow_frames
from serupa.models.imaging.raster import DecodeRequest, Raster


def read_rasters(file: BinaryIO, request: DecodeRequest) -> Iterator[Raster]:
    if detect_image_format(file).name == "AVIF":
        color_space = None
        with suppress(Exception):  # libheif reads only the CICP values, which Pillow omits.
            color_space = _get_cicp_color_space(pillow_heif.open_heif(file).info)
        yield from iter_pillow_frames(file, ("AVIF",), request, color_space)
        return
    # libheif would fill missing tiles with green instead of failing.
    if _read_item_data_end(file) > file.seek(0, os.SEEK_END):
        raise UnreadableImageError(
            "The image is truncated (unexpected end of file); save it again."
        )
    file.seek(0)
    image = pillow_heif.HeifImageFile(file)  # type: ignore[no-untyped-call]
    primary_index, frame_count = image.tell(), image.n_frames
    other_indices = (index for index in range(frame_count) if index != primary_index)
    for index in (primary_index, *other_indices):
        image.seek(index)
        request.reserve_pixels(image.size)
        yield Raster.from_image(
            image,
            cicp_color_space=_get_cicp_color_space(image.info),
            has_more_frames=frame_count > 1,
        )


def _get_cicp_color_space(info: dict[Any, Any]) -> CicpColorSpace | None:
    if nclx := info.get("nclx_profile"):
        return parse_cicp_color_space(nclx["color_primaries"], nclx["transfer_characteristics"])
    return None


def _read_item_data_end(file: BinaryIO) -> int:
    """Return the largest end offset of any item, from the `iloc` box of ISO/IEC 14496-12."""
    meta_box = read_container_box(file, b"meta")
    iloc_box = meta_box and read_container_box(BytesIO(meta_box[4:]), b"iloc")
    if not iloc_box:
        return 0
    stream = BytesIO(iloc_box)

    def read_integer(byte_count: int) -> int:
        if len(data := stream.read(byte_count)) < byte_count:
            raise EOFError
        return int.from_bytes(data)

    version = read_integer(4) >> 24
    offset_size, length_size = divmod(read_integer(1), 16)
    base_offset_size, index_size = divmod(read_integer(1), 16)
    id_size = 4 if version == 2 else 2
    item_count, data_end = read_integer(id_size), 0
    for _ in range(item_count):
        read_integer(id_size)  # item_ID
        uses_file_offsets = version == 0 or read_integer(2) & 0x0F == 0  # construction_method
        read_integer(2)  # data_reference_index
        base_offset, extent_count = read_integer(base_offset_size), read_integer(2)
        for _ in range(extent_count if length_size else 0):
            read_integer(index_size if version else 0)  # extent_index
            extent_end = base_offset + read_integer(offset_size) + read_integer(length_size)
            if uses_file_offsets:
                data_end = max(data_end, extent_end)
    return data_end
