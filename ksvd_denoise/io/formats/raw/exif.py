"""Extracting the EXIF of a raw file and adapting it to the developed image."""

import io
import re
from contextlib import suppress

import imagecodecs
import numpy as np

from ksvd_denoise.io.metadata.exif import extract_metadata, parse_exif
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.metadata.tags import SHORT, Ifd, IfdStream, Tag, TagCode

_ORIENTATION_BY_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)
_COLOUR_SPACE_TAG, _SRGB_COLOUR_SPACE = 40961, 1
# The exposure tags, which TIFF/EP stores in the first IFD instead of the EXIF IFD.
_EXPOSURE_TAGS = {33434, 33437, 34850, 34855, 36867, *range(37377, 37387)}
# The maker note, which points into the raw file, and the sensor's size and filter pattern.
_STALE_TAGS = {37500, 40962, 40963, 41730}
_CR3_CHILD_BOXES = {b"CMT2": TagCode.EXIF, b"CMT4": TagCode.GPS}
_CR3_HEADER_BYTES = 1 << 18


def extract_camera_metadata(content: bytes, preview: bytes, flip: int) -> Metadata:
    """Return an sRGB profile, and the EXIF of the raw file `content` or else of its JPEG `preview`.

    `flip` is LibRaw's orientation code.
    """
    page = Ifd()
    with suppress(ValueError):
        page = _find_main_ifd(content, preview)
    exif_ifd = page.children.get(TagCode.EXIF, Ifd())
    exif_tags = page.select_tags(_EXPOSURE_TAGS) | exif_ifd.exclude_tags(_STALE_TAGS)
    exif_tags[_COLOUR_SPACE_TAG] = Tag(SHORT, np.array([_SRGB_COLOUR_SPACE]))
    page.children[TagCode.EXIF] = Ifd(exif_tags)
    page.tags[TagCode.ORIENTATION] = Tag(SHORT, np.array([_ORIENTATION_BY_FLIP[flip & 7]]))
    metadata = extract_metadata(page, "<")
    # The XMP is dropped: it contains development settings for the raw data.
    return Metadata(icc=imagecodecs.cms_profile("srgb"), exif=metadata.exif, dpi=metadata.dpi)


def _find_main_ifd(content: bytes, preview: bytes) -> Ifd:
    """Return the main IFD of a TIFF-based or CR3 file, or else that of `preview`."""
    if content.startswith((b"II", b"MM")):
        return _parse_first_ifd(content)
    # CR3 stores each IFD as a TIFF structure in a box of its own.
    header = content[:_CR3_HEADER_BYTES]
    matches = re.finditer(rb"(CMT[124])II\*\0", header)
    tiff_by_box = {match[1]: header[match.end(1) :] for match in matches}
    if b"CMT1" not in tiff_by_box:
        return parse_exif(preview.partition(b"Exif\0\0")[2])
    page = _parse_first_ifd(tiff_by_box[b"CMT1"])
    for name, code in _CR3_CHILD_BOXES.items():
        if name in tiff_by_box:
            page.children[code] = _parse_first_ifd(tiff_by_box[name])
    return page


def _parse_first_ifd(tiff: bytes) -> Ifd:
    """Return the first IFD of the TIFF structure `tiff`, without its damaged tags."""
    return IfdStream(io.BytesIO(tiff)).read_first_ifd(strict=False)
