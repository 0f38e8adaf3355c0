"""Image file directories (IFDs), the tag tables of TIFF files and EXIF blocks.

Pillow and tifffile interpret values as they read them and skip damaged ones. Here values stay as
stored, so that copying changes neither their type nor the encoding of their text.
"""

import struct
from collections.abc import Container, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import islice
from operator import itemgetter
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.io.errors import check_not_truncated


class TagCode(IntEnum):
    """The numeric codes of the TIFF tags that this package interprets."""

    SUBFILE_TYPE = 254
    PHOTOMETRIC = 262
    DESCRIPTION = 270
    ORIENTATION = 274
    X_RESOLUTION = 282
    Y_RESOLUTION = 283
    RESOLUTION_UNIT = 296
    COLOUR_MAP = 320
    SUB_IFDS = 330
    XMP = 700
    CFA_PATTERN = 33422
    PHOTOSHOP_RESOURCES = 34377
    EXIF = 34665
    ICC = 34675
    GPS = 34853
    MAKER_NOTE = 37500
    PHOTOSHOP_LAYERS = 37724
    INTEROPERABILITY = 40965
    GDAL_NODATA = 42113
    DNG_VERSION = 50706


# TIFF field types.
BYTE, ASCII, SHORT, LONG, RATIONAL, UNDEFINED = 1, 2, 3, 4, 5, 7
IFD, LONG8, IFD8 = 13, 16, 18

_DTYPE_BY_FIELD_TYPE = {
    1: "u1", 2: "u1", 3: "u2", 4: "u4", 5: "2u4", 6: "i1", 7: "u1", 8: "i2", 9: "i4", 10: "2i4",
    11: "f4", 12: "f8", 13: "u4", 16: "u8", 17: "i8", 18: "u8",
}  # fmt: skip
# The tags that point to child IFDs: in a page (None), and in the EXIF IFD.
_CHILD_POINTERS = {None: (TagCode.EXIF, TagCode.GPS), TagCode.EXIF: (TagCode.INTEROPERABILITY,)}
_SENSOR_TAGS = {TagCode.CFA_PATTERN, TagCode.DNG_VERSION}
_SENSOR_PHOTOMETRICS = (32803, 34892)  # Colour filter array, linear raw.


class Tag(NamedTuple):
    """The content of an IFD entry.

    Attributes
    ----------
    field_type : int
        The TIFF field type, such as `SHORT`.
    values : (count,) array, or (count, 2) for rationals
        The values as stored.
    """

    field_type: int
    values: NDArray[Any]

    @classmethod
    def from_bytes(cls, field_type: int, content: bytes) -> Tag:
        """Return a tag that contains `content`. `field_type` must have one byte per value."""
        return cls(field_type, np.frombuffer(content, np.uint8))


@dataclass
class Ifd:
    """An image file directory.

    Parameters
    ----------
    tags : dict
        The tags by code, without the pointers to `children`.
    children : dict
        The EXIF, GPS and interoperability IFDs, by the code of the tag that points to each.
    next_offset : int
        The offset of the next IFD in the chain, or 0.
    extra_descriptions : list of Tag
        The description tags after the first. tifffile and Micro-Manager repeat this tag, to store
        both a caption and the axes of the stack.
    """

    tags: dict[int, Tag] = field(default_factory=dict)
    children: dict[int, Ifd] = field(default_factory=dict)
    next_offset: int = 0
    extra_descriptions: list[Tag] = field(default_factory=list)

    def add_tag(self, code: int, tag: Tag) -> None:
        """Add `tag` under `code`. A duplicate is ignored unless it is a description."""
        if code == TagCode.DESCRIPTION and code in self.tags:
            self.extra_descriptions.append(tag)
        self.tags.setdefault(code, tag)

    def list_entries(self) -> list[tuple[int, Tag]]:
        """Return all (code, tag) pairs, including the repeated descriptions."""
        descriptions = [(TagCode.DESCRIPTION, tag) for tag in self.extra_descriptions]
        return [*self.tags.items(), *descriptions]

    def get_integer(self, code: int, default: int) -> int:
        """Return the first value of tag `code`, or `default` if the tag is absent."""
        return int(self.tags[code].values.flat[0]) if code in self.tags else default

    def get_bytes(self, code: int) -> bytes:
        """Return the stored bytes of tag `code`, or empty bytes if the tag is absent."""
        return self.tags[code].values.tobytes() if code in self.tags else b""

    def select_tags(self, codes: Container[int]) -> dict[int, Tag]:
        """Return a new dict of the tags whose code is in `codes`."""
        return {code: tag for code, tag in self.tags.items() if code in codes}

    def exclude_tags(self, codes: Container[int]) -> dict[int, Tag]:
        """Return a new dict of the tags whose code is not in `codes`."""
        return {code: tag for code, tag in self.tags.items() if code not in codes}


class IfdStream:
    """Reads and appends IFDs in `stream`, which starts with a TIFF or BigTIFF header.

    Attributes
    ----------
    byte_order : {"<", ">"}
        The byte order of the stream.
    is_bigtiff : bool
        Whether offsets have 64 bits.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._file_size = stream.seek(0, 2)
        signature = self._read_bytes(0, 4)
        self.byte_order: Literal["<", ">"] = "<" if signature.startswith(b"II") else ">"
        self.is_bigtiff = b"+" in signature
        offset_format, count_format = ("Q", "Q") if self.is_bigtiff else ("I", "H")
        self._offset_field = struct.Struct(self.byte_order + offset_format)
        self._count_field = struct.Struct(self.byte_order + count_format)
        # An entry is a code, a field type, a count, and either the values or their offset.
        offset_size = self._offset_field.size
        self._entry = struct.Struct(f"{self.byte_order}HH{offset_format}{offset_size}s")
        self._first_link_offset = offset_size  # The header has the size of two offsets.
        self._first_ifd_offset = self._read_integer(self._first_link_offset, self._offset_field)

    def read_first_ifd(self, *, strict: bool = True) -> Ifd:
        """Return the IFD to which the header points. `strict` is as in `read_ifd`."""
        return self.read_ifd(self._first_ifd_offset, strict=strict)

    def iterate_pages(self) -> Iterator[tuple[int, Ifd]]:
        """Yield the offset and content of each IFD in the main chain."""
        visited_offsets = set()
        offset = self._first_ifd_offset
        while offset:
            if offset in visited_offsets:
                raise ValueError(f"the IFD chain has a loop at offset {offset}")
            visited_offsets.add(offset)
            ifd = self.read_ifd(offset)
            yield offset, ifd
            offset = ifd.next_offset

    def read_ifd(
        self, offset: int, pointer_code: TagCode | None = None, *, strict: bool = True
    ) -> Ifd:
        """Return the IFD at `offset` with its children.

        `pointer_code` is the tag that points to this IFD, or None for a page. A tag whose values
        lie outside the stream raises `ValueError` if `strict`, and is skipped otherwise.
        """
        table_size = self._read_integer(offset, self._count_field) * self._entry.size
        table_offset = offset + self._count_field.size
        ifd = Ifd(next_offset=self._read_integer(table_offset + table_size, self._offset_field))
        table = self._read_bytes(table_offset, table_size)
        # Many tags may point to one large value, so the total must be limited too.
        remaining_bytes = 2 * self._file_size
        for code, field_type, count, value_bytes in self._entry.iter_unpack(table):
            is_known_type = field_type in _DTYPE_BY_FIELD_TYPE
            if not is_known_type or code == TagCode.PHOTOSHOP_LAYERS or not count:
                continue
            with nullcontext() if strict else suppress(ValueError):
                dtype = self._get_dtype(field_type)
                n_bytes = count * dtype.itemsize
                if n_bytes > remaining_bytes:
                    raise ValueError(
                        f"tag {code} declares {n_bytes} bytes, file size is {self._file_size}"
                    )
                remaining_bytes -= n_bytes
                if n_bytes > len(value_bytes):
                    [value_offset] = self._offset_field.unpack(value_bytes)
                    value_bytes = self._read_bytes(value_offset, n_bytes)
                ifd.add_tag(code, Tag(field_type, np.frombuffer(value_bytes[:n_bytes], dtype)))
        for code in _CHILD_POINTERS.get(pointer_code, ()):
            if pointer := ifd.tags.pop(code, None):
                # Editors often leave these pointers stale in otherwise valid files.
                with suppress(ValueError):
                    child = self.read_ifd(int(pointer.values.flat[0]), code, strict=False)
                    ifd.children[code] = Ifd(child.tags, child.children)
        return ifd

    def append_first_ifd(self, ifd: Ifd) -> None:
        """Write `ifd` at the end of the stream and point the header at it."""
        self._append_and_link_ifd(ifd, self._first_link_offset)

    def attach_children(self, children_by_page: Mapping[int, dict[int, Ifd]]) -> None:
        """Add child IFDs to the pages whose indices are the keys of `children_by_page`.

        An IFD cannot grow in place, so an extended copy is appended and linked into the chain.
        """
        link_offset = self._first_link_offset
        pages = islice(self.iterate_pages(), max(children_by_page) + 1)
        for index, (offset, page) in enumerate(pages):
            if index in children_by_page:
                extended_page = replace(page, children=children_by_page[index])
                offset = self._append_and_link_ifd(extended_page, link_offset)
            n_entries = self._read_integer(offset, self._count_field)
            link_offset = offset + self._count_field.size + n_entries * self._entry.size

    def _append_and_link_ifd(self, ifd: Ifd, link_offset: int) -> int:
        """Append `ifd`, store its offset at `link_offset`, and return that offset."""
        offset = self._append_ifd(ifd)
        self._stream.seek(link_offset)
        self._stream.write(self._offset_field.pack(offset))
        self._file_size = self._stream.seek(0, 2)
        return offset

    def _append_ifd(self, ifd: Ifd) -> int:
        """Append the children, the long values and the table of `ifd`. Return the table offset."""
        pointer_type = LONG8 if self.is_bigtiff else LONG
        pointers = [
            (code, Tag(pointer_type, np.array([self._append_ifd(child)])))
            for code, child in ifd.children.items()
        ]
        entries = []
        for code, (field_type, values) in sorted(ifd.list_entries() + pointers, key=itemgetter(0)):
            value_bytes = values.astype(self._get_dtype(field_type).base).tobytes()
            if len(value_bytes) > self._offset_field.size:
                value_bytes = self._offset_field.pack(self._append_bytes(value_bytes))
            entries.append(self._entry.pack(code, field_type, len(values), value_bytes))
        count = self._count_field.pack(len(entries))
        link = self._offset_field.pack(ifd.next_offset)
        return self._append_bytes(b"".join([count, *entries, link]))

    def _append_bytes(self, content: bytes) -> int:
        """Append `content` at an even offset, as TIFF requires, and return that offset."""
        end = self._stream.seek(0, 2)
        self._stream.write(bytes(end % 2) + content)
        return end + end % 2

    def _read_integer(self, offset: int, field_format: struct.Struct) -> int:
        """Return the integer of `field_format` at `offset`."""
        return int(field_format.unpack(self._read_bytes(offset, field_format.size))[0])

    def _read_bytes(self, offset: int, n_bytes: int) -> bytes:
        """Return the `n_bytes` at `offset`, or raise `ValueError` if the stream is too short."""
        check_not_truncated("IFD", offset, n_bytes, self._file_size)
        self._stream.seek(offset)
        return self._stream.read(n_bytes)

    def _get_dtype(self, field_type: int) -> np.dtype[Any]:
        """Return the dtype of one value of `field_type`, in the byte order of the stream."""
        return np.dtype(_DTYPE_BY_FIELD_TYPE[field_type]).newbyteorder(self.byte_order)


def has_sensor_data(stream: BinaryIO) -> bool:
    """Return whether the TIFF in `stream` is a camera raw file, such as NEF, ARW or DNG."""
    return any(find_sensor_ifds(stream))


def find_sensor_ifds(stream: BinaryIO) -> Iterator[Ifd]:
    """Yield the IFDs that mark the TIFF in `stream` as camera raw, including the first of a DNG.

    The first page of a raw file is a preview. The sensor data is in a later page or a sub-IFD.
    """
    ifd_stream = IfdStream(stream)
    for _, page in islice(ifd_stream.iterate_pages(), 4):
        pointers = page.tags.get(TagCode.SUB_IFDS)
        for ifd in page, *map(ifd_stream.read_ifd, pointers.values.tolist() if pointers else ()):
            photometric = ifd.get_integer(TagCode.PHOTOMETRIC, 0)
            if _SENSOR_TAGS & ifd.tags.keys() or photometric in _SENSOR_PHOTOMETRICS:
                yield ifd
