"""Selecting the tags of a source page that are valid for the result, and passing them on."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC, RESUNIT, TIFF

from ksvd_denoise.io.formats.tiff import ome
from ksvd_denoise.io.metadata import exif
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.metadata.tags import ASCII, IFD, IFD8, Ifd, Tag, TagCode
from ksvd_denoise.io.registry import ColourModel

# Tags that the writer sets itself, or that contain offsets into the source file.
_STORAGE_TAGS = {
    *TIFF.TAG_FILTERED,
    *exif.RESOLUTION_TAGS,
    TagCode.COLOUR_MAP,
    *(288, 289, 292, 293, 340, 341),  # Free space, fax options, extreme values.
    *(347, *range(512, 533)),  # JPEG tables and YCbCr coding.
    *(33471, 33560, 37706, 50674),  # Olympus and TVIPS pointers, LERC options.
    *range(33628, 33632),  # MetaMorph pointers.
}
# Sample range, ink names, and ImageJ's lookup tables and display ranges.
_CHANNEL_DEPENDENT_TAGS = {280, 281, *range(332, 337), 50838, 50839}
_DTYPE_DEPENDENT_TAGS = {280, 281, 301, 336}  # Sample range, transfer function, dot range.

IMAGEJ_PATTERN = re.compile(rb"ImageJ=")
TIFFFILE_SHAPE_PATTERN = re.compile(rb'\{.*"shape": ?\[|shape=\(', re.DOTALL)


def remove_stack_descriptions(ifd: Ifd) -> Ifd:
    """Return `ifd` without ImageJ, OME and tifffile descriptions, which are not captions."""
    return _remove_descriptions(ifd, IMAGEJ_PATTERN, ome.XML_PATTERN, TIFFFILE_SHAPE_PATTERN)


def adapt_to_colour_model(ifd: Ifd, colour_model: ColourModel) -> Ifd:
    """Return `ifd` without the tags that are invalid after its channels become `colour_model`.

    ImageJ's description is kept, because it counts pages and not samples.
    """
    metadata = Metadata(icc=ifd.get_bytes(TagCode.ICC)).remove_mismatched_icc(colour_model)
    stale_tags = _CHANNEL_DEPENDENT_TAGS | (set() if metadata.icc else {TagCode.ICC})
    ifd = replace(ifd, tags=ifd.exclude_tags(stale_tags))
    return _remove_descriptions(ifd, ome.XML_PATTERN, TIFFFILE_SHAPE_PATTERN)


def adapt_to_dtype(ifd: Ifd, dtype: np.dtype[Any]) -> Ifd:
    """Return `ifd` with the tags that depend on the sample type removed or updated to `dtype`."""
    result = Ifd(children=ifd.children)
    for code, tag in ifd.list_entries():
        if code in _DTYPE_DEPENDENT_TAGS:
            continue
        if code == TagCode.DESCRIPTION:
            text = tag.values.tobytes()
            if ome.XML_PATTERN.match(text):
                tag = Tag.from_bytes(ASCII, ome.set_pixel_type(text, dtype))
            elif IMAGEJ_PATTERN.match(text):  # Remove the display range.
                tag = Tag.from_bytes(ASCII, re.sub(rb"(?m)^(min|max)=[^\n\0]*\n?", b"", text))
        result.add_tag(code, tag)
    return result


def build_tag_options(ifd: Ifd, photometric: int | None) -> dict[str, Any]:
    """Return the arguments with which `TiffWriter.write` stores `ifd` and adds no description.

    The colour map is included if `photometric` is that of a palette.
    """
    tags = ifd.exclude_tags(_STORAGE_TAGS)
    if ome.XML_PATTERN.match(description := ifd.get_bytes(TagCode.DESCRIPTION)):
        tags[TagCode.DESCRIPTION] = Tag.from_bytes(ASCII, ome.remove_self_references(description))
    options: dict[str, Any] = {"metadata": None, "software": False}
    options["extratags"] = [
        (code, field_type, len(values), _convert_tag_values(values), True)
        for code, (field_type, values) in replace(ifd, tags=tags).list_entries()
        if field_type not in (IFD, IFD8)
    ]
    if resolution := exif.get_resolution(ifd):
        ratios, unit = resolution
        options["resolution"] = [ratio.as_integer_ratio() for ratio in ratios]
        options["resolutionunit"] = unit if unit in list(RESUNIT) else RESUNIT.NONE
    if photometric == PHOTOMETRIC.PALETTE:
        options["colormap"] = ifd.tags[TagCode.COLOUR_MAP].values.astype("u2").reshape(3, -1)
    return options


def _convert_tag_values(values: NDArray[Any]) -> bytes | list[float]:
    """Return `values` in the form that tifffile packs: bytes, or a flat list of numbers."""
    return values.tobytes() if values.itemsize == 1 else values.ravel().tolist()


def _remove_descriptions(ifd: Ifd, *patterns: re.Pattern[bytes]) -> Ifd:
    """Return `ifd` without the description tags that match any of `patterns`."""
    result = Ifd(children=ifd.children)
    for code, tag in ifd.list_entries():
        is_description = code == TagCode.DESCRIPTION
        if not (is_description and any(regex.match(tag.values.tobytes()) for regex in patterns)):
            result.add_tag(code, tag)
    return result
