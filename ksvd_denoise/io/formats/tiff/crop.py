"""Updating the tags of a page that depend on its size or on the position of its first pixel."""

import re
from dataclasses import replace

import numpy as np
from tifffile import TiffFile, imagej_metadata_tag

from ksvd_denoise.io.formats.tiff import ome
from ksvd_denoise.io.formats.tiff.copied_tags import IMAGEJ_PATTERN, TIFFFILE_SHAPE_PATTERN
from ksvd_denoise.io.metadata.tags import ASCII, Ifd, Tag, TagCode
from ksvd_denoise.io.plane import PlaneInfo
from ksvd_denoise.options import Crop

# GeoTIFF's mappings from pixels to coordinates, and a satellite's rational polynomial model
_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _RPC_COEFFICIENTS = 33550, 33922, 34264, 50844
_IMAGEJ_METADATA_TAGS = 50838, 50839
_FLUOVIEW_HEADER = 34361  # A binary structure with the size of the whole image


def adapt_to_crop(ifd: Ifd, crop: Crop, whole: PlaneInfo) -> Ifd:
    """Return `ifd`, which describes the plane `whole`, updated for its region `crop`."""
    result = Ifd(children=ifd.children)
    for code, tag in ifd.list_entries():
        if code == TagCode.DESCRIPTION:
            tag = Tag.from_bytes(ASCII, _update_description(tag.values.tobytes(), crop, whole))
        elif code in (_TIE_POINTS, _TRANSFORMATION, _RPC_COEFFICIENTS):
            tag = _shift_georeference(ifd, code, crop)
        if code != _FLUOVIEW_HEADER:
            result.add_tag(code, tag)
    return result


def remove_imagej_selections(ifd: Ifd, file: TiffFile) -> Ifd:
    """Return the first `ifd` of `file` without its ROI and overlays, which a crop displaces."""
    metadata = file.imagej_metadata or {}
    kept = {key: value for key, value in metadata.items() if key not in ("ROI", "Overlays")}
    if len(kept) == len(metadata):
        return ifd
    tags = ifd.exclude_tags(_IMAGEJ_METADATA_TAGS)
    for code, field_type, _, values, _ in imagej_metadata_tag(kept, file.byteorder):
        is_bytes = isinstance(values, bytes)
        tags[code] = (
            Tag.from_bytes(field_type, values) if is_bytes else Tag(field_type, np.array(values))
        )
    return replace(ifd, tags=tags)


def _update_description(text: bytes, crop: Crop, whole: PlaneInfo) -> bytes:
    """Return an OME, ImageJ or tifffile description for `crop`. Other text is unchanged."""
    if ome.XML_PATTERN.match(text):
        sizes = {b"X": crop.width, b"Y": crop.height}
        return re.sub(rb"""(\sSize([XY])=["'])\d+""", lambda m: m[1] + b"%d" % sizes[m[2]], text)
    if IMAGEJ_PATTERN.match(text):
        offsets = {b"x": crop.left, b"y": crop.top}
        return re.sub(
            rb"(?m)^([xy])origin=(-?\d+\.?\d*)$",
            lambda match: b"%borigin=%r" % (match[1], float(match[2]) - offsets[match[1]]),
            text,
        )
    if TIFFFILE_SHAPE_PATTERN.match(text):
        # The last pair of lengths in the shape that equals the size of the plane
        size = rb"(shape\W+(?:\d+, ?)*)%d, ?%d\b" % (whole.height, whole.width)
        text, n_matches = re.subn(size, rb"\g<1>%d, %d" % (crop.height, crop.width), text, count=1)
        return text if n_matches else b"\0"
    return text


def _shift_georeference(ifd: Ifd, code: int, crop: Crop) -> Tag:
    """Return the tag `code` of `ifd`, so that the pixels of `crop` keep their coordinates."""
    values, offset = ifd.tags[code].values.astype(float), np.array([crop.left, crop.top])
    if code == _RPC_COEFFICIENTS:
        values[2:4] -= offset[::-1]
    elif code == _TRANSFORMATION:
        matrix = values.reshape(4, 4)
        matrix[:, 3] += matrix[:, :2] @ offset
    elif _PIXEL_SCALE in ifd.tags:  # Many readers assume that the tie point is the first pixel.
        values[3:5] += offset * ifd.tags[_PIXEL_SCALE].values[:2] * (1, -1)
    else:
        values.reshape(-1, 6)[:, :2] -= offset
    return ifd.tags[code]._replace(values=values)
