"""Damaged, unsupported and oversized inputs, and formats that cannot store a result."""

import gzip
import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_files import (
    assemble_png,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    read_first_plane,
    rewrite_file,
)
from PIL import Image

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.image import check_format_supports, open_image
from ksvd_denoise.io.registry import get_output_format

RGB, STACK = generate_noise(24, 32, 3), generate_noise(5, 12, 16, dtype="u2")
VALID_FILES = {
    **{
        format: encode_with_pillow(RGB, format)
        for format in ("PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM")
    },
    "progressive JPEG": encode_with_pillow(RGB, "JPEG", progressive=True),
    "lossless WebP": encode_with_pillow(RGB, "WEBP", lossless=True),
    "text PGM": b"P2 20 20 255\n" + b"17 " * 400,
    "TIFF": encode_with_tifffile(RGB),
    "TIFF with tags last": encode_with_pillow(RGB, "TIFF", compression="tiff_lzw"),
    "tiled TIFF": encode_with_tifffile(RGB, tile=(16, 16), compression="jpeg"),
    "compressed stack": encode_with_tifffile(STACK, compression="zlib", metadata=None),
    "ImageJ": encode_with_tifffile(STACK, imagej=True),
    "ImageJ with one IFD": encode_with_tifffile(STACK, imagej=True, truncate=True),
    "tifffile with one IFD": encode_with_tifffile(STACK, truncate=True),
    "OME": encode_with_tifffile(STACK, ome=True),
}


@pytest.mark.parametrize("file_kind", VALID_FILES)
def test_truncated_file_is_rejected_in_one_line(file_kind, capfd):
    content = VALID_FILES[file_kind]
    assert rewrite_file(content, "tiff")
    for length in np.linspace(0, len(content) - 40, 25, dtype=int):
        with pytest.raises(InputError, match=r"\A.*(empty|truncated|not an image).*\Z"):
            rewrite_file(content[:length], "tiff")
    assert capfd.readouterr() == ("", "")


def test_png_with_a_flipped_bit_is_rejected():
    content = bytearray(VALID_FILES["PNG"])
    content[len(content) // 2] ^= 1
    with pytest.raises(InputError, match="damaged or truncated PNG"):
        read_first_plane(bytes(content))


def test_imagej_stack_with_fewer_pages_than_it_declares_is_rejected():
    with pytest.raises(InputError, match="declares 9 planes, found 5"):
        read_first_plane(VALID_FILES["ImageJ"].replace(b"images=5", b"images=9"))


def test_tiff_whose_strips_were_never_written_is_rejected():
    stream = io.BytesIO(encode_with_tifffile(RGB, compression="zlib", rowsperstrip=12))
    counts = tifffile.TiffFile(stream).pages.first.tags["StripByteCounts"]
    counts.overwrite((counts.value[0], 0))
    with pytest.raises(InputError, match="truncated TIFF"):
        read_first_plane(stream.getvalue())


def test_tiff_whose_pages_form_a_loop_is_rejected():
    content = bytearray(VALID_FILES["TIFF"])
    struct.pack_into("<I", content, 10 + 12 * content[8], 8)
    with pytest.raises(InputError, match="loop"):
        read_first_plane(bytes(content))


@pytest.mark.parametrize(
    "content", [b"P2 2 1 9\n1 10\n", b"P2 2 1 9\n1 -1\n", b"P2 2 1 9\n1 x\n", b"P5 1 1 0\n\0"]
)
def test_pgm_with_impossible_values_is_rejected(content):
    with pytest.raises(InputError, match="damaged or truncated PGM"):
        read_first_plane(content)


def encode_animation(format):
    return encode_with_pillow(RGB, format, save_all=True, append_images=[Image.fromarray(~RGB)])


def encode_raw_with_preview():
    with tifffile.TiffWriter(stream := io.BytesIO()) as tiff:
        tiff.write(RGB, subifds=1, subfiletype=1)
        tiff.write(STACK[0], photometric="cfa", extratags=[(33422, "B", 4, (0, 1, 1, 2))])
    return stream.getvalue()


def encode_two_single_page_stacks():
    with tifffile.TiffWriter(stream := io.BytesIO()) as tiff:
        tiff.write(STACK, truncate=True)
        tiff.write(STACK, truncate=True)
    return stream.getvalue()


UNSUPPORTED_FILES = [
    ("animated GIF", encode_animation("GIF")),
    ("animated PNG", encode_animation("PNG")),
    ("animated WebP", encode_animation("WEBP")),
    ("camera raw", encode_raw_with_preview()),
    ("DICOM", b"II*\0".ljust(128, b"\0") + b"DICM\2\0\0\0UL"),
    ("DICOM", bytes(128) + b"DICM\2\0\0\0UL"),
    ("STK stacks", encode_with_tifffile(STACK[0], extratags=[(33629, "2I", 3, (1,) * 6)])),
    ("camera raw", b"II*\0\x10\0\0\0CR\x02\0"),
    ("camera raw", b"\0\0\0\x18ftypcrx "),
    ("video", b"\0\0\0\x18ftypisom\0\0\0\0isommp41"),
    ("JPEG 2000", encode_with_pillow(RGB, "JPEG2000")),
    ("12-bit JPEG files", imagecodecs.jpeg8_encode(STACK[0] >> 4, bitspersample=12)),
    ("gzipped TIFF", gzip.compress(VALID_FILES["TIFF"])),
    ("PDF", encode_with_pillow(RGB, "PDF")),
    ("CIELAB", encode_with_tifffile(RGB, photometric="cielab")),
    ("complex", encode_with_tifffile(np.ones((4, 5), "c8"))),
    ("several series", encode_two_single_page_stacks()),
    ("several images", VALID_FILES["PPM"] * 2),
    ("not an image", b"BMW service record\n"),
]


@pytest.mark.parametrize(
    ("name", "content"), UNSUPPORTED_FILES, ids=[name for name, _ in UNSUPPORTED_FILES]
)
def test_unsupported_file_is_named_in_the_error(name, content):
    with pytest.raises(InputError, match=name):
        read_first_plane(content)


def encode_with_declared_size(format, size):
    """Return a small file whose header declares `size`×`size` pixels."""
    if format == "PNG":
        return assemble_png(size, size, 8, 0, [b"\0"])
    if format == "PPM":
        return b"P6 %d %d 255\n" % (size, size)
    if format == "TIFF":
        tags = tifffile.TiffFile(stream := io.BytesIO(VALID_FILES["TIFF"])).pages.first.tags
        for name in ("ImageWidth", "ImageLength"):
            tags[name].overwrite(size)
        return stream.getvalue()
    size_field = struct.Struct({"JPEG": ">2H", "BMP": "<2i", "GIF": "<2H"}[format])
    old_size = (24, 32) if format == "JPEG" else (32, 24)
    return VALID_FILES[format].replace(size_field.pack(*old_size), size_field.pack(size, size), 1)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG", "BMP", "GIF", "PPM"])
def test_oversized_image_is_rejected_from_its_header(format):
    with (
        pytest.raises(InputError, match="60000×60000 pixels exceeds max_pixels"),
        open_image(encode_with_declared_size(format, 60000)),
    ):
        pytest.fail("it was opened")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "BMP", "GIF", "PPM"])
def test_400_megapixels_are_within_the_limit(format):
    with open_image(encode_with_declared_size(format, 20000)) as image:
        assert image.plane_infos[0][:2] == (20000, 20000)


@pytest.mark.parametrize("file_kind", ["PNG", "WEBP", "TIFF"])
def test_max_pixels_sets_the_limit(file_kind):
    assert read_first_plane(VALID_FILES[file_kind], max_pixels=24 * 32).pixels.shape == RGB.shape
    with pytest.raises(InputError, match="exceeds max_pixels=767"):
        read_first_plane(VALID_FILES[file_kind], max_pixels=24 * 32 - 1)


LOSSY_CONVERSIONS = [
    ("PNG cannot store a stack of 5", VALID_FILES["ImageJ"]),
    (
        "PNG cannot store 32-bit floating-point",
        encode_with_tifffile(generate_noise(4, 5, dtype="f4")),
    ),
    ("PNG cannot store 16-bit signed", encode_with_tifffile(generate_noise(4, 5, dtype="i2"))),
    ("PNG cannot store CMYK", encode_with_pillow(Image.new("CMYK", (4, 4)), "JPEG")),
    ("JPEG cannot store 16-bit", encode_with_tifffile(STACK[0])),
    ("JPEG cannot store transparency", encode_with_pillow(generate_noise(4, 5, 4), "PNG")),
    (
        "JPEG cannot store more than 64 kB",
        encode_with_tifffile(RGB, extratags=[(700, "B", 70000, bytes(70000))]),
    ),
    ("WebP cannot store more than 16383", encode_with_pillow(generate_noise(1, 16384), "PNG")),
    ("GIF cannot store RGB", VALID_FILES["GIF"]),
    ("PGM cannot store RGB", VALID_FILES["PPM"]),
]


@pytest.mark.parametrize(
    ("message", "content"), LOSSY_CONVERSIONS, ids=[message for message, _ in LOSSY_CONVERSIONS]
)
def test_format_that_would_lose_data_is_rejected_before_decoding(message, content):
    with open_image(content) as image, pytest.raises(InputError, match=message):
        check_format_supports(image, message.split()[0].lower())


def test_format_must_support_the_result_channels():
    with (
        open_image(encode_with_pillow(generate_noise(4, 4), "PPM")) as image,
        pytest.raises(InputError, match="RGB"),
    ):
        check_format_supports(image, "pgm", n_channels=3)


def test_output_extension_is_case_insensitive():
    assert [get_output_format(suffix) for suffix in (".JPG", "tif", ".Png")] == [
        "jpeg",
        "tiff",
        "png",
    ]
    with pytest.raises(InputError, match=r"'\.heic'; use one of \.png"):
        get_output_format(".heic")
