"""Prints results to standard output, and messages to standard error."""

import json
import logging
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from serupa.messages import Interface, Message, format_message

if TYPE_CHECKING:
    from serupa.collection import Collection
    from serupa.schemas import FieldFacts, Record

type PathFormatter = Callable[[Record], str]

# File names and metadata must not be able to inject terminal escape sequences.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _format_for_terminal(value: object) -> str:
    return escape_control_characters(format_message(value, Interface.CLI))


def print_output(message: str = "") -> None:
    print(_format_for_terminal(message))


def print_error(message: str | Exception) -> None:
    print(_format_for_terminal(message), file=sys.stderr)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print space-aligned columns, which survive a pipe and never truncate a name."""
    cells = [[_format_for_terminal(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def print_json(document: Any) -> None:
    """Print a pydantic model or a dict of JSON values, on one line."""
    if isinstance(document, dict):
        print(json.dumps(_format_messages(document)))
    else:
        print(json.dumps(document.model_dump(mode="json")))


def _format_messages(node: object) -> object:
    """Return a JSON value with each `Message` in it in the command line's terms."""
    match node:
        case dict():
            return {key: _format_messages(value) for key, value in node.items()}
        case list():
            return [_format_messages(item) for item in node]
        case Message():
            return format_message(node, Interface.CLI)
    return node


def print_csv(text: str, is_first_chunk: bool) -> None:
    """Print CSV as UTF-8. A file gets the byte order mark that Excel needs, and a pipe doesn't."""
    if sys.stdout.isatty():
        print("\n".join(map(escape_control_characters, text.splitlines())))
    else:
        is_file = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
        encoding = "utf-8-sig" if is_first_chunk and is_file else "utf-8"
        sys.stdout.buffer.write(text.encode(encoding, "backslashreplace"))


def format_field_type(field: FieldFacts) -> str:
    """Return a description such as `number (decimal comma, €)`."""
    notation = {".": "decimal point", ",": "decimal comma"}.get(field.notation, field.notation)
    details = ", ".join(filter(None, (notation, field.unit)))
    return field.kind + (" list" if field.has_lists else "") + (f" ({details})" if details else "")


def make_path_formatter(collection: Collection) -> PathFormatter:
    """Return a function that formats a path, with its source where there are several sources."""
    from serupa.indexer.sync.source_resolution import load_stored_sources

    if len(load_stored_sources(collection.catalog)) < 2:
        return lambda record: record.path
    return lambda record: f"{record.source}:{record.path}" if record.source else record.path


class _StderrHandler(logging.Handler):
    """Prints each record without a prefix, with the messages in its arguments naming flags."""

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.args, tuple):
            record.args = tuple(
                format_message(arg, Interface.CLI) if isinstance(arg, Message | Exception) else arg
                for arg in record.args
            )
        for line in self.format(record).splitlines() if record.exc_info else [record.getMessage()]:
            print_error(line)


def configure_logging() -> None:
    """Send Serupa's log to standard error, and silence the image decoders."""
    log = logging.getLogger("serupa")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    # The reason for skipping a damaged file says more than a decoder's own warnings do.
    for decoder in ("PIL", "tifffile", "imagecodecs"):
        logging.getLogger(decoder).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"PIL\.")
