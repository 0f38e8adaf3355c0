"""Converting between a TIFF page's tags and `Metadata`, and applying the EXIF orientation."""

import io
import struct
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.metadata.tags import (
    BYTE,
    RATIONAL,
    SHORT,
    UNDEFINED,
    Ifd,
    IfdStream,
    Tag,
    TagCode,
)
from ksvd_denoise.io.metadata.xmp import remove_orientation_property
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.options import Crop

# The pixels per unit in x and y, and the code of the unit.
type Resolution = tuple[tuple[Fraction, Fraction], int]

_XY_RESOLUTION_TAGS = (TagCode.X_RESOLUTION, TagCode.Y_RESOLUTION)
RESOLUTION_TAGS = {*_XY_RESOLUTION_TAGS, TagCode.RESOLUTION_UNIT}
_INCH, _CENTIMETRE = 2, 3
# The orientations for which a viewer transposes, then reverses the rows, then reverses the columns
_TRANSPOSED, _FLIPPED_Y, _FLIPPED_X = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Each of the others is its own inverse.
_UNITS_PER_INCH = {_INCH: 1.0, _CENTIMETRE: 2.54}

# The tags that describe the image, as opposed to the storage of its pixels.
_DESCRIPTIVE_TAGS = {
    *(269, 270, 285, 315, 33432),  # Document, description, page name, artist, copyright.
    *(271, 272, 305, 306, 316),  # Make, model, software, date, computer.
    *(274, 301, 318, 319),  # Orientation, transfer function, white point, primaries.
    *(18246, 18249, *range(40091, 40096)),  # Windows' rating, title, comment and keywords.
    *RESOLUTION_TAGS,
}


def extract_metadata(page: Ifd, byte_order: str) -> Metadata:
    """Return the portable metadata of a TIFF `page`, with its EXIF encoded in `byte_order`."""
    ifd = _select_descriptive_tags(page)
    dpi = get_dpi(page)
    if not dpi:
        ifd.tags = ifd.exclude_tags(RESOLUTION_TAGS)
    exif = encode_exif(ifd, byte_order)
    return Metadata(page.get_bytes(TagCode.ICC), exif, page.get_bytes(TagCode.XMP), dpi)


def create_page_ifd(metadata: Metadata) -> Ifd:
    """Return the IFD of a TIFF page that stores `metadata`."""
    page = parse_exif(metadata.exif)
    if metadata.icc:
        page.tags[TagCode.ICC] = Tag.from_bytes(UNDEFINED, metadata.icc)
    if metadata.xmp:
        page.tags[TagCode.XMP] = Tag.from_bytes(BYTE, metadata.xmp)
    if metadata.dpi:
        for code, dpi in zip(_XY_RESOLUTION_TAGS, metadata.dpi, strict=True):
            max_denominator = min(10_000, int(2**31 / dpi))  # The numerator has 32 bits.
            ratio = Fraction(dpi).limit_denominator(max_denominator).as_integer_ratio()
            page.tags[code] = Tag(RATIONAL, np.array([ratio]))
        page.tags[TagCode.RESOLUTION_UNIT] = Tag(SHORT, np.array([_INCH]))
    return page


def encode_exif(ifd: Ifd, byte_order: str) -> bytes:
    """Return the EXIF block that stores `ifd` in `byte_order`, or empty bytes if that is empty."""
    stream = io.BytesIO(b"II*\0\0\0\0\0" if byte_order == "<" else b"MM\0*\0\0\0\0")
    IfdStream(stream).append_first_ifd(ifd)
    return stream.getvalue() if ifd.tags or ifd.children else b""


def parse_exif(exif: bytes) -> Ifd:
    """Return the descriptive tags and child IFDs of the block `exif`, omitting damaged ones."""
    with suppress(ValueError):
        return _select_descriptive_tags(IfdStream(io.BytesIO(exif)).read_first_ifd(strict=False))
    return Ifd()


def get_orientation(exif: bytes) -> int:
    """Return the orientation code in the block `exif`. The default, 1, means upright."""
    return parse_exif(exif).get_integer(TagCode.ORIENTATION, 1)


def reset_orientation(metadata: Metadata) -> Metadata:
    """Return `metadata` for pixels that are already upright. All EXIF offsets stay valid."""
    entry = struct.Struct(metadata.exif_byte_order + "HHIH")
    old_entry = entry.pack(TagCode.ORIENTATION, SHORT, 1, get_orientation(metadata.exif))
    exif = metadata.exif.replace(old_entry, entry.pack(TagCode.ORIENTATION, SHORT, 1, 1))
    return replace(metadata, exif=exif, xmp=remove_orientation_property(metadata.xmp))


def apply_orientation(plane: Plane, exif: bytes) -> Plane:
    """Return `plane` rotated and flipped as a viewer displays it, given the block `exif`."""
    orientation = get_orientation(exif)
    alpha = None if plane.alpha is None else orient_array(plane.alpha, orientation)
    pixels = orient_array(plane.pixels, orientation)
    return Plane(pixels, alpha, bilevel_palette=plane.bilevel_palette)


def orient_array(array: NDArray[Any], orientation: int, target: int = 1) -> NDArray[Any]:
    """Return a view of `array`, which is stored with `orientation`, as `target` would store it."""
    for code in orientation, _INVERSE_ORIENTATIONS.get(target, target):
        array = array.swapaxes(0, 1) if code in _TRANSPOSED else array
        array = array[::-1] if code in _FLIPPED_Y else array
        array = array[:, ::-1] if code in _FLIPPED_X else array
    return array


def convert_to_stored(rectangle: Crop, height: int, width: int, exif: bytes, name: str) -> Crop:
    """Return a `rectangle` of the displayed image in the coordinates of its stored pixels.

    `height` and `width` are those of the stored pixels. `InputError` is raised, for the option
    `name`, if the rectangle is not within the displayed image.
    """
    orientation = get_orientation(exif)
    if orientation in _TRANSPOSED:
        height, width = width, height
    rectangle.check_bounds(height, width, name)
    left, top, n_columns, n_rows = rectangle
    left = width - left - n_columns if orientation in _FLIPPED_X else left
    top = height - top - n_rows if orientation in _FLIPPED_Y else top
    if orientation in _TRANSPOSED:
        return Crop(top, left, n_rows, n_columns)
    return Crop(left, top, n_columns, n_rows)


def get_resolution(page: Ifd) -> Resolution | None:
    """Return the resolution of `page`, or None unless it has a non-zero rational for x and y."""
    tags = [page.tags.get(code) for code in _XY_RESOLUTION_TAGS]
    valid_tags = [tag for tag in tags if tag and tag.field_type == RATIONAL and tag.values.all()]
    if len(valid_tags) < 2:
        return None
    x_resolution, y_resolution = (Fraction(*tag.values[0].tolist()) for tag in valid_tags)
    return (x_resolution, y_resolution), page.get_integer(TagCode.RESOLUTION_UNIT, _INCH)


def get_dpi(page: Ifd) -> tuple[float, float] | None:
    """Return the pixels per inch of `page` in x and y, or None if it has no absolute unit."""
    match get_resolution(page):
        case (x_resolution, y_resolution), unit if unit in _UNITS_PER_INCH:
            return x_resolution * _UNITS_PER_INCH[unit], y_resolution * _UNITS_PER_INCH[unit]
    return None


def _select_descriptive_tags(page: Ifd) -> Ifd:
    """Return an IFD with the descriptive tags and the children of `page`."""
    return Ifd(page.select_tags(_DESCRIPTIVE_TAGS), page.children)
