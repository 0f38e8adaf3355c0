"""PGM and PPM. Pillow would rescale their values and reduce 16-bit colour to 8 bits."""

import re
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.io.base import ImageReader, SinglePlaneWriter
from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo, get_full_scale

_COMMENT = rb"#[^\r\n]*[\r\n]"
# The variant, then the width, height and maximum value. Variants 2 and 3 are text; 2 and 5, grey.
_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|%b)+(\d{1,10})" % _COMMENT * 3 + rb"\s")
_MAX_HEADER_BYTES = 1 << 16


class Reader(ImageReader):
    """Reads a binary or text PGM or PPM. `comments` contains the comment lines of its header."""

    def __init__(self, stream: BinaryIO) -> None:
        header = _HEADER.match(stream.read(_MAX_HEADER_BYTES))
        if not header:
            raise ValueError("invalid header: expected width, height and maximum value")
        variant, width, height, max_value = map(int, header.groups())
        if not 0 < max_value < 2**16:
            raise ValueError(f"the maximum value must be from 1 to 65535, got {max_value}")
        self.comments = b"".join(re.findall(_COMMENT, header[0]))
        self._data_offset, self._is_text = header.end(), variant < 5
        dtype = np.dtype(np.uint8 if max_value < 256 else np.uint16)
        format, n_channels = ("pgm", 1) if variant in (2, 5) else ("ppm", 3)
        white = max_value if max_value < get_full_scale(dtype) else None
        info = PlaneInfo(height, width, dtype, n_channels, white_level=white)
        super().__init__(format, stream, [info], Metadata())

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Read the samples and check them against the maximum value in the header."""
        values = self._read_text_values(info) if self._is_text else self._read_binary_values(info)
        white = info.white_level or get_full_scale(info.dtype)
        if values.min() < 0 or values.max() > white:
            raise ValueError(f"values span [{values.min()}, {values.max()}], expected [0, {white}]")
        return Plane.from_samples(values.astype(info.dtype, copy=False), has_alpha=False)

    def _read_text_values(self, info: PlaneInfo) -> NDArray[Any]:
        """Return the decimal samples, with shape (height, width, n_channels)."""
        self._stream.seek(self._data_offset)
        text = re.sub(_COMMENT, b" ", self._stream.read())
        values = np.fromstring(text, np.int64, sep=" ")
        return values.reshape(info.height, info.width, info.n_channels)

    def _read_binary_values(self, info: PlaneInfo) -> NDArray[Any]:
        """Return the big-endian samples, with shape (height, width, n_channels)."""
        check_not_truncated("pixel data", self._data_offset, info.n_bytes, self._stream.seek(0, 2))
        self._stream.seek(self._data_offset)
        values = np.empty((info.height, info.width, info.n_channels), info.dtype)
        stored_dtype = info.dtype.newbyteorder(">")
        for row in values:
            row[:] = np.frombuffer(self._stream.read(row.nbytes), stored_dtype).reshape(row.shape)
        if self._stream.read(_MAX_HEADER_BYTES).lstrip().startswith(b"P"):
            raise create_unsupported_error("PGM and PPM files with several images")
        return values


class Writer(SinglePlaneWriter):
    """Writes a binary PGM for a grey plane, and a binary PPM for an RGB plane."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane`, with the comments and maximum value of a PGM or PPM template."""
        info = self._get_plane_info(0, plane)
        comments, max_value = b"", get_full_scale(info.dtype)
        if isinstance(self._template, Reader):
            comments, max_value = self._template.comments, info.white_level or max_value
        variant = 5 if info.n_channels == 1 else 6
        header = b"P%d\n%b%d %d\n%d\n" % (variant, comments, info.width, info.height, max_value)
        self._stream.write(header)
        for row in plane.pixels:
            self._stream.write(row.astype(info.dtype.newbyteorder(">")).tobytes())


find_unsupported_metadata = Metadata.describe_hdr_transfer
