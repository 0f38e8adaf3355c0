"""Code shared by the formats that Pillow decodes or encodes.

`open_image` enforces its own `max_pixels`, so no code here may depend on Pillow's process-wide
`MAX_IMAGE_PIXELS`. That excludes `Image.open`, `Image.crop` and the JPEG and WebP plugin classes.
"""

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile

from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.errors import create_unsupported_error
from ksvd_denoise.io.metadata.colour import HDR_TRANSFERS, Cicp
from ksvd_denoise.io.metadata.exif import get_dpi, parse_exif
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane, PlaneInfo

EXIF_PREFIX = b"Exif\0\0"
MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "CMYK"}
_CHUNK_PIXELS = 1 << 18


class PillowReader(ImageReader):
    """Reads a still 8-bit image, which a subclass opens with Pillow's plugin class as `image`."""

    def __init__(self, format: str, stream: BinaryIO, image: ImageFile) -> None:
        if getattr(image, "is_animated", False):
            raise create_unsupported_error(f"animated {format.upper()} files")
        self._plugin_class = type(image)
        has_alpha = image.has_transparency_data
        colour_mode = _get_colour_mode(image)
        self._mode = colour_mode + "A" * has_alpha
        n_channels = Image.getmodebands(colour_mode)
        info = PlaneInfo(image.height, image.width, np.dtype(np.uint8), n_channels, has_alpha)
        super().__init__(format, stream, [info], parse_pillow_info(image.info))

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Open the file again and decode it, so that Pillow's copy is freed on return."""
        self._stream.seek(0)
        image: Image.Image = self._plugin_class(self._stream)
        if image.mode != self._mode:
            image = image.convert(self._mode)
        return Plane.from_samples(copy_to_array(image), info.has_alpha)


def parse_pillow_info(info: Mapping[Any, Any], cicp: Cicp | None = None) -> Metadata:
    """Return the "icc_profile", "exif" and "xmp" of a Pillow `info`, with the codes `cicp`."""
    icc, exif, xmp = (bytes(info.get(key) or b"") for key in ("icc_profile", "exif", "xmp"))
    exif = exif.removeprefix(EXIF_PREFIX)
    # A profile overrides the codes in AVIF and HEIC, but the codes would override it in PNG.
    if icc and cicp and cicp[1] not in HDR_TRANSFERS:
        cicp = None
    return Metadata(icc, exif, xmp, get_dpi(parse_exif(exif)), cicp)


def create_pillow_image(plane: Plane) -> Image.Image:
    """Return a copy of the 8-bit `plane` as a Pillow image."""
    info = plane.get_info()
    mode = MODE_BY_CHANNEL_COUNT[info.n_channels] + "A" * info.has_alpha
    return Image.frombytes(mode, (info.width, info.height), plane.to_contiguous_array().data)


def copy_to_array(image: Image.Image) -> NDArray[np.uint8]:
    """Return the samples of an 8-bit `image` without a palette: (height, width, n_samples)."""
    samples = np.empty((image.height, image.width, len(image.getbands())), np.uint8)
    # `np.asarray` makes two temporary copies, so it gets a chunk of rows at a time.
    chunk_height = max(1, _CHUNK_PIXELS // image.width)
    for top in range(0, image.height, chunk_height):
        rows = samples[top : top + chunk_height]
        chunk = Image.new(image.mode, (image.width, len(rows)), None)
        chunk.paste(image, (0, -top))
        rows[:] = np.atleast_3d(np.asarray(chunk))
    return samples


def _get_colour_mode(image: Image.Image) -> str:
    """Return "L" if `image` is grey or has only grey palette entries, and otherwise "RGB"."""
    if image.mode == "P" and image.palette:
        raw_mode, entries = image.palette.getdata()
        colours = np.frombuffer(entries, np.uint8).reshape(-1, len(raw_mode))[:, :3]
        return "RGB" if np.ptp(colours, axis=1).any() else "L"
    return Image.getmodebase(image.mode)
