"""The parts of the AVIF container that imagecodecs neither reads nor writes.

Pillow handles EXIF, XMP and orientation, but writes only 8 bits per sample and ignores crops.
"""

import io
import struct

from ksvd_denoise.io.formats.boxes import encode_box, iterate_boxes
from ksvd_denoise.io.metadata.exif import get_orientation
from ksvd_denoise.io.metadata.model import Metadata

_VERSION_0 = bytes(4)  # The version and flags with which most boxes start.
_ESSENTIAL_FLAG = 0x80
_ITEM_LOCATION = struct.Struct(">H2xHII")  # Item ID, number of extents, offset, length.
_FIRST_ASSOCIATION_COUNT_OFFSET = 10  # In the ipma box.
# For each EXIF orientation: the anticlockwise quarter turns, and the mirror axis applied next.
_ROTATION_BY_ORIENTATION = {3: 2, 5: 1, 6: 3, 7: 3, 8: 1}
_MIRROR_AXIS_BY_ORIENTATION = {2: 1, 4: 0, 5: 0, 7: 0}


def read_meta_boxes(content: bytes) -> dict[bytes, bytes]:
    """Return the body of each box in the meta box of the file `content`, by name."""
    meta = next(body for name, body in iterate_boxes(content) if name == b"meta")
    return dict(iterate_boxes(meta[4:]))


def read_primary_properties(meta_boxes: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Return the body of each property of the primary image, by name."""
    tables = dict(iterate_boxes(meta_boxes[b"iprp"]))
    properties, ipma = list(iterate_boxes(tables[b"ipco"])), io.BytesIO(tables[b"ipma"])
    version, flags, n_items = struct.unpack(">B2xBI", ipma.read(8))
    index_type, index_mask = ("H", 0x7FFF) if flags & 1 else ("B", 0x7F)
    for _ in range(n_items):
        item_id = int.from_bytes(ipma.read(4 if version else 2))
        indices = struct.Struct(f">{ipma.read(1)[0]}{index_type}")
        numbers = [index & index_mask for index in indices.unpack(ipma.read(indices.size))]
        if item_id == int.from_bytes(meta_boxes[b"pitm"][4:]):
            return dict(properties[number - 1] for number in numbers if number)
    return {}


def insert_metadata(content: bytes, metadata: Metadata, properties: dict[bytes, bytes]) -> bytes:
    """Return `content` with `metadata` and `properties`. libavif wrote it, as item 1."""
    meta_boxes = read_meta_boxes(content)
    meta_boxes[b"iprp"] = _add_properties(meta_boxes[b"iprp"], metadata, properties)
    items = [
        content[offset : offset + length]
        for _, _, offset, length in _ITEM_LOCATION.iter_unpack(meta_boxes[b"iloc"][8:])
    ]
    item_entries = meta_boxes[b"iinf"][6:]
    for type_and_name, prefix, block in [
        (b"ExifExif\0", bytes(4), metadata.exif),
        (b"mimeXMP\0application/rdf+xml\0", b"", metadata.xmp),
    ]:
        if block:
            items.append(prefix + block)
            item_id = len(items)
            entry = b"\2\0\0\0" + struct.pack(">H2x", item_id) + type_and_name
            item_entries += encode_box(b"infe", entry)
            image_reference = encode_box(b"cdsc", struct.pack(">3H", item_id, 1, 1))
            meta_boxes[b"iref"] = meta_boxes.get(b"iref", _VERSION_0) + image_reference
    meta_boxes[b"iinf"] = _VERSION_0 + len(items).to_bytes(2) + item_entries

    def encode_header(offset: int) -> bytes:
        """Return the ftyp and meta boxes for items that are stored from `offset` on."""
        meta_boxes[b"iloc"] = meta_boxes[b"iloc"][:6] + len(items).to_bytes(2)
        for item_id, item in enumerate(items, start=1):
            meta_boxes[b"iloc"] += _ITEM_LOCATION.pack(item_id, 1, offset, len(item))
            offset += len(item)
        meta_body = _VERSION_0 + b"".join(encode_box(*box) for box in meta_boxes.items())
        return encode_box(*next(iterate_boxes(content))) + encode_box(b"meta", meta_body)

    data_offset = len(encode_header(0)) + 8  # After the size and name of the mdat box.
    return encode_header(data_offset) + encode_box(b"mdat", b"".join(items))


def _add_properties(iprp: bytes, metadata: Metadata, bodies: dict[bytes, bytes]) -> bytes:
    """Return the box body `iprp` with the properties `bodies` and the orientation in item 1."""
    tables = dict(iterate_boxes(iprp))
    orientation = get_orientation(metadata.exif)
    # Each new property is a box and the flag of its association.
    properties = [(encode_box(*box), 0) for box in bodies.items()]
    for name, values in (b"irot", _ROTATION_BY_ORIENTATION), (b"imir", _MIRROR_AXIS_BY_ORIENTATION):
        if orientation in values:
            properties.append((encode_box(name, bytes([values[orientation]])), _ESSENTIAL_FLAG))
    first_index = len(list(iterate_boxes(tables[b"ipco"]))) + 1
    ipma = bytearray(tables[b"ipma"])
    end = _FIRST_ASSOCIATION_COUNT_OFFSET + 1 + ipma[_FIRST_ASSOCIATION_COUNT_OFFSET]
    ipma[end:end] = [index | flag for index, (_, flag) in enumerate(properties, first_index)]
    ipma[_FIRST_ASSOCIATION_COUNT_OFFSET] += len(properties)
    ipco = tables[b"ipco"] + b"".join(box for box, _ in properties)
    return encode_box(b"ipco", ipco) + encode_box(b"ipma", bytes(ipma))
