"""Messages and the progress bar on stderr, and requested results on stdout."""

import json
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click
lazy from tqdm import tqdm

from ksvd_denoise.progress import Progress, ignore_progress
lazy from ksvd_denoise.dictionaries.model import Dictionary
lazy from ksvd_denoise.kernels.compile_events import notify_first_compile

_MAX_EXAMPLES = 8
_open_bars: list[Any] = []  # At most one


def print_line(text: str, *, stderr: bool = True) -> None:
    """Print one line above the progress bar, with any control characters escaped."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    with _open_bars[0].external_write_mode() if _open_bars else nullcontext():
        click.echo(escaped, err=stderr)


def print_error(message: str) -> None:
    """Print one error line on stderr."""
    print_line(f"Error: {message}")


def print_unsupported(paths: Sequence[Path], *, quiet: bool = False) -> None:
    """Print the number of unsupported files in the input directories, and one of each extension."""
    if quiet or not paths:
        return
    first_by_extension = {path.suffix.lower(): str(path) for path in reversed(paths)}
    examples = sorted(first_by_extension.values())[:_MAX_EXAMPLES]
    if len(examples) < len(paths):
        examples.append("...")
    count = f"{len(paths)} file{'s' * (len(paths) > 1)}"
    print_line(f"skipped {count} of an unsupported format: {', '.join(examples)}")


def print_json(record: Mapping[str, Any]) -> None:
    """Print one line of JSON on stdout, with null for numbers that are not finite."""
    serializable = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }
    print_line(json.dumps(serializable), stderr=False)


def describe_dictionary(dictionary: Dictionary) -> str:
    """Return the number, kind and size of the atoms as text."""
    height, width = dictionary.patch_shape
    kind = "grey" if dictionary.n_channels == 1 else "colour"
    return f"{len(dictionary.atoms)} {kind} atoms of {width}x{height} pixels"


@contextmanager
def announce_compilation(*, quiet: bool) -> Iterator[None]:
    """Print a notice if the block has to compile kernels, which takes several seconds."""
    notice = "Compiling for this processor; later runs skip this step."
    with nullcontext() if quiet else notify_first_compile(lambda: print_line(notice)):
        yield


@contextmanager
def show_progress_bar(
    description: str, *, quiet: bool, count_planes: Callable[[], int] = lambda: 1
) -> Iterator[Progress]:
    """Yield a callback that updates a progress bar, which is shown only on a terminal."""
    if quiet or not (sys.stderr and sys.stderr.isatty()):
        yield ignore_progress
        return
    lock = threading.RLock()
    tqdm.set_lock(lock)  # Its default is a semaphore, which an exit on a signal would leak.
    total = max(1, count_planes())
    counter = "plane {n:.0f} of {total}, " if total > 1 else ""
    bar_format = "{desc} {percentage:3.0f}% |{bar}| " + counter + "{elapsed}, {remaining} left"
    bar = tqdm(
        desc=description, total=total, bar_format=bar_format, leave=False, miniters=0, smoothing=0
    )

    def update_bar(fraction: float) -> None:
        """Advance the bar to `fraction`."""
        with lock:
            bar.update(max(0, total * min(fraction, 1) - bar.n))

    _open_bars.append(bar)
    try:
        yield update_bar
    finally:
        close_progress_bar()


def close_progress_bar() -> None:
    """Erase the progress bar, if there is one."""
    while _open_bars:
        _open_bars.pop().close()
