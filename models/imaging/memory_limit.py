"""Limits the number of pixels that are decoded concurrently."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

DEFAULT_MAX_MEGAPIXELS = 256.0


class PixelLimiter:
    """A weighted semaphore. A waiting caller blocks later ones, so large images don't starve."""

    def __init__(self, max_pixels: int) -> None:
        self._available_pixels = max_pixels
        self._queue_lock = threading.Lock()
        self._pixels_released = threading.Condition()

    @contextmanager
    def reserve(self, pixel_count: int) -> Iterator[None]:
        """Wait until `pixel_count` pixels are available, and hold them until the context exits."""
        with self._queue_lock, self._pixels_released:
            self._pixels_released.wait_for(lambda: self._available_pixels >= pixel_count)
            self._available_pixels -= pixel_count
        try:
            yield
        finally:
            with self._pixels_released:
                self._available_pixels += pixel_count
                self._pixels_released.notify()
