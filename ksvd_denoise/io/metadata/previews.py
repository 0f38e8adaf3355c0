"""Removing embedded thumbnails and copies, which show what a crop or inpainting has removed."""

import re
from dataclasses import replace

from ksvd_denoise.io.metadata.exif import encode_exif, parse_exif
from ksvd_denoise.io.metadata.model import Metadata
from ksvd_denoise.io.metadata.tags import BYTE, Ifd, Tag, TagCode
from ksvd_denoise.io.metadata.xmp import remove_preview_properties

# Vendors store previews in these, in undocumented layouts.
_VENDOR_DATA_TAGS = {TagCode.MAKER_NOTE, 50740}  # The second is DNGPrivateData.
# Photoshop's two thumbnails, and its copies of the EXIF and XMP.
_PREVIEW_RESOURCE_IDS = {1033, 1036, 1058, 1059, 1060}
_RESOURCE_START = re.compile(rb"(?s)8BIM(..)(.)")  # The ID, and the length of the name.


def remove_previews(metadata: Metadata) -> Metadata:
    """Return `metadata` without the images in its EXIF and XMP, and with `allows_previews` off."""
    # Parsing omits the second IFD, which contains the thumbnail.
    exif = encode_exif(remove_ifd_previews(parse_exif(metadata.exif)), metadata.exif_byte_order)
    xmp = remove_preview_properties(metadata.xmp)
    return replace(metadata, exif=exif, xmp=xmp, allows_previews=False)


def remove_ifd_previews(ifd: Ifd) -> Ifd:
    """Return `ifd` and its children without vendor data, and without images in other tags."""
    tags = ifd.exclude_tags(_VENDOR_DATA_TAGS)
    for code, remove_images in [
        (TagCode.XMP, remove_preview_properties),
        (TagCode.PHOTOSHOP_RESOURCES, remove_preview_resources),
    ]:
        if (tag := tags.pop(code, None)) and (content := remove_images(tag.values.tobytes())):
            tags[code] = Tag.from_bytes(BYTE, content)
    children = {code: remove_ifd_previews(child) for code, child in ifd.children.items()}
    return replace(ifd, tags=tags, children=children)


def remove_preview_resources(resources: bytes) -> bytes:
    """Return Photoshop's image `resources` without thumbnails, up to the first malformed one."""
    blocks, offset = [], 0
    while match := _RESOURCE_START.match(resources, offset):
        # The name with its length byte, and the body, are each padded to an even length.
        body_offset = match.end() + (match[2][0] | 1) + 4
        size = int.from_bytes(resources[body_offset - 4 : body_offset])
        offset = body_offset + size + size % 2
        is_complete = body_offset + size <= len(resources)
        if is_complete and int.from_bytes(match[1]) not in _PREVIEW_RESOURCE_IDS:
            blocks.append(resources[match.start() : offset])
    return b"".join(blocks)
