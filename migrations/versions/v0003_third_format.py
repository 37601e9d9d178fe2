"""Migrates a catalog from format 2 to format 3.

Statements use the SQL names; `indexer/catalog/schema.py` maps them to the names in Python.
"""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

ID_TYPE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}%?")
MAX_PATH_KEY_BYTES = 1024
NUMBER_STYLES = "('number', 'point', 'comma', 'point or comma')"


def upgrade() -> None:
    _add_identity_columns()
    _convert_sources()
    _shorten_path_keys()
    op.create_table(
        "local_descriptors",
        sa.Column("space_id", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("content_id", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    _create_feedback_tables()
    field_names, workbook_field_names = _create_fields()
    _convert_terms()
    _mark_indexed_numbers(field_names)
    _mark_unindexed_numbers(workbook_field_names)


def _create_feedback_tables() -> None:
    for name in ("last_feedback_id", "tuning_version"):
        op.add_column("state", sa.Column(name, ID_TYPE, nullable=False, server_default="0"))
    op.create_table(
        "feedback",
        sa.Column("id", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("digest", sa.LargeBinary, nullable=False, index=True, unique=True),
        sa.Column("added_at", ID_TYPE, nullable=False),
        sa.Column("image_id", ID_TYPE, index=True),
        sa.Column("key", sa.Text),
        sa.Column("label", sa.Text),
    )
    op.create_table(
        "feedback_photographs",
        sa.Column("feedback_id", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("jpeg", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "feedback_embeddings",
        sa.Column("feedback_id", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("space_id", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("vectors", sa.LargeBinary, nullable=False),
        sa.Column("local_descriptors", sa.LargeBinary, nullable=False),
    )


def _add_identity_columns() -> None:
    """Format 2 didn't store which images have a row, so assume it of each that has own values."""
    for table in ("images", "former_images"):
        op.add_column(table, sa.Column("row_name", sa.Text))
    op.add_column("images", sa.Column("added_after_id", ID_TYPE))
    op.add_column("files", sa.Column("deleted_id", ID_TYPE))
    op.add_column("former_images", sa.Column("removed_source_location", sa.LargeBinary))
    op.add_column("former_images", sa.Column("last_size", ID_TYPE))
    op.add_column("former_images", sa.Column("last_digest", sa.LargeBinary))
    op.execute(
        """UPDATE images SET row_name = path WHERE NOT uploaded
        AND source IN (SELECT name FROM sources WHERE sheet_id IS NOT NULL)
        AND (substr(path, 1, length(label) + 1) <> (label || '/') OR '{}' <> CAST(
            COALESCE((SELECT metadata FROM edits WHERE image_id = images.id), metadata) AS TEXT
        ))"""
    )
    connection = op.get_bind()
    query = sa.text("SELECT id, path, label, CAST(metadata AS TEXT) FROM former_images")
    for image_id, qualified_path, label, metadata in connection.execute(query).all():
        path = re.sub(rb"^\0[^/]*/", b"", qualified_path).decode(errors="backslashreplace")
        if metadata not in (None, "{}") or (label and not path.startswith(f"{label}/")):
            update = sa.text("UPDATE former_images SET row_name = :path WHERE id = :id")
            connection.execute(update, {"id": image_id, "path": path})
    # The location is unknown, and an image's path equals none, so only the name will match.
    op.execute(
        """UPDATE former_images SET removed_source_location = path
        WHERE source NOT IN (SELECT name FROM sources)"""
    )


def _convert_sources() -> None:
    """Make each path column a list. A manifest with images keeps preferring `url`, as it did."""
    op.add_column(
        "sources",
        sa.Column("requester_pays", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    connection = op.get_bind()
    query = """SELECT name, layout, kind = 'urls' AND EXISTS (
        SELECT 1 FROM images WHERE images.source = sources.name
    ) FROM sources"""
    for name, layout, has_url_images in connection.execute(sa.text(query)).all():
        mapping = json.loads(layout)
        path_column = mapping.pop("path", None)
        mapping["paths"] = None if path_column is None else [path_column]
        mapping["detected_path"] = "url" if has_url_images and not path_column else None
        update = sa.text("UPDATE sources SET layout = :layout WHERE name = :name")
        connection.execute(update, {"name": name, "layout": json.dumps(mapping)})


def _shorten_path_keys() -> None:
    op.add_column("files", sa.Column("retry_token", sa.Text))
    op.add_column("files", sa.Column("long_path", sa.LargeBinary))
    connection = op.get_bind()
    query = sa.text(f"SELECT path FROM files WHERE length(path) > {MAX_PATH_KEY_BYTES}")
    update = sa.text("UPDATE files SET path = :key, long_path = :path WHERE path = :path")
    for path in connection.scalars(query).all():
        key = path[:MAX_PATH_KEY_BYTES] + hashlib.sha256(path).digest()
        connection.execute(update, {"path": path, "key": key})


def _create_fields() -> tuple[dict[int, str], set[str]]:
    """Store the notation that each field has now. The catalog infers the rest afterwards.

    Return the names by field id, and the normalized names of the fields with a workbook's numbers.
    """
    definition_names = ("field_type", "comparison_type", "decimal_mark", "date_order", "unit")
    count_names = [f"{status}_count" for status in ("parsed", "resolved", "ambiguous", "text")]
    fields = op.create_table(
        "fields",
        sa.Column("id", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text, nullable=False),
        *(sa.Column(name, sa.Boolean, nullable=False) for name in ("has_lists", "is_ambiguous")),
        *(sa.Column(name, sa.Text, nullable=False) for name in definition_names),
        sa.Column("is_declared", sa.Boolean, nullable=False),
        *(sa.Column(name, ID_TYPE, nullable=False) for name in count_names),
    )
    connection = op.get_bind()
    decimal_mark, date_order = connection.execute(
        sa.text("SELECT decimal_mark, date_order FROM state")
    ).one()
    table_contents = connection.scalars(sa.select(sa.table("sheet", sa.column("content", sa.JSON))))
    table_names = [content["name"].lower() for content in table_contents]
    has_workbook = any(name.endswith((".xlsx", ".xlsm", ".xls", ".ods")) for name in table_names)
    names: dict[int, str] = {}
    counts_by_field: dict[int, Counter[str]] = defaultdict(Counter)
    ids_with_unit, workbook_field_names, date_field_ids = set(), set(), _find_date_fields()
    census = connection.execute(sa.text("SELECT field, style, unit, name, terms FROM census"))
    for field_id, style, unit, name, count in census.all():
        names[field_id] = name
        counts_by_field[field_id][style] += count
        if count and unit not in ("", "%"):
            ids_with_unit.add(field_id)
    for field_id, counts in counts_by_field.items():
        marks = {".": counts["point"], ",": counts["comma"]}
        orders = {"day-first": counts["day first"], "month-first": counts["month first"]}
        # A workbook's numbers became strings when their files were added after it.
        has_workbook_numbers = (
            has_workbook and "came as a number" in counts and field_id not in ids_with_unit
        )
        if has_workbook_numbers:
            workbook_field_names.add(_normalize_name(names[field_id]))
        default_mark = "." if has_workbook_numbers and not (decimal_mark or marks[","]) else ""
        row = (
            dict.fromkeys(definition_names, "")
            | dict.fromkeys(count_names, 0)
            | {
                "id": field_id,
                "name": names[field_id],
                "has_lists": "came as a list" in counts,
                "is_ambiguous": False,
                "is_declared": False,
                "comparison_type": "date" if field_id in date_field_ids else "",
                "decimal_mark": _select_notation(marks, counts["point or comma"], decimal_mark)
                or default_mark,
                "date_order": _select_notation(orders, counts["day or month first"], date_order),
            }
        )
        connection.execute(fields.insert(), row)
    op.drop_table("census")
    return names, workbook_field_names


def _find_date_fields() -> set[int]:
    """Return the fields that mix dates with years, of which most have four digits."""
    query = f"""SELECT field FROM terms WHERE style <> 'text' GROUP BY field
        HAVING count(CASE WHEN style NOT IN {NUMBER_STYLES} THEN 1 END) > 0
        AND count(CASE WHEN style IN {NUMBER_STYLES} AND (
            style <> 'number' OR unit <> '' OR first <> round(first) OR abs(first) > 2100
        ) THEN 1 END) = 0
        AND 2 * count(CASE WHEN first >= 1000 THEN 1 END) > count(*)"""
    return set(op.get_bind().scalars(sa.text(query)))


def _select_notation(evidence_counts: dict[str, int], ambiguous_count: int, configured: str) -> str:
    """Return the notation that format 2 derived from a field's own values, if any."""
    notations = [notation for notation, count in evidence_counts.items() if count]
    min_count = ambiguous_count * (1 if configured else 0.1)
    return (
        notations[0] if len(notations) == 1 and sum(evidence_counts.values()) >= min_count else ""
    )


def _convert_terms() -> None:
    """Keep each term's text. The catalog evaluates the terms afterwards."""
    op.rename_table("terms", "old_terms")
    if op.get_bind().dialect.name == "postgresql":
        op.execute("ALTER INDEX terms_pkey RENAME TO old_terms_pkey")
    op.create_table(
        "terms",
        sa.Column("tag", ID_TYPE, primary_key=True, autoincrement=False),
        sa.Column("field", ID_TYPE, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.Column("is_numeric_string", sa.Boolean, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        *(sa.Column(name, sa.Double) for name in ("value", "utc_value")),
    )
    # With a decimal point, only a number that was given as one had the style "number".
    op.execute(
        """INSERT INTO terms (tag, field, text, is_numeric_string, status)
        SELECT tag, field, text, style = 'number', 'text' FROM old_terms"""
    )
    op.drop_table("old_terms")
    for column in ("value", "utc_value"):
        op.create_index(f"ix_terms_{column}", "terms", ["field", column])


def _mark_indexed_numbers(field_names: dict[int, str]) -> None:
    """Give each number such as 1.125 its own term, and mark it in the images that have it."""
    connection = op.get_bind()
    query = sa.text(
        "SELECT tag, field, text FROM terms WHERE is_numeric_string AND text LIKE :like"
    )
    numbers_by_image: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for old_hash, field_id, text in connection.execute(query, {"like": "%.___%"}).all():
        if not THOUSANDS_PATTERN.fullmatch(text):
            continue
        name = _normalize_name(field_names[field_id])
        data = unicodedata.normalize("NFC", f"number\0{name}\0{text}").encode()
        new_hash = int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)
        hashes = {"old": old_hash, "new": new_hash}
        for image_id in connection.scalars(
            sa.text("SELECT image_id FROM tags WHERE tag = :old"), hashes
        ):
            numbers_by_image[image_id].add((name, text))
        for table_name in ("terms", "tags"):
            connection.execute(
                sa.text(f"UPDATE {table_name} SET tag = :new WHERE tag = :old"), hashes
            )
    for table_name, id_name, column_name in (
        ("images", "id", "metadata"),
        ("edits", "image_id", "metadata"),
        ("edits", "image_id", "edit"),
    ):
        id_column, column = sa.column(id_name, ID_TYPE), sa.column(column_name, sa.JSON)
        table = sa.table(table_name, id_column, column)
        for image_id, numbers in numbers_by_image.items():
            if document := connection.scalar(sa.select(column).where(id_column == image_id)):
                metadata = document[2] if column_name == "edit" else document
                for name, value in metadata.items():
                    metadata[name] = _mark_value(_normalize_name(name), value, numbers)
                update = table.update().where(id_column == image_id)
                connection.execute(update.values({column: document}))


def _mark_unindexed_numbers(field_names: set[str]) -> None:
    """Mark a workbook's numbers where they have no terms: below an edit, and in a tombstone."""
    connection = op.get_bind()
    for table_name, id_name in (
        (("edits", "image_id"), ("former_images", "id")) if field_names else ()
    ):
        id_column, column = sa.column(id_name, ID_TYPE), sa.column("metadata", sa.JSON)
        table = sa.table(table_name, id_column, column)
        for image_id, metadata in connection.execute(sa.select(table)).all():
            numbers = {
                name: {"number": value}
                for name, value in (metadata or {}).items()
                if _normalize_name(name) in field_names and THOUSANDS_PATTERN.fullmatch(str(value))
            }
            if numbers:
                update = table.update().where(id_column == image_id)
                connection.execute(update.values({column: metadata | numbers}))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _mark_value(name: str, value: Any, numbers: set[tuple[str, str]]) -> Any:
    if isinstance(value, list):
        return [_mark_value(name, item, numbers) for item in value]
    return {"number": value} if (name, value) in numbers else value
