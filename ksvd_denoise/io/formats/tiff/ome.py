"""Creating and updating OME-XML. It is updated as text, so that the rest stays byte-identical."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from ksvd_denoise.io.metadata.model import Scene
from ksvd_denoise.io.metadata.tags import ASCII, IfdStream, Tag, TagCode
from ksvd_denoise.io.plane import PlaneInfo

XML_PATTERN = re.compile(rb"<.*OME>\s*\0*$", re.DOTALL)
_NAMESPACE = rb"(?:\w+:)?"
_OME_FLOAT_TYPES = {"float32": "float", "float64": "double"}
_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_SPACING_ATTRIBUTES = {"T": "TimeIncrement"} | {axis: f"PhysicalSize{axis}" for axis in "XYZ"}


def attach_description(
    stream: BinaryIO, scenes: Sequence[Scene], page_infos: Sequence[PlaneInfo]
) -> None:
    """Make the complete TIFF in `stream` an OME-TIFF of `scenes`, whose pages have `page_infos`."""
    root, page_index = Element("OME", xmlns=_SCHEMA, Creator="ksvd-denoise"), 0
    for index, scene in enumerate(scenes):
        pixels = _add_image_element(root, index, scene, page_infos[page_index])
        n_pages = math.prod(scene.shape)
        SubElement(pixels, "TiffData", IFD=str(page_index), PlaneCount=str(n_pages))
        page_index += n_pages
    xml = b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root)
    ifd_stream = IfdStream(stream)
    ifd = ifd_stream.read_first_ifd()
    ifd.tags[TagCode.DESCRIPTION] = Tag.from_bytes(ASCII, xml + b"\0")
    ifd_stream.append_first_ifd(ifd)


def remove_self_references(xml: bytes) -> bytes:
    """Return `xml` without its file names if they all refer to one file.

    In a renamed output, they would direct readers to the noisy input.
    """
    reference = rb"<%bUUID FileName=[^>]*>([^<]*)</%bUUID>" % (_NAMESPACE, _NAMESPACE)
    is_self_contained = len(set(re.findall(reference, xml))) == 1
    return re.sub(reference, b"", xml) if is_self_contained else xml


def renumber_pages(xml: bytes, new_index_by_old: Mapping[int, int]) -> bytes:
    """Return `xml` with page indices mapped by `new_index_by_old`.

    An Image element is removed if none of its pages is in the mapping or in another file.
    """
    page_reference = re.compile(rb"""(<%bTiffData\b[^>]*?\sIFD=["'])(\d+)""" % _NAMESPACE)

    def renumber_reference(reference: re.Match[bytes]) -> bytes:
        """Return the start of a TiffData element with its new page index."""
        old_index = int(reference[2])
        return reference[1] + b"%d" % new_index_by_old.get(old_index, old_index)

    def renumber_image(image: re.Match[bytes]) -> bytes:
        """Return the updated Image element, or empty bytes to remove it."""
        old_indices = {int(index) for _, index in page_reference.findall(image[0])}
        is_local = b"FileName=" not in image[0]
        if old_indices and old_indices.isdisjoint(new_index_by_old) and is_local:
            return b""
        return page_reference.sub(renumber_reference, image[0])

    image_element = rb"<%bImage\s.*?</%bImage>" % (_NAMESPACE, _NAMESPACE)
    return re.sub(image_element, renumber_image, xml, flags=re.DOTALL)


def set_pixel_type(xml: bytes, dtype: np.dtype[Any]) -> bytes:
    """Return `xml` with the type of every Pixels element set to `dtype`."""
    type_name = _OME_FLOAT_TYPES.get(dtype.name, dtype.name).encode()

    def update_pixels_tag(match: re.Match[bytes]) -> bytes:
        """Return the start tag with the new type and without SignificantBits."""
        tag = re.sub(rb"""(\s(?:Pixel)?Type=["'])[^"']*""", rb"\g<1>" + type_name, match[0])
        return re.sub(rb"""\sSignificantBits=["']\d+["']""", b"", tag)

    return re.sub(rb"<%bPixels\s[^>]*>" % _NAMESPACE, update_pixels_tag, xml)


def _add_image_element(root: Element, index: int, scene: Scene, info: PlaneInfo) -> Element:
    """Add `scene`, whose planes have `info`, as image `index`. Return its Pixels element."""
    n_times, n_slices, n_channels = scene.shape
    n_samples = info.n_channels + info.has_alpha
    lengths = info.width, info.height, n_slices, n_channels * n_samples, n_times
    attributes = {
        "ID": f"Pixels:{index}",
        "DimensionOrder": "XYCZT",
        "Type": _OME_FLOAT_TYPES.get(info.dtype.name, info.dtype.name),
        "Interleaved": "true" if n_samples > 1 else "false",
        **{f"Size{axis}": str(length) for axis, length in zip("XYZCT", lengths, strict=True)},
    }
    for axis, spacing in scene.spacings.items():
        attributes[_SPACING_ATTRIBUTES[axis]] = f"{spacing:.12g}"
        attributes[_SPACING_ATTRIBUTES[axis] + "Unit"] = "s" if axis == "T" else "µm"
    image = SubElement(root, "Image", ID=f"Image:{index}", Name=scene.name or f"Scene {index}")
    pixels = SubElement(image, "Pixels", attributes)
    for channel, name in enumerate(scene.channel_names):
        attributes = {"ID": f"Channel:{index}:{channel}", "SamplesPerPixel": str(n_samples)}
        SubElement(pixels, "Channel", attributes | ({"Name": name} if name else {}))
    return pixels
