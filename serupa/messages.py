"""Messages that name options and commands in the terms of the interface that shows them.

    raise SerupaError(t"Pass {OptionRef('prune', True)} to remove {count} images.")

Python shows that option as `prune=True` and the command line as --prune. HTTP never shows a flag.
"""

from dataclasses import dataclass
from enum import Enum, auto
from string.templatelib import Template, convert
from typing import Any, Self

_FLAGS = {
    "k": "-k",
    "name": "--as",
    "list_columns": "--list-column",
    "with_parts": "--with",
    "without_parts": "--without",
}
"""The options whose flag is not derived from the Python name."""
_ENVIRONMENT_VARIABLES = {
    "database_url": "SERUPA_DATABASE_URL",
    "max_download_mb": "SERUPA_MAX_UPLOAD_MB",
    "max_megapixels": "SERUPA_MAX_MEGAPIXELS",
}
"""The Python keywords that the command line and the service read from the environment."""
_CONSTRUCTOR_KEYWORDS = {"collection": "folder", "database_url": "database_url"}


class Interface(Enum):
    PYTHON = auto()
    CLI = auto()
    HTTP = auto()
    """Its wording suits any reader, so messages that are stored in the catalog use it too."""


def get_flag(option_name: str) -> str:
    """Return the command-line flag of the option that Python calls `option_name`."""
    return _FLAGS.get(option_name, f"--{option_name.replace('_', '-')}")


@dataclass(frozen=True)
class OptionRef:
    """A reference to an option, by its Python name. `collection` is the collection's directory."""

    name: str
    value: bool | None = None
    """True for a flag that the message asks to set."""

    def format(self, interface: Interface) -> str:
        variable = _ENVIRONMENT_VARIABLES.get(self.name)
        match interface:
            case Interface.PYTHON if self.name in _CONSTRUCTOR_KEYWORDS:
                return f"`Collection({_CONSTRUCTOR_KEYWORDS[self.name]}=)`"
            case Interface.PYTHON:
                return f"`{self.name}={self.value or ''}`"
            case Interface.CLI:
                return variable or get_flag(self.name)
            case Interface.HTTP:
                return f"`{self.name}` ({variable})" if variable else f"`{self.name}`"


@dataclass(frozen=True)
class CommandRef:
    """A reference to an operation: `CommandRef("add_encoder()", "encoders add")`."""

    call: str
    subcommand: str

    def format(self, interface: Interface) -> str:
        if interface is Interface.PYTHON:
            return f"`{self.call}`"
        if interface is Interface.HTTP:
            return f"`serupa {self.subcommand.partition(' --')[0]}`"
        return f"`serupa {self.subcommand}`"


type _Part = str | OptionRef | CommandRef


class Message(str):
    """A string in Python's terms, which keeps its references for `format_message`.

    Each argument is text, a reference or a t-string. Another message, or an error that holds one,
    keeps its references when it is interpolated into a t-string, but not into an f-string.
    """

    parts: tuple[_Part, ...]

    def __new__(cls, *pieces: object) -> Self:
        parts = tuple(part for piece in pieces for part in _split_parts(piece))
        message = super().__new__(cls, _join_parts(parts, Interface.PYTHON))
        message.parts = parts
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, self.parts


def format_message(message: object, interface: Interface) -> str:
    """Return the text of a message, a t-string or an error, in the terms of `interface`."""
    return _join_parts(Message(message).parts, interface)


def join_messages(separator: str, messages: list[str]) -> Message:
    """Like `separator.join(messages)`, but keep the references."""
    return Message(*[piece for message in messages for piece in (separator, message)][1:])


def _split_parts(piece: object) -> list[_Part]:
    match piece:
        case OptionRef() | CommandRef():
            return [piece]
        case Message():
            return list(piece.parts)
        case Exception(args=[Message() as message]):
            return list(message.parts)
        case Template():
            return [part for item in piece for part in _split_parts(_evaluate_item(item))]
    return [str(piece)]


def _evaluate_item(item: Any) -> object:
    """Apply an interpolation's conversion and format specification, as an f-string would."""
    if isinstance(item, str):
        return item
    value = convert(item.value, item.conversion)
    return format(value, item.format_spec) if item.format_spec else value


def _join_parts(parts: tuple[_Part, ...], interface: Interface) -> str:
    return "".join(part if isinstance(part, str) else part.format(interface) for part in parts)
