"""Extracts the URLs from a cell, and finds the columns of a table that hold images' URLs."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse, islice
from typing import NamedTuple
from urllib.parse import quote

from serupa.indexer.metadata.fields import normalize_field_name
from serupa.indexer.metadata.header import (
    IMAGE_COLUMN_HINT,
    ColumnMapping,
    HeaderRow,
    find_header_rows,
    guess_header_rows,
    select_worksheet,
    simplify_column_name,
)
from serupa.indexer.metadata.table import LinkCell, RawTable
from serupa.indexer.sources.paths import has_image_extension
from serupa.indexer.sources.urls import is_http_url, remove_credentials

_URL_SEPARATOR = re.compile(r"[\r\n]|[\s,;|](?=https?://)", re.IGNORECASE)
_ATTACHMENT_URL = re.compile(
    r"\((https?://(?:(?!\(http).)+?)\)(?= *(?:[,;|\r\n]|$)| [^()]*\(http)", re.IGNORECASE
)
"""As in `front.jpg (URL)`. The URL itself may have parentheses."""
_LISTED_URL = re.compile(r"""https?://[^\s"']+?(?=["']|, ?https?:|[]}]$)""", re.IGNORECASE)
_NO_VALUE = re.compile(r"|#?n/?a|none|null|nan|-+|\[]|{}", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")

_PREFERRED_COLUMNS = ("image_url", "image_link", "image url", "image src")
"""These names decide by themselves, in this order."""
_MAIN_COLUMNS = ("imageurl", "imagelink", "imagesrc", "productimageurl")
_GENERIC_COLUMNS = ("path", "url")
_ADDITIONAL_IMAGE_COLUMN = re.compile(r"additionalimage(link|url)?s?\d*|variantimage(url)?")
_UNRELATED_COLUMN_HINT = re.compile(
    "page|wiki|licen[cs]e|rights|credit|photographer|logo|icon|avatar", re.IGNORECASE
)
_THUMBNAIL_COLUMN_HINT = re.compile("thumb|small|preview", re.IGNORECASE)
_SAMPLE_SIZE = 50


class _Column(NamedTuple):
    name: str
    has_urls: bool
    has_image_extensions: bool
    is_constant: bool

    @property
    def has_image_urls(self) -> bool:
        """Whether the values or the name suggest the rows' images, not web pages or a logo."""
        has_evidence = self.has_image_extensions or IMAGE_COLUMN_HINT.search(self.name)
        is_unrelated = self.is_constant or _UNRELATED_COLUMN_HINT.search(self.name)
        return bool(self.has_urls and has_evidence and not is_unrelated)


def parse_urls(cell: str) -> list[str]:
    """Return the URLs of `cell`, without credentials and with control characters encoded."""
    if isinstance(cell, LinkCell) and not is_http_url(cell):
        cell = cell.target
    enclosed_urls = (
        [] if is_http_url(cell) else _parse_list_literal(cell) or _ATTACHMENT_URL.findall(cell)
    )
    parts = enclosed_urls or (part.strip(" \t,;|") for part in _URL_SEPARATOR.split(cell))
    urls = (remove_credentials(part) for part in parts if not _NO_VALUE.fullmatch(part))
    return [_CONTROL_CHARACTER.sub(lambda match: quote(match[0]), url) for url in urls]


def _parse_list_literal(cell: str) -> list[str]:
    """Return the URLs in a JSON list, or in a list as Python or PostgreSQL prints one."""
    if not cell.startswith(("[", "{")):
        return []
    with suppress(ValueError, RecursionError):
        items = (item.get("url") if isinstance(item, dict) else item for item in json.loads(cell))
        return [item.encode().decode() for item in items if isinstance(item, str)]
    return _LISTED_URL.findall(cell) if cell.endswith(("]", "}")) else []


def detect_url_columns(tables: list[RawTable], mapping: ColumnMapping) -> list[str]:
    """Return the name of the main column of images, and those of a feed's further images."""
    tables = select_worksheet(tables, mapping.worksheet)
    known_names = (*_MAIN_COLUMNS, *_GENERIC_COLUMNS)
    headers = find_header_rows(tables, lambda name: simplify_column_name(name) in known_names)
    for header in headers or guess_header_rows(tables):
        if any("://" in name for name in header.column_names):
            continue
        columns = _profile_columns(header)
        candidates = [
            column
            for column in columns
            if column.has_image_urls or simplify_column_name(column.name) in known_names
        ]
        if candidates:
            main = max(candidates, key=lambda column: _rank_column(column, mapping.detected_path))
            additional_names = (
                column.name
                for column in columns
                if column.has_urls
                and _ADDITIONAL_IMAGE_COLUMN.fullmatch(simplify_column_name(column.name))
            )
            return [main.name, *additional_names]
    return []


def _rank_column(column: _Column, previous_name: str | None) -> tuple[int, ...]:
    name, simple_name = normalize_field_name(column.name), simplify_column_name(column.name)
    return (
        *(name == preferred_name for preferred_name in _PREFERRED_COLUMNS),
        name == "path" and column.has_urls,
        simple_name in _MAIN_COLUMNS and column.has_urls,
        name == normalize_field_name(previous_name or "") and column.has_urls,
        column.has_image_urls,
        simple_name in _MAIN_COLUMNS,
        not _ADDITIONAL_IMAGE_COLUMN.fullmatch(simple_name),
        not _THUMBNAIL_COLUMN_HINT.search(name),
        column.has_image_extensions,
        "image" in name,
        column.has_urls,
    )


def list_image_columns(header: HeaderRow, excluded_indices: Sequence[int]) -> list[str]:
    """Return the names of the columns that seem to hold images' URLs."""
    excluded_names = {header.column_names[index] for index in excluded_indices}
    names = (column.name for column in _profile_columns(header) if column.has_image_urls)
    return [name for name in dict.fromkeys(names) if name not in excluded_names]


def _profile_columns(header: HeaderRow) -> list[_Column]:
    """Judge each named column by most of its first non-empty cells."""
    rows, columns = header.table.list_rows_after(header.line_number), []
    for index, name in enumerate(header.column_names):
        cells = (row[index] for _, row in rows if index < len(row) and row[index])
        sample = list(islice(filterfalse(_NO_VALUE.fullmatch, cells), _SAMPLE_SIZE))
        url_cells = [(url, cell) for cell in sample if (url := _get_first_url(cell))]
        extension_count = sum(
            has_image_extension(re.split("[?#]", url)[0].encode()) or _has_image_caption(cell)
            for url, cell in url_cells
            if "/wiki/" not in url  # A wiki's page about a file has that file's name.
        )
        has_urls, has_extensions = (
            2 * len(url_cells) > len(sample),
            2 * extension_count > len(url_cells),
        )
        is_constant = len(url_cells) > 2 and len({url for url, _ in url_cells}) == 1
        if name:
            columns.append(_Column(name, has_urls, has_extensions, is_constant))
    return columns


def _get_first_url(cell: str) -> str | None:
    """Return None for prose or HTML, which may mention an image's URL too."""
    urls = [] if "<" in cell else parse_urls(cell if isinstance(cell, LinkCell) else cell.strip())
    return urls[0] if urls and is_http_url(urls[0]) else None


def _has_image_caption(cell: str) -> bool:
    """Return whether the text before an attachment's URL, or of a link, is an image's name."""
    return has_image_extension(cell.partition("(http")[0].strip().encode())
