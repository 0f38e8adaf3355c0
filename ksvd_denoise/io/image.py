"""Opening and writing images of any supported format."""

import gzip
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, cast

import numpy as np

from ksvd_denoise.arrays.nodata import can_represent
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader, ImageWriter
from ksvd_denoise.io.conversion import (
    check_plane_info,
    choose_stored_dtype,
    convert_plane,
    create_storage_error,
)
from ksvd_denoise.io.errors import wrap_decoder_errors
from ksvd_denoise.io.metadata.tags import has_sensor_data
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.io.registry import (
    DEFAULT_MAX_PIXELS,
    FORMATS,
    GZIP_SUFFIX,
    SIGNATURE_BYTES,
    detect_format,
)

# As in CMYK with alpha. A pixel with more samples counts proportionally more towards `max_pixels`.
_SAMPLES_PER_PIXEL = 5
_GZIP_SIGNATURE = b"\x1f\x8b"


@contextmanager
def open_image(
    source: Path | bytes, *, max_pixels: int = DEFAULT_MAX_PIXELS, nodata: float | None = None
) -> Iterator[ImageReader]:
    """Parse the headers of an image and yield its reader. Raise `InputError` if it is unusable.

    Parameters
    ----------
    source : Path or bytes
        The file or its content. The content determines the format.
    max_pixels : int
        The largest number of pixels in a plane. It is checked before any decoding.
    nodata : float, optional
        A value that marks missing pixels, in addition to any that the file declares.
    """
    with ExitStack() as exit_stack:
        stream: BinaryIO = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        exit_stack.enter_context(stream)
        stream = stream if stream.seekable() else io.BytesIO(stream.read())
        if stream.read(2) == _GZIP_SIGNATURE:
            # Planes are read in any order, and seeking in a gzip stream is slow.
            temporary_file = exit_stack.enter_context(tempfile.TemporaryFile())
            _decompress_gzip(stream, temporary_file, max_pixels)
            stream = temporary_file
        image = _read_headers(stream, max_pixels)
        with wrap_decoder_errors(FORMATS[image.format].title):
            image.finish_opening()
        image.nodata = nodata
        yield image


def check_format_supports(
    image: ImageReader,
    format: str,
    *,
    n_channels: int | None = None,
    dtypes: Sequence[np.dtype[Any]] = (),
) -> None:
    """Raise `InputError` if writing a result of `image` as `format` would lose data.

    Parameters
    ----------
    image : ImageReader
        The input. No plane is decoded.
    format : str
        A key of `FORMATS` that can be written.
    n_channels : int, optional
        The number of channels in the result, by default that of each input plane.
    dtypes : sequence of dtype, optional
        The dtype of each plane of the result, by default that of the input plane.
    """
    target, module = FORMATS[format], _import_format_module(format)
    if image.n_planes > 1 and not target.supports_stacks:
        raise create_storage_error(target, f"a stack of {image.n_planes} planes")
    dtypes = dtypes or [info.dtype for info in image.plane_infos]
    distinct_planes = dict.fromkeys(zip(image.plane_infos, dtypes, strict=True))
    plane_types = {
        (info.height, info.width, info.n_channels, info.nodata, dtype)
        for info, dtype in distinct_planes
    }
    if len(plane_types) > 1 and not target.supports_mixed_planes and format != image.format:
        raise create_storage_error(target, "planes of different sizes or types")
    for info, dtype in distinct_planes:
        stored_dtype = choose_stored_dtype(dtype, target, image)
        result_info = info.replace_channel_count(n_channels or info.n_channels)
        check_plane_info(result_info._replace(dtype=stored_dtype), target)
        for value in image.get_nodata_values(info):
            if not can_represent(stored_dtype, value):
                raise InputError(
                    f"dtype={stored_dtype.name} cannot represent the no-data value {value:g}"
                )
    if target.has_metadata_limits and (problem := module.find_unsupported_metadata(image.metadata)):
        raise create_storage_error(target, problem)


@contextmanager
def open_writer(
    stream: BinaryIO,
    format: str,
    *,
    template: ImageReader | None = None,
    quality: int | None = None,
) -> Iterator[ImageWriter]:
    """Yield a writer that converts each plane for `format` and encodes it into `stream`.

    The file is finished when the block ends without an error. After an error nothing more is
    written, and the content of `stream` is incomplete.

    Parameters
    ----------
    stream : binary stream
        The destination. It must be empty, seekable and readable.
    format : str
        A key of `FORMATS` that can be written.
    template : ImageReader, optional
        The image whose metadata and axes the file inherits. It must stay open until the block
        ends, and the block must write exactly `template.n_planes` planes; without it, one plane.
    quality : int, optional
        The quality of lossy encoding, 1 to 100. Formats that are always lossless ignore it.
    """
    writer = _ConvertingWriter(stream, format, template, quality)
    yield writer
    writer.finish()


class _ConvertingWriter(ImageWriter):
    """Counts the planes and converts them before it passes them to the `Writer` of `format`."""

    def __init__(
        self, stream: BinaryIO, format: str, template: ImageReader | None, quality: int | None
    ) -> None:
        super().__init__(stream, template, quality)
        self._target = FORMATS[format]
        self._n_planes = template.n_planes if template else 1
        if self._n_planes > 1 and not self._target.supports_stacks:
            raise create_storage_error(self._target, f"a stack of {self._n_planes} planes")
        self._format_writer: ImageWriter = _import_format_module(format).Writer(
            stream, template, quality
        )

    def finish(self) -> None:
        """Finish the file. Raise `ValueError` if planes are missing."""
        if self._n_planes_written < self._n_planes:
            raise ValueError(f"expected {self._n_planes} planes, got {self._n_planes_written}")
        self._format_writer.finish()

    def _encode_plane(self, index: int, plane: Plane) -> None:
        """Convert and write `plane`. Raise `ValueError` if all planes are already written."""
        if index >= self._n_planes:
            raise ValueError(f"expected {self._n_planes} planes, got {index + 1}")
        self._format_writer.write_plane(convert_plane(plane, index, self._target, self._template))


def write_image(
    stream: BinaryIO,
    format: str,
    planes: Iterable[Plane],
    *,
    template: ImageReader | None = None,
    quality: int | None = None,
) -> None:
    """Write `planes`, in file order, to `stream`. The other parameters are `open_writer`'s."""
    with open_writer(stream, format, template=template, quality=quality) as writer:
        for plane in planes:
            writer.write_plane(plane)


def _decompress_gzip(source: BinaryIO, destination: BinaryIO, max_pixels: int) -> None:
    """Decompress and close `source`, after checking its format and `max_pixels` from its header."""
    source.seek(0)
    with source, gzip.GzipFile(fileobj=source, mode="rb") as content, wrap_decoder_errors("gzip"):
        format = FORMATS[detect_format(content.read(SIGNATURE_BYTES))]
        if not any(suffix.endswith(GZIP_SUFFIX) for suffix in format.suffixes):
            raise InputError(f"a gzipped {format.title} file must be decompressed first")
        _read_headers(cast(BinaryIO, content), max_pixels)
        content.seek(0)
        shutil.copyfileobj(content, destination)


def _read_headers(stream: BinaryIO, max_pixels: int) -> ImageReader:
    """Detect the format of `stream`, create its reader and check its planes against the limit."""
    stream.seek(0)
    format = detect_format(stream.read(SIGNATURE_BYTES))
    with wrap_decoder_errors(FORMATS[format].title):
        if format == "tiff" and has_sensor_data(stream):
            format = "raw"
    reader_class = _import_format_module(format).Reader
    stream.seek(0)
    with wrap_decoder_errors(FORMATS[format].title):
        image: ImageReader = reader_class(stream)
    for info in dict.fromkeys(image.plane_infos):
        _check_plane_size(info, max_pixels)
    return image


def _import_format_module(name: str) -> ModuleType:
    """Import the module of the format `name`. Only the codecs in use are ever loaded."""
    format = FORMATS[name]
    if format.required_module and not find_spec(format.required_module):
        raise InputError(f'{format.title} files need: pip install "ksvd-denoise[formats]"')
    return import_module(f"{__package__}.formats.{format.module}")


def _check_plane_size(info: PlaneInfo, max_pixels: int) -> None:
    """Raise `InputError` if the plane of `info` is empty or exceeds `max_pixels`."""
    size = f"{info.width}×{info.height} pixels"
    n_pixels = info.width * info.height
    if min(info.width, info.height) < 1:
        raise InputError(f"the image is empty ({size})")
    if info.n_channels > _SAMPLES_PER_PIXEL:
        size += f" in {info.n_channels} channels"
        n_pixels = n_pixels * info.n_channels // _SAMPLES_PER_PIXEL
    if n_pixels > max_pixels:
        raise InputError(f"{size} exceeds max_pixels={max_pixels}")
