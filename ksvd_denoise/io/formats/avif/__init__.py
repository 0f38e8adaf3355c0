"""AVIF. Pillow reads its metadata, and imagecodecs its pixels, which Pillow reduces to 8 bits."""

import struct
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL.AvifImagePlugin import AvifImageFile

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.base import ImageReader, SinglePlaneWriter
from ksvd_denoise.io.conversion import rescale_values
from ksvd_denoise.io.errors import create_unsupported_error
from ksvd_denoise.io.formats.avif.container import (
    insert_metadata,
    read_meta_boxes,
    read_primary_properties,
)
from ksvd_denoise.io.formats.pillow import parse_pillow_info
from ksvd_denoise.io.metadata.colour import CICP_UNSPECIFIED, SRGB_CICP
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo, get_full_scale, get_white_level
from ksvd_denoise.parallel import get_thread_count

_DEFAULT_QUALITY = 90
_ENCODER_SPEED = 8  # The fastest is 10.
_HIGH_BIT_DEPTHS = (10, 12)  # In order of preference, because few devices decode 12 bits.
_BT601_MATRIX = 6
_ICC_CICP = (CICP_UNSPECIFIED, CICP_UNSPECIFIED)  # The ICC profile then defines the colours.
# Content light level, mastering display, colour volume, viewing environment, pixel aspect ratio.
_DISPLAY_PROPERTIES = (b"clli", b"mdcv", b"cclv", b"amve", b"pasp")


class Reader(ImageReader):
    """Reads the part of a still AVIF that viewers display.

    Attributes
    ----------
    bit_depth : int
        The number of bits per sample.
    display_properties : dict
        The bodies of the property boxes that stay valid for a result, by name.
    """

    def __init__(self, stream: BinaryIO) -> None:
        image = AvifImageFile(stream)
        if image.is_animated:
            raise create_unsupported_error("animated AVIF files")
        stream.seek(0)
        properties = imagecodecs.avif_info(content := stream.read())
        meta_boxes = read_meta_boxes(content)
        boxes = read_primary_properties(meta_boxes)
        self._has_attachment = b"tmap" in meta_boxes[b"iinf"] or b":depth" in meta_boxes[b"iprp"]
        self.display_properties = {
            name: boxes[name] for name in _DISPLAY_PROPERTIES if name in boxes
        }
        self._aperture = _parse_clean_aperture(boxes.get(b"clap"), image.height, image.width)
        self.bit_depth: int = properties["bitspersample"]
        is_grey = properties["pixelformat"] == imagecodecs.AVIF.PIXEL_FORMAT.YUV400
        info = PlaneInfo(
            image.height,
            image.width,
            np.dtype(np.uint8 if self.bit_depth == 8 else np.uint16),
            n_channels=1 if is_grey else 3,
            has_alpha=image.has_transparency_data,
            white_level=get_white_level(self.bit_depth),
        )
        cicp = int(properties["primaries"]), int(properties["transfer"])
        super().__init__("avif", stream, [info], parse_pillow_info(image.info, cicp))

    def finish_opening(self) -> None:
        """Reduce the size to the clean aperture. `max_pixels` applies to the whole image."""
        height, width = (span.stop - span.start for span in self._aperture)
        self.plane_infos = [self.plane_infos[0]._replace(height=height, width=width)]

    def find_omitted_content(self) -> str | None:
        """Return a name for a gain map or depth map, if the file has one."""
        return "its gain map or depth map" if self._has_attachment else None

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode the image at its stored bit depth."""
        samples = imagecodecs.avif_decode(self._read_content(), numthreads=get_thread_count())
        return Plane.from_samples(samples[self._aperture], info.has_alpha)


class Writer(SinglePlaneWriter):
    """Writes an AVIF without chroma subsampling. Quality 100 is lossless."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane`. uint16 gets the bit depth of an AVIF template, or else is rescaled."""
        source = self._template if isinstance(self._template, Reader) else None
        samples, quality = plane.to_contiguous_array(), self._quality or _DEFAULT_QUALITY
        if samples.itemsize == 1:
            bit_depth = 8
        elif source and source.bit_depth > 8:
            bit_depth = source.bit_depth
        else:
            samples, bit_depth = _reduce_bit_depth(samples, is_lossless=quality == 100)
        primaries, transfer = metadata.cicp or (_ICC_CICP if metadata.icc else SRGB_CICP)
        content = imagecodecs.avif_encode(
            samples,
            quality,
            speed=_ENCODER_SPEED,
            bitspersample=bit_depth,
            pixelformat="yuv444",
            primaries=primaries,
            transfer=transfer,
            matrix=None if quality == 100 else _BT601_MATRIX,  # Lossless encoding keeps RGB.
            iccprofile=metadata.icc or None,
            numthreads=max(2, get_thread_count()),  # libaom's output differs with one thread.
        )
        properties = source.display_properties if source else {}
        self._stream.write(insert_metadata(bytes(content), metadata, properties))


def _parse_clean_aperture(clap: bytes | None, height: int, width: int) -> tuple[slice, slice]:
    """Return the rows and columns that the box body `clap` selects, or all if it is None."""
    if clap is None:
        return np.s_[0:height, 0:width]
    # Four fractions: the width, the height, and the offset of the centre in x and y.
    fractions = np.array([a / b for a, b in struct.iter_unpack(">iI", clap)]).reshape(2, 2)
    size = fractions[0].round()
    start = np.floor(fractions[1] + ((width, height) - size) / 2)
    (left, top), (right, bottom) = np.array([start, start + size], int).tolist()
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise ValueError(f"the clean aperture is outside the image of {width}×{height} pixels")
    return np.s_[top:bottom, left:right]


def _reduce_bit_depth(samples: NDArray[Any], *, is_lossless: bool) -> tuple[NDArray[Any], int]:
    """Return the uint16 `samples` rescaled to a bit depth that AVIF has, and that depth."""
    white, dtype = get_full_scale(samples.dtype), samples.dtype
    for bit_depth in _HIGH_BIT_DEPTHS:
        reduced = rescale_values(samples, white, 2**bit_depth - 1, dtype)
        if (
            not is_lossless
            or (rescale_values(reduced, 2**bit_depth - 1, white, dtype) == samples).all()
        ):
            return reduced, bit_depth
    raise InputError(
        "AVIF cannot store 16-bit pixels losslessly (quality=100); write PNG or lower the quality"
    )
