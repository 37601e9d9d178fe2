"""Parses manifests and collections of the IIIF Presentation API, in versions 2 and 3."""

import html
import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from serupa.concurrency import map_in_threads
from serupa.errors import SerupaError
from serupa.indexer.metadata.feeds.iiif_image import (
    Resource,
    build_image_url,
    get_id,
    get_type,
    list_resources,
    to_list,
)
from serupa.indexer.metadata.fields import MAX_LABEL_LENGTH, normalize_field_name
from serupa.indexer.metadata.table import InvalidTableError, RawTable, Record
from serupa.messages import Message

_MAX_DOCUMENT_COUNT = 200_000
_DOWNLOAD_CONCURRENCY = 8
_BUILTIN_COLUMNS = ("image_url", "label", "manifest_label", "manifest", "canvas_label", "canvas")
_PREFERRED_LANGUAGES = ("en", "none")
_HTML_TAG = re.compile(r"<(/?(?:p|br|div|li)\b)?[^<>]*>")
_INVALID_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")

log = logging.getLogger("serupa")


class IiifTable(NamedTuple):
    table: RawTable
    unavailable_urls: dict[str, Message]
    """The members of a collection that could not be read, each with the reason."""


def parse_iiif_table(file: BinaryIO, download: Callable[[str], BinaryIO]) -> IiifTable:
    """Return a row for each canvas that has an image. A collection's members are downloaded."""

    def load_member(member: Resource) -> Resource | Message:
        if any(member.get(name) for name in ("items", "sequences", "manifests", "canvases")):
            return member
        try:
            with download(get_id(member)) as member_file:
                return _load_document(member_file)
        except InvalidTableError as error:
            return Message(t"The document {error}.")
        except SerupaError as error:
            return Message(error)

    def iter_records() -> Iterator[tuple[int, Record]]:
        root = _load_document(file)
        members, seen_ids, manifest_count = [root], {get_id(root)}, 0
        documents: Iterator[Resource | Message] = iter(members)
        while members:  # Breadth-first, so that the members of one level download concurrently.
            next_members = []
            for member, document in zip(members, documents, strict=True):
                if isinstance(document, Message):
                    unavailable_urls[get_id(member)] = document
                elif get_type(document) == "Manifest":
                    manifest_count += 1
                    yield from ((manifest_count, row) for row in _iter_canvas_records(document))
                else:
                    for child in _list_members(document):
                        if get_id(child) not in seen_ids:
                            seen_ids.add(get_id(child))
                            next_members.append(child)
            if len(seen_ids) > _MAX_DOCUMENT_COUNT:
                raise InvalidTableError(
                    f"has over {_MAX_DOCUMENT_COUNT:,} members; index its collections separately"
                )
            members = next_members
            documents = map_in_threads(load_member, members, _DOWNLOAD_CONCURRENCY)

    unavailable_urls: dict[str, Message] = {}
    table = RawTable.from_records(iter_records(), "manifest", *_BUILTIN_COLUMNS)
    return IiifTable(table, unavailable_urls)


def _load_document(file: BinaryIO) -> Resource:
    try:
        document = json.load(file)
    except (ValueError, RecursionError) as error:
        raise InvalidTableError(f"is not valid JSON ({error})") from None
    if not (isinstance(document, dict) and get_type(document) in ("Manifest", "Collection")):
        raise InvalidTableError("is JSON, but not a IIIF manifest or collection of version 2 or 3")
    return document


def _list_members(collection: Resource) -> list[Resource]:
    """Return the manifests and the collections in `collection`, and its following page."""
    names = ("items", "members", "collections", "manifests", "first", "next")
    return [member for member in list_resources(collection, *names) if get_id(member)]


def _iter_canvas_records(manifest: Resource) -> Iterator[Record]:
    label, manifest_fields = _get_preferred_text(manifest.get("label")), _list_fields(manifest)
    # Further sequences only reorder the canvases of the first.
    sequences = list_resources(manifest, "sequences")[:1]
    canvases = list_resources(manifest, "items") or [
        canvas for sequence in sequences for canvas in list_resources(sequence, "canvases")
    ]
    urls = list(map(build_image_url, canvases))
    if None in urls:
        log.warning("%s has no image on %d of its canvases.", get_id(manifest), urls.count(None))
    for canvas, url in zip(canvases, urls, strict=True):
        if url:
            canvas_label = _get_preferred_text(canvas.get("label"))
            values = url, label[:MAX_LABEL_LENGTH], label, get_id(manifest), canvas_label
            builtin_fields = zip(
                _BUILTIN_COLUMNS, map(_clean_text, (*values, get_id(canvas))), strict=True
            )
            yield [*builtin_fields, *manifest_fields, *_list_fields(canvas)]


def _list_fields(resource: Resource) -> Record:
    """Return the `metadata` of `resource`: each name in one language, and its values in all."""
    fields = []
    for entry in list_resources(resource, "metadata"):
        if name := _get_preferred_text(entry.get("label")):
            name = f"metadata.{name}" if normalize_field_name(name) in _BUILTIN_COLUMNS else name
            fields += [(name, text) for _, text in _iter_texts(entry.get("value"))]
    return fields


def _get_preferred_text(value: Any) -> str:
    """Return the text in English; or else that without a language; or else in the first one."""
    texts_by_language: dict[str, list[str]] = {}
    for language, text in _iter_texts(value):
        texts_by_language.setdefault(language.partition("-")[0], []).append(text)
    languages = (*_PREFERRED_LANGUAGES, *texts_by_language)
    return "; ".join(next(filter(None, map(texts_by_language.get, languages)), ()))


def _iter_texts(value: Any, language: str = "none") -> Iterator[tuple[str, str]]:
    """Yield `(language, text)` from version 3's language map, or version 2's value objects."""
    for item in to_list(value):
        if not isinstance(item, dict):
            yield language, _clean_text(str(item))
        elif "@value" in item or "@id" in item:
            text = item.get("@value", item.get("label", item.get("@id")))
            yield from _iter_texts(text, str(item.get("@language", language)))
        else:
            for item_language, texts in item.items():
                yield from _iter_texts(texts, item_language)


def _clean_text(text: str) -> str:
    """Remove any markup. By the specification, HTML starts with `<` and ends with `>`."""
    if (text := text.strip()).startswith("<") and text.endswith(">"):
        text = html.unescape(_HTML_TAG.sub(lambda tag: " " if tag[1] else "", text))
        text = " ".join(text.split())
    return _INVALID_CHARACTER.sub("", text)
