"""Removing XMP properties that are not valid for a result.

Packets are edited as text, because an XML parser would also rewrite the rest of them.
"""

import re

_GOOGLE_PREFIX = rb"http://ns\.google\.com/photos/"
# For each namespace, a pattern for the names of the properties that refer to an attachment.
_ATTACHMENT_PROPERTIES = {
    rb"http://ns\.adobe\.com/hdr-gain-map/1\.0/": rb"\w+",
    rb"http://ns\.apple\.com/HDRGainMap/1\.0/": rb"\w+",
    _GOOGLE_PREFIX + rb"1\.0/container/": rb"Directory",
    _GOOGLE_PREFIX + rb"dd/1\.0/device/": rb"\w+",
    _GOOGLE_PREFIX + rb"1\.0/camera/": rb"(?:MotionPhoto|MicroVideo)\w*",
}
_PREVIEW_PROPERTIES = {
    rb"http://ns\.adobe\.com/xap/1\.0/": rb"(?:Thumbnails|PageInfo)",
    rb"http://ns\.adobe\.com/xmp/note/": rb"HasExtendedXMP",
    _GOOGLE_PREFIX + rb"1\.0/(?:image|depthmap)/": rb"\w+",
}
_ORIENTATION_PROPERTIES = {rb"http://ns\.adobe\.com/tiff/1\.0/": rb"Orientation"}
# A value that starts with the signature of JPEG or PNG in Base64.
_BASE64_IMAGE = re.compile(rb"""(?<=["'>])\s*(?:/9j/|iVBORw0K)[^"'<]*""")


def remove_attachment_properties(xmp: bytes) -> bytes:
    """Return `xmp` without references to gain maps, depth maps and videos."""
    return _remove_namespaced_properties(xmp, _ATTACHMENT_PROPERTIES)


def remove_preview_properties(xmp: bytes) -> bytes:
    """Return `xmp` without embedded images, and without the reference to JPEG's extended XMP."""
    return _BASE64_IMAGE.sub(b"", _remove_namespaced_properties(xmp, _PREVIEW_PROPERTIES))


def remove_orientation_property(xmp: bytes) -> bytes:
    """Return `xmp` without its copy of the EXIF orientation."""
    return _remove_namespaced_properties(xmp, _ORIENTATION_PROPERTIES)


def _remove_namespaced_properties(xmp: bytes, name_patterns: dict[bytes, bytes]) -> bytes:
    """Return `xmp` without the properties in `name_patterns`, whose keys match namespaces."""
    for namespace, name_pattern in name_patterns.items():
        for prefix in set(re.findall(rb"""xmlns:([\w.-]+)\s*=\s*["']%b["']""" % namespace, xmp)):
            prefix_pattern = re.escape(prefix)
            xmp = _remove_properties(xmp, prefix_pattern + b":" + name_pattern)
            # Some viewers also react to the namespace declaration, so an unused one is removed.
            if not re.search(rb"[<\s]%b:" % prefix_pattern, xmp):
                xmp = re.sub(rb"""\sxmlns:%b\s*=\s*["'][^"']*["']""" % prefix_pattern, b"", xmp)
    return xmp


def _remove_properties(xmp: bytes, name_pattern: bytes) -> bytes:
    """Return `xmp` without the elements and attributes whose name matches `name_pattern`."""
    element = rb"<%b\b[^<>]*/>|<(%b)\b[^<>]*>.*?</\1\s*>" % (name_pattern, name_pattern)
    attribute = re.compile(rb"""\s%b\s*=\s*(?:"[^"]*"|'[^']*')""" % name_pattern)
    tokens = re.split(rb"(<[^<>]*>)", re.sub(element, b"", xmp, flags=re.DOTALL))
    tokens[1::2] = [attribute.sub(b"", tag) for tag in tokens[1::2]]  # Even indices are text.
    return b"".join(tokens)
