"""WebP. Output is lossless unless a quality is given, because lossy WebP subsamples chroma.

imagecodecs decodes it, because Pillow's WebP reader depends on `MAX_IMAGE_PIXELS`.
"""

import struct
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from ksvd_denoise.io.base import ImageReader, SinglePlaneWriter
from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error
from ksvd_denoise.io.formats.pillow import create_pillow_image, parse_pillow_info
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo

_RIFF_HEADER_BYTES = 12
_CHUNK_HEADER = struct.Struct("<4sI")  # Name, length of the body.
# For each key of Pillow's `info`: its chunk, and the flag in the VP8X chunk that enables it.
_METADATA_CHUNKS = {"icc_profile": (b"ICCP", 0x20), "exif": (b"EXIF", 0x08), "xmp": (b"XMP ", 0x04)}
# In lossless mode, `method` and `quality` set the compression effort.
_LOSSLESS_OPTIONS = {"lossless": True, "method": 0, "quality": 25}


class Reader(ImageReader):
    """Reads a WebP of one frame."""

    def __init__(self, stream: BinaryIO) -> None:
        content = stream.read()
        chunks = _parse_chunks(content)
        properties = imagecodecs.webp_info(content)
        if properties["frames"] > 1:
            raise create_unsupported_error("animated WebP files")
        height, width = properties["shape"][-3:-1]
        info = PlaneInfo(height, width, np.dtype(np.uint8), 3, bool(properties["hasalpha"]))
        flags = chunks.get(b"VP8X", b"\0")[0]
        blocks = {
            key: chunks.get(name) for key, (name, flag) in _METADATA_CHUNKS.items() if flags & flag
        }
        super().__init__("webp", stream, [info], parse_pillow_info(blocks))

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode the image as RGB or RGBA."""
        samples = imagecodecs.webp_decode(self._read_content(), hasalpha=info.has_alpha)
        return Plane.from_samples(samples.reshape(info.height, info.width, -1), info.has_alpha)


class Writer(SinglePlaneWriter):
    """Writes an RGB or RGBA WebP."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane` with the EXIF, XMP and RGB profile in `metadata`."""
        options: dict[str, Any] = {"quality": self._quality} if self._quality else _LOSSLESS_OPTIONS
        create_pillow_image(plane).save(
            self._stream,
            "WEBP",
            exact=True,
            # WebP stores grey as RGB.
            icc_profile=metadata.remove_mismatched_icc("RGB").convert_cicp_to_icc("RGB").icc,
            exif=metadata.exif,
            xmp=metadata.xmp,
            **options,
        )


def _parse_chunks(content: bytes) -> dict[bytes, bytes]:
    """Return the body of the first top-level chunk of each name in a RIFF file."""
    riff_size = _CHUNK_HEADER.size + _CHUNK_HEADER.unpack_from(content)[1]
    check_not_truncated("RIFF container", 0, riff_size, len(content))
    chunks: dict[bytes, bytes] = {}
    offset = _RIFF_HEADER_BYTES
    while offset + _CHUNK_HEADER.size <= riff_size:
        name, length = _CHUNK_HEADER.unpack_from(content, offset)
        offset += _CHUNK_HEADER.size
        check_not_truncated("chunk", offset, length, len(content))
        chunks.setdefault(name, content[offset : offset + length])
        offset += length + length % 2  # Chunks are padded to an even length.
    return chunks
