"""HEIC, read-only. libheif decodes the primary image and applies its orientation."""

from typing import Any, BinaryIO

import numpy as np
import pillow_heif

from ksvd_denoise.io.base import ImageReader
from ksvd_denoise.io.errors import create_unsupported_error
from ksvd_denoise.io.formats.boxes import iterate_boxes
from ksvd_denoise.io.formats.pillow import parse_pillow_info
from ksvd_denoise.io.metadata.exif import reset_orientation
from ksvd_denoise.io.plane import Plane, PlaneInfo, get_white_level
from ksvd_denoise.parallel import get_thread_count


class Reader(ImageReader):
    """Reads a HEIC file with one image, at its stored bit depth."""

    def __init__(self, stream: BinaryIO) -> None:
        content = stream.read()
        # libheif decodes truncated tiles as black. Iterating up to their box checks its length.
        if b"mdat" not in (name for name, _ in iterate_boxes(content)):
            raise ValueError(f"no mdat box, file size is {len(content)}")
        file = _HeifFile(content)
        if len(file) > 1:
            raise create_unsupported_error("HEIC files with several images")
        if file.premultiplied_alpha:
            raise create_unsupported_error("HEIC files with premultiplied alpha")
        bit_depth, nclx = file.info["bit_depth"], file.info.get("nclx_profile")
        info = PlaneInfo(
            file.size[1],
            file.size[0],
            np.dtype(np.uint8 if bit_depth <= 8 else np.uint16),
            n_channels=3 if file.mode.startswith("RGB") else 1,
            has_alpha=file.has_alpha,
            white_level=get_white_level(bit_depth),
        )
        cicp = nclx and (nclx["color_primaries"], nclx["transfer_characteristics"])
        metadata = reset_orientation(parse_pillow_info(file.info, cicp))
        super().__init__("heic", stream, [info], metadata)

    def _decode_plane(self, index: int, info: PlaneInfo) -> Plane:
        """Decode the image."""
        return Plane.from_samples(np.array(_HeifFile(self._read_content())), info.has_alpha)


class _HeifFile(pillow_heif.HeifFile):  # type: ignore[misc]
    """The image in `content`, set to decode without rescaling and within the thread limit."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content, convert_hdr_to_8bit=False, hdr_to_16bit=False)

    def _load_file(self, file_data: Any, reader: Any, load_args: tuple[Any, ...]) -> Any:
        """Replace the first argument, which is pillow_heif's process-wide thread count."""
        return super()._load_file(file_data, reader, (get_thread_count(), *load_args[1:]))
