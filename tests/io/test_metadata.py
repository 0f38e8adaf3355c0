"""Profiles, EXIF, XMP, resolution and text, as Pillow and tifffile read them back."""

import io
import zlib
from dataclasses import replace

import numpy as np
import pytest
from image_files import (
    assemble_png,
    assert_identical,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    open_with_pillow,
    open_with_tifffile,
    read_first_plane,
    rewrite_file,
)
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import GPS, IFD, Base
from PIL.PngImagePlugin import PngInfo
from PIL.TiffImagePlugin import IFDRational

from ksvd_denoise.io.metadata.tags import ASCII, Ifd, IfdStream, Tag

ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/">Zoë</x:xmpmeta>'.encode()
FORMATS = ["jpeg", "png", "tiff", "webp"]


def create_camera_exif(endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({Base.Make: "Maker", Base.Orientation: 6})
    exif[IFD.Exif] = {Base.ExposureTime: IFDRational(1, 250), Base.LensModel: "50 mm"}
    exif[IFD.GPSInfo] = {GPS.GPSLatitude: (48.0, 51.0, 30.5)}
    return exif


def encode_photograph(format, endian="<"):
    exif, options = create_camera_exif(endian), {"icc_profile": ICC, "dpi": (300, 150), "xmp": XMP}
    if format == "png":
        options["pnginfo"] = PngInfo()
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", XMP.decode(), zip=True)
    if format == "tiff":
        exif[Base.XMLPacket] = XMP
    return encode_with_pillow(generate_noise(8, 12, 3), format, exif=exif.tobytes(), **options)


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("endian", "<>")
def test_metadata_is_copied_between_formats(source, target, endian):
    content = rewrite_file(encode_photograph(source, endian), target)
    result = open_with_pillow(content)
    exif = result.getexif()
    assert (exif[Base.Make], exif[Base.Orientation]) == ("Maker", 6)
    assert exif.get_ifd(IFD.Exif) == {
        Base.ExposureTime: IFDRational(1, 250),
        Base.LensModel: "50 mm",
    }
    assert exif.get_ifd(IFD.GPSInfo) == {GPS.GPSLatitude: (48, 51, 30.5)}
    assert (result.info["icc_profile"], result.info["xmp"]) == (ICC, XMP)
    if "webp" not in (source, target):
        assert [float(dpi) for dpi in result.info["dpi"]] == pytest.approx([300, 150], abs=0.02)
    assert read_first_plane(content).pixels.shape == (8, 12, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_for_a_format_without_exif(orientation):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    content = encode_with_pillow(generate_noise(4, 6, 4), "PNG", exif=exif)
    expected = ImageOps.exif_transpose(open_with_pillow(content))
    assert_identical(
        np.asarray(open_with_pillow(rewrite_file(content, "bmp"))), np.asarray(expected)
    )


def test_bmp_stores_profile_and_resolution():
    content = rewrite_file(
        encode_with_pillow(generate_noise(4, 5, 3), "PNG", icc_profile=ICC, dpi=(254, 127)), "bmp"
    )
    assert content[70:74] == (0x4D424544).to_bytes(4, "little")  # LCS_PROFILE_EMBEDDED.
    assert content[14 + int.from_bytes(content[126:130], "little") :] == ICC
    assert_identical(np.asarray(open_with_pillow(content)), generate_noise(4, 5, 3))
    result = open_with_pillow(rewrite_file(content, "png"))
    assert (result.info["icc_profile"], result.info["dpi"]) == (ICC, pytest.approx((254, 127)))


def test_each_tiff_page_keeps_its_exif():
    lenses = ["wide", "normal", "long"]
    stream = io.BytesIO(encode_with_tifffile(generate_noise(3, 4, 5), photometric="minisblack"))
    # tifffile writes no EXIF, so `IfdStream` attaches it. tifffile can read it.
    tags = [{Base.LensModel: Tag.from_bytes(ASCII, lens.encode() + b"\0")} for lens in lenses]
    IfdStream(stream).attach_children(
        {index: {IFD.Exif: Ifd(value)} for index, value in enumerate(tags)}
    )
    pages = open_with_tifffile(rewrite_file(stream.getvalue())).pages
    assert [page.tags["ExifTag"].value["LensModel"] for page in pages] == lenses


def test_tiff_keeps_unknown_tags():
    tags = [(33550, "d", 3, (0.5, 0.25, 0.0)), (65000, "s", 0, "gain 4"), (65001, "2i", 1, (-1, 3))]
    page = open_with_tifffile(
        rewrite_file(encode_with_tifffile(generate_noise(4, 5), extratags=tags))
    ).pages.first
    assert [page.tags[code].value for code, *_ in tags] == [value for *_, value in tags]


@pytest.mark.parametrize(
    "caption",
    [b"Zo\xc3\xab, 5 \xb5m", b"shape=round", b'{"shape": "round"}', b"0012", b"<b>A & B</b>"],
)
def test_caption_stays_text(caption):
    content = encode_with_tifffile(generate_noise(8, 8), description=caption, metadata=None)
    for format in ("tiff", "jpeg", "png", "tiff"):
        content = rewrite_file(content, format)
        assert caption + b"\0" in content
    assert read_first_plane(content).pixels.shape == (8, 8)


def test_stack_description_is_not_copied_as_a_caption():
    content = encode_with_tifffile(generate_noise(4, 5), imagej=True)
    assert Base.ImageDescription not in open_with_pillow(rewrite_file(content, "png")).getexif()


def test_very_high_resolution_in_centimetres_is_converted():
    content = encode_with_tifffile(
        generate_noise(4, 5), resolution=(1_538_461.53, 100), resolutionunit="centimeter"
    )
    for format in ("png", "tiff"):
        content = rewrite_file(content, format)
        dpi = [float(value) for value in open_with_pillow(content).info["dpi"]]
        assert dpi == pytest.approx([1_538_461.53 * 2.54, 254])


@pytest.mark.parametrize("source", ["JPEG", "PNG", "TIFF"])
def test_absent_resolution_stays_absent(source):
    assert (
        "dpi"
        not in open_with_pillow(
            rewrite_file(encode_with_pillow(generate_noise(4, 5), source), "png")
        ).info
    )


def test_jpeg_keeps_comment_iptc_and_its_own_resolution():
    exif = Image.Exif()
    exif.update({Base.XResolution: 72.0, Base.YResolution: 72.0})
    iptc = b"\xff\xed\0\x1cPhotoshop 3.0\x008BIM\x04\x04\0\0\0\0\0\0"
    content = encode_with_pillow(
        generate_noise(8, 8), "JPEG", comment="hello", extra=iptc, dpi=(300, 300), exif=exif
    )
    result = rewrite_file(content)
    assert iptc in result
    assert (open_with_pillow(result).info["comment"], open_with_pillow(result).info["dpi"]) == (
        b"hello",
        (300, 300),
    )


def test_png_keeps_text_and_gamma():
    chunks = (
        (b"gAMA", (45455).to_bytes(4)),
        (b"tEXt", b"Author\0Zo\xeb"),
        (b"tEXt", b"Frame\x00007"),
    )
    info = open_with_pillow(rewrite_file(assemble_png(1, 1, 8, 0, [b"\0"], *chunks))).info
    assert info == {"gamma": 0.45455, "Author": "Zoë", "Frame": "007"}


def test_exif_in_an_older_png_text_chunk_is_found():
    exif = create_camera_exif().tobytes()
    text = f"\nexif\n{len(exif):8}\n{exif.hex()}\n".encode()
    chunk = b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(text)
    result = open_with_pillow(rewrite_file(assemble_png(1, 1, 8, 0, [b"\0"], chunk), "jpeg"))
    assert result.getexif()[Base.Orientation] == 6


@pytest.mark.parametrize("target", FORMATS)
def test_damaged_exif_does_not_prevent_conversion(target):
    content = encode_with_pillow(
        generate_noise(8, 8, 3), "JPEG", exif=create_camera_exif().tobytes()[:30]
    )
    assert read_first_plane(rewrite_file(content, target)).pixels.shape == (8, 8, 3)


@pytest.mark.parametrize("source", ["PNG", "TIFF"])
@pytest.mark.parametrize("target", ["png", "tiff"])
def test_grey_profile_is_omitted_from_a_colour_result(source, target):
    content = encode_with_pillow(
        generate_noise(4, 5), source, icc_profile=ICC[:16] + b"GRAY" + ICC[20:]
    )
    result = rewrite_file(
        content, target, lambda plane: replace(plane, pixels=generate_noise(4, 5, 3))
    )
    assert "icc_profile" in open_with_pillow(rewrite_file(content, target)).info
    assert "icc_profile" not in open_with_pillow(result).info


@pytest.mark.parametrize("format", ["jpeg", "png", "tiff"])
def test_xmp_references_to_gain_map_and_video_are_removed(format):
    camera = b' xmlns:Cam="http://ns.google.com/photos/1.0/camera/" Cam:BurstID="7"'
    caption = b'<dc:title>Set Cam:MotionPhoto="1" here</dc:title>'
    container = b' xmlns:Container="http://ns.google.com/photos/1.0/container/"'
    xmp = (
        b'<rdf:Description xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"'
        + camera
        + container
        + b" Cam:MotionPhoto='1'><Cam:MicroVideoOffset>99</Cam:MicroVideoOffset>"
        + b"<Container:Directory><Container:Item Length='9'/></Container:Directory>"
        + caption
        + b"</rdf:Description>"
    )
    result = open_with_pillow(
        rewrite_file(encode_with_pillow(generate_noise(8, 8, 3), "JPEG", xmp=xmp), format)
    )
    assert result.info["xmp"] == b"<rdf:Description%b>%b</rdf:Description>" % (camera, caption)
