"""Errors for files that are damaged or unsupported. Imports no NumPy."""

from collections.abc import Iterator
from contextlib import contextmanager

from ksvd_denoise.errors import InputError

_MAX_DETAIL_LENGTH = 120


def create_unsupported_error(file_kind: str) -> InputError:
    """Return the error for recognized but unreadable files. `file_kind` is a plural noun phrase."""
    return InputError(f"{file_kind} are not supported; export to PNG or TIFF first")


def check_not_truncated(name: str, offset: int, n_bytes: int, file_size: int) -> None:
    """Raise `ValueError` unless the `n_bytes` at `offset`, called `name`, are inside the file."""
    if not 0 <= offset <= file_size - n_bytes:
        raise ValueError(
            f"truncated {name}: expected {n_bytes} bytes at offset {offset},"
            f" file size is {file_size}"
        )


@contextmanager
def wrap_decoder_errors(format_title: str) -> Iterator[None]:
    """Convert any exception raised by a decoder into an `InputError` that names `format_title`.

    Memory errors and operating system errors propagate unchanged.
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        # Decoders may quote bytes of the file, and control characters must not reach a terminal.
        message = "".join(filter(str.isprintable, str(error)))
        detail = message[:_MAX_DETAIL_LENGTH] or type(error).__name__
        raise InputError(f"damaged or truncated {format_title} file ({detail})") from error
