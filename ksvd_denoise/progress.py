"""Progress callbacks."""

from collections.abc import Callable, Iterator, Sequence

# Called with the fraction of the work that is done, from 0 to 1.
Progress = Callable[[float], None]


def ignore_progress(fraction: float) -> None:
    """Ignore a progress report."""


def scale_progress(progress: Progress, start: float, stop: float) -> Progress:
    """Return a callback that maps a step's fraction to the range [start, stop] of `progress`."""
    return lambda fraction: progress(start + fraction * (stop - start))


def split_progress[Item](
    items: Sequence[Item], progress: Progress
) -> Iterator[tuple[Item, Progress]]:
    """Yield each item with a callback that covers an equal fraction of `progress`."""
    for index, item in enumerate(items):
        yield item, scale_progress(progress, index / len(items), (index + 1) / len(items))
