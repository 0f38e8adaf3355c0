"""Opening inputs and outputs by path, or on stdin and stdout, with errors that name the file."""

import gzip
import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
lazy from PIL.Image import Image

from ksvd_denoise.errors import wrap_file_errors
from ksvd_denoise.io.atomic import CheckedStream, write_atomically
from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.image import open_image, write_image
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.io.registry import GZIP_SUFFIX, get_format_for_path, get_output_format, get_suffix
from ksvd_denoise.pipeline.task import STDIO, get_input_name, get_output_name


@contextmanager
def open_input(path: Path, max_pixels: int, nodata: float | None = None) -> Iterator[ImageReader]:
    """Open the image at `path`, and attribute errors of the block to it."""
    with wrap_file_errors(get_input_name(path)):
        source = sys.stdin.buffer.read() if path == STDIO else path
        with open_image(source, max_pixels=max_pixels, nodata=nodata) as reader:
            yield reader


@contextmanager
def open_output(path: Path, *, overwrite: bool, mtime_ns: int | None = None) -> Iterator[BinaryIO]:
    """Yield a seekable stream whose content reaches `path` only if the block succeeds."""
    with wrap_file_errors(get_output_name(path)):
        if path == STDIO:
            with io.BytesIO() as buffer:
                yield buffer
                sys.stdout.buffer.write(buffer.getvalue())
                sys.stdout.buffer.flush()
            return
        is_gzipped = get_format_for_path(path) and path.suffix.lower() == GZIP_SUFFIX
        encode = _compress_with_gzip if is_gzipped else nullcontext
        with (
            write_atomically(path, overwrite=overwrite, mtime_ns=mtime_ns) as file,
            encode(file) as stream,
        ):
            yield stream


def write_figure(figure: Image, path: Path, *, overwrite: bool) -> None:
    """Write an 8-bit RGB `figure` in the format of the extension of `path`."""
    with open_output(path, overwrite=overwrite) as stream:
        write_image(stream, get_output_format(get_suffix(path)), [Plane(np.asarray(figure))])


@contextmanager
def _compress_with_gzip(stream: BinaryIO) -> Iterator[BinaryIO]:
    """Yield a temporary file, and compress it to `stream` when the block ends."""
    # Writers seek back to their headers, which gzip cannot do.
    with tempfile.TemporaryFile(buffering=0) as raw, CheckedStream(raw) as uncompressed:
        yield uncompressed
        uncompressed.seek(0)
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream, mtime=0) as compressed:
            shutil.copyfileobj(uncompressed, compressed)
