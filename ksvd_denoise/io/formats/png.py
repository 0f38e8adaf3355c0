"""PNG. libpng decodes and encodes the pixels, because Pillow reduces 16-bit colour to 8 bits."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.io.base import ImageReader, SinglePlaneWriter
from ksvd_denoise.io.bilevel import (
    BLACK_AND_WHITE,
    BilevelPalette,
    convert_palette_to_rgb,
    convert_to_bits,
    create_bilevel_palette,
)
from ksvd_denoise.io.errors import check_not_truncated, create_unsupported_error
from ksvd_denoise.io.metadata.model import METRES_PER_INCH, Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo, get_full_scale

type Chunk = tuple[bytes, bytes]  # Name, body.

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBB3x")  # Width, height, bit depth, colour type.
_HEADER_START = len(_SIGNATURE) + 8  # After the length and name of its chunk
_HEADER_END = _HEADER_START + _HEADER.size + 4  # After its checksum
_RESOLUTION = struct.Struct(">II?")  # Pixels per unit in x and y; whether the unit is the metre.
_COLOUR_BIT, _ALPHA_BIT = 2, 4
_PALETTE_COLOUR_TYPE = 3
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
# The text chunks in which ImageMagick, GIMP and darktable stored EXIF before eXIf existed.
_EXIF_KEYWORDS = (b"Raw profile type exif\0", b"Raw profile type APP1\0")
_RAW_PROFILE_PREFIX = b"Raw profile type"
_NARROW_BLACK, _NARROW_WHITE = 16, 235  # The 8-bit levels of narrow-range video.
_MAX_DECOMPRESSED_BYTES = 64 << 20

# Chunks that PNG marks as unsafe to copy, but that remain valid after denoising.
_INVARIANT_CHUNKS = {b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI", b"sCAL", b"sTER"}
# These remain valid only if the bit depth and colour type are unchanged.
_PIXEL_TYPE_CHUNKS = {b"sBIT", b"bKGD", b"pCAL"}


class Reader(ImageReader):
    """Reads a still PNG.

    Attributes
    ----------
    chunks : list of (bytes, bytes)
        The name and body of each chunk except the pixel data.
    pixel_type : (int, int)
        The bit depth and colour type in the header.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.chunks = list(_read_non_pixel_chunks(stream))
        body_by_name = dict(self.chunks)
        if b"acTL" in body_by_name:
            raise create_unsupported_error("animated PNG files")
        if self.chunks[0][0] != b"IHDR":
            raise ValueError(f"the first chunk is {self.chunks[0][0]!r}, expected IHDR")
        width, height, bit_depth, colour_type = _HEADER.unpack(body_by_name[b"IHDR"])
        self.pixel_type = bit_depth, colour_type
        n_channels = 3 if colour_type & _COLOUR_BIT else 1
        # Optimizers convert grey images to palettes. The ICC profile of a palette requires RGB.
        self._has_grey_palette = False
        if colour_type == _PALETTE_COLOUR_TYPE and b"iCCP" not in body_by_name:
            palette = body_by_name[b"PLTE"]
            self._has_grey_palette = palette[0::3] == palette[1::3] == palette[2::3]
        info = PlaneInfo(
            height,
            width,
            np.dtype(np.uint16 if bit_depth == 16 else np.uint8),
            n_channels=1 if self._has_grey_palette else n_channels,
            has_alpha=bool(colour_type & _ALPHA_BIT) or b"tRNS" in body_by_name,
        )
        if bit_depth == 1 and colour_type == _PALETTE_COLOUR_TYPE:
            colours = (body_by_name[b"PLTE"][start : start + info.n_channels] for start in (0, 3))
            info = info._replace(bilevel_palette=create_bilevel_palette(filter(None, colours)))
        elif bit_depth == 1:
            info = info._replace(bilevel_palette=BLACK_AND_WHITE)
        self._is_narrow_range = body_by_name.get(b"cICP", b"")[3:] == b"\0"
        if self._is_narrow_range:  # The decoded pixels have the full range.
            cicp_chunk = b"cICP", body_by_name[b"cICP"][:3] + b"\1"
            self.chunks = [cicp_chunk if chunk[0] == b"cICP" else chunk for chunk in self.chunks]
        super().__init__("png", stream, [info], _parse_metadata(self.chunks))

    def find_omitted_content(self) -> str | None:
        """Return a name for a gain map or for Fireworks' layers, which are unsafe to copy."""
        names = {name for name, _ in self.chunks}
        return "its gain map or layers" if names & {b"gdAT", b"mkTS"} else None

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode the image, expanding a palette, a transparent colour and a narrow range."""
        samples = np.atleast_3d(imagecodecs.png_decode(self._read_content()))
        if self._has_grey_palette:
            samples = samples[..., ::3].copy()  # Red, and alpha if present.
        if self._is_narrow_range:
            colours = samples[..., : info.n_channels]
            colours[:] = _create_range_table(info.dtype)[colours]
        # libpng ignores a malformed tRNS chunk, so `info.has_alpha` may be wrong.
        return Plane.from_samples(samples, has_alpha=samples.shape[2] > info.n_channels)


class Writer(SinglePlaneWriter):
    """Writes a PNG of 1, 8 or 16 bits."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane` with `metadata`, and with the still valid chunks of a PNG template."""
        content: bytes | bytearray | memoryview
        if plane.bilevel_palette:
            content = _encode_bilevel(plane, plane.bilevel_palette)
        else:
            # On photographs, other filters and longer matches cost time and save little.
            content = imagecodecs.png_encode(
                plane.to_contiguous_array(),
                level=1,
                strategy=imagecodecs.PNG.STRATEGY.RLE,
                filter=imagecodecs.PNG.FILTER.AVG,
            )
        chunks = list(_create_metadata_chunks(metadata))
        if isinstance(self._template, Reader):
            pixel_type = _HEADER.unpack_from(content, _HEADER_START)[2:]
            chunks += _select_template_chunks(self._template, pixel_type, chunks)
        self._stream.writelines([content[:_HEADER_END], *map(_encode_chunk, chunks)])
        self._stream.write(memoryview(content)[_HEADER_END:])


def _create_range_table(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the full-range value of each narrow-range value of `dtype`, as in ITU-T H.273."""
    white, scale = get_full_scale(dtype), 256 ** (dtype.itemsize - 1)
    bounds = _NARROW_BLACK * scale, _NARROW_WHITE * scale
    return np.interp(np.arange(white + 1), bounds, (0, white)).round().astype(dtype)


def _encode_bilevel(plane: Plane, palette: BilevelPalette) -> bytes:
    """Return a 1-bit PNG file without metadata: grey if black and white, otherwise indexed."""
    bits = convert_to_bits(plane.pixels, palette)
    colour_type = 0 if palette == BLACK_AND_WHITE else _PALETTE_COLOUR_TYPE
    chunks = [(b"IHDR", _HEADER.pack(*bits.shape[::-1], 1, colour_type))]
    if colour_type:
        chunks.append((b"PLTE", convert_palette_to_rgb(palette).tobytes()))
    rows = np.pad(np.packbits(bits, axis=1), [(0, 0), (1, 0)])  # Each starts with filter type 0.
    chunks += [(b"IDAT", zlib.compress(rows.tobytes())), (b"IEND", b"")]
    return _SIGNATURE + b"".join(map(_encode_chunk, chunks))


def _encode_chunk(chunk: Chunk) -> bytes:
    """Return `chunk` with its length and checksum."""
    name, body = chunk
    return len(body).to_bytes(4) + name + body + _compute_checksum(name, body)


def _select_template_chunks(
    template: Reader, pixel_type: tuple[int, ...], metadata_chunks: list[Chunk]
) -> list[Chunk]:
    """Return the chunks of `template` that suit `pixel_type` and are not in `metadata_chunks`."""
    valid_names = _INVARIANT_CHUNKS
    # A palette may be reordered, which would invalidate the index of the background.
    if template.pixel_type == pixel_type and pixel_type[1] != _PALETTE_COLOUR_TYPE:
        valid_names = valid_names | _PIXEL_TYPE_CHUNKS
    replaced_names = {name for name, _ in metadata_chunks} - {b"iTXt"}
    return [
        (name, body)
        for name, body in template.chunks
        if (name[3:].islower() or name in valid_names)  # A lower-case last letter: safe to copy.
        and name not in replaced_names
        and not body.startswith(_XMP_KEYWORD)
        and (template.metadata.allows_previews or not _can_contain_preview(name, body))
    ]


def _can_contain_preview(name: bytes, body: bytes) -> bool:
    """Return whether a chunk is EXIF, ImageMagick's dump of other metadata, or private."""
    return name == b"eXIf" or body.startswith(_RAW_PROFILE_PREFIX) or name[1:2].islower()


def _read_non_pixel_chunks(stream: BinaryIO) -> Iterator[Chunk]:
    """Yield every chunk except IDAT, after verifying its length and checksum."""
    file_size = stream.seek(0, 2)
    stream.seek(0)
    if (signature := stream.read(len(_SIGNATURE))) != _SIGNATURE:
        raise ValueError(f"invalid signature {signature!r}")
    name, has_pixels = b"", False
    while name != b"IEND":
        check_not_truncated("chunk header", stream.tell(), 8, file_size)
        length, name = struct.unpack(">I4s", stream.read(8))
        check_not_truncated("chunk", stream.tell(), length + 4, file_size)
        if name == b"IDAT":
            has_pixels = True
            stream.seek(length + 4, 1)  # libpng verifies the checksum.
            continue
        body = stream.read(length)
        if stream.read(4) != _compute_checksum(name, body):
            raise ValueError(f"checksum mismatch in chunk {name!r}")
        yield name, body
    if not has_pixels:
        raise ValueError("no IDAT chunk")


def _parse_metadata(chunks: list[Chunk]) -> Metadata:
    """Return the portable metadata in `chunks`."""
    icc = exif = xmp = b""
    dpi = cicp = None
    for name, body in chunks:
        if name == b"iCCP":
            icc = _decode_payload(name, body)
        elif name == b"eXIf":
            exif = body
        elif name == b"cICP":
            cicp = body[0], body[1]
        elif name == b"pHYs":
            x_density, y_density, is_metric = _RESOLUTION.unpack(body)
            dpi = (x_density * METRES_PER_INCH, y_density * METRES_PER_INCH) if is_metric else None
        elif body.startswith(_XMP_KEYWORD):
            xmp = _decode_payload(name, body)
        elif body.startswith(_EXIF_KEYWORDS) and not exif:
            hex_lines = _decode_payload(name, body).split()[2:]  # After a name and a length.
            profile = bytes.fromhex(b"".join(hex_lines).decode())
            exif = profile if profile.startswith((b"Exif", b"II", b"MM")) else b""
    return Metadata(icc, exif.removeprefix(b"Exif\0\0"), xmp, dpi, cicp)


def _decode_payload(name: bytes, body: bytes) -> bytes:
    """Return the decompressed content after the keyword of a tEXt, zTXt, iTXt or iCCP chunk."""
    payload = body.partition(b"\0")[2]
    if name == b"tEXt":
        return payload
    if name == b"iTXt":
        is_compressed = payload[0]
        text = payload[2:].split(b"\0", 2)[2]  # After a language and a translated keyword.
        return _decompress_payload(text) if is_compressed else text
    return _decompress_payload(payload[1:])


def _decompress_payload(compressed: bytes) -> bytes:
    """Return the content of the zlib stream `compressed`, up to `_MAX_DECOMPRESSED_BYTES`."""
    decompressor = zlib.decompressobj()
    content = decompressor.decompress(compressed, _MAX_DECOMPRESSED_BYTES)
    if not decompressor.eof:
        raise ValueError(
            f"compressed metadata is truncated or exceeds {_MAX_DECOMPRESSED_BYTES >> 20} MiB"
        )
    return content


def _create_metadata_chunks(metadata: Metadata) -> Iterator[Chunk]:
    """Yield the chunks that store `metadata`."""
    if metadata.icc:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)
    if metadata.cicp:
        yield b"cICP", bytes([*metadata.cicp, 0, 1])  # Full-range RGB.
    if metadata.exif:
        yield b"eXIf", metadata.exif
    if metadata.xmp:
        yield b"iTXt", _XMP_KEYWORD + b"\0\0\0\0" + metadata.xmp
    if metadata.dpi:
        pixels_per_metre = [round(dpi / METRES_PER_INCH) for dpi in metadata.dpi]
        yield b"pHYs", _RESOLUTION.pack(*pixels_per_metre, True)


def _compute_checksum(name: bytes, body: bytes) -> bytes:
    """Return the four CRC bytes of a chunk."""
    return zlib.crc32(body, zlib.crc32(name)).to_bytes(4)
