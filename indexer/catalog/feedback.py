"""Stores feedback: query photographs with their right answers, and their embeddings."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from serupa.indexer.catalog.batching import KEYS_PARAMETER, BatchExecutor
from serupa.indexer.catalog.records import EmbeddingSpace
from serupa.indexer.catalog.schema import (
    feedback,
    feedback_embeddings,
    feedback_photographs,
    images,
)

_STORED_DTYPE = np.dtype("<f4")
_READ_BATCH_SIZE = 500


class Answer(NamedTuple):
    """An image, with its key and label; or any image with a label; or none."""

    image_id: int | None = None
    key: str | None = None
    label: str | None = None


ABSENT = Answer()


class StoredFeedback(NamedTuple):
    id: int
    added_at: int
    """In seconds of Unix time."""
    answer: Answer


class FeedbackRepository(BatchExecutor):
    def list_page(self, after_id: int = 0, limit: int | None = None) -> list[StoredFeedback]:
        query = sa.select(*feedback.c["id", "added_at"], *feedback.c[Answer._fields])
        query = query.where(feedback.c.id > after_id).order_by(feedback.c.id).limit(limit)
        return [
            StoredFeedback(feedback_id, added_at, Answer(*answer))
            for feedback_id, added_at, *answer in self.connection.execute(query)
        ]

    def get_ids_by_digest(self, digests: Iterable[bytes]) -> dict[bytes, int]:
        query = sa.select(*feedback.c["digest", "id"]).where(feedback.c.digest.in_(KEYS_PARAMETER))
        return dict(self._select_by_keys(query, digests))

    def get_photographs(self, feedback_ids: Iterable[int]) -> dict[int, bytes]:
        is_selected = feedback_photographs.c.feedback_id.in_(KEYS_PARAMETER)
        query = sa.select(feedback_photographs).where(is_selected)
        return dict(self._select_by_keys(query, feedback_ids))

    def list_ids_without_embeddings(self, space: EmbeddingSpace) -> list[int]:
        has_embeddings = sa.exists().where(
            feedback_embeddings.c.space_id == space.id,
            feedback_embeddings.c.feedback_id == feedback.c.id,
        )
        return list(self.connection.scalars(sa.select(feedback.c.id).where(~has_embeddings)))

    def iter_embeddings(self, space: EmbeddingSpace) -> Iterator[tuple[int, np.ndarray, bytes]]:
        """Yield each feedback id with a vector for each view, and its local descriptors."""
        query = sa.select(*feedback_embeddings.c["feedback_id", "vectors", "local_descriptors"])
        query = query.where(feedback_embeddings.c.space_id == space.id)
        rows = self.connection.execute(query.execution_options(yield_per=_READ_BATCH_SIZE))
        for feedback_id, data, descriptors in rows:
            vectors = np.frombuffer(data, _STORED_DTYPE).reshape(-1, space.model_config.dimension)
            yield feedback_id, vectors, descriptors

    def add(self, record: StoredFeedback, digest: bytes, jpeg: bytes) -> None:
        row = {"id": record.id, "added_at": record.added_at, "digest": digest}
        self._insert_rows(feedback, [row | record.answer._asdict()])
        self._insert_rows(feedback_photographs, [{"feedback_id": record.id, "jpeg": jpeg}])

    def set_answer(self, feedback_id: int, answer: Answer) -> None:
        update = feedback.update().where(feedback.c.id == feedback_id)
        self.connection.execute(update.values(answer._asdict()))

    def add_embeddings(
        self, space_id: int, embeddings_by_id: Mapping[int, tuple[np.ndarray, bytes]]
    ) -> None:
        """Store the vectors and descriptors of each feedback that exists and has none yet."""
        query = sa.select(feedback.c.id).where(
            feedback.c.id.in_(KEYS_PARAMETER),
            ~sa.exists().where(
                feedback_embeddings.c.space_id == space_id,
                feedback_embeddings.c.feedback_id == feedback.c.id,
            ),
        )
        rows = (
            {
                "space_id": space_id,
                "feedback_id": feedback_id,
                "vectors": embeddings_by_id[feedback_id][0].astype(_STORED_DTYPE).tobytes(),
                "local_descriptors": embeddings_by_id[feedback_id][1],
            }
            for (feedback_id,) in self._select_by_keys(query, embeddings_by_id)
        )
        self._insert_rows(feedback_embeddings, rows)

    def copy_image_attributes(self, image_ids: Collection[int]) -> None:
        """Give the feedback on these images their current key and label, before their removal."""
        values = {
            name: sa.select(images.c[name])
            .where(images.c.id == feedback.c.image_id)
            .scalar_subquery()
            for name in ("key", "label")
        }
        query = sa.select(feedback.c.id).where(feedback.c.image_id.in_(KEYS_PARAMETER))
        self._execute_many(
            feedback.update().where(feedback.c.id == sa.bindparam("target_id")).values(values),
            ({"target_id": row.id} for row in self._select_by_keys(query, image_ids)),
        )

    def delete_by_ids(self, feedback_ids: Collection[int]) -> None:
        for table in (feedback_embeddings, feedback_photographs):
            self._delete_by_keys(table.c.feedback_id, feedback_ids)
        self._delete_by_keys(feedback.c.id, feedback_ids)
