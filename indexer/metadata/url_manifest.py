"""Reads a URL manifest: a table, a feed or a IIIF document that has the URLs of images."""

import re
from collections import defaultdict
from collections.abc import Callable
from hashlib import blake2b
from io import BufferedReader
from itertools import batched, chain
from operator import attrgetter
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

from serupa.errors import SerupaError
from serupa.indexer.metadata.feeds.iiif import parse_iiif_table
from serupa.indexer.metadata.fields import (
    Metadata,
    MetadataValue,
    combine_values,
    is_identifying_value,
    join_value_strings,
)
from serupa.indexer.metadata.header import ColumnMapping, HeaderRow, find_header
from serupa.indexer.metadata.reader import (
    ParsedFile,
    parse_file,
    peek_signature,
    translate_table_errors,
)
from serupa.indexer.metadata.rows import MetadataRow, MetadataTable, make_numbered_key, parse_table
from serupa.indexer.metadata.url_columns import detect_url_columns, list_image_columns, parse_urls
from serupa.indexer.sources.source import UNKNOWN_VERSION, FileListing, SourceUnavailableError
from serupa.messages import Message, OptionRef

_JSON_START = re.compile(rb'\{\s*"|\[\s*[{"]')
_HASH_LENGTH = 12
_MAX_REDUNDANT_COLUMNS = 5
"""With several columns in a fragment, swapping one value between rows doesn't swap their paths."""
_VARIANT_MARKER = "row="
"""No percent-encoded key contains this."""
_VARIANT_FRAGMENT = re.compile(rf"://.*#{_VARIANT_MARKER}([0-9a-f]+)$".encode())


class UrlManifest(NamedTuple):
    table: MetadataTable
    """It has one row for each image, whose `path` is a unique URL."""
    unavailable_urls: dict[str, Message]
    """The members of a IIIF collection that could not be read, each with the reason."""

    def list_files(self) -> FileListing:
        return FileListing(
            files={row.path.encode(): UNKNOWN_VERSION for row in self.table.rows},
            unavailable_paths={
                url.encode(errors="replace"): reason
                for url, reason in self.unavailable_urls.items()
            },
        )


def read_url_manifest(
    file_name: str,
    file: BufferedReader,
    encoding: str | None,
    mapping: ColumnMapping,
    download: Callable[[str], BinaryIO],
) -> UrlManifest:
    """Parse `file`. `download` opens each member of a IIIF collection."""
    with translate_table_errors(file_name):
        if _JSON_START.match(peek_signature(file)):
            iiif_table, unavailable_urls = parse_iiif_table(file, download)
            parsed = ParsedFile([iiif_table])
        else:
            parsed, unavailable_urls = parse_file(file_name, file, encoding, mapping.encoding), {}
        detected_columns = (
            [] if mapping.path_columns else detect_url_columns(parsed.tables, mapping)
        )
        path_columns = (*mapping.path_columns, *detected_columns)
        header = find_header(parsed.tables, mapping._replace(paths=path_columns), "url")
        table = parse_table(file_name, header, lambda cell: "\n".join(parse_urls(cell)))
        unused_columns = list_image_columns(HeaderRow(*header[:3]), header.path_indices)
    rows = _split_rows_by_url(table.rows)
    if rows and not any("://" in row.path for row in rows):
        raise SerupaError(
            t"{file_name} has no URLs, only paths such as {rows[0].path!r}; if it describes the "
            t"files of a directory, give it as {OptionRef('metadata')}."
        )
    if unavailable_urls and not rows:
        url, reason = next(iter(unavailable_urls.items()))
        raise SourceUnavailableError(
            t"No member of {file_name} can be read, such as {url}: {reason}"
        )
    mapping = mapping._replace(detected_path=next(iter(detected_columns), None))
    table = parsed.annotate_table(table, mapping)._replace(
        rows=rows,
        has_labels=True,  # This prevents labels from being derived from a URL's path segments.
        unused_image_columns=unused_columns,
    )
    return UrlManifest(table, unavailable_urls)


def _split_rows_by_url(rows: list[MetadataRow]) -> list[MetadataRow]:
    rows_by_url: dict[str, list[MetadataRow]] = defaultdict(list)
    for row in rows:
        for number, url in enumerate(dict.fromkeys(filter(None, row.path.split("\n"))), start=1):
            rows_by_url[url].append(row._replace(path=url, key=make_numbered_key(row.key, number)))
    unique_rows = chain.from_iterable(map(_disambiguate_rows, rows_by_url.values()))
    return sorted(unique_rows, key=attrgetter("line"))


def _disambiguate_rows(rows: list[MetadataRow]) -> list[MetadataRow]:
    """Give different rows with one URL, such as a product's variants, different URL fragments.

    A fragment is never sent to the server, so they all download the same file. It is the row's key,
    or else the hashes of the values that distinguish the row, so it doesn't depend on the order.
    """
    if len(rows) == 1:
        return rows
    rows = list({repr(row[1:]): row for row in rows}.values())
    if len(rows) == 1:
        return rows
    values = [combine_values(row.label, row.metadata) for row in rows]
    fragments = [quote(row.key) if row.key else _VARIANT_MARKER for row in rows]
    # A key alone may already distinguish them.
    names = [] if all(row.key for row in rows) else _list_varying_columns(values)
    for index, (name, is_identifying) in enumerate(names):
        extended = [
            fragment if row.key else fragment + _hash_value(row_values.get(name))
            for row, fragment, row_values in zip(rows, fragments, values, strict=True)
        ]
        is_needed = len(set(extended)) > len(set(fragments))
        if is_needed or (is_identifying and index < _MAX_REDUNDANT_COLUMNS):
            fragments = extended
    return [
        row._replace(path=f"{row.path}#{fragment}")
        for row, fragment in zip(rows, fragments, strict=True)
    ]


def _list_varying_columns(rows: list[Metadata]) -> list[tuple[str, bool]]:
    """Return `(name, is_identifying)` for each column that varies, the identifying ones first."""
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        texts = {join_value_strings(row.get(name, "")) for row in rows}
        if len(texts) > 1:
            columns.append((name, any(is_identifying_value(name, text) for text in texts if text)))
    return sorted(columns, key=lambda column: (not column[1], column[0]))


def _hash_value(value: MetadataValue | None) -> str:
    data = join_value_strings(value or "").encode()
    return blake2b(data, digest_size=_HASH_LENGTH // 2).hexdigest()


def has_variant_values(path: bytes, values: Metadata) -> bool:
    """Return whether `values` include most of those that distinguish the row at `path`."""
    if not (match := _VARIANT_FRAGMENT.search(path)):
        return True
    hashes = set(map(_hash_value, [None, *values.values()]))
    is_present = ["".join(digits) in hashes for digits in batched(match[1].decode(), _HASH_LENGTH)]
    return 2 * sum(is_present) > len(is_present)
