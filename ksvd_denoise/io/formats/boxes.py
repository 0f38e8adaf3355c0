"""ISO base media file format boxes, of which AVIF, HEIC and JPEG XL containers consist."""

import struct
from collections.abc import Iterator

from ksvd_denoise.io.errors import check_not_truncated


def iterate_boxes(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the four-character name and the body of each box in `content`."""
    offset = 0
    while offset + 8 <= len(content):
        size, name = struct.unpack_from(">I4s", content, offset)
        header_size = 8
        if size == 1:  # A 64-bit size follows the name.
            size, header_size = int.from_bytes(content[offset + 8 : offset + 16]), 16
        size = size or len(content) - offset  # Size 0 extends to the end.
        if size < header_size:
            raise ValueError(f"box at offset {offset} has size {size}, less than its header")
        check_not_truncated("box", offset, size, len(content))
        yield name, content[offset + header_size : offset + size]
        offset += size


def encode_box(name: bytes, body: bytes) -> bytes:
    """Return the box with the four-character `name` and `body`."""
    return (len(body) + 8).to_bytes(4) + name + body
