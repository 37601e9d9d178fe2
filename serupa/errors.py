"""The errors that users can act on. Each message gives the cause, and then the remedy.

A message that names an option or a command is a t-string with references; see `messages.py`.
"""

import re
from string.templatelib import Template

from serupa.messages import Message


class SerupaError(Exception):
    """The base of every error whose message is shown to the user."""

    def __init__(self, message: str | Template) -> None:
        super().__init__(Message(message))


class UnreadableImageError(SerupaError):
    """The bytes can't be decoded as an image."""


class NotAnImageError(UnreadableImageError):
    """The bytes are in no image format that Serupa reads."""


class UnsupportedFormatError(NotAnImageError):
    """The bytes are an image, but in a format that Serupa doesn't read."""


class ImageTooLargeError(UnreadableImageError):
    """The image has more pixels than the limit allows."""


class InvalidValueError(SerupaError):
    """The argument of the parameter named in `field` is invalid.

    Each interface formats that name itself: as a keyword, a flag or a field of a problem document.
    """

    def __init__(self, field: str, reason: str | Template) -> None:
        self.field, self.reason = field, Message(reason)
        super().__init__(t"{field}: {self.reason}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.field, self.reason)


class PrivateFieldError(SerupaError):
    """An anonymous reader named a field that isn't public, whether or not it exists."""


class ConflictError(SerupaError):
    """The collection's state contradicts the call: a key is taken, or a count differs."""


class NotFoundError(SerupaError):
    """The image doesn't exist, or its original file is unavailable."""


class CatalogUnavailableError(SerupaError):
    """The database can't be reached, read or written at the moment."""

    def __init__(
        self, message: str | Template, public_reason: str = "is unavailable; try again shortly"
    ) -> None:
        super().__init__(message)
        self.public_message = f"The collection's database {public_reason}."
        """The message for HTTP clients, which names no path and no host."""


class CatalogCorruptError(CatalogUnavailableError):
    """The database is corrupt, so it must be restored from a backup or indexed again."""


def format_error_cause(error: BaseException) -> str:
    """Return the messages of a library's error and of its root cause, on one line."""
    root = error
    while (cause := root.__cause__ or root.__context__) is not None:
        root = cause
    messages = (" ".join(str(item).split())[:300] or type(item).__name__ for item in (error, root))
    # A proxy's URL may contain a password.
    return re.sub(r"://[^/\s]*@", "://", "; ".join(dict.fromkeys(messages)))
