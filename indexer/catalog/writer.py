"""Writes to a collection, its images and their contents."""

import secrets
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from serupa.errors import ConflictError
from serupa.indexer.catalog import schema
from serupa.indexer.catalog.batching import KEYS_PARAMETER
from serupa.indexer.catalog.reader import CatalogReader
from serupa.indexer.catalog.records import (
    BLOB_CHUNK_BYTES,
    EmbeddingSpace,
    ImageContent,
    Modality,
    RemovalReason,
    SpaceStage,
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
from serupa.indexer.filtering.inverted_index import FilterIndexWriter
from serupa.indexer.metadata.edits import ImageEdit
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.models.encoders.model import Model

_RETAINED_REVISION_COUNT = 50_000
"""The minimum number of retained tokens. An index file whose token was pruned is rebuilt."""


class CatalogWriter(CatalogReader):
    """The queries and the writes of one write transaction."""

    @property
    def filter_index(self) -> FilterIndexWriter:
        return FilterIndexWriter(self.connection, self.state.notation)

    def _insert_chunks(self, table: sa.Table, data: bytes, **key_columns: Any) -> None:
        for chunk_index, start in enumerate(range(0, len(data), BLOB_CHUNK_BYTES)):
            chunk = data[start : start + BLOB_CHUNK_BYTES]
            self._insert_rows(table, [key_columns | {"chunk_index": chunk_index, "data": chunk}])

    def _update_images(self, values_by_id: Mapping[int, Mapping[str, Any]]) -> None:
        if values_by_id:
            update = images.update().where(images.c.id == sa.bindparam("target_id"))
            self._execute_many(
                update.values(revision=self.state.revision),
                ({"target_id": image_id, **values} for image_id, values in values_by_id.items()),
            )
            self.set_state(last_edit_revision=self.state.revision)

    def get_content_ids_by_image(self, image_ids: Iterable[int]) -> dict[int, int]:
        query = sa.select(images.c.id, images.c.content_id).where(images.c.id.in_(KEYS_PARAMETER))
        return dict(self._select_by_keys(query, image_ids))

    # The collection

    def increment_revision(self, above: int = 0) -> None:
        """Start a revision greater than both the current one and `above`, and lock `state`."""
        self.connection.execute(schema.state.update().values(revision=schema.state.c.revision + 1))
        vars(self).pop("state", None)  # Invalidates the cached property.
        if self.state.revision <= above:
            self.set_state(revision=above + 1)
        revision = self.state.revision
        self._insert_rows(revision_tokens, [{"revision": revision, "token": secrets.randbits(63)}])
        if revision % _RETAINED_REVISION_COUNT == 0:
            is_expired = revision_tokens.c.revision < revision - _RETAINED_REVISION_COUNT
            self.connection.execute(revision_tokens.delete().where(is_expired))

    def set_state(self, **values: Any) -> None:
        self.connection.execute(schema.state.update().values(values))
        self.state = self.state._replace(**values)

    def update_encoder_config(self, **values: Any) -> None:
        """Like `set_state`, but also invalidate the encoders and indexes that readers cache."""
        self.set_state(encoder_config_version=secrets.randbits(63), **values)

    def add_space(self, model: Model, regions: bool, name: str) -> None:
        space_id = secrets.randbits(31)
        row = {
            "id": space_id,
            "name": name,
            "regions": regions,
            "fingerprint": model.fingerprint,
            "model_config": model.config.model_dump_json(),
            "stage": SpaceStage.BACKFILLING,
        }
        self._insert_rows(spaces, [row])
        for modality, graph in (
            (Modality.IMAGE, model.graph),
            (Modality.TEXT, model.text_graph),
            (Modality.VOCABULARY, model.vocabulary),
        ):
            self._insert_chunks(graphs, graph or b"", space_id=space_id, modality=modality)

    def activate_space(self, space: EmbeddingSpace) -> None:
        values = {
            "name": space.name,
            "metric": space.metric,
            "ranking": space.ranking,
            "index_file_number": space.index_file_number,
            "stage": SpaceStage.READY,
        }
        self.connection.execute(spaces.update().where(spaces.c.id == space.id).values(values))
        self.update_encoder_config()

    def set_tuning(self, space_id: int, data: bytes) -> None:
        """Replace the space's serialized `TunedModel`. Empty `data` removes it."""
        is_tuning = graphs.c.modality == Modality.TUNING
        self.connection.execute(graphs.delete().where(graphs.c.space_id == space_id, is_tuning))
        self._insert_chunks(graphs, data, space_id=space_id, modality=Modality.TUNING)
        self.set_state(tuning_version=secrets.randbits(62) + 1)

    def deactivate_spaces(self, space_ids: Collection[int]) -> None:
        if space_ids:
            update = spaces.update().where(spaces.c.id.in_(space_ids))
            self.connection.execute(update.values(stage=SpaceStage.RETIRED))
            self.update_encoder_config()

    def purge_space_batch(self, space_id: int) -> bool:
        """Delete one batch of a retired space's rows. Return False once the space is deleted."""
        if self.vectors.delete_batch(space_id):
            return True
        for column in (spaces.c.id, graphs.c.space_id, schema.feedback_embeddings.c.space_id):
            self._delete_by_keys(column, [space_id])
        return False

    # Contents

    def add_contents(self, image_contents: Iterable[ImageContent]) -> None:
        """Store those of `image_contents` whose digest is new, with thumbnails and vectors."""
        by_digest = {content.digest: content for content in image_contents}
        stored_ids = self.get_content_ids_by_digest(by_digest)
        new_contents = (
            content for digest, content in by_digest.items() if digest not in stored_ids
        )
        contents_by_id = dict(enumerate(new_contents, start=self.state.last_content_id + 1))
        self.set_state(last_content_id=self.state.last_content_id + len(contents_by_id))
        content_rows = (
            {
                "id": content_id,
                "digest": content.digest,
                "width": content.width,
                "height": content.height,
                "decoder_version": self.state.decoder_version,
            }
            for content_id, content in contents_by_id.items()
        )
        self._insert_rows(contents, content_rows)
        thumbnail_rows = (
            {"content_id": content_id, "jpeg": content.thumbnail}
            for content_id, content in contents_by_id.items()
        )
        self._insert_rows(thumbnails, thumbnail_rows)
        self.vectors.add(contents_by_id)

    def update_decoder_version(
        self, content_ids: Collection[int], version: int | None = None
    ) -> None:
        """Set the contents' version to `version`, or else to the collection's."""
        version = self.state.decoder_version if version is None else version
        update = contents.update().where(contents.c.id.in_(KEYS_PARAMETER))
        self.connection.execute(update.values(decoder_version=version), {"keys": list(content_ids)})

    def replace_redecoded_contents(self, redecoded: Sequence[ImageContent]) -> int:
        """Replace the contents with these digests, and return the number of affected images.

        They get new ids, because readers detect new vectors by content id.
        """
        old_ids = self.get_content_ids_by_digest(content.digest for content in redecoded)
        affected_images = list(self.iter_images_by_content_ids(old_ids.values()))
        self._delete_contents(set(old_ids.values()))
        self.add_contents(content for content in redecoded if content.digest in old_ids)
        new_ids = self.get_content_ids_by_digest(old_ids)
        self._update_images(
            {image.id: {"content_id": new_ids[image.digest]} for image in affected_images}
        )
        return len(affected_images)

    def delete_unreferenced_contents(self, content_ids: Collection[int]) -> None:
        """Delete those of `content_ids` that no image references."""
        query = sa.select(images.c.content_id).where(images.c.content_id.in_(KEYS_PARAMETER))
        referenced_ids = {content_id for (content_id,) in self._select_by_keys(query, content_ids)}
        self._delete_contents(set(content_ids) - referenced_ids)

    def _delete_contents(self, content_ids: set[int]) -> None:
        if not content_ids:
            return
        self._delete_by_keys(contents.c.id, content_ids)
        self._delete_by_keys(thumbnails.c.content_id, content_ids)
        self.vectors.delete_by_content_ids(content_ids)
        self.set_state(deleted_content_count=self.state.deleted_content_count + len(content_ids))

    # Images

    def add_images(
        self,
        new_images: Sequence[tuple[int, ImageAttributes]],
        *,
        uploaded: bool = False,
        added_after_id: int | None = None,
    ) -> list[int]:
        """Add an image for each `(content_id, attributes)`, and return the image ids."""
        images_by_id = dict(enumerate(new_images, start=self.state.last_image_id + 1))
        self.set_state(last_image_id=self.state.last_image_id + len(images_by_id))
        self._insert_images(images_by_id, uploaded=uploaded, added_after_id=added_after_id)
        return list(images_by_id)

    def _insert_images(
        self,
        images_by_id: Mapping[int, tuple[int, ImageAttributes]],
        *,
        uploaded: bool,
        added_after_id: int | None = None,
    ) -> None:
        if not images_by_id:
            return
        effective = self._resolve_attributes(
            {image_id: attributes for image_id, (_, attributes) in images_by_id.items()}
        )
        common_values = {
            "uploaded": uploaded,
            "revision": self.state.revision,
            "added_at": int(time.time()),
            "added_after_id": added_after_id,
        }
        rows = (
            {"id": image_id, "content_id": content_id}
            | effective[image_id]._asdict()
            | common_values
            for image_id, (content_id, _) in images_by_id.items()
        )
        self._insert_rows(images, rows)
        self.set_state(last_edit_revision=self.state.revision)
        self.filter_index.index_images(effective, upload_ids=effective if uploaded else ())

    def upsert_upload(
        self, image_id: int | None, digest: bytes, attributes: ImageAttributes, data: bytes
    ) -> int:
        """Add an upload, or replace the upload `image_id` and keep its edit. Return its id.

        The content with `digest` must already be stored.
        """
        content_id = self.get_content_ids_by_digest([digest])[digest]
        if image_id is None:
            [image_id] = self.add_images([(content_id, attributes)], uploaded=True)
        else:
            self.update_attributes({image_id: attributes})
            if self.get_content_ids_by_image([image_id]) == {image_id: content_id}:
                return image_id
            self.replace_contents({image_id: content_id})
            self._delete_by_keys(uploads.c.image_id, [image_id])
        self._insert_chunks(uploads, data, image_id=image_id)
        return image_id

    def update_attributes(self, attributes_by_id: Mapping[int, ImageAttributes]) -> None:
        """Set the unedited attributes, and reapply any edits. Deleted images are skipped."""
        query = sa.select(*images.c["id", "uploaded", "key"]).where(images.c.id.in_(KEYS_PARAMETER))
        rows = self._select_by_keys(query, attributes_by_id)
        # Clear changed keys first, or swapping two keys would violate the unique constraint.
        self._update_images(
            {
                row.id: {"key": None}
                for row in rows
                if row.key not in (None, attributes_by_id[row.id].key)
            }
        )
        effective = self._resolve_attributes({row.id: attributes_by_id[row.id] for row in rows})
        self._update_images(
            {image_id: attributes._asdict() for image_id, attributes in effective.items()}
        )
        self.filter_index.index_images(
            effective, upload_ids={row.id for row in rows if row.uploaded}
        )

    def store_edit(self, image_id: int, edit: ImageEdit) -> None:
        """Replace the image's edit. The caller must then write its unedited attributes."""
        self._delete_by_keys(edits.c.image_id, [image_id])
        if edit.field_names:
            row = {"image_id": image_id, "edit": edit.to_json(), "metadata": {}}
            self._insert_rows(edits, [row])

    def set_edit(self, image_id: int, edit: ImageEdit) -> None:
        unedited = self.get_unedited_attributes([image_id])[image_id]
        self.store_edit(image_id, edit)
        self.update_attributes({image_id: unedited})

    def _resolve_attributes(
        self, unedited: Mapping[int, ImageAttributes]
    ) -> dict[int, ImageAttributes]:
        """Return the attributes with edits applied. Raise ConflictError if a key is taken.

        For each edited image, this also stores the values from `unedited` in `edits`.
        """
        edits_by_id = self.get_edits(unedited)
        rows = (
            {
                "target_id": image_id,
                "label": unedited[image_id].label,
                "metadata": unedited[image_id].metadata,
            }
            for image_id in edits_by_id
        )
        update = edits.update().where(edits.c.image_id == sa.bindparam("target_id"))
        self._execute_many(update, rows)
        effective = dict(unedited)
        for image_id, edit in edits_by_id.items():
            effective[image_id] = edit.apply_to(unedited[image_id])
        keys_by_id = {image_id: image.key for image_id, image in effective.items() if image.key}
        owner_ids = {
            key: owner_id for key, owner_id, _ in self.find_key_owners(keys_by_id.values())
        }
        for image_id, key in keys_by_id.items():
            if owner_ids.setdefault(key, image_id) != image_id:
                raise ConflictError(
                    f"{effective[image_id].path} can't have its key {key!r}, because image "
                    f"{owner_ids[key]} has it now; delete that image first."
                )
        return effective

    def replace_contents(self, content_ids_by_image: Mapping[int, int]) -> None:
        old_content_ids = self.get_content_ids_by_image(content_ids_by_image).values()
        self._update_images(
            {
                image_id: {"content_id": content_id}
                for image_id, content_id in content_ids_by_image.items()
            }
        )
        self.delete_unreferenced_contents({*old_content_ids, *content_ids_by_image.values()})

    def remove_images(
        self, image_ids: Collection[int], reason: RemovalReason = RemovalReason.DELETED
    ) -> None:
        """Delete images. One with a source file keeps a tombstone and its edit; others, nothing."""
        self.delete_unreferenced_contents(self.remove_images_keeping_contents(image_ids, reason))

    def remove_images_keeping_contents(
        self, image_ids: Collection[int], reason: RemovalReason
    ) -> Collection[int]:
        """Like `remove_images`, but keep the contents, and return their ids."""
        files_by_id = {
            file.image_id: file for file in self.files.list_by_image_ids(image_ids) if file.image_id
        }
        unedited = self.get_unedited_attributes(files_by_id)
        self.tombstones.add_tombstones(
            ((files_by_id[image_id], attributes) for image_id, attributes in unedited.items()),
            reason,
        )
        content_ids_by_image = self.get_content_ids_by_image(image_ids)
        existing_ids = content_ids_by_image.keys()
        self.feedback.copy_image_attributes(existing_ids)
        for column in (images.c.id, uploads.c.image_id):
            self._delete_by_keys(column, existing_ids)
        self._delete_by_keys(edits.c.image_id, existing_ids - files_by_id)
        self.filter_index.remove_images(existing_ids)
        return content_ids_by_image.values()

    def restore_images(self, images_by_id: Mapping[int, tuple[int, ImageAttributes]]) -> None:
        """Replace each id's tombstone with an image that has its `(content_id, attributes)`."""
        if images_by_id:
            self.tombstones.delete_by_ids(images_by_id)
            self.files.delete_by_image_ids(images_by_id)  # The caller stores the present ones.
            self._insert_images(images_by_id, uploaded=False)
