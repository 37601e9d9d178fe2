"""Migrates a catalog from format 1 to format 2.

Statements use the SQL names; `indexer/catalog/schema.py` maps them to the names in Python.
"""

import json
import re
import secrets
import time

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID_TYPE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
CHUNK_BYTES = 128 << 10


def _make_primary_key(name: str) -> sa.Column[int]:
    return sa.Column(name, ID_TYPE, primary_key=True, autoincrement=False)


def _make_chunk_rows(data: bytes, **key_columns: object) -> list[dict[str, object]]:
    return [
        key_columns | {"part": chunk_index, "data": data[start : start + CHUNK_BYTES]}
        for chunk_index, start in enumerate(range(0, len(data), CHUNK_BYTES))
    ]


def upgrade() -> None:
    _add_file_states()
    _convert_metadata_table_to_object()
    _split_uploads_into_chunks()
    _create_tombstones()
    _add_decoder_version()
    _add_space_settings()
    _split_graphs_into_chunks()
    _add_keys_edits_and_field_values()
    _convert_root_directory_to_source()


def _add_file_states() -> None:
    op.add_column("files", sa.Column("state", sa.Text))
    op.add_column("files", sa.Column("retry", sa.Boolean))
    op.execute(
        """UPDATE files SET retry = (times IS NULL), times = COALESCE(times, ''), state = CASE
            WHEN digest IS NOT NULL THEN 'indexed'
            WHEN problem IS NOT NULL THEN 'skipped'
            ELSE 'not an image' END"""
    )
    with op.batch_alter_table("files") as files:
        for column in ("times", "state", "retry"):
            files.alter_column(column, nullable=False)


def _convert_metadata_table_to_object() -> None:
    table, connection = sa.table("sheet", sa.column("content", sa.JSON)), op.get_bind()
    if stored := connection.scalar(sa.select(table)):
        name, has_labels, rows = stored
        rows = [dict(zip(("line", "path", "label", "metadata"), row, strict=True)) for row in rows]
        content = {"name": name, "has_labels": has_labels, "rows": rows}
        connection.execute(table.update().values(content=content))


def _split_uploads_into_chunks() -> None:
    data_column = sa.Column("data", sa.LargeBinary, nullable=False)
    uploads = op.create_table(
        "uploads", _make_primary_key("image_id"), _make_primary_key("part"), data_column
    )
    old_table = sa.table("originals", sa.column("image_id"), sa.column("data", sa.LargeBinary))
    connection = op.get_bind()
    for image_id in connection.scalars(sa.select(old_table.c.image_id)).all():
        # Delete each row immediately, so that the new rows reuse its pages.
        data = connection.scalar(
            sa.select(old_table.c.data).where(old_table.c.image_id == image_id)
        )
        connection.execute(old_table.delete().where(old_table.c.image_id == image_id))
        connection.execute(uploads.insert(), _make_chunk_rows(data, image_id=image_id))
    op.drop_table("originals")


def _create_tombstones() -> None:
    tombstones = op.create_table(
        "former_images",
        _make_primary_key("id"),
        sa.Column("cause", sa.Text, nullable=False),
        sa.Column("since", ID_TYPE, nullable=False),
        sa.Column("path", sa.LargeBinary, nullable=False),
        sa.Column("size", ID_TYPE, nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False, index=True),
        sa.Column("label", sa.Text),
        sa.Column("metadata", sa.JSON(none_as_null=True)),
        sa.Column("key", sa.Text),
    )
    connection = op.get_bind()
    last_image_id = connection.scalar(sa.text("SELECT last_image FROM state"))
    deleted_query = """SELECT image_id, path, size, digest FROM files WHERE digest IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM images WHERE images.id = files.image_id) ORDER BY path"""
    for image_id, path, size, digest in connection.execute(sa.text(deleted_query)).all():
        if image_id is None:  # Format 1 discarded the id when the file moved.
            image_id = last_image_id = last_image_id + 1
        row = {"id": image_id, "path": path, "size": size, "digest": digest}
        connection.execute(
            tombstones.insert(), row | {"cause": "deleted", "since": int(time.time())}
        )
    connection.execute(sa.text("UPDATE state SET last_image = :id"), {"id": last_image_id})


def _add_decoder_version() -> None:
    """Schedule every file for decoding again, because format 2 came with new decoders."""
    for table, default in (("contents", "0"), ("state", "1")):
        op.add_column(
            table, sa.Column("reading", sa.Integer, nullable=False, server_default=default)
        )
    op.add_column("state", sa.Column("bands", sa.Text, nullable=False, server_default=""))
    op.execute("UPDATE files SET retry = TRUE WHERE digest IS NULL")


def _add_space_settings() -> None:
    defaults = {"name": "", "metric": "cosine", "stage": "filling", "ranking": "plain"}
    for name, default in defaults.items():
        op.add_column("spaces", sa.Column(name, sa.Text, nullable=False, server_default=default))
    op.add_column("spaces", sa.Column("slot", sa.Integer, nullable=False, server_default="0"))
    op.add_column("state", sa.Column("lineup", ID_TYPE, nullable=False, server_default="0"))
    connection = op.get_bind()
    connection.execute(sa.text("UPDATE state SET lineup = :token"), {"token": secrets.randbits(63)})
    op.execute("UPDATE spaces SET stage = 'retired' WHERE fingerprint = ''")
    default_space_query = (
        "SELECT spaces.id, card, state.metric FROM spaces JOIN state ON space_id = spaces.id"
    )
    for space_id, config_json, metric in connection.execute(sa.text(default_space_query)).all():
        connection.execute(
            sa.text(
                "UPDATE spaces SET stage = 'ready', name = :name, metric = :metric WHERE id = :id"
            ),
            {"id": space_id, "name": json.loads(config_json)["kind"], "metric": metric},
        )
    with op.batch_alter_table("state") as state:
        state.drop_column("metric")


def _split_graphs_into_chunks() -> None:
    graphs = op.create_table(
        "graphs",
        _make_primary_key("space_id"),
        sa.Column("takes", sa.Text, primary_key=True),
        _make_primary_key("part"),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    old_table = sa.table("spaces", sa.column("id"), sa.column("graph", sa.LargeBinary))
    connection = op.get_bind()
    for space_id, data in connection.execute(
        sa.select(old_table).where(old_table.c.graph.is_not(None))
    ).all():
        connection.execute(
            graphs.insert(), _make_chunk_rows(data, space_id=space_id, takes="pictures")
        )
    with op.batch_alter_table("spaces") as spaces:
        spaces.drop_column("graph")


def _add_keys_edits_and_field_values() -> None:
    """Leave `state.tagging` at 0, so that the catalog then rebuilds the inverted index."""
    op.add_column("state", sa.Column("tagging", sa.Integer, nullable=False, server_default="0"))
    for name in ("decimal_mark", "date_order"):
        op.add_column("state", sa.Column(name, sa.Text, nullable=False, server_default=""))
    op.add_column("images", sa.Column("key", sa.Text))
    op.add_column("images", sa.Column("revision", ID_TYPE, nullable=False, server_default="0"))
    op.create_index("ix_images_key", "images", ["key"], unique=True)
    op.create_index("ix_images_revision", "images", ["revision"])
    op.create_table(
        "edits",
        _make_primary_key("image_id"),
        sa.Column("edit", sa.JSON, nullable=False),
        sa.Column("label", sa.Text),
        sa.Column("metadata", sa.JSON, nullable=False),
    )
    op.create_table(
        "terms",
        _make_primary_key("tag"),
        sa.Column("field", ID_TYPE, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("text", "style", "unit")),
        *(sa.Column(name, sa.Double) for name in ("first", "second")),
    )
    for column in ("first", "second"):
        op.create_index(f"ix_terms_{column}", "terms", ["field", column])
    op.create_table(
        "census",
        _make_primary_key("field"),
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("style", "unit")),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("terms", ID_TYPE, nullable=False),
    )


def _convert_root_directory_to_source() -> None:
    sources = op.create_table(
        "sources",
        sa.Column("root", sa.LargeBinary, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "kind")),
        sa.Column("location", sa.LargeBinary, nullable=False),
        sa.Column("allow_private", sa.Boolean, nullable=False),
        sa.Column("max_download_mb", sa.Double, nullable=False),
        *(sa.Column(name, ID_TYPE) for name in ("doubted_up_to", "sheet_id")),
        sa.Column("layout", sa.Text, nullable=False, server_default="{}"),
    )
    op.create_table(
        "activity",
        _make_primary_key("noted"),
        sa.Column("stage", sa.Text, nullable=False),
        *(sa.Column(name, ID_TYPE, nullable=False) for name in ("done", "total")),
    )
    op.add_column("images", sa.Column("added", ID_TYPE, nullable=False, server_default="0"))
    for table in ("images", "former_images"):
        op.add_column(table, sa.Column("source", sa.Text))
    connection = op.get_bind()
    if location := connection.scalar(sa.text("SELECT root FROM state")):
        base_name = re.split(r"[/\\]", bytes(location).decode(errors="replace"))[-1]
        name = re.sub(r"[^\w.-]+", "-", base_name).strip("-.")[:60] or "images"
        row = {"root": b"", "name": name, "kind": "folder", "location": location}
        table_id = connection.scalar(sa.text("SELECT id FROM sheet"))
        settings = {"allow_private": False, "max_download_mb": 64, "sheet_id": table_id}
        connection.execute(sources.insert(), row | settings)
        for table, condition in (("images", "NOT uploaded"), ("former_images", "TRUE")):
            update = sa.text(f"UPDATE {table} SET source = :name WHERE {condition}")
            connection.execute(update, {"name": name})
    with op.batch_alter_table("state") as state:
        state.drop_column("root")
