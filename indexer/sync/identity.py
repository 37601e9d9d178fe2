"""Decides which image each file belongs to. It does no I/O.

An image's identity is its key; without one, its path; and only then its digest, to detect a move.
Two different keys are never one image. Where the evidence is ambiguous, a file gets a new image
rather than another's data.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from serupa.indexer.catalog.records import URL_SCHEME_SEPARATOR, RemovalReason
from serupa.indexer.metadata.fields import (
    LABEL_VALUE_NAME,
    ImageAttributes,
    Metadata,
    is_identifying_value,
)
from serupa.indexer.metadata.rows import MetadataRow, strip_key_number
from serupa.indexer.metadata.source_metadata import get_values
from serupa.indexer.metadata.url_manifest import has_variant_values
from serupa.indexer.sources.paths import get_relative_path, get_source_prefix

_MAX_COMPARED_PAIRS = 2500
"""Identical files are compared pairwise only up to this number, so that time stays linear."""


class KnownImage(NamedTuple):
    """An image of a source, or its tombstone."""

    id: int
    path: bytes
    digest: bytes
    attributes: ImageAttributes
    """Without its edits."""
    key: str | None
    removal_reason: RemovalReason | None = None
    is_present: bool = False
    """Whether there has been a file at `path` in every run since the image last had it."""
    had_file: bool = True
    """Whether it had a file after the last run."""
    modification_time: str | None = None
    is_edited: bool = False
    required_prefix: bytes | None = None
    """If its source was removed: the prefix under which that source is being added again."""

    @property
    def is_live(self) -> bool:
        return self.removal_reason is None

    @property
    def is_deleted(self) -> bool:
        return self.removal_reason is RemovalReason.DELETED

    @property
    def row_values(self) -> Metadata | None:
        """Its label and fields, if it has a row of its own."""
        return get_values(self.attributes) if self.attributes.row_name else None


class CandidateFile(NamedTuple):
    """A file whose image has to be decided."""

    path: bytes
    digest: bytes | None
    """None if it is unreadable, or if its size shows that its content is new."""
    row: MetadataRow | None = None
    has_new_row: bool = False
    """Whether `row` comes from a table of this run, as opposed to a stored one."""
    modification_time: str | None = None
    is_new_or_modified: bool = False
    deleted_id: int | None = None
    """The deleted image that has kept it out so far."""
    added_after_id: int | None = None
    """If it is a copy that has its own image: the last image id before it was indexed."""

    @property
    def key(self) -> str | None:
        return self.row.key if self.row else None

    @property
    def row_values(self) -> Metadata | None:
        return get_values(self.row) if self.row else None

    @property
    def has_own_data(self) -> bool:
        return bool(self.key or self.row_values)


class IdentityMatcher:
    """Matches files to images one-to-one, in stages from the strongest evidence to the weakest."""

    def __init__(self, images: Iterable[KnownImage], files: Iterable[CandidateFile]) -> None:
        self.matches: dict[bytes, KnownImage] = {}
        self._images = {image.id: image for image in images}
        self._files = {file.path: file for file in files}

    def match_files(self, count_digests: Callable[[], Counter[bytes | None]]) -> None:
        """`count_digests` counts the live images that still have a path, by digest."""
        count_digests = cache(count_digests)
        self._match_renumbered_photographs()
        self._match_keys(lambda image, file: file.has_new_row and not _are_numbered(file.key))
        self._match_renames(count_digests)
        self._match_keys(lambda image, file: not _are_numbered(file.key))
        self._match_paths(_is_same_image_at_path)
        absent_images = [
            image
            for image in self._images.values()
            if not image.is_present or image.removal_reason is RemovalReason.UNREADABLE
        ]
        self._match_moves(absent_images, count_digests)
        self._match_keys(lambda image, file: not image.is_deleted)

    def _match_renumbered_photographs(self) -> None:
        """The number in `KEY~2` is only a position in its row, so an unchanged file outranks it."""

        def is_in_same_row(image: KnownImage, file: CandidateFile) -> bool:
            return not file.is_new_or_modified and _have_same_row_key(image, file)

        keys_by_path = {path: file.key for path, file in self._files.items() if file.key}
        self._match_paths(
            lambda image, file: (
                (image.is_deleted or _are_numbered(image.key, file.key))
                and is_in_same_row(image, file)
            )
        )
        # If a deleted photograph is now the first, the image that had `KEY` keeps its own file.
        excluded_keys = {
            keys_by_path[path] for path, image in self.matches.items() if image.is_deleted
        }
        if excluded_keys:
            self._match_paths(
                lambda image, file: image.key in excluded_keys and is_in_same_row(image, file)
            )

    def _match_moves(
        self, images: list[KnownImage], count_digests: Callable[[], Counter[bytes | None]]
    ) -> None:
        def accepts_pair(image: KnownImage, file: CandidateFile) -> bool:
            # It may be the copy of a live image, whose own file is about to be deleted.
            is_contested = (
                not (image.is_live or file.has_own_data)
                and (image.is_deleted or _get_path_suffix(2, image) != _get_path_suffix(2, file))
                and count_digests()[image.digest]
            )
            return not is_contested and _is_plausible_move(image, file)

        def accepts_likely_pair(image: KnownImage, file: CandidateFile) -> bool:
            """A file that has just disappeared outranks one that has been missing for longer."""
            is_likely = image.had_file or file.has_own_data or image.path == file.path
            return is_likely and accepts_pair(image, file)

        # The unmodified files are copies that a deletion keeps out.
        for is_modified, accepts in product((True, False), (accepts_likely_pair, accepts_pair)):
            files = (
                file for file in self._files.values() if file.is_new_or_modified == is_modified
            )
            self._match_contents(
                (image for image in images if image.id in self._images), files, accepts
            )
        # Once a deleted image's own file is gone, a modified copy of that stands for it.
        for file in list(self._files.values()):
            image = self._images.get(file.deleted_id or 0)
            if image and not image.is_present and file.is_new_or_modified and not file.has_own_data:
                self._accept(image, file)

    def match_copies(self, copies: Collection[CandidateFile]) -> dict[bytes, KnownImage]:
        """Match missing images to later copies of their files: a move by copying and deleting."""
        matches = {
            file.path: image
            for group in _group_pairs(
                (
                    image
                    for image in self._images.values()
                    if image.is_live and not image.is_present
                ),
                copies,
                lambda item: item.digest,
            )
            for image, file in _pair_identical_files(*group, _is_later_copy)
        }
        for image in matches.values():
            del self._images[image.id]
        return matches

    @property
    def unmatched_images(self) -> list[KnownImage]:
        return list(self._images.values())

    def _accept(self, image: KnownImage, file: CandidateFile) -> None:
        self.matches[file.path] = self._images.pop(image.id)
        del self._files[file.path]

    def _match_keys(self, accepts_pair: Callable[[KnownImage, CandidateFile], bool]) -> None:
        """Of several images with one key, prefer a live one, then a deleted one, then the last."""
        files = {file.key: file for file in self._files.values() if file.key}
        images = [image for image in self._images.values() if image.key in files]
        images.sort(key=lambda image: (not image.is_live, not image.is_deleted, -image.id))
        for image in images:
            file = files.get(image.key or "")
            if file and accepts_pair(image, file) and _can_be_same_image(image, file):
                self._accept(image, files.pop(image.key or ""))

    def _match_paths(self, accepts_pair: Callable[[KnownImage, CandidateFile], bool]) -> None:
        for image in list(self._images.values()):
            file = self._files.get(image.path) if image.is_present else None
            if file and accepts_pair(image, file):
                self._accept(image, file)

    def _match_renames(self, count_digests: Callable[[], Counter[bytes | None]]) -> None:
        """Match the files that were evidently renamed, even if another now has the old path."""
        overwritten_images = [
            image
            for image in self._images.values()
            if image.is_present
            and (file := self._files.get(image.path))
            and file.digest not in (None, image.digest)
        ]
        if overwritten_images:  # A shared digest, as of a placeholder, is no evidence.
            counts = count_digests()
            overwritten_images = [image for image in overwritten_images if counts[image.digest] < 2]
        absent_images = (image for image in self._images.values() if not image.is_present)
        self._match_contents(
            (image for image in (*absent_images, *overwritten_images) if image.modification_time),
            (file for file in self._files.values() if file.is_new_or_modified),
            _can_be_same_image,
            get_group=lambda item: (item.digest, item.modification_time),
        )
        # Files that exchanged their contents were renamed too, whatever their timestamps.
        old_digests = {image.digest for image in overwritten_images}
        self._match_contents(
            (
                image
                for image in overwritten_images
                if image.id in self._images
                and (image.path not in self._files or self._files[image.path].digest in old_digests)
            ),
            (file for file in self._files.values() if file.is_new_or_modified),
            _is_plausible_move,
        )

    def _match_contents(
        self,
        images: Iterable[KnownImage],
        files: Iterable[CandidateFile],
        accepts_pair: Callable[[KnownImage, CandidateFile], bool],
        get_group: Callable[[KnownImage | CandidateFile], Hashable] = lambda item: item.digest,
    ) -> None:
        for identical_images, identical_files in _group_pairs(images, files, get_group):
            for image, file in _pair_identical_files(
                identical_images, identical_files, accepts_pair
            ):
                self._accept(image, file)


def _group_pairs(
    images: Iterable[KnownImage],
    files: Iterable[CandidateFile],
    get_group: Callable[[KnownImage | CandidateFile], Hashable],
) -> list[tuple[list[KnownImage], list[CandidateFile]]]:
    """Return the images and the files of each group that has both."""
    groups: dict[Hashable, tuple[list[KnownImage], list[CandidateFile]]] = defaultdict(
        lambda: ([], [])
    )
    for image in images:
        groups[get_group(image)][0].append(image)
    for file in files if groups else ():
        if group := groups.get(get_group(file)):
            group[1].append(file)
    return [group for group in groups.values() if group[1]]


def _pair_identical_files(
    images: list[KnownImage],
    files: list[CandidateFile],
    accepts_pair: Callable[[KnownImage, CandidateFile], bool],
) -> Iterator[tuple[KnownImage, CandidateFile]]:
    """Yield the pairs that some similarity of their paths or their rows makes unique."""
    if len(images) == len(files) == 1:
        yield from _find_unique_pairs(images, files, accepts_pair)
        return
    max_depth = max(get_relative_path(file.path).count(b"/") for file in files) + 1
    criteria: list[Callable[[KnownImage | CandidateFile], Hashable]] = [
        lambda item: item.path,
        lambda item: repr(item.row_values) if item.row_values else item.path,
        *(partial(_get_path_suffix, depth) for depth in range(max_depth, 0, -1)),
        lambda item: posixpath.dirname(item.path),
        lambda item: isinstance(item, CandidateFile) or item.is_live,
        lambda item: None,
    ]
    for get_group in criteria:
        pairs = [
            pair
            for group in _group_pairs(images, files, get_group)
            for pair in _find_unique_pairs(*group, accepts_pair)
        ]
        yield from pairs
        paired_ids, paired_paths = (
            {image.id for image, _ in pairs},
            {file.path for _, file in pairs},
        )
        images = [image for image in images if image.id not in paired_ids]
        files = [file for file in files if file.path not in paired_paths]
    # Images that have nothing but an id are interchangeable.
    plain_images = (
        image
        for image in sorted(images, key=lambda image: (not image.is_live, image.path))
        if not (image.key or image.row_values or image.is_edited or image.is_deleted)
    )
    plain_files = (file for file in files if not file.has_own_data and file.added_after_id is None)
    yield from (
        pair for pair in zip(plain_images, plain_files, strict=False) if accepts_pair(*pair)
    )


def _get_path_suffix(depth: int, item: KnownImage | CandidateFile) -> tuple[bytes, ...]:
    return tuple(get_relative_path(item.path).split(b"/")[-depth:])


def _find_unique_pairs(
    images: list[KnownImage],
    files: list[CandidateFile],
    accepts_pair: Callable[[KnownImage, CandidateFile], bool],
) -> list[tuple[KnownImage, CandidateFile]]:
    """Return the accepted pairs whose image and whose file are in no other accepted pair."""
    if len(images) * len(files) > _MAX_COMPARED_PAIRS:
        return []
    pairs = [(image, file) for image in images for file in files if accepts_pair(image, file)]
    if len(pairs) < 2:
        return pairs
    counts = Counter[int | bytes](item for image, file in pairs for item in (image.id, file.path))
    return [(image, file) for image, file in pairs if counts[image.id] == counts[file.path] == 1]


def _are_numbered(*keys: str | None) -> bool:
    return all(key and "~" in key and strip_key_number(key) != key for key in keys)


def _have_same_row_key(image: KnownImage, file: CandidateFile) -> bool:
    return image.key is not None and strip_key_number(image.key) == strip_key_number(file.key)


def _can_be_same_image(image: KnownImage, file: CandidateFile) -> bool:
    has_other_key = image.key and file.key and image.key != file.key
    if has_other_key and _are_numbered(image.key, file.key):
        has_other_key = not _have_same_row_key(image, file)
    return not has_other_key and image.required_prefix in (None, get_source_prefix(file.path))


def _compare_rows(image: KnownImage, file: CandidateFile) -> dict[str, bool]:
    """Return whether each identifying value that both rows have is the same in them."""
    old_values, new_values = image.row_values or {}, file.row_values or {}
    return {
        name: value == new_values[name]
        for name, value in old_values.items()
        if name in new_values and is_identifying_value(name, value)
    }


def _is_same_image_at_path(image: KnownImage, file: CandidateFile) -> bool:
    """The path decides, unless a row with mostly other values has taken over a URL."""
    if not _can_be_same_image(image, file):
        # A further photograph becomes the first if no image has the row's own key.
        return _are_numbered(image.key) and _have_same_row_key(image, file)
    if (image.key and file.key) or URL_SCHEME_SEPARATOR.encode() not in file.path:
        return True
    if image.row_values == file.row_values:
        return True
    counts = Counter(_compare_rows(image, file).values())
    return counts[False] <= max(1, counts[True])


def _is_later_copy(image: KnownImage, file: CandidateFile) -> bool:
    return image.id <= (file.added_after_id or 0) and _is_plausible_move(image, file)


def _is_plausible_move(image: KnownImage, file: CandidateFile) -> bool:
    """Return whether the rows allow that `file` is the moved file of `image`, which it equals.

    Two products may share a placeholder, so their labels and their identifying values must agree:
    most of them if the file has kept its name, and otherwise all.
    """
    if not _can_be_same_image(image, file):
        return False
    if not file.has_own_data or (image.key and file.key):
        return True
    old_name, new_name = (
        posixpath.basename(re.split(rb"[?#]", item.path)[0]) for item in (image, file)
    )
    if image.row_values is None:
        return old_name == new_name
    agreements = _compare_rows(image, file)
    min_count = (
        min(len(agreements) // 2 + 1, len(agreements)) if old_name == new_name else len(agreements)
    )
    return (
        agreements.get(LABEL_VALUE_NAME, True)
        and sum(agreements.values()) >= min_count
        and has_variant_values(image.path, file.row_values or {})
        and has_variant_values(file.path, image.row_values)
    )
