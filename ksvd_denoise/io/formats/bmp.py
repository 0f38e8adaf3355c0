"""BMP. Pillow ignores its ICC profile, and writes a header with which viewers ignore alpha."""

import io
import struct
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
lazy from imageio.v3 import imwrite

from ksvd_denoise.io.base import SinglePlaneWriter
from ksvd_denoise.io.bilevel import (
    BLACK_AND_WHITE,
    BilevelPalette,
    convert_palette_to_rgb,
    convert_to_bits,
    create_bilevel_palette,
)
from ksvd_denoise.io.errors import check_not_truncated
from ksvd_denoise.io.formats.pillow import PillowReader, create_pillow_image
from ksvd_denoise.io.metadata.model import METRES_PER_INCH, Metadata
from ksvd_denoise.io.plane import Plane

_FILE_HEADER = struct.Struct("<2sI4xI")  # Signature, file size, offset of the pixels.
_V5_HEADER = struct.Struct("<I2i2H2I2i8x4I4s48x3I4x")  # BITMAPV5HEADER.
_EMBEDDED_PROFILE, _SRGB = b"DEBM", b"BGRs"  # Colour space types.
_BGRA_MASKS = (0xFF0000, 0xFF00, 0xFF, 0xFF000000)
_UNCOMPRESSED, _BIT_FIELDS = 0, 3  # Compression methods.
_PERCEPTUAL_INTENT = 4
_PALETTE_OFFSET = _FILE_HEADER.size + 40  # After the BITMAPINFOHEADER that Pillow writes


class Reader(PillowReader):
    """Reads a BMP with its ICC profile and resolution."""

    def __init__(self, stream: BinaryIO) -> None:
        image = BmpImageFile(stream)
        super().__init__("bmp", stream, image)
        self.metadata = replace(self.metadata, icc=_read_icc(stream), dpi=image.info.get("dpi"))
        [info] = self.plane_infos
        palette = _read_bilevel_palette(image, info.n_channels)
        self.plane_infos = [info._replace(bilevel_palette=palette)]


class Writer(SinglePlaneWriter):
    """Writes an uncompressed BMP, with a version 5 header only for alpha or an ICC profile."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane` with the resolution and RGB profile in `metadata`."""
        icc = metadata.remove_mismatched_icc("RGB").convert_cicp_to_icc("RGB").icc
        dpi = metadata.dpi or (0, 0)
        if plane.alpha is not None or icc:
            self._stream.writelines(_encode_version_5(plane, icc, dpi))
        elif plane.bilevel_palette:
            self._stream.write(_encode_bilevel(plane, plane.bilevel_palette, dpi))
        else:
            # imageio's plugin "pillow" would register pillow_heif with Pillow, process-wide.
            content = imwrite(
                "<bytes>", plane.to_contiguous_array(), plugin="BMP-PIL", metadata={"dpi": dpi}
            )
            self._stream.write(content)


def _read_bilevel_palette(image: BmpImageFile, n_channels: int) -> BilevelPalette | None:
    """Return the two colours of the undecoded `image`, if it has one bit for each pixel."""
    if image.mode == "1":
        return BLACK_AND_WHITE
    decoder_arguments = image.tile[0].args
    if not (image.palette and isinstance(decoder_arguments, tuple) and "P;1" in decoder_arguments):
        return None
    raw_mode, entries = image.palette.getdata()
    colours = np.frombuffer(entries, np.uint8).reshape(-1, len(raw_mode))[:2, 2::-1]  # From BGR
    return create_bilevel_palette(colours[:, :n_channels].tolist())


def _encode_bilevel(plane: Plane, palette: BilevelPalette, dpi: tuple[float, float]) -> bytes:
    """Return a 1-bit BMP file. Pillow writes only black and white, so its palette is replaced."""
    with io.BytesIO() as stream:
        Image.fromarray(convert_to_bits(plane.pixels, palette)).save(stream, "BMP", dpi=dpi)
        stream.seek(_PALETTE_OFFSET)
        stream.write(np.pad(convert_palette_to_rgb(palette)[:, ::-1], [(0, 0), (0, 1)]).tobytes())
        return stream.getvalue()


def _encode_version_5(plane: Plane, icc: bytes, dpi: tuple[float, float]) -> list[bytes]:
    """Return the consecutive parts of a BMP file with a version 5 header."""
    image, has_alpha = create_pillow_image(plane), plane.alpha is not None
    mode, stored_mode = ("RGBA", "BGRA") if has_alpha else ("RGB", "BGR")
    row_stride = (len(mode) * image.width + 3) // 4 * 4
    pixel_data = image.convert(mode).tobytes("raw", stored_mode, row_stride, -1)  # Bottom-up.
    header = _V5_HEADER.pack(
        _V5_HEADER.size,
        *image.size,
        1,  # Number of colour planes.
        8 * len(mode),
        _BIT_FIELDS if has_alpha else _UNCOMPRESSED,
        len(pixel_data),
        *(round(axis_dpi / METRES_PER_INCH) for axis_dpi in dpi),
        *(mask * has_alpha for mask in _BGRA_MASKS),
        _EMBEDDED_PROFILE if icc else _SRGB,
        _PERCEPTUAL_INTENT,
        _V5_HEADER.size + len(pixel_data) if icc else 0,
        len(icc),
    )
    data_offset = _FILE_HEADER.size + _V5_HEADER.size
    file_header = _FILE_HEADER.pack(b"BM", data_offset + len(pixel_data) + len(icc), data_offset)
    return [file_header, header, pixel_data, icc]


def _read_icc(stream: BinaryIO) -> bytes:
    """Return the embedded ICC profile, or empty bytes if there is none."""
    file_size = stream.seek(0, 2)
    stream.seek(_FILE_HEADER.size)
    header = stream.read(_V5_HEADER.size).ljust(_V5_HEADER.size)
    header_size, *_, colour_space, _, offset, length = _V5_HEADER.unpack(header)
    if header_size != _V5_HEADER.size or colour_space != _EMBEDDED_PROFILE:
        return b""
    check_not_truncated("ICC profile", stream.seek(_FILE_HEADER.size + offset), length, file_size)
    return stream.read(length)
