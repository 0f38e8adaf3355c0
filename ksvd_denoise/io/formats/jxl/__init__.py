"""JPEG XL. imagecodecs decodes and encodes the pixels, and applies the orientation."""

from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from ksvd_denoise.io.base import ImageReader, SinglePlaneWriter
from ksvd_denoise.io.conversion import create_storage_error
from ksvd_denoise.io.errors import create_unsupported_error
from ksvd_denoise.io.formats.boxes import encode_box, iterate_boxes
from ksvd_denoise.io.formats.jxl.tone_mapping import Header
from ksvd_denoise.io.metadata.colour import SRGB_CICP, find_cicp, get_jxl_colour_options
from ksvd_denoise.io.metadata.exif import get_orientation, reset_orientation
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo, get_white_level
from ksvd_denoise.io.registry import FORMATS
from ksvd_denoise.parallel import get_thread_count

_CONTAINER_START = encode_box(b"JXL ", b"\r\n\x87\n") + encode_box(b"ftyp", b"jxl \0\0\0\0jxl ")
_ENCODER_EFFORT = 3  # The slowest is 10.
_FLOAT32_EFFORT = 4  # libjxl's residuals can overflow. With less effort, they usually do.


class Reader(ImageReader):
    """Reads a still JPEG XL codestream or container. `tone_mapping` is that of its `Header`."""

    def __init__(self, stream: BinaryIO) -> None:
        boxes = _parse_container(content := stream.read())
        properties = imagecodecs.jpegxl_info(content)
        if properties["animation"] or properties["frames"] > 1:
            raise create_unsupported_error("animated JPEG XL files")
        has_alpha = properties["extrachannels"] == (imagecodecs.JPEGXL.CHANNEL.ALPHA,)
        header = Header(boxes[b"jxlc"])
        if properties["extrachannels"] and (header.is_premultiplied or not has_alpha):
            raise create_unsupported_error(
                "JPEG XL files with premultiplied alpha or other extra channels"
            )
        is_linear = properties["transfer"] == imagecodecs.JPEGXL.TRANSFER_FUNCTION.LINEAR
        if header.has_icc and properties["xyb"] and is_linear:  # It would be clipped to sRGB.
            raise create_unsupported_error("lossy JPEG XL files with a non-parametric ICC profile")
        self.tone_mapping, self._has_gain_map = header.tone_mapping, b"jhgm" in boxes
        dtype = properties["dtype"]
        info = PlaneInfo(
            properties["shape"][0],
            properties["shape"][1],
            dtype,
            n_channels=1 if properties["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else 3,
            has_alpha=has_alpha,
            white_level=None if dtype.kind == "f" else get_white_level(properties["bitspersample"]),
        )
        exif_box, cicp = boxes.get(b"Exif", b""), find_cicp(properties)
        metadata = Metadata(
            icc=b"" if cicp else properties["iccprofile"] or b"",
            exif=exif_box[4 + int.from_bytes(exif_box[:4]) :],  # After an offset.
            xmp=boxes.get(b"xml ", b""),
            cicp=cicp,
        )
        super().__init__("jxl", stream, [info], reset_orientation(metadata))

    def find_omitted_content(self) -> str | None:
        """Return a name for a gain map, if the file has one."""
        return "its gain map" if self._has_gain_map else None

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode the image in its display orientation."""
        samples = imagecodecs.jpegxl_decode(self._read_content(), numthreads=get_thread_count())
        return Plane.from_samples(samples, info.has_alpha)


class Writer(SinglePlaneWriter):
    """Writes a JPEG XL container. Only integers are lossy at a quality below 100."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane`, with the bit depth and tone mapping of a JPEG XL template."""
        source = self._template if isinstance(self._template, Reader) else None
        info = self._get_plane_info(0, plane)
        white = info.white_level if source else None
        tone_mapping = source.tone_mapping if source else ""
        colour_options: dict[str, Any] = {"iccprofile": metadata.icc}
        is_lossy = (self._quality or 100) < 100 and info.dtype.kind == "u"
        if metadata.cicp or not metadata.icc:
            colour_options = get_jxl_colour_options(metadata.cicp or SRGB_CICP)
        elif is_lossy:
            is_lossy = _is_parametric_profile(metadata.icc)
        # Lossy encoding depends on the intensity target, which imagecodecs cannot set.
        is_lossy = is_lossy and not tone_mapping
        try:
            content = imagecodecs.jpegxl_encode(
                plane.to_contiguous_array(),
                self._quality if is_lossy else None,
                lossless=not is_lossy,
                effort=_FLOAT32_EFFORT if info.dtype.itemsize == 4 else _ENCODER_EFFORT,
                bitspersample=white.bit_length() if white else None,
                numthreads=get_thread_count(),
                **colour_options,
            )
        except imagecodecs.JpegxlError as error:
            raise create_storage_error(FORMATS["jxl"], f"these {info.dtype} values") from error
        encoded_boxes = _parse_container(bytes(content))
        codestream = encoded_boxes[b"jxlc"]
        if tone_mapping:
            codestream = Header(codestream).replace_tone_mapping(tone_mapping)
        if get_orientation(metadata.exif) != 1:  # `convert_plane` has applied it.
            metadata = reset_orientation(metadata)
        boxes = {
            b"jxll": encoded_boxes.get(b"jxll"),
            b"Exif": metadata.exif and bytes(4) + metadata.exif,
            b"xml ": metadata.xmp,
            b"jxlc": codestream,
        }
        self._stream.write(_CONTAINER_START)
        self._stream.writelines(encode_box(name, body) for name, body in boxes.items() if body)


def find_unsupported_metadata(metadata: Metadata) -> str | None:
    """Return a description of the part of `metadata` that cannot be written, or None."""
    try:
        _is_parametric_profile(metadata.icc)
    except imagecodecs.JpegxlError:
        return "this colour profile"
    return None


def _is_parametric_profile(icc: bytes) -> bool:
    """Return whether libjxl's lossy encoder replaces `icc` by primaries and a transfer function."""
    pixel = np.zeros((1, 1) if icc[16:20] == b"GRAY" else (1, 1, 3), np.uint8)
    content = imagecodecs.jpegxl_encode(pixel, distance=1, effort=1, iccprofile=icc or None)
    return not Header(_parse_container(bytes(content))[b"jxlc"]).has_icc


def _parse_container(content: bytes) -> dict[bytes, bytes]:
    """Return the box bodies by name, with metadata decompressed and the codestream as "jxlc"."""
    if content.startswith(b"\xff"):  # A bare codestream.
        return {b"jxlc": content}
    boxes = list(iterate_boxes(content))
    joined_codestream = b"".join(body[4:] for name, body in boxes if name == b"jxlp")
    body_by_name = {b"jxlc": joined_codestream, **dict(boxes)}
    for name, body in boxes:
        if name == b"brob" and body[:4] in (b"Exif", b"xml "):
            body_by_name[body[:4]] = bytes(imagecodecs.brotli_decode(body[4:]))
    return body_by_name
