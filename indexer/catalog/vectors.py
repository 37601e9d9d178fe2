"""Stores the vectors and the local descriptors of every embedding space."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa

from serupa.indexer.catalog.batching import KEYS_PARAMETER, BatchExecutor
from serupa.indexer.catalog.records import EmbeddingSpace, ImageContent, StoredVectors
from serupa.indexer.catalog.schema import contents, images, local_descriptors, spaces, vectors
from serupa.indexer.vectors.ids import VectorIdMapper

_STORED_DTYPE = np.dtype("<f4")
_BLOCK_BYTES = 8 << 20
_DELETE_BATCH_SIZE = 20_000

# Every search runs these statements, so they are built once.
_SELECT_BY_SPACE = sa.select(*vectors.c["id", "data", "x", "y", "w", "h"]).where(
    vectors.c.space_id == sa.bindparam("space_id")
)
_SELECT_BY_IDS = _SELECT_BY_SPACE.where(vectors.c.id.in_(KEYS_PARAMETER))
_SELECT_DESCRIPTORS = sa.select(*local_descriptors.c["content_id", "data"]).where(
    local_descriptors.c.space_id == sa.bindparam("space_id"),
    local_descriptors.c.content_id.in_(KEYS_PARAMETER),
)


class VectorRepository(BatchExecutor):
    def get_by_ids(self, space: EmbeddingSpace, vector_ids: Iterable[int]) -> StoredVectors:
        rows = self._select_by_keys(_SELECT_BY_IDS, vector_ids, space_id=space.id)
        return _to_stored_vectors(rows, space)

    def get_global_vectors(
        self, space: EmbeddingSpace, content_ids: Iterable[int]
    ) -> dict[int, np.ndarray]:
        """Return the whole-image vector of each existing content, in content id order."""
        id_mapper = space.id_mapper
        stored = self.get_by_ids(space, set(map(id_mapper.get_first_vector_id, content_ids)))
        found_ids = id_mapper.to_content_ids(stored.ids)
        return {int(found_ids[index]): stored.data[index] for index in found_ids.argsort()}

    def get_local_descriptors(self, space: EmbeddingSpace, content_ids: list[int]) -> list[bytes]:
        """Return the packed descriptors of each content, or b"" for one that has none."""
        rows = dict(self._select_by_keys(_SELECT_DESCRIPTORS, content_ids, space_id=space.id))
        return [rows.get(content_id, b"") for content_id in content_ids]

    def list_ids(self, space: EmbeddingSpace) -> np.ndarray:
        query = sa.select(vectors.c.id).where(vectors.c.space_id == space.id)
        vector_ids = self.connection.scalars(query.execution_options(yield_per=5000))
        return np.fromiter(vector_ids, np.int64)

    def count_vectors(self, space: EmbeddingSpace) -> int:
        query = sa.select(sa.func.count()).where(vectors.c.space_id == space.id)
        return self.connection.execute(query).scalar_one()

    def iter_blocks(
        self, space: EmbeddingSpace, after_content_id: int = 0
    ) -> Iterator[StoredVectors]:
        """Yield the vectors of the contents after `after_content_id`, in id order, in blocks."""
        row_count = max(1, _BLOCK_BYTES // (space.model_config.dimension * _STORED_DTYPE.itemsize))
        query = _SELECT_BY_SPACE.where(vectors.c.id >= sa.bindparam("first_id"))
        query = query.order_by(vectors.c.id).limit(row_count)
        parameters = {
            "space_id": space.id,
            "first_id": space.id_mapper.get_first_vector_id(after_content_id + 1),
        }
        while rows := self.connection.execute(query, parameters).all():
            yield _to_stored_vectors(rows, space)
            parameters["first_id"] = rows[-1].id + 1

    def get_all_image_vectors(
        self, space: EmbeddingSpace, image_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of all `image_count` images in order, and their whole-image vectors."""
        is_global = vectors.c.id == space.id_mapper.get_first_vector_id(images.c.content_id)
        query = sa.select(images.c.id, vectors.c.data).order_by(images.c.id)
        query = query.join_from(images, vectors, is_global & (vectors.c.space_id == space.id))
        image_ids = np.empty(image_count, np.int64)
        matrix = np.empty((image_count, space.model_config.dimension), np.float32)
        rows = self.connection.execute(query.execution_options(yield_per=1000))
        for index, (image_id, data) in enumerate(rows):
            image_ids[index], matrix[index] = image_id, np.frombuffer(data, _STORED_DTYPE)
        return image_ids, matrix

    def find_missing(self, space: EmbeddingSpace, after_content_id: int = 0) -> list[int]:
        """Return the ids of the contents after `after_content_id` that lack vectors in `space`."""
        has_vectors = sa.exists().where(
            vectors.c.space_id == space.id,
            vectors.c.id == space.id_mapper.get_first_vector_id(contents.c.id),
        )
        query = sa.select(contents.c.id).where(contents.c.id > after_content_id, ~has_vectors)
        return list(self.connection.scalars(query.order_by(contents.c.id)))

    def add(self, contents_by_id: Mapping[int, ImageContent]) -> None:
        id_mappers = self._get_id_mappers()
        rows = (
            {"space_id": space_id, "id": vector_id, "data": vector.astype(_STORED_DTYPE).tobytes()}
            | box._asdict()
            for content_id, content in contents_by_id.items()
            for space_id, embeddings in content.embeddings_by_space.items()
            for vector_id, box, vector in zip(
                id_mappers[space_id].get_vector_id_range(content_id),
                embeddings.boxes,
                embeddings.vectors,
                strict=False,
            )
        )
        self._insert_rows(vectors, rows)
        descriptor_rows = (
            {"space_id": space_id, "content_id": content_id, "data": embeddings.local_descriptors}
            for content_id, content in contents_by_id.items()
            for space_id, embeddings in content.embeddings_by_space.items()
            if embeddings.local_descriptors
        )
        self._insert_rows(local_descriptors, descriptor_rows)

    def delete_by_content_ids(self, content_ids: Collection[int]) -> None:
        is_in_range = vectors.c.id.between(sa.bindparam("first_id"), sa.bindparam("last_id"))
        for space_id, id_mapper in self._get_id_mappers().items():
            id_ranges = map(id_mapper.get_vector_id_range, content_ids)
            self._execute_many(
                vectors.delete().where(vectors.c.space_id == space_id, is_in_range),
                ({"first_id": id_range[0], "last_id": id_range[-1]} for id_range in id_ranges),
            )
            self._execute_many(
                local_descriptors.delete().where(
                    local_descriptors.c.space_id == space_id,
                    local_descriptors.c.content_id == sa.bindparam("id"),
                ),
                ({"id": content_id} for content_id in content_ids),
            )

    def delete_batch(self, space_id: int) -> bool:
        """Delete one batch of the space's rows, and return whether it had any."""
        for id_column in (vectors.c.id, local_descriptors.c.content_id):
            is_in_space = id_column.table.c.space_id == space_id
            batch_ids = sa.select(id_column).where(is_in_space).limit(_DELETE_BATCH_SIZE)
            delete = id_column.table.delete().where(is_in_space, id_column.in_(batch_ids))
            if self.connection.execute(delete).rowcount:
                return True
        return False

    def _get_id_mappers(self) -> dict[int, VectorIdMapper]:
        rows = self.connection.execute(sa.select(*spaces.c["id", "regions"]))
        return {space_id: VectorIdMapper(has_regions) for space_id, has_regions in rows}


def _to_stored_vectors(rows: Sequence[Any], space: EmbeddingSpace) -> StoredVectors:
    data = np.frombuffer(b"".join([row[1] for row in rows]), _STORED_DTYPE)
    vector_ids = np.array([row[0] for row in rows], np.int64)
    return StoredVectors(
        vector_ids, data.reshape(-1, space.model_config.dimension), [row[2:] for row in rows]
    )
