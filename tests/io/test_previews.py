"""Embedded thumbnails and copies of the input, which a crop or an inpainted result must lack."""

import base64
import struct
from pathlib import Path

import numpy as np
import pytest
from image_files import encode_with_pillow, generate_noise, open_with_pillow, rewrite_file
from PIL import PngImagePlugin

from ksvd_denoise.cli.commands import run_command

RGB = generate_noise(32, 32, 3)
THUMBNAIL = encode_with_pillow(RGB[::4, ::4], "JPEG")
BASE64_THUMBNAIL = base64.b64encode(THUMBNAIL)
IPTC = b"\x1c\2\x78\0\7Caption"
XMP = (
    b'<d xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:v="urn:vendor" xmp:Rating="5" v:Copy="%b">'
    b"<xmp:Thumbnails><image>%b</image></xmp:Thumbnails></d>"
) % (BASE64_THUMBNAIL, BASE64_THUMBNAIL[4:])


def create_exif():
    """Return EXIF with a camera make, and `THUMBNAIL` in both the maker note and the second IFD."""
    size = len(THUMBNAIL)
    first_ifd = struct.pack("<HHHI4sHHIII", 2, 271, 2, 4, b"Cam", 34665, 4, 1, 38, 56)
    exif_ifd = struct.pack("<HHHIII", 1, 37500, 7, size, 86, 0)
    second_ifd = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 86, 514, 4, 1, size, 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first_ifd + exif_ifd + second_ifd + THUMBNAIL


def create_photoshop_resources():
    return b"".join(
        struct.pack(">4sH2xI", b"8BIM", resource_id, len(body)) + body + bytes(len(body) % 2)
        for resource_id, body in [(1036, bytes(27) + THUMBNAIL), (1028, IPTC)]
    )


def create_photograph(format):
    """Return a file with `THUMBNAIL` in every kind of metadata that `format` has."""
    options = {"exif": create_exif(), "xmp": XMP}
    if format == "JPEG":
        segments = {
            0xED: b"Photoshop 3.0\0" + create_photoshop_resources(),
            0xE1: b"http://ns.adobe.com/xmp/extension/\0" + bytes(40) + BASE64_THUMBNAIL,
        }
        options["extra"] = b"".join(
            struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body
            for marker, body in segments.items()
        )
    if format == "PNG":
        options["pnginfo"] = chunks = PngImagePlugin.PngInfo()
        chunks.add_itxt("XML:com.adobe.xmp", XMP.decode())
        chunks.add_text("Raw profile type 8bim", THUMBNAIL.hex())
        chunks.add(b"prVw", THUMBNAIL)
    if format == "TIFF":
        options = {"tiffinfo": {271: "Cam", 700: XMP, 34377: create_photoshop_resources()}}
    return encode_with_pillow(RGB, format, **options)


def contains_thumbnail(content):
    encodings = THUMBNAIL, BASE64_THUMBNAIL, THUMBNAIL.hex().encode()
    return any(encoded[-100:] in content for encoded in encodings)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("command", ["denoise --crop 8,8,16,16 --sigma 0", "inpaint --mask m.png"])
def test_previews_are_removed_and_other_metadata_is_kept(format, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = create_photograph(format)
    assert contains_thumbnail(rewrite_file(source))
    Path("in").write_bytes(source)
    Path("m.png").write_bytes(encode_with_pillow(np.eye(32, dtype=bool), "PNG"))
    assert run_command([*command.split(), "in", "-o", f"out.{format}", "--quiet"]) == 0
    result = Path(f"out.{format}").read_bytes()
    assert not contains_thumbnail(result)
    assert open_with_pillow(result).getexif()[271] == "Cam"
    assert b'xmp:Rating="5"' in result
    assert (IPTC in result) == (format in ("JPEG", "TIFF"))
