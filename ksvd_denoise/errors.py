"""The exceptions that this package raises, and the conversion of other errors to them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
lazy from difflib import get_close_matches

_MAX_CAUSE_LENGTH = 240
_MAX_SUGGESTION_CANDIDATES = 200  # Keeps the time linear in the number of missing files.


class InputError(ValueError):
    """An image, dictionary, mask, file or option is invalid. The message is one line."""


class OptionError(InputError):
    """Options are invalid or contradict each other. The command exits with status 2."""


class FileError(InputError):
    """A file cannot be read, used or written. The message is "name: cause"."""

    def __init__(self, name: Path | str, cause: str) -> None:
        super().__init__(name, cause)  # Pickling calls the constructor with these arguments.

    def __str__(self) -> str:
        name, cause = self.args
        # A cause may quote the content of the file, of any length and with control characters.
        line = "".join(char if char.isprintable() else " " for char in cause[:_MAX_CAUSE_LENGTH])
        return f"{name}: {line}{'...' * (len(cause) > _MAX_CAUSE_LENGTH)}"


@contextmanager
def wrap_file_errors(path: Path | str, *, role: str = "") -> Iterator[None]:
    """Raise input, system and memory errors of the block as a `FileError` about `path`.

    `role`, such as "dictionary", precedes the path in the message. The innermost block applies.
    """
    name = f"{role} {path}" if role else path
    try:
        yield
    except FileError:
        raise
    except InputError as error:
        raise FileError(name, str(error)) from error
    except FileNotFoundError as error:
        raise FileError(name, _describe_missing_file(Path(path))) from error
    except OSError as error:
        raise FileError(name, error.strerror or str(error)) from error
    except MemoryError as error:
        raise FileError(name, "not enough memory") from error


@contextmanager
def wrap_unexpected_errors(path: Path | str) -> Iterator[None]:
    """Raise any error of the block as a `FileError`, so that the rest of a batch still runs."""
    try:
        with wrap_file_errors(path):
            yield
    except FileError:
        raise
    except Exception as error:
        raise FileError(path, f"unexpected {type(error).__name__}: {error}") from error


def _describe_missing_file(path: Path) -> str:
    """Return why `path` was not found, with the most similar existing name as a suggestion."""
    if not path.parent.is_dir():
        return f"no such directory: {path.parent}"
    with suppress(OSError), os.scandir(path.parent) as entries:
        names = [entry.name for entry in islice(entries, _MAX_SUGGESTION_CANDIDATES)]
        is_complete = len(names) < _MAX_SUGGESTION_CANDIDATES
        if is_complete and (matches := get_close_matches(path.name, names, n=1)):
            return f"no such file; did you mean {path.with_name(matches[0])}?"
    return "no such file"
