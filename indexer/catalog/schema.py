"""The catalog's tables. A change to an SQL name, type or constraint needs a migration.

SQL names belong to the stored format, so some differ from the names in Python. Statements refer to
a column by its `key`, but a `Row`'s attributes and `_asdict()` use the SQL names.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
)

from serupa.indexer.metadata.fields import Metadata, decode_metadata, encode_metadata

ID_TYPE = BigInteger().with_variant(Integer(), "sqlite")

catalog_metadata = MetaData()


class _MetadataJson(TypeDecorator[Metadata]):
    """An image's fields as a JSON object; see `encode_metadata`."""

    impl = JSON
    cache_ok = True

    def process_bind_param(self, value: Metadata | None, dialect: object) -> Any:
        return value and encode_metadata(value)

    def process_result_value(self, value: Any, dialect: object) -> Any:
        return value and decode_metadata(value)


def _make_primary_key(name: str, *, key: str | None = None, index: bool = False) -> Column[int]:
    return Column(name, ID_TYPE, key=key, primary_key=True, autoincrement=False, index=index)


# One row; see `CatalogState`. Every write locks it first, so ids increase in commit order.
state = Table(
    "state",
    catalog_metadata,
    _make_primary_key("id"),
    Column("revision", ID_TYPE, nullable=False),
    Column("last_image", ID_TYPE, nullable=False, key="last_image_id"),
    Column("last_content", ID_TYPE, nullable=False, key="last_content_id"),
    Column("dropped_contents", ID_TYPE, nullable=False, key="deleted_content_count"),
    Column("last_edit", ID_TYPE, nullable=False, key="last_edit_revision"),
    Column("space_id", ID_TYPE, key="default_space_id"),
    Column("lineup", ID_TYPE, nullable=False, server_default="0", key="encoder_config_version"),
    Column("reading", Integer, nullable=False, server_default="1", key="decoder_version"),
    Column("bands", Text, nullable=False, server_default=""),
    Column("tagging", Integer, nullable=False, server_default="0", key="filter_index_version"),
    Column("decimal_mark", Text, nullable=False, server_default=""),
    Column("date_order", Text, nullable=False, server_default=""),
    Column("last_feedback_id", ID_TYPE, nullable=False, server_default="0"),
    Column("tuning_version", ID_TYPE, nullable=False, server_default="0"),
)

# A random token per revision distinguishes this catalog's history from that of a diverged copy.
revision_tokens = Table(
    "changes",
    catalog_metadata,
    _make_primary_key("revision"),
    Column("token", ID_TYPE, nullable=False),
)

# See `EmbeddingSpace`.
spaces = Table(
    "spaces",
    catalog_metadata,
    _make_primary_key("id"),
    Column("regions", Boolean, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("card", Text, nullable=False, key="model_config"),
    Column("name", Text, nullable=False, server_default=""),
    Column("metric", Text, nullable=False, server_default="cosine"),
    Column("stage", Text, nullable=False, server_default="filling"),
    Column("slot", Integer, nullable=False, server_default="0", key="index_file_number"),
    Column("ranking", Text, nullable=False, server_default="plain"),
)

# A space's graphs, vocabulary and tuning, in chunks: they may exceed a database's value limit.
graphs = Table(
    "graphs",
    catalog_metadata,
    _make_primary_key("space_id"),
    Column("takes", Text, primary_key=True, key="modality"),
    _make_primary_key("part", key="chunk_index"),
    Column("data", LargeBinary, nullable=False),
)

# One row per distinct file digest. It is deleted with the last image that references it.
contents = Table(
    "contents",
    catalog_metadata,
    _make_primary_key("id"),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("width", Integer, nullable=False),
    Column("height", Integer, nullable=False),
    # The value of `state.decoder_version` when the file was decoded.
    Column("reading", Integer, nullable=False, server_default="0", key="decoder_version"),
)

thumbnails = Table(
    "thumbnails",
    catalog_metadata,
    _make_primary_key("content_id"),
    Column("jpeg", LargeBinary, nullable=False),
)

# `VectorIdMapper` assigns the ids. `data` is little-endian float32.
vectors = Table(
    "vectors",
    catalog_metadata,
    _make_primary_key("space_id"),
    _make_primary_key("id"),
    *(Column(name, Integer, nullable=False) for name in "xywh"),
    Column("data", LargeBinary, nullable=False),
)

# Only for a space whose model has them, and that has no regions; see `local_descriptors.py`.
local_descriptors = Table(
    "local_descriptors",
    catalog_metadata,
    _make_primary_key("space_id"),
    _make_primary_key("content_id"),
    Column("data", LargeBinary, nullable=False),
)

images = Table(
    "images",
    catalog_metadata,
    _make_primary_key("id"),
    Column("content_id", ID_TYPE, nullable=False, index=True),
    Column("label", Text, index=True),
    Column("uploaded", Boolean, nullable=False),
    Column("path", Text, nullable=False),
    Column("metadata", _MetadataJson, nullable=False),
    Column("key", Text, index=True, unique=True),
    Column("source", Text),
    # In seconds of Unix time.
    Column("added", ID_TYPE, nullable=False, server_default="0", key="added_at"),
    # The last revision that wrote this row.
    Column("revision", ID_TYPE, nullable=False, index=True, server_default="0"),
    Column("row_name", Text),
    # The last image id before the indexing run that added this image.
    Column("added_after_id", ID_TYPE),
)

# The row in `images` has the edit applied. `label` and `metadata` here are the unedited values.
edits = Table(
    "edits",
    catalog_metadata,
    _make_primary_key("image_id"),
    Column("edit", JSON, nullable=False),
    Column("label", Text),
    Column("metadata", _MetadataJson, nullable=False),
)

# An upload's original file, in chunks, so that it can be streamed.
uploads = Table(
    "uploads",
    catalog_metadata,
    _make_primary_key("image_id"),
    _make_primary_key("part", key="chunk_index"),
    Column("data", LargeBinary, nullable=False),
)

# The inverted index: one posting per term and image. See `filtering/inverted_index.py`.
filter_postings = Table(
    "tags",
    catalog_metadata,
    _make_primary_key("tag", key="term_hash"),
    _make_primary_key("image_id", index=True),
    sqlite_with_rowid=False,
)

# The term dictionary of field values: each one's text, and its `TermValue`.
field_values = Table(
    "terms",
    catalog_metadata,
    _make_primary_key("tag", key="term_hash"),
    Column("field", ID_TYPE, nullable=False, key="field_id"),
    Column("text", Text, nullable=False),
    Column("is_numeric_string", Boolean, nullable=False),
    Column("status", Text, nullable=False),
    Column("value", Double),
    Column("utc_value", Double),
    Index("ix_terms_value", "field_id", "value"),
    Index("ix_terms_utc_value", "field_id", "utc_value"),
)

# Every field ever stored: its `FieldDefinition`, and its number of terms with each `TermStatus`.
fields = Table(
    "fields",
    catalog_metadata,
    _make_primary_key("id"),
    Column("name", Text, nullable=False),
    Column("has_lists", Boolean, nullable=False),
    Column("is_ambiguous", Boolean, nullable=False),
    *(
        Column(name, Text, nullable=False)
        for name in ("field_type", "comparison_type", "decimal_mark", "date_order", "unit")
    ),
    Column("is_declared", Boolean, nullable=False),
    *(
        Column(f"{status}_count", ID_TYPE, nullable=False)
        for status in ("parsed", "resolved", "ambiguous", "text")
    ),
)

# See `StoredSource`.
sources = Table(
    "sources",
    catalog_metadata,
    Column("root", LargeBinary, primary_key=True, key="source_prefix"),
    Column("name", Text, nullable=False),
    Column("kind", Text, nullable=False, key="source_type"),
    Column("location", LargeBinary, nullable=False),
    Column("allow_private", Boolean, nullable=False),
    Column("max_download_mb", Double, nullable=False),
    Column("doubted_up_to", ID_TYPE, key="blocked_up_to_image_id"),
    Column("sheet_id", ID_TYPE, key="metadata_table_id"),
    Column("layout", Text, nullable=False, server_default="{}", key="column_mapping"),
    Column("requester_pays", Boolean, nullable=False, server_default=false()),
)

# The sources' files as of the last scan; see `FileRecord`.
files = Table(
    "files",
    catalog_metadata,
    # The qualified path; or, if that is too long for an index, its prefix and its hash.
    Column("path", LargeBinary, primary_key=True, key="path_key"),
    Column("size", ID_TYPE, nullable=False),
    Column("times", Text, nullable=False, key="version_token"),
    Column("digest", LargeBinary),
    Column("image_id", ID_TYPE, index=True),
    Column("problem", Text, key="error_message"),
    Column("state", Text, nullable=False),
    Column("retry", Boolean, nullable=False),
    Column("deleted_id", ID_TYPE),
    Column("retry_token", Text),
    # The qualified path, if it differs from `path_key`.
    Column("long_path", LargeBinary),
)

# The sources' latest metadata tables, which also apply to files that are added later.
metadata_tables = Table(
    "sheet", catalog_metadata, _make_primary_key("id"), Column("content", JSON, nullable=False)
)

# See `Tombstone`.
tombstones = Table(
    "former_images",
    catalog_metadata,
    _make_primary_key("id"),
    Column("cause", Text, nullable=False, key="reason"),
    Column("since", ID_TYPE, nullable=False, key="removed_at"),
    Column("path", LargeBinary, nullable=False, key="qualified_path"),
    Column("size", ID_TYPE, nullable=False),
    Column("digest", LargeBinary, nullable=False, index=True),
    Column("label", Text),
    Column("metadata", _MetadataJson(none_as_null=True)),
    Column("key", Text),
    Column("source", Text),
    Column("row_name", Text),
    Column("removed_source_location", LargeBinary),
    Column("last_size", ID_TYPE),
    Column("last_digest", LargeBinary),
)

# See `StoredFeedback`. The digest is of the original photograph and its box.
feedback = Table(
    "feedback",
    catalog_metadata,
    _make_primary_key("id"),
    Column("digest", LargeBinary, nullable=False, index=True, unique=True),
    Column("added_at", ID_TYPE, nullable=False),
    Column("image_id", ID_TYPE, index=True),
    Column("key", Text),
    Column("label", Text),
)

feedback_photographs = Table(
    "feedback_photographs",
    catalog_metadata,
    _make_primary_key("feedback_id"),
    Column("jpeg", LargeBinary, nullable=False),
)

# A cache: tuning embeds the photographs that a space lacks. `vectors` is little-endian float32.
feedback_embeddings = Table(
    "feedback_embeddings",
    catalog_metadata,
    _make_primary_key("feedback_id"),
    _make_primary_key("space_id"),
    Column("vectors", LargeBinary, nullable=False),
    Column("local_descriptors", LargeBinary, nullable=False),
)

# At most one row; see `indexing_progress.py`.
indexing_progress = Table(
    "activity",
    catalog_metadata,
    _make_primary_key("noted", key="updated_at"),
    Column("stage", Text, nullable=False),
    *(Column(name, ID_TYPE, nullable=False) for name in ("done", "total")),
)
