"""Overrides Pillow's process-wide settings for Serupa's calls, but not the host application's."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, BinaryIO

from PIL import Image, ImageFile, TiffImagePlugin

SizeCheck = Callable[[tuple[int, int]], object]

_active_size_check: ContextVar[SizeCheck | None] = ContextVar("size_check", default=None)
_default_size_check = Image._decompression_bomb_check
_settings_lock = threading.Lock()
_decoding_thread_ids: set[int] = set()


def _dispatch_size_check(size: tuple[int, int], *args: Any, **kwargs: Any) -> None:
    if check_size := _active_size_check.get():
        check_size(size)
    else:
        _default_size_check(size, *args, **kwargs)


class _HostOnlyFlag:
    """Evaluates to True, except inside `override_pillow_settings`."""

    def __bool__(self) -> bool:
        return _active_size_check.get() is None


@contextmanager
def override_pillow_settings(check_size: SizeCheck) -> Iterator[None]:
    """Replace Pillow's pixel limit with `check_size`, and reject truncated files.

    Both overrides apply only to the current thread.
    """
    Image._decompression_bomb_check = _dispatch_size_check  # Every plugin calls this function.
    with _settings_lock:
        _decoding_thread_ids.add(threading.get_ident())
        if ImageFile.LOAD_TRUNCATED_IMAGES is True:
            ImageFile.LOAD_TRUNCATED_IMAGES = _HostOnlyFlag()  # type: ignore[assignment]
    token = _active_size_check.set(check_size)
    try:
        yield
    finally:
        _active_size_check.reset(token)
        with _settings_lock:
            _decoding_thread_ids.discard(threading.get_ident())
            is_overridden = isinstance(ImageFile.LOAD_TRUNCATED_IMAGES, _HostOnlyFlag)
            if is_overridden and not _decoding_thread_ids:
                ImageFile.LOAD_TRUNCATED_IMAGES = True


def open_with_libtiff(file: BinaryIO) -> Image.Image:
    """Open a TIFF with Pillow's libtiff decoder.

    The built-in decoder corrupts uncompressed YCbCr, and supports fewer sample layouts.
    """
    with _settings_lock:
        previous_value, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, True
        try:
            return Image.open(file, formats=["TIFF"])
        finally:
            TiffImagePlugin.READ_LIBTIFF = previous_value
