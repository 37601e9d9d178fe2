"""Finds duplicate candidates by a DCT perceptual hash, and filters them by comparing thumbnails.

An orientation is one of the 8 symmetries of a square, as a bit mask: 4 transposes, and then
2 flips vertically and 1 flips horizontally.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import batched, chain

import numpy as np
from PIL import Image

from serupa.concurrency import map_in_threads
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.duplicates.hash_index import find_similar_hashes
from serupa.indexer.embedding.image_processor import THUMBNAIL_MAX_EDGE
from serupa.models.imaging import Decoder
from serupa.progress import ProgressReporter, track_progress

ORIENTATION_COUNT = 8
_FLIP_HORIZONTAL, _FLIP_VERTICAL, _TRANSPOSE = 1, 2, 4

_HASH_INPUT_SIZE = 32
_HASH_BATCH_SIZE = 64
_THUMBNAIL_CACHE_SIZE = 2000
_DCT_BASIS = np.cos(
    np.pi * np.outer(np.arange(1, 9), np.arange(_HASH_INPUT_SIZE) + 0.5) / _HASH_INPUT_SIZE
)
"""Frequencies 1 to 8 of the DCT-II."""

_NARROW_EDGE = 32
"""A thumbnail with a shorter edge than this, such as a long screenshot's, has little detail across
it, and that depends on the rounding of its width. It is compared by its lengthwise profile."""
_PROFILE_LENGTH = 128
_PROFILE_DCT_BASIS = np.cos(
    np.pi * np.outer(np.arange(1, 65), np.arange(_PROFILE_LENGTH) + 0.5) / _PROFILE_LENGTH
)

# Thumbnails are compared at two resolutions, on a grid of cells. Pixel values range from 0 to 255.
_COARSE_SIZE = 32
_MAX_FINE_SIZE = 128
_GRID_SIZE = 8
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_MAX_ASPECT_RATIO_FACTOR = 1.04
_MAX_GLOBAL_COLOR_SHIFT = 6.0
_MAX_CELL_COLOR_SHIFT = 20.0
_NOISE_FLOOR = 3.0
_MAX_RELATIVE_CELL_ERROR = 0.3
"""The RMS luma error that a cell may have above `_NOISE_FLOOR`, as a fraction of its contrast."""


def find_duplicate_candidates(
    reader: CatalogReader, progress: ProgressReporter
) -> Iterator[set[int]]:
    """Yield the connected components of content ids whose thumbnails match.

    A content that several images share is in a component even if it matches no other.
    """
    decoder, content_ids = Decoder(), reader.list_content_ids()
    if not content_ids:
        return
    thumbnails = track_progress(reader.iter_thumbnails(), "Hashing", len(content_ids), progress)
    hash_batches = map_in_threads(
        lambda batch: [_compute_perceptual_hashes(decoder, jpeg) for jpeg in batch],
        batched(thumbnails, _HASH_BATCH_SIZE),
    )
    hashes_by_content = list(chain.from_iterable(hash_batches))
    row_content_ids = np.repeat(content_ids, list(map(len, hashes_by_content))).tolist()

    @lru_cache(maxsize=_THUMBNAIL_CACHE_SIZE)
    def load_thumbnail(content_id: int) -> Image.Image:
        return decoder.decode(reader.get_thumbnail(content_id), THUMBNAIL_MAX_EDGE).pixels

    components = {content_id: {content_id} for content_id in reader.list_shared_content_ids()}
    for row, orientation, other_row in find_similar_hashes(np.concatenate(hashes_by_content)):
        first_id, second_id = row_content_ids[row], row_content_ids[other_row]
        if second_id in components.get(first_id, (first_id,)):
            continue
        if is_thumbnail_match(load_thumbnail(first_id), load_thumbnail(second_id), orientation):
            _merge_components(components, first_id, second_id)
    yield from {id(component): component for component in components.values()}.values()


def _merge_components(components: dict[int, set[int]], first_id: int, second_id: int) -> None:
    """Union by size. `components` maps each id to the set that contains it."""
    pair = components.get(first_id, {first_id}), components.get(second_id, {second_id})
    smaller, larger = sorted(pair, key=len)
    larger |= smaller
    components |= dict.fromkeys((*smaller, first_id, second_id), larger)


def apply_dihedral_transform(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation & _TRANSPOSE:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation & _FLIP_VERTICAL else 1
    column_step = -1 if orientation & _FLIP_HORIZONTAL else 1
    return pixels[::row_step, ::column_step]


def get_oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the size of an image of `size` after `apply_dihedral_transform`."""
    return size[::-1] if orientation & _TRANSPOSE else size


def _compute_perceptual_hashes(decoder: Decoder, jpeg: bytes) -> np.ndarray:
    """Return one hash, or two for a narrow thumbnail, with shape (hashes, orientations, 8)."""
    image = decoder.decode(jpeg, 2 * _HASH_INPUT_SIZE)
    grayscale = image.pixels.convert("L")
    spectra = [_compute_square_spectra(grayscale)]
    if min(image.width, image.height) < _NARROW_EDGE:
        spectra.append(_compute_profile_spectra(grayscale))
    return np.packbits(np.stack(spectra) > 1e-6, axis=2)


def _compute_square_spectra(grayscale: Image.Image) -> np.ndarray:
    """Return the 8 x 8 lowest non-DC DCT coefficients in each orientation."""
    resized = grayscale.resize((_HASH_INPUT_SIZE, _HASH_INPUT_SIZE), Image.Resampling.BILINEAR)
    spectrum = _DCT_BASIS @ np.asarray(resized, float) @ _DCT_BASIS.T
    # A flip negates the odd frequencies of its axis, so one DCT gives all orientations.
    signs = np.array([[1] * 8, [-1, 1] * 4])
    spectra = (
        np.stack([spectrum, spectrum.T])[:, None, None] * signs[:, None, :, None] * signs[:, None]
    )
    return spectra.reshape(ORIENTATION_COUNT, 64)


def _compute_profile_spectra(grayscale: Image.Image) -> np.ndarray:
    """Return the 64 lowest non-DC DCT coefficients along the longer axis, in each orientation."""
    spectra = []
    for orientation in range(ORIENTATION_COUNT):
        pixels = apply_dihedral_transform(np.asarray(grayscale, np.float32), orientation)
        profile = Image.fromarray(pixels.mean(int(np.argmin(pixels.shape)))[None])
        resized = profile.resize((_PROFILE_LENGTH, 1), Image.Resampling.BILINEAR)
        spectra.append(_PROFILE_DCT_BASIS @ np.asarray(resized, float)[0])
    return np.stack(spectra)


def is_thumbnail_match(first: Image.Image, second: Image.Image, orientation: int) -> bool:
    """Return whether `first`, transformed by `orientation`, matches `second`."""
    width, height = get_oriented_size(first.size, orientation)
    min_edge = min(*first.size, *second.size)
    log_aspect_ratio_factor = np.log(width * second.height / (height * second.width))
    rounding_factor = 1 + 1 / min_edge
    if abs(log_aspect_ratio_factor) > np.log(max(_MAX_ASPECT_RATIO_FACTOR, rounding_factor)) + 1e-9:
        return False
    if min_edge < _NARROW_EDGE and THUMBNAIL_MAX_EDGE in first.size:
        first, second = map(_to_profile, (first, second))
    # Above 3/4 of the smaller thumbnail's resolution, JPEG artifacts dominate.
    fine_size = min(_MAX_FINE_SIZE, min_edge * 3 // 4 // _GRID_SIZE * _GRID_SIZE)
    return all(
        _has_matching_cells(
            apply_dihedral_transform(_resize_to_square(first, size), orientation),
            _resize_to_square(second, size),
        )
        for size in sorted({_COARSE_SIZE, max(_COARSE_SIZE, fine_size)})
    )


def _to_profile(image: Image.Image) -> Image.Image:
    size = (1, image.height) if image.height > image.width else (image.width, 1)
    return image.resize(size, Image.Resampling.BOX)


def _resize_to_square(image: Image.Image, size: int) -> np.ndarray:
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR), np.float32)


def _has_matching_cells(first: np.ndarray, second: np.ndarray) -> bool:
    """Require every cell to match, since a shared background dominates a global average."""
    global_shift = (first - second).mean((0, 1))
    if np.abs(global_shift).max() > _MAX_GLOBAL_COLOR_SHIFT:
        return False
    rms_errors = np.sqrt(np.square(_split_luma_cells(first - second - global_shift)).mean((1, 3)))
    contrasts = _split_luma_cells(first + second).std((1, 3)) / 2
    max_cell_shift = np.abs(_compute_cell_means(first - second)).max()
    return bool(
        max_cell_shift <= _MAX_CELL_COLOR_SHIFT
        and (rms_errors <= _NOISE_FLOOR + _MAX_RELATIVE_CELL_ERROR * contrasts).all()
    )


def _compute_cell_means(pixels: np.ndarray) -> np.ndarray:
    return pixels.reshape(_GRID_SIZE, len(pixels) // _GRID_SIZE, _GRID_SIZE, -1, 3).mean((1, 3))


def _split_luma_cells(pixels: np.ndarray) -> np.ndarray:
    """Return luma, which JPEG preserves better than chroma, with axes (row, y, column, x)."""
    return (pixels @ _LUMA_WEIGHTS).reshape(_GRID_SIZE, len(pixels) // _GRID_SIZE, _GRID_SIZE, -1)
