"""Groups duplicate images: thumbnails select the candidates, and the originals confirm them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from serupa.concurrency import map_in_threads
from serupa.errors import NotFoundError, UnreadableImageError
from serupa.indexer.catalog.database import Catalog
from serupa.indexer.catalog.originals import open_original
from serupa.indexer.catalog.records import FileRecord, ImageRecord
from serupa.indexer.catalog.sources import open_sources
from serupa.indexer.duplicates.phash import (
    ORIENTATION_COUNT,
    apply_dihedral_transform,
    find_duplicate_candidates,
    is_thumbnail_match,
)
from serupa.indexer.embedding.image_processor import THUMBNAIL_MAX_EDGE
from serupa.indexer.sources.file_reader import open_if_unchanged
from serupa.indexer.sources.scan import SourceMap
from serupa.indexer.sources.source import FileIdentity
from serupa.models.imaging import Decoder
from serupa.progress import ProgressReporter, track_progress

_DESCRIPTOR_SIZE = 96
_MAX_COMPARISONS_PER_CONTENT = 3
"""Bounds the cost of a component with many near-identical images, such as scanned forms."""


class DuplicateImage(NamedTuple):
    image: ImageRecord
    file_size: int
    """In bytes."""
    is_confirmed: bool
    """False if an original in its group is unavailable, so only thumbnails were compared."""


@dataclass
class _Content:
    """Byte-identical images."""

    images: list[ImageRecord]
    """One per distinct file, the available ones first."""
    file_size: int
    available_count: int

    @property
    def available_image(self) -> ImageRecord | None:
        return self.images[0] if self.available_count else None

    @property
    def sort_key(self) -> tuple[int, ...]:
        """Highest for the copy to keep, which must be available if any is."""
        image = self.images[0]
        return self.available_count > 0, image.width * image.height, self.file_size, -image.id


@dataclass
class _Group:
    representative: _Content
    duplicates: list[_Content] = field(default_factory=list)
    is_confirmed: bool = True

    def list_duplicate_images(self) -> list[DuplicateImage]:
        contents = (self.representative, *self.duplicates)
        is_confirmed = self.is_confirmed and all(
            content.available_count == len(content.images) for content in contents
        )
        return [
            DuplicateImage(image, content.file_size, is_confirmed)
            for content in contents
            for image in content.images
        ]


def find_duplicate_groups(
    catalog: Catalog, decoder: Decoder, progress: ProgressReporter
) -> list[list[DuplicateImage]]:
    """Return the groups, and the images within each, in descending order of pixel count."""
    with catalog.read_transaction() as reader:
        components = list(find_duplicate_candidates(reader, progress))
    results = map_in_threads(
        lambda content_ids: _LeaderClusterer(catalog, decoder).group_contents(content_ids),
        components,
    )
    groups = sorted(
        chain.from_iterable(track_progress(results, "Confirming", len(components), progress)),
        key=lambda group: group.representative.sort_key,
        reverse=True,
    )
    return [images for group in groups if len(images := group.list_duplicate_images()) > 1]


class _LeaderClusterer:
    """Splits one component of candidates into groups, by leader clustering.

    A content is compared only with the groups' representatives, so that a chain of small
    differences can't join two different images.
    """

    def __init__(self, catalog: Catalog, decoder: Decoder) -> None:
        self._catalog, self._decoder = catalog, decoder
        self._thumbnails: dict[int, bytes] = {}

    def group_contents(self, content_ids: set[int]) -> list[_Group]:
        contents = sorted(
            self._load_contents(content_ids), key=lambda content: content.sort_key, reverse=True
        )
        groups: list[_Group] = []
        group_descriptors = np.empty((len(contents), _DESCRIPTOR_SIZE**2), np.float32)
        for content in contents:
            thumbnail = self._decode_thumbnail(content)
            descriptors = _compute_descriptors(thumbnail)
            nearest_groups = _find_nearest_groups(descriptors, group_descriptors[: len(groups)])
            for group_index, orientation in nearest_groups:
                if self._add_if_duplicate(groups[group_index], content, thumbnail, orientation):
                    break
            else:
                group_descriptors[len(groups)] = descriptors[0]
                groups.append(_Group(content))
        return groups

    def _add_if_duplicate(
        self, group: _Group, content: _Content, thumbnail: Image.Image, orientation: int
    ) -> bool:
        """Add `content` to `group` if it matches the representative. Returns whether it did."""
        representative = group.representative
        if not is_thumbnail_match(thumbnail, self._decode_thumbnail(representative), orientation):
            return False
        is_match = self._compare_originals(
            content.available_image, representative.available_image, orientation
        )
        if is_match is False:
            return False
        group.duplicates.append(content)
        group.is_confirmed &= is_match is not None
        return True

    def _compare_originals(
        self, first: ImageRecord | None, second: ImageRecord | None, orientation: int
    ) -> bool | None:
        """Return whether the originals have the same pixels, or None if one can't be read."""
        # Imported here, because OpenCV is slow to load.
        from serupa.indexer.duplicates.pixel_comparison import COMPARISON_MIN_EDGE, has_same_frames

        if first is None or second is None:
            return None
        try:
            with (
                open_original(self._catalog, first.id)[1] as first_file,
                open_original(self._catalog, second.id)[1] as second_file,
            ):
                return has_same_frames(
                    self._decoder.iter_frames(first_file, COMPARISON_MIN_EDGE),
                    self._decoder.iter_frames(second_file, COMPARISON_MIN_EDGE),
                    orientation,
                )
        except NotFoundError, UnreadableImageError, OSError:
            return None

    def _decode_thumbnail(self, content: _Content) -> Image.Image:
        jpeg = self._thumbnails[content.images[0].content_id]
        return self._decoder.decode(jpeg, THUMBNAIL_MAX_EDGE).pixels

    def _load_contents(self, content_ids: set[int]) -> Iterator[_Content]:
        """Yield the contents that still exist, and cache their thumbnails."""
        with self._catalog.read_transaction() as reader:
            images = sorted(reader.iter_images_by_content_ids(content_ids))
            records = reader.files.list_by_image_ids(image.id for image in images)
            file_records = {record.image_id: record for record in records}
            upload_sizes = reader.get_upload_sizes(image.id for image in images if image.uploaded)
            sources = open_sources(reader)
            self._thumbnails = reader.get_thumbnails(content_ids)
        images_by_content_id = defaultdict(list)
        for image in images:
            images_by_content_id[image.content_id].append(image)
        for identical_images in images_by_content_id.values():
            yield _build_content(identical_images, sources, file_records, upload_sizes)


def _build_content(
    images: list[ImageRecord],
    sources: SourceMap,
    file_records: dict[int | None, FileRecord],
    upload_sizes: dict[int, int],
) -> _Content:
    """Keep one of `images` per file, since links aren't copies. Prefers a path to a symlink."""
    read_identity = cache(partial(_read_file_identity, sources, images[0].digest))
    identities = {
        image.id: identity
        for image in images
        if (record := file_records.get(image.id))
        and (
            identity := read_identity(
                sources.get_canonical_path(record.qualified_path), record.size
            )
        )
    }
    symlink_ids = {image_id for image_id, identity in identities.items() if identity.is_symlink}
    images_by_file: dict[object, ImageRecord] = {}
    for image in sorted(images, key=lambda image: image.id in symlink_ids):
        file_id = identities[image.id].file_id if image.id in identities else image.id
        images_by_file.setdefault(file_id, image)

    available: list[ImageRecord] = []
    unavailable: list[ImageRecord] = []
    for image in images_by_file.values():
        (available if image.uploaded or image.id in identities else unavailable).append(image)
    file_size = upload_sizes.get(images[0].id) or file_records[images[0].id].size
    return _Content(available + unavailable, file_size, len(available))


def _read_file_identity(
    sources: SourceMap, digest: bytes, qualified_path: bytes, size: int
) -> FileIdentity | None:
    """Return None if the file is unavailable or no longer has `digest`."""
    if (file := open_if_unchanged(sources, qualified_path, size, digest)) is None:
        return None
    with file:
        source, path = sources.resolve_path(qualified_path)
        return source.get_file_identity(path)


def _compute_descriptors(thumbnail: Image.Image) -> np.ndarray:
    """Return one row per orientation: the downsampled grayscale pixels, centered on 0."""
    size = (_DESCRIPTOR_SIZE, _DESCRIPTOR_SIZE)
    resized = thumbnail.convert("L").resize(size, Image.Resampling.BILINEAR)
    pixels = np.asarray(resized, np.float32) - 128
    return np.stack(
        [
            apply_dihedral_transform(pixels, orientation).ravel()
            for orientation in range(ORIENTATION_COUNT)
        ]
    )


def _find_nearest_groups(
    descriptors: np.ndarray, group_descriptors: np.ndarray
) -> list[tuple[int, int]]:
    """Return the nearest (group index, orientation) pairs, in ascending Euclidean distance."""
    # The norm of `descriptors` is the same in each orientation, so that term is omitted.
    squared_norms = np.einsum("ij,ij->i", group_descriptors, group_descriptors)
    distances = squared_norms[:, None] - 2 * group_descriptors @ descriptors.T
    flat_indices = np.argsort(distances, axis=None, kind="stable")[:_MAX_COMPARISONS_PER_CONTENT]
    return [divmod(flat_index, ORIENTATION_COUNT) for flat_index in flat_indices.tolist()]
