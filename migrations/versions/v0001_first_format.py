"""Creates the tables of catalog format 1."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID_TYPE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _make_primary_key(name: str) -> sa.Column[int]:
    return sa.Column(name, ID_TYPE, primary_key=True, autoincrement=False)


def _make_required_columns(column_type: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name in names]


def upgrade() -> None:
    counters = ("revision", "last_image", "last_content", "dropped_contents", "last_edit")
    state = op.create_table(
        "state",
        _make_primary_key("id"),
        *_make_required_columns(ID_TYPE, *counters),
        sa.Column("space_id", ID_TYPE),
        sa.Column("metric", sa.Text),
        sa.Column("root", sa.LargeBinary),
    )
    op.execute(state.insert().values(id=1, **dict.fromkeys(counters, 0)))
    op.create_table(
        "changes", _make_primary_key("revision"), *_make_required_columns(ID_TYPE, "token")
    )
    op.create_table(
        "spaces",
        _make_primary_key("id"),
        *_make_required_columns(sa.Boolean, "regions"),
        *_make_required_columns(sa.Text, "fingerprint", "card"),
        sa.Column("graph", sa.LargeBinary),
    )
    op.create_table(
        "contents",
        _make_primary_key("id"),
        sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
        *_make_required_columns(sa.Integer, "width", "height"),
    )
    op.create_table(
        "thumbnails",
        _make_primary_key("content_id"),
        *_make_required_columns(sa.LargeBinary, "jpeg"),
    )
    op.create_table(
        "vectors",
        _make_primary_key("space_id"),
        _make_primary_key("id"),
        *_make_required_columns(sa.Integer, "x", "y", "w", "h"),
        *_make_required_columns(sa.LargeBinary, "data"),
    )
    op.create_table(
        "images",
        _make_primary_key("id"),
        sa.Column("content_id", ID_TYPE, nullable=False, index=True),
        sa.Column("label", sa.Text, index=True),
        *_make_required_columns(sa.Boolean, "uploaded"),
        *_make_required_columns(sa.Text, "path"),
        *_make_required_columns(sa.JSON, "metadata"),
    )
    op.create_table(
        "originals", _make_primary_key("image_id"), *_make_required_columns(sa.LargeBinary, "data")
    )
    op.create_table(
        "tags", _make_primary_key("tag"), _make_primary_key("image_id"), sqlite_with_rowid=False
    )
    op.create_index("ix_tags_image_id", "tags", ["image_id"])
    op.create_table(
        "files",
        sa.Column("path", sa.LargeBinary, primary_key=True),
        *_make_required_columns(ID_TYPE, "size"),
        sa.Column("times", sa.Text),
        sa.Column("digest", sa.LargeBinary),
        sa.Column("image_id", ID_TYPE, index=True),
        sa.Column("problem", sa.Text),
    )
    op.create_table("sheet", _make_primary_key("id"), *_make_required_columns(sa.JSON, "content"))
