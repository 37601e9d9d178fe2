"""Queries on a collection, its images and their contents."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from io import BytesIO
from itertools import batched
from typing import Any

import sqlalchemy as sa

from serupa.errors import ConflictError, NotFoundError
from serupa.indexer.catalog import schema
from serupa.indexer.catalog.batching import KEYS_PARAMETER, MAX_SQL_PARAMETERS, BatchExecutor
from serupa.indexer.catalog.feedback import FeedbackRepository
from serupa.indexer.catalog.files import FileRepository
from serupa.indexer.catalog.records import (
    BLOB_CHUNK_BYTES,
    CatalogState,
    EmbeddingSpace,
    ImageRecord,
    Modality,
    SpaceStage,
    find_space,
)
from serupa.indexer.catalog.schema import (
    contents,
    edits,
    graphs,
    images,
    revision_tokens,
    spaces,
    thumbnails,
    uploads,
)
from serupa.indexer.catalog.tombstones import TombstoneRepository
from serupa.indexer.catalog.vectors import VectorRepository
from serupa.indexer.filtering.filters import MATCH_ALL, Filter
from serupa.indexer.filtering.parser import FieldResolver, Predicate, compile_predicates
from serupa.indexer.filtering.sql import build_name_condition, build_postfilter, build_prefilter
from serupa.indexer.filtering.stored_fields import StoredField, read_fields
from serupa.indexer.metadata.edits import ImageEdit
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.models.encoders.model import Model, parse_model_config

_POSTFILTER_PAGE_COUNT = 16
"""The id range that `list_images` postfilters before it falls back to a prefilter, in pages."""

# Every search runs these statements, so they are built once.
_SELECT_STATE = sa.select(*schema.state.c[CatalogState._fields])
_SELECT_REVISION_TOKENS = sa.select(revision_tokens).where(
    revision_tokens.c.revision.between(sa.bindparam("first"), sa.bindparam("last"))
)
_SELECT_IMAGES = sa.select(
    *images.c["id", "content_id", "path", "label", "metadata", "uploaded"],
    *contents.c["width", "height", "digest"],
    *images.c["key", "source"],
    edits.c.edit,
).select_from(
    images.join(contents, images.c.content_id == contents.c.id).outerjoin(
        edits, edits.c.image_id == images.c.id
    )
)
_SELECT_IMAGES_BY_CONTENT_IDS = _SELECT_IMAGES.where(images.c.content_id.in_(KEYS_PARAMETER))
_SELECT_CONTENT_IDS_BY_LABEL = (
    sa.select(images.c.content_id)
    .where(images.c.label == sa.bindparam("label"))
    .order_by(images.c.id)
    .limit(sa.bindparam("limit"))
)

# It also matches the digest, because the catalog may be replaced between two chunks.
_SELECT_UPLOAD_CHUNK = sa.select(uploads.c.data).where(
    uploads.c.image_id == sa.bindparam("image_id"),
    uploads.c.chunk_index == sa.bindparam("chunk_index"),
    images.c.id == uploads.c.image_id,
    contents.c.id == images.c.content_id,
    contents.c.digest == sa.bindparam("digest"),
)


def _to_image_record(row: Sequence[Any]) -> ImageRecord:
    *values, edit = row
    edited_fields = tuple(ImageEdit.from_json(edit).field_names) if edit else ()
    return ImageRecord(*values, edited=edited_fields)  # type: ignore[misc]


_SELECT_VOCABULARY_PART = sa.select(
    sa.func.substr(
        graphs.c.data,
        sa.bindparam("first", type_=sa.Integer),
        sa.bindparam("length", type_=sa.Integer),
    )
).where(
    graphs.c.space_id.in_(
        sa.select(spaces.c.id).where(spaces.c.fingerprint == sa.bindparam("fingerprint"))
    ),
    graphs.c.modality == Modality.VOCABULARY,
    graphs.c.chunk_index == sa.bindparam("chunk"),
)


class CatalogReader(BatchExecutor):
    """The queries of one transaction. Under snapshot isolation, all of them see one revision."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(connection)
        self.vectors = VectorRepository(connection)
        self.files = FileRepository(connection)
        self.tombstones = TombstoneRepository(connection)
        self.feedback = FeedbackRepository(connection)

    # The collection

    @cached_property
    def state(self) -> CatalogState:
        return CatalogState(*self.connection.execute(_SELECT_STATE).one())

    def get_revision_token(self, revision: int) -> int | None:
        return self.get_revision_tokens(revision, revision).get(revision)

    def get_revision_tokens(self, first: int, last: int) -> dict[int, int]:
        """Return the token of each retained revision from `first` to `last`, inclusive."""
        parameters = {"first": first, "last": last}
        return dict(self.connection.execute(_SELECT_REVISION_TOKENS, parameters).all())

    def list_spaces(self, stage: SpaceStage = SpaceStage.READY) -> list[EmbeddingSpace]:
        """Return the spaces in `stage`, the default space first."""
        query = sa.select(
            *spaces.c["id", "name", "metric", "ranking", "index_file_number", "regions"],
            *spaces.c["fingerprint", "model_config"],
        )
        query = query.where(spaces.c.stage == stage).order_by(spaces.c.index_file_number)
        stored_spaces = (
            EmbeddingSpace(*values, parse_model_config(config_json))  # type: ignore[call-arg]
            for *values, config_json in self.connection.execute(query)
        )
        return sorted(stored_spaces, key=lambda space: space.id != self.state.default_space_id)

    def get_space(self, name: str | None = None) -> EmbeddingSpace:
        return find_space(self.list_spaces(), name)

    def load_image_model(self, space: EmbeddingSpace) -> Model:
        """Return the space's model without its text graph."""
        return Model(space.model_config, self.read_graph(space, Modality.IMAGE) or None)

    def load_full_model(self, space: EmbeddingSpace) -> Model:
        return replace(
            self.load_image_model(space),
            text_graph=self.read_graph(space, Modality.TEXT),
            vocabulary=self.read_graph(space, Modality.VOCABULARY),
        )

    def read_graph(self, space: EmbeddingSpace, modality: Modality) -> bytes:
        """Return the serialized ONNX graph for `modality`, or b"" if the space has none."""
        query = sa.select(graphs.c.data).where(
            graphs.c.space_id == space.id, graphs.c.modality == modality
        )
        query = query.order_by(graphs.c.chunk_index).execution_options(yield_per=32)
        buffer = BytesIO()
        buffer.writelines(self.connection.scalars(query))
        return buffer.getvalue()

    def list_tuned_space_ids(self) -> set[int]:
        query = sa.select(graphs.c.space_id).where(graphs.c.modality == Modality.TUNING)
        return set(self.connection.scalars(query))

    def read_vocabulary_range(self, fingerprint: str, byte_range: range) -> bytes:
        """Read a part of the vocabulary of the model that has `fingerprint`."""
        data = b""
        while (start := byte_range.start + len(data)) < byte_range.stop:
            chunk_index, offset = divmod(start, BLOB_CHUNK_BYTES)
            parameters = {"fingerprint": fingerprint, "chunk": chunk_index, "first": offset + 1}
            parameters["length"] = byte_range.stop - start
            if not (part := self.connection.scalar(_SELECT_VOCABULARY_PART, parameters)):
                raise ConflictError("The encoder was removed during the search; search again.")
            data += part
        return data

    @cached_property
    def fields(self) -> dict[str, StoredField]:
        return read_fields(self.connection, self.state.notation)

    def compile_filter(self, image_filter: Filter) -> tuple[Predicate, ...]:
        """Return the filter's predicates. Raise if it names an unknown or a private field."""
        has_fields = image_filter.exact_values or image_filter.expressions
        fields = self.fields if has_fields else {}
        return compile_predicates(image_filter, FieldResolver(fields, image_filter.public_fields))

    def count_images(self) -> int:
        return self.connection.execute(sa.select(sa.func.count()).select_from(images)).scalar_one()

    def count_images_by_label(self) -> dict[str | None, int]:
        query = sa.select(images.c.label, sa.func.count()).group_by(images.c.label)
        return dict(self.connection.execute(query).all())

    # Images

    def get_image(self, image_id: int) -> ImageRecord:
        row = self.connection.execute(_SELECT_IMAGES.where(images.c.id == image_id)).first()
        if row is None:
            raise NotFoundError(f"There is no image {image_id}; it may have been deleted.")
        return _to_image_record(row)

    def get_images(self, image_ids: Iterable[int]) -> list[ImageRecord]:
        """Return the records of those of `image_ids` that exist."""
        query = _SELECT_IMAGES.where(images.c.id.in_(KEYS_PARAMETER)).order_by(images.c.id)
        return list(map(_to_image_record, self._select_by_keys(query, image_ids)))

    def find_image_by_key(self, key: str) -> ImageRecord | None:
        row = self.connection.execute(_SELECT_IMAGES.where(images.c.key == key)).first()
        return _to_image_record(row) if row else None

    def find_recent_copies(self, digests: Iterable[bytes], since: float) -> dict[int, int]:
        """Return `added_after_id` by id, for unedited images with `digests` added after `since`.

        `since` is a Unix time.
        """
        query = sa.select(images.c.id, images.c.added_after_id).where(
            contents.c.digest.in_(KEYS_PARAMETER),
            images.c.content_id == contents.c.id,
            images.c.added_after_id > 0,
            images.c.added_at > int(since),
            ~sa.exists().where(edits.c.image_id == images.c.id),
        )
        return dict(self._select_by_keys(query, digests))

    def find_source_images(self, paths: Collection[str]) -> list[tuple[int, str]]:
        """Return `(image_id, path)` for each source image with one of `paths`, by a table scan."""
        query = sa.select(images.c.id, images.c.path).where(~images.c.uploaded)
        rows = self.connection.execute(query.execution_options(yield_per=MAX_SQL_PARAMETERS))
        return [(image_id, path) for image_id, path in rows if path in paths]

    def list_images(
        self, after_id: int, limit: int, image_filter: Filter = MATCH_ALL, name: str | None = None
    ) -> list[ImageRecord]:
        """Return up to `limit` matching images after `after_id` (keyset pagination).

        `name` is a substring of the key or the path.
        """
        predicates = self.compile_filter(image_filter)
        query = _SELECT_IMAGES.where(images.c.id > after_id).order_by(images.c.id).limit(limit)
        if name:
            query = query.where(
                build_name_condition(name, image_filter.public_fields, self.connection.dialect)
            )
        # For an unselective filter, a postfilter on the next ids is faster than a prefilter.
        postfiltered = query.where(
            images.c.id <= after_id + _POSTFILTER_PAGE_COUNT * limit, *build_postfilter(predicates)
        )
        rows = self.connection.execute(postfiltered).all()
        if len(rows) < limit:
            prefiltered = query.where(*build_prefilter(predicates, self.connection))
            rows = self.connection.execute(prefiltered).all()
        return list(map(_to_image_record, rows))

    def list_matching_ids(self, image_filter: Filter) -> list[int]:
        """Return the ids of the images that match, in no particular order."""
        return list(self.connection.scalars(self.build_image_id_query(image_filter)))

    def build_image_id_query(self, image_filter: Filter) -> sa.Select[int]:
        conditions = build_prefilter(self.compile_filter(image_filter), self.connection)
        return sa.select(images.c.id).where(*conditions)

    def iter_images_by_content_ids(
        self, content_ids: Iterable[int], image_filter: Filter = MATCH_ALL
    ) -> Iterator[ImageRecord]:
        query = _SELECT_IMAGES_BY_CONTENT_IDS
        if conditions := build_postfilter(self.compile_filter(image_filter)):
            query = query.where(*conditions)
        for batch in batched(content_ids, MAX_SQL_PARAMETERS):
            yield from map(_to_image_record, self.connection.execute(query, {"keys": batch}))

    def filter_content_ids(self, content_ids: Iterable[int], image_filter: Filter) -> set[int]:
        """Return those of `content_ids` that a matching image references."""
        query = sa.select(images.c.content_id).where(
            images.c.content_id.in_(KEYS_PARAMETER),
            *build_postfilter(self.compile_filter(image_filter)),
        )
        return {content_id for (content_id,) in self._select_by_keys(query, content_ids)}

    def list_content_ids_by_label(self, label: str, limit: int) -> list[int]:
        """Return the contents of the first images with `label`."""
        return list(
            self.connection.scalars(_SELECT_CONTENT_IDS_BY_LABEL, {"label": label, "limit": limit})
        )

    def get_content_labels(self, content_ids: Iterable[int]) -> list[tuple[int, int, str]]:
        """Return `(content_id, image_id, label)` of each content's first and last labeled image."""
        id_queries = (
            sa.select(aggregate(images.c.id))
            .where(images.c.content_id.in_(KEYS_PARAMETER), images.c.label.is_not(None))
            .group_by(images.c.content_id)
            for aggregate in (sa.func.min, sa.func.max)
        )
        query = sa.select(*images.c["content_id", "id", "label"]).where(
            images.c.id.in_(sa.union(*id_queries))
        )
        return self._select_by_keys(query, content_ids)

    def get_unedited_attributes(self, image_ids: Collection[int]) -> dict[int, ImageAttributes]:
        """Return the attributes from the path, the metadata table or the upload, without edits."""
        image_query = sa.select(images.c.id, *images.c[ImageAttributes._fields])
        rows = self._select_by_keys(image_query.where(images.c.id.in_(KEYS_PARAMETER)), image_ids)
        attributes = {image_id: ImageAttributes(*values) for image_id, *values in rows}
        edit_query = sa.select(*edits.c["image_id", "label", "metadata"]).where(
            edits.c.image_id.in_(KEYS_PARAMETER)
        )
        for image_id, label, metadata in self._select_by_keys(edit_query, attributes):
            attributes[image_id] = attributes[image_id]._replace(label=label, metadata=metadata)
        return attributes

    def get_edits(self, image_ids: Iterable[int]) -> dict[int, ImageEdit]:
        query = sa.select(edits.c.image_id, edits.c.edit).where(
            edits.c.image_id.in_(KEYS_PARAMETER)
        )
        rows = self._select_by_keys(query, image_ids)
        return {image_id: ImageEdit.from_json(edit) for image_id, edit in rows}

    def find_key_owners(self, keys: Iterable[str]) -> list[tuple[str, int, str | None]]:
        """Return `(key, image_id, source)` for each of `keys` that is in use."""
        query = sa.select(*images.c["key", "id", "source"]).where(images.c.key.in_(KEYS_PARAMETER))
        return self._select_by_keys(query, keys)

    def read_upload_chunk(self, image: ImageRecord, chunk_index: int) -> bytes:
        parameters = {"image_id": image.id, "digest": image.digest, "chunk_index": chunk_index}
        if (data := self.connection.scalar(_SELECT_UPLOAD_CHUNK, parameters)) is None:
            raise NotFoundError(f"Image {image.id} has been deleted.")
        return bytes(data)

    def get_upload_sizes(self, image_ids: Iterable[int]) -> dict[int, int]:
        query = sa.select(uploads.c.image_id, sa.func.sum(sa.func.length(uploads.c.data)))
        query = query.where(uploads.c.image_id.in_(KEYS_PARAMETER)).group_by(uploads.c.image_id)
        return dict(self._select_by_keys(query, image_ids))

    # Contents

    def get_content_ids_by_digest(self, digests: Iterable[bytes]) -> dict[bytes, int]:
        query = sa.select(contents.c.digest, contents.c.id).where(
            contents.c.digest.in_(KEYS_PARAMETER)
        )
        return dict(self._select_by_keys(query, digests))

    def list_shared_content_ids(self) -> list[int]:
        """Return the ids of the contents that more than one image references."""
        query = sa.select(images.c.content_id).group_by(images.c.content_id)
        return list(self.connection.scalars(query.having(sa.func.count() > 1)))

    def get_outdated_contents(self) -> dict[int, int]:
        """Return the `decoder_version` of each content that has an earlier one, by its id."""
        query = sa.select(contents.c.id, contents.c.decoder_version).where(
            contents.c.decoder_version < self.state.decoder_version
        )
        return dict(self.connection.execute(query.order_by(contents.c.id)).all())

    def get_thumbnails(self, content_ids: Iterable[int]) -> dict[int, bytes]:
        query = sa.select(thumbnails).where(thumbnails.c.content_id.in_(KEYS_PARAMETER))
        return dict(self._select_by_keys(query, content_ids))

    def get_thumbnail(self, content_id: int) -> bytes:
        query = sa.select(thumbnails.c.jpeg).where(thumbnails.c.content_id == content_id)
        return bytes(self.connection.execute(query).scalar_one())

    def list_content_ids(self) -> list[int]:
        return list(self.connection.scalars(sa.select(contents.c.id).order_by(contents.c.id)))

    def iter_thumbnails(self) -> Iterable[bytes]:
        """Yield every thumbnail, in content id order."""
        query = sa.select(thumbnails.c.jpeg).order_by(thumbnails.c.content_id)
        return self.connection.scalars(query.execution_options(yield_per=256))
