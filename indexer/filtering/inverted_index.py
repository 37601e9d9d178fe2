"""Maintains the inverted index that filters query: one posting for each term of each image."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import batched

import numpy as np
import sqlalchemy as sa

from serupa.indexer.catalog.batching import KEYS_PARAMETER, BatchExecutor
from serupa.indexer.catalog.schema import filter_postings, images
from serupa.indexer.filtering.field_types import Notation
from serupa.indexer.filtering.stored_fields import read_fields
from serupa.indexer.filtering.term_dictionary import TermDictionary
from serupa.indexer.filtering.terms import hash_label_and_directory_terms, hash_value_term
from serupa.indexer.metadata.fields import ImageAttributes, get_value_strings

FILTER_INDEX_VERSION = 2
"""Increment it, and add a migration, when the parsing of values changes."""

_IMAGE_BATCH_SIZE = 50_000

_SELECT_POSTINGS_BY_IMAGE_IDS = sa.select(*filter_postings.c["term_hash", "image_id"]).where(
    filter_postings.c.image_id.in_(KEYS_PARAMETER)
)
_DELETE_POSTING = filter_postings.delete().where(
    filter_postings.c.term_hash == sa.bindparam("term_hash"),
    filter_postings.c.image_id == sa.bindparam("image_id"),
)


class _ValueHashCache(dict[tuple[str, str, type], int]):
    """Memoizes `hash_value_term`, keyed by `(field_name, text, type(text))`."""

    def __missing__(self, key: tuple[str, str, type]) -> int:
        return self.setdefault(key, hash_value_term(key[0], key[1]))


class FilterIndexWriter(BatchExecutor):
    """Writes the postings, and keeps `dictionary` consistent with them."""

    def __init__(self, connection: sa.Connection, notation: Notation) -> None:
        super().__init__(connection)
        self._notation, self.dictionary = notation, TermDictionary(connection, notation)

    def index_images(
        self, attributes_by_id: Mapping[int, ImageAttributes], upload_ids: Collection[int]
    ) -> None:
        """Update the images' postings. Those in `upload_ids` get no directory terms."""
        for batch in batched(attributes_by_id.items(), _IMAGE_BATCH_SIZE):
            self._index_batch(dict(batch), upload_ids)

    def _index_batch(
        self, attributes_by_id: Mapping[int, ImageAttributes], upload_ids: Collection[int]
    ) -> None:
        stored_hashes: dict[int, set[int]] = defaultdict(set)
        for term_hash, image_id in self._select_by_keys(
            _SELECT_POSTINGS_BY_IMAGE_IDS, attributes_by_id
        ):
            stored_hashes[image_id].add(term_hash)
        value_hashes = _ValueHashCache()
        stale_postings: list[tuple[int, int]] = []
        posting_hashes: list[int] = []
        posting_image_ids: list[int] = []
        for image_id, image in attributes_by_id.items():
            old_hashes = stored_hashes.pop(image_id, set())
            new_hashes = hash_label_and_directory_terms(image, uploaded=image_id in upload_ids)
            new_hashes.update(
                [
                    value_hashes[name, text, type(text)]
                    for name, value in image.metadata.items()
                    for text in get_value_strings(value)
                ]
            )
            stale_postings += [(term_hash, image_id) for term_hash in old_hashes - new_hashes]
            added_hashes = new_hashes - old_hashes
            posting_hashes += added_hashes
            posting_image_ids += [image_id] * len(added_hashes)
        postings = np.array([posting_hashes, posting_image_ids], np.int64).T
        # Insert in key order, to avoid random access to the B-tree's pages.
        postings = postings[postings[:, 0].argsort(kind="stable")]
        self._insert_flat_values(filter_postings, postings.ravel().tolist())
        self.dictionary.register_fields(image.metadata for image in attributes_by_id.values())
        self.dictionary.add_terms({term_hash: key[:2] for key, term_hash in value_hashes.items()})
        self._delete_postings(stale_postings)

    def remove_images(self, image_ids: Collection[int]) -> None:
        for batch in batched(image_ids, _IMAGE_BATCH_SIZE):
            rows = self._select_by_keys(_SELECT_POSTINGS_BY_IMAGE_IDS, batch)
            self._delete_postings(list(map(tuple, rows)))

    def upgrade_index(self, stored_version: int) -> None:
        """Evaluate every value again. At `stored_version` 0, values have no postings yet."""
        if not stored_version:
            self._index_all_images()
        for field in read_fields(self.connection, self._notation).values():
            self.dictionary.redefine_field(field, field.own_definition)

    def _index_all_images(self) -> None:
        query = sa.select(*images.c["id", "uploaded", "path", "label", "metadata"])
        query = query.order_by(images.c.id).limit(_IMAGE_BATCH_SIZE)
        last_id = 0
        while rows := self.connection.execute(query.where(images.c.id > last_id)).all():
            self.index_images(
                {row.id: ImageAttributes(row.path, row.label, row.metadata) for row in rows},
                upload_ids={row.id for row in rows if row.uploaded},
            )
            last_id = rows[-1].id

    def _delete_postings(self, postings: list[tuple[int, int]]) -> None:
        """Delete the postings, and then the dictionary's terms that have none left."""
        self._execute_many(
            _DELETE_POSTING,
            (
                {"term_hash": term_hash, "image_id": image_id}
                for term_hash, image_id in sorted(postings)
            ),
        )
        self.dictionary.delete_unreferenced_terms({term_hash for term_hash, _ in postings})
