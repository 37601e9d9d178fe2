"""The one interface through which a long job reports its progress."""

from collections.abc import Callable, Iterable, Iterator

ProgressReporter = Callable[[str, int, int], None]
"""Called with the stage's name, the number of items done, and the stage's total."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """The reporter for a caller that shows no progress."""


def track_progress[T](
    items: Iterable[T], stage: str, total: int, progress: ProgressReporter
) -> Iterator[T]:
    """Yield `items`, and report each one first, since a caller may stop at the last."""
    for done, item in enumerate(items, start=1):
        progress(stage, done, total)
        yield item
