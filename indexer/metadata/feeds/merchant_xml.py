"""Parses a Google Merchant product feed in RSS 1.0, RSS 2.0 or Atom."""

from collections.abc import Iterator
from typing import BinaryIO
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from serupa.indexer.metadata.table import InvalidTableError, RawTable, Record

_MERCHANT_NAMESPACE = "{http://base.google.com/ns/1.0}"
_ITEM_PATHS = (["rss", "channel", "item"], ["RDF", "item"], ["feed", "entry"])


def parse_merchant_table(file: BinaryIO) -> RawTable:
    """Return a column for each child element of the items. Each item is freed once it is read."""
    try:
        return RawTable.from_records(enumerate(_iter_items(file), start=1), "item", "image_link")
    except DefusedXmlException:
        raise InvalidTableError(
            "declares XML entities, which are not expanded; remove its DOCTYPE"
        ) from None
    except InvalidTableError:
        raise
    except ParseError as error:
        raise InvalidTableError(f"is not well-formed XML ({error}); export it again") from None
    except (LookupError, ValueError) as error:
        raise InvalidTableError(f"can't be decoded ({error}); export it as UTF-8") from None


def _get_local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _iter_items(file: BinaryIO) -> Iterator[Record]:
    ancestors: list[Element] = []
    path: list[str] = []
    for event, element in iterparse(file, events=("start", "end")):
        if event == "start":
            ancestors.append(element)
            path.append(_get_local_name(element))
            if len(path) == 1 and all(path[0] != item_path[0] for item_path in _ITEM_PATHS):
                raise InvalidTableError(
                    f"is an XML document of <{path[0]}>, not a product feed in RSS or Atom"
                )
            continue
        ancestors.pop()
        if path in _ITEM_PATHS:
            yield _parse_item(element)
            ancestors[-1].remove(element)
        path.pop()


def _parse_item(item: Element) -> Record:
    """An element such as `g:id` takes precedence over Atom's or RSS's of the same name."""
    tags = {child.tag for child in item}
    return [
        (name, _get_value(child))
        for child in item
        if (tag := _MERCHANT_NAMESPACE + (name := _get_local_name(child))) == child.tag
        or tag not in tags
    ]


def _get_value(element: Element) -> str:
    """Join sub-attributes, such as those of `shipping`, with colons, as a text feed does."""
    separator = ":" if len(element) and element[0].tag.startswith(_MERCHANT_NAMESPACE) else " "
    text = separator.join(filter(None, map(str.strip, element.itertext())))
    return text or element.get("href", "")  # Atom has links as attributes.
