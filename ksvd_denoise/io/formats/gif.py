"""Still GIF. Only grey is written, because a denoised colour image has over 256 colours."""

from typing import BinaryIO

from PIL.GifImagePlugin import GifImageFile

from ksvd_denoise.io.base import SinglePlaneWriter
from ksvd_denoise.io.formats.pillow import PillowReader, create_pillow_image
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.plane import Plane


class _StillGifFile(GifImageFile):
    """A GIF whose disposal method is ignored.

    For some methods Pillow allocates a background on opening, before `max_pixels` is checked.
    """

    disposal_method = property(lambda self: 0, lambda self, method: None)


class Reader(PillowReader):
    """Reads a GIF of one frame."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__("gif", stream, _StillGifFile(stream))


class Writer(SinglePlaneWriter):
    """Writes an 8-bit grey GIF."""

    def _encode_image(self, plane: Plane, metadata: Metadata) -> None:
        """Write `plane`. GIF stores none of `metadata`."""
        create_pillow_image(plane).save(self._stream, "GIF")


find_unsupported_metadata = Metadata.describe_hdr_transfer
