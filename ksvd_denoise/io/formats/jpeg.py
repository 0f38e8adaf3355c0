"""JPEG. Of a multi-picture (MPO) file, only the main image is read.

The header is parsed here, because Pillow's parser depends on `MAX_IMAGE_PIXELS` and warns about
damaged EXIF. Pillow decodes and encodes the pixels.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from ksvd_denoise.arrays.types import Float64Array
from ksvd_denoise.io.base import ImageReader, SinglePlaneWriter
from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error
from ksvd_denoise.io.formats.pillow import (
    EXIF_PREFIX,
    MODE_BY_CHANNEL_COUNT,
    copy_to_array,
    create_pillow_image,
    parse_pillow_info,
)
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.metadata.previews import remove_preview_resources, remove_previews
from ksvd_denoise.io.metadata.tags import IfdStream
from ksvd_denoise.io.plane import Plane, PlaneInfo
from ksvd_denoise.io.quantization import JPEG_BLOCK_SIZE, QuantizationTable

_DEFAULT_QUALITY = 95
_MAX_SEGMENT_BYTES = 65533
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
_ICC_PREFIX = b"ICC_PROFILE\0"
_END_OF_IMAGE = b"\xff\xd9"
_MULTI_PICTURE_ENTRIES_TAG, _PREVIEW_CLASS = 0xB002, 1  # From CIPA DC-007

# Marker codes, which follow a 0xFF byte.
_APP0, _APP1, _APP2, _APP13, _COMMENT, _START_OF_SCAN = 0xE0, 0xE1, 0xE2, 0xED, 0xFE, 0xDA
_APP14, _QUANTIZATION_TABLES = 0xEE, 0xDB
_START_OF_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKERS_WITHOUT_BODY = {0x00, 0x01, *range(0xD0, 0xDA)}

_FRAME_HEADER = struct.Struct(">BHHB")  # Bit depth, height, width, number of channels.
_JFIF_HEADER = struct.Struct(">7xBHH")  # Unit, x density, y density.
_JFIF_UNITS_PER_INCH = {1: 1, 2: 2.54}
_ADOBE_TRANSFORM = slice(6, 7)  # After the prefix of an APP14 segment. It is 0 for RGB.

# The (row, column) of each coefficient, in the order in which a table stores them
_ZIGZAG_ORDER = sorted(
    np.ndindex(JPEG_BLOCK_SIZE, JPEG_BLOCK_SIZE),
    key=lambda index: (sum(index), index[0] if sum(index) % 2 else index[1]),
)

# The prefixes of segments that are copied only from JPEG to JPEG: comments, IPTC, extended XMP.
_JPEG_ONLY_PREFIXES = {
    _COMMENT: b"",
    _APP13: _PHOTOSHOP_PREFIX,
    _APP1: b"http://ns.adobe.com/xmp/extension/",
}


class _Segment(NamedTuple):
    """A marker code and the bytes after its length field."""

    marker: int
    body: bytes


class Reader(ImageReader):
    """Reads an 8-bit grey, RGB or CMYK JPEG.

    Attributes
    ----------
    jpeg_only_segments : list of (int, bytes)
        The marker and body of the segments that no other format stores.
    jfif_dpi : (float, float) or None
        The resolution in the JFIF header, which may differ from that in the EXIF.
    """

    def __init__(self, stream: BinaryIO) -> None:
        segments = list(_read_header_segments(stream))
        self.jpeg_only_segments = [
            _Segment(marker, body)
            for marker, body in segments
            if body and marker in _JPEG_ONLY_PREFIXES
            if body.startswith(_JPEG_ONLY_PREFIXES[marker])
        ]
        self.jfif_dpi = _parse_jfif_dpi(segments)
        metadata = _parse_metadata(segments)
        metadata = replace(metadata, dpi=metadata.dpi or self.jfif_dpi)
        super().__init__("jpeg", stream, [_parse_frame_header(segments)], metadata)
        self._quantization_tables = _parse_component_tables(segments)

    def get_quantization_tables(self) -> list[QuantizationTable]:
        """Return the table of Y, or those of Y, Cb and Cr. Empty for other components."""
        return self._quantization_tables

    def find_omitted_content(self) -> str | None:
        """Return a name for any data after the image, except for a camera's previews of it."""
        self._stream.seek(0)
        segments = list(_read_header_segments(self._stream))
        trailer = self._stream.read().partition(_END_OF_IMAGE)[2]
        n_preview_bytes = sum(map(_count_preview_bytes, _find_payloads(segments, _APP2, b"MPF\0")))
        if len(trailer.strip(b"\0\xff")) > n_preview_bytes:
            return "the second view, gain map, video or other data after its image"
        if _get_max_segment_size(self.metadata) > _MAX_SEGMENT_BYTES:
            return "its maker note"
        return None

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode the image with Pillow's JPEG decoder."""
        mode = MODE_BY_CHANNEL_COUNT[info.n_channels]
        raw_mode = "CMYK;I" if info.is_cmyk else mode  # By Adobe's convention, CMYK is inverted.
        size = info.width, info.height
        image = Image.frombytes(mode, size, self._read_content(), "jpeg", raw_mode, "")
        return Plane.from_samples(copy_to_array(image), has_alpha=False)


class Writer(SinglePlaneWriter):
    """Writes a baseline JPEG without chroma subsampling."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane` with `metadata`, and with the JPEG-only segments of a JPEG template."""
        source = self._template if isinstance(self._template, Reader) else None
        dpi = (source and source.jfif_dpi) or metadata.dpi
        segments = source.jpeg_only_segments if source else []
        if not metadata.allows_previews:
            segments = _remove_preview_segments(segments)
        metadata = _shrink_metadata(metadata).convert_cicp_to_icc(plane.get_info().colour_model)
        create_pillow_image(plane).save(
            self._stream,
            "JPEG",
            quality=self._quality or _DEFAULT_QUALITY,
            subsampling="4:4:4",
            icc_profile=metadata.icc,
            exif=metadata.exif and EXIF_PREFIX + metadata.exif,
            xmp=metadata.xmp,
            dpi=dpi if dpi and max(dpi) < 65535 else (0, 0),
            extra=b"".join(
                bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body
                for marker, body in segments
            ),
        )


def simulate_encoding(plane: Plane) -> Plane:
    """Return `plane` as it is decoded after `Writer` has encoded it at the default quality."""
    with io.BytesIO() as stream:
        Writer(stream, None, None).write_plane(plane)
        return Reader(stream).read_plane(0)


def find_unsupported_metadata(metadata: Metadata) -> str | None:
    """Return a description of the part of `metadata` that JPEG cannot store, or None."""
    if (n_bytes := _get_max_segment_size(_shrink_metadata(metadata))) > _MAX_SEGMENT_BYTES:
        return f"more than 64 kB of EXIF or XMP (got {n_bytes:,} bytes)"
    return None


def _get_max_segment_size(metadata: Metadata) -> int:
    """Return the size in bytes of the larger of the EXIF and XMP segments."""
    return max(len(EXIF_PREFIX + metadata.exif), len(_XMP_PREFIX + metadata.xmp))


def _shrink_metadata(metadata: Metadata) -> Metadata:
    """Return `metadata`, without its thumbnails and maker note if it exceeds a segment."""
    is_too_large = _get_max_segment_size(metadata) > _MAX_SEGMENT_BYTES
    return remove_previews(metadata) if is_too_large else metadata


def _remove_preview_segments(segments: list[_Segment]) -> list[_Segment]:
    """Return the comments in `segments`, and their Photoshop resources other than thumbnails."""
    content = remove_preview_resources(
        b"".join(_find_payloads(segments, _APP13, _PHOTOSHOP_PREFIX))
    )
    parts = batched(content, _MAX_SEGMENT_BYTES - len(_PHOTOSHOP_PREFIX), strict=False)
    comments = [segment for segment in segments if segment.marker == _COMMENT]
    return comments + [_Segment(_APP13, _PHOTOSHOP_PREFIX + bytes(part)) for part in parts]


def _read_header_segments(stream: BinaryIO) -> Iterator[_Segment]:
    """Yield the segments before the first scan. Like libjpeg, skip any bytes between them."""
    file_size = stream.seek(0, 2)
    stream.seek(0)

    def read_bytes(n_bytes: int) -> bytes:
        """Return the next `n_bytes` bytes, or raise `ValueError` at the end of the file."""
        check_not_truncated("header", stream.tell(), n_bytes, file_size)
        return stream.read(n_bytes)

    marker = 0
    while True:
        previous_byte, marker = marker, read_bytes(1)[0]
        if previous_byte != 0xFF or marker == 0xFF or marker in _MARKERS_WITHOUT_BODY:
            continue
        if marker == _START_OF_SCAN:
            return
        length = int.from_bytes(read_bytes(2))  # It includes its own two bytes.
        yield _Segment(marker, read_bytes(max(length - 2, 0)))


def _count_preview_bytes(multi_picture_index: bytes) -> int:
    """Return the total size of the previews that the payload of an MPF segment lists."""
    with suppress(ValueError, struct.error):
        ifd_stream = IfdStream(io.BytesIO(multi_picture_index))
        entries = ifd_stream.read_first_ifd().get_bytes(_MULTI_PICTURE_ENTRIES_TAG)
        images = struct.iter_unpack(ifd_stream.byte_order + "II8x", entries)
        return sum(size for kind, size in images if (kind >> 16) & 0xFF == _PREVIEW_CLASS)
    return 0


def _find_payloads(segments: list[_Segment], marker: int, prefix: bytes) -> list[bytes]:
    """Return what follows `prefix` in each segment of type `marker` that starts with it."""
    return [
        segment.body.removeprefix(prefix)
        for segment in segments
        if segment.marker == marker and segment.body.startswith(prefix)
    ]


def _parse_frame_header(segments: list[_Segment]) -> PlaneInfo:
    """Return the size and channel count in the start-of-frame segment."""
    headers = [body for marker, body in segments if marker in _START_OF_FRAME_MARKERS]
    if len(headers) != 1:
        raise ValueError(f"expected 1 frame header, found {len(headers)}")
    bit_depth, height, width, n_channels = _FRAME_HEADER.unpack_from(headers[0])
    if bit_depth != 8:
        raise create_unsupported_error(f"{bit_depth}-bit JPEG files")
    if n_channels not in MODE_BY_CHANNEL_COUNT:
        raise ValueError(f"expected 1, 3 or 4 channels, got {n_channels}")
    return PlaneInfo(height, width, np.dtype(np.uint8), n_channels, is_cmyk=n_channels == 4)


def _parse_component_tables(segments: list[_Segment]) -> list[QuantizationTable]:
    """Return the table of each component, or none unless all are defined and are Y or YCbCr."""
    header = next(body for marker, body in segments if marker in _START_OF_FRAME_MARKERS)
    n_components = _FRAME_HEADER.unpack_from(header)[-1]
    # Each component has three bytes.
    identifiers, factor_bytes, table_numbers = (
        header[_FRAME_HEADER.size + offset :: 3][:n_components] for offset in range(3)
    )
    # The vertical factor is in the low four bits.
    factors = np.array([(value & 15, value >> 4) for value in factor_bytes])
    steps_by_number = dict(_parse_quantization_steps(segments))
    is_complete = sum(number in steps_by_number for number in table_numbers) == n_components
    is_supported = n_components == 1 or (n_components == 3 and _is_ycbcr(segments, identifiers))
    if not (is_complete and is_supported and factors.all()):
        return []
    subsampling = (factors.max(axis=0) // factors).tolist()
    return [
        QuantizationTable(steps_by_number[number], (n_rows, n_columns))
        for number, (n_rows, n_columns) in zip(table_numbers, subsampling, strict=True)
    ]


def _parse_quantization_steps(segments: list[_Segment]) -> Iterator[tuple[int, Float64Array]]:
    """Yield the number and the (8, 8) steps of each complete table."""
    for body in _find_payloads(segments, _QUANTIZATION_TABLES, b""):
        while body:
            is_16_bit, number = divmod(body[0], 16)
            dtype = np.dtype(">u2" if is_16_bit else "u1")
            end = 1 + len(_ZIGZAG_ORDER) * dtype.itemsize
            if len(body) < end:
                break
            steps = np.empty((JPEG_BLOCK_SIZE, JPEG_BLOCK_SIZE))
            steps[*np.transpose(_ZIGZAG_ORDER)] = np.frombuffer(body[1:end], dtype).clip(1)
            yield number, steps
            body = body[end:]


def _is_ycbcr(segments: list[_Segment], identifiers: bytes) -> bool:
    """Return whether three components are YCbCr and not RGB, by the rules of libjpeg."""
    if _find_payloads(segments, _APP0, b"JFIF"):
        return True
    if adobe_payloads := _find_payloads(segments, _APP14, b"Adobe"):
        return adobe_payloads[-1][_ADOBE_TRANSFORM] != b"\0"
    return identifiers != b"RGB"


def _parse_metadata(segments: list[_Segment]) -> Metadata:
    """Return the ICC profile, EXIF and XMP. The first two may span several segments."""
    # Each ICC fragment starts with its sequence number and the number of fragments.
    fragments = sorted(_find_payloads(segments, _APP2, _ICC_PREFIX))
    is_complete = bool(fragments) and int.from_bytes(fragments[0][1:2]) == len(fragments)
    icc = b"".join(fragment[2:] for fragment in fragments) if is_complete else b""
    exif = b"".join(_find_payloads(segments, _APP1, EXIF_PREFIX))
    xmp = (_find_payloads(segments, _APP1, _XMP_PREFIX) or [b""])[-1]
    return parse_pillow_info({"icc_profile": icc, "exif": EXIF_PREFIX + exif, "xmp": xmp})


def _parse_jfif_dpi(segments: list[_Segment]) -> tuple[float, float] | None:
    """Return the resolution in the JFIF header, or None if it has no absolute unit."""
    dpi = None
    for marker, body in segments:
        if marker == _APP0 and body.startswith(b"JFIF") and len(body) >= _JFIF_HEADER.size:
            unit, x_density, y_density = _JFIF_HEADER.unpack_from(body)
            scale = _JFIF_UNITS_PER_INCH.get(unit)
            dpi = (x_density * scale, y_density * scale) if scale else None
    return dpi
