"""Colour spaces, HDR, crop boxes and orientation, from one format to another."""

import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from image_files import (
    assemble_png,
    assert_identical,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    open_with_pillow,
    read_first_plane,
    rewrite_file,
)
from PIL import Image, ImageCms

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.image import open_image
from ksvd_denoise.parallel import limit_threads

RGB = generate_noise(20, 30, 3)
RAMP = np.linspace(0, 1, 256, dtype=np.float32)
TABULATED_PROFILE = imagecodecs.cms_profile(
    "rgb",
    whitepoint=(0.3127, 0.329),
    primaries=(0.7, 0.3, 0.2, 0.75, 0.14, 0.05),
    transferfunction=(RAMP + RAMP**4) / 2,
)


def add_avif_property(content, name, body):
    """Return a one-item AVIF from libavif with one more property."""
    box, avif = struct.pack(">I4s", 8 + len(body), name) + body, bytearray(content)
    ipma_start, meta_end = avif.index(b"ipma") - 4, avif.index(b"mdat") - 4
    avif[ipma_start + 18] += 1
    avif.insert(meta_end, avif[ipma_start + 18] | 0x80 * (name == b"clap"))
    avif[ipma_start:ipma_start] = box
    growth = {b"meta": len(box) + 1, b"iprp": len(box) + 1, b"ipco": len(box), b"ipma": 1}
    increments = {avif.index(name) - 4: n_bytes for name, n_bytes in growth.items()}
    for offset, n_bytes in (increments | {avif.index(b"iloc") + 18: len(box) + 1}).items():
        avif[offset : offset + 4] = (int.from_bytes(avif[offset : offset + 4]) + n_bytes).to_bytes(
            4
        )
    return bytes(avif)


def convert_to_bit_string(content):
    return "".join(map(str, np.unpackbits(np.frombuffer(content, "u1"), bitorder="little")))


def encode_half_float(value):
    return convert_to_bit_string(np.array(value, "<f2").tobytes())


def read_icc_profile(content):
    with open_image(content) as image:
        return image.metadata.icc


def test_avif_is_cropped_to_its_clean_aperture():
    # 11×8 pixels, whose centre is 3.5 to the left of the image's and 2 below it.
    clap = struct.pack(">8i", 11, 1, 8, 1, -7, 2, 2, 1)
    content = add_avif_property(imagecodecs.avif_encode(RGB, 100, speed=10), b"clap", clap)
    assert_identical(imagecodecs.png_decode(rewrite_file(content, "png")), RGB[8:16, 6:17])
    assert b"clap" not in rewrite_file(content)
    with pytest.raises(InputError, match="30×20 pixels exceeds"):
        read_first_plane(content, max_pixels=100)


def test_avif_clean_aperture_outside_the_image_is_rejected():
    clap = struct.pack(">8i", 10, 1, 8, 1, 20, 1, 0, 1)
    with pytest.raises(InputError, match="damaged"):
        read_first_plane(add_avif_property(imagecodecs.avif_encode(RGB, speed=10), b"clap", clap))


def test_avif_keeps_its_content_light_level():
    light_level = struct.pack(">2H", 712, 72)
    content = add_avif_property(imagecodecs.avif_encode(RGB, speed=10), b"clli", light_level)
    assert b"clli" + light_level in rewrite_file(content)


def test_lossless_avif_keeps_12_bits_and_rejects_16():
    samples = generate_noise(8, 8, dtype="u2") >> 4
    content = rewrite_file(encode_with_tifffile(samples, bitspersample=12), "avif", quality=100)
    assert_identical(imagecodecs.avif_decode(content), samples)
    with pytest.raises(InputError, match="cannot store 16-bit pixels losslessly"):
        rewrite_file(encode_with_tifffile(samples), "avif", quality=100)


@pytest.mark.parametrize("format", ["jpeg", "webp", "bmp"])
@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_gets_a_profile_with_its_colour_codes(format, transfer):
    content = imagecodecs.avif_encode(RGB, speed=10, primaries=9, transfer=transfer)
    profile = read_icc_profile(rewrite_file(content, format))
    assert b"cicp" + bytes([0, 0, 0, 0, 9, transfer]) in profile


def test_wide_gamut_codes_become_a_profile_with_their_primaries():
    content = imagecodecs.avif_encode(RGB, speed=10, primaries=12, transfer=13)
    profile = open_with_pillow(rewrite_file(content, "jpeg")).info["icc_profile"]
    red = ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.red_colorant[0]
    assert red == pytest.approx((0.5151, 0.2412, -0.0011), abs=1e-3)  # Of Apple's Display P3


def test_avif_profile_takes_precedence_over_its_colour_codes():
    content = imagecodecs.avif_encode(
        RGB, speed=10, primaries=1, transfer=1, iccprofile=TABULATED_PROFILE
    )
    assert b"cICP" not in rewrite_file(content, "png")
    assert read_icc_profile(rewrite_file(content, "jxl")) == TABULATED_PROFILE


@pytest.mark.parametrize("format", ["gif", "pgm"])
def test_hdr_is_rejected_by_formats_without_profiles(format):
    content = imagecodecs.avif_encode(RGB[..., 0].copy(), speed=10, primaries=9, transfer=16)
    with pytest.raises(InputError, match="cannot store the HDR transfer function PQ"):
        rewrite_file(content, format)


@pytest.mark.parametrize("n_channels", [1, 3, 4])
def test_jpeg_xl_keeps_its_intensity_target(n_channels):
    samples = (generate_noise(70, 90, n_channels, dtype="u2") >> 6).squeeze()
    content = imagecodecs.jpegxl_encode(samples, bitspersample=10, transfer=16, effort=1)
    graded = encode_half_float(4000)
    bits = convert_to_bit_string(content).replace(encode_half_float(10_000), graded, 1)
    content = np.packbits(np.array(list(bits), "u1"), bitorder="little").tobytes()
    result = rewrite_file(content, quality=80)
    assert graded in convert_to_bit_string(result.partition(b"jxlc")[2][:20])
    assert_identical(imagecodecs.jpegxl_decode(result), samples)


def test_jpeg_xl_keeps_the_intensity_target_of_a_linear_image():
    content = imagecodecs.jpegxl_encode(RGB, transfer=18, effort=1)  # HLG implies 1,000 nits.
    hlg, linear = "11000000", "010110"  # The transfer function, as a variable-length integer
    bits = convert_to_bit_string(content)
    end = bits.index(encode_half_float(1000)) - 3  # Before the rendering intent and a flag
    assert bits[end - 8 : end] == hlg
    header_end = end + 2 + 50 + 3
    header = (bits[: end - 8] + linear + bits[end:header_end]).rstrip("0")
    parts = header, bits[-(-header_end // 8) * 8 :]
    content = b"".join(
        np.packbits(np.array(list(p), "u1"), bitorder="little").tobytes() for p in parts
    )
    result = rewrite_file(content)
    assert imagecodecs.jpegxl_info(result)["transfer"] == 8
    assert encode_half_float(1000) in convert_to_bit_string(result.partition(b"jxlc")[2][:20])
    assert_identical(imagecodecs.jpegxl_decode(result), RGB)


def test_jpeg_xl_stores_any_profile_and_is_lossy_only_with_a_parametric_one():
    for profile, is_lossy in (
        (TABULATED_PROFILE, False),
        (imagecodecs.cms_profile("displayp3"), True),
    ):
        content = rewrite_file(
            encode_with_pillow(RGB, "PNG", icc_profile=profile), "jxl", quality=90
        )
        properties = imagecodecs.jpegxl_info(content)
        assert properties["xyb"] == is_lossy
        primaries = [
            imagecodecs.cms_info(p)["primaries"] for p in (properties["iccprofile"], profile)
        ]
        np.testing.assert_allclose(*primaries, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extrasample": 1}, "premultiplied alpha"),
        ({"extrasample": 0}, "other extra channels"),
        ({"iccprofile": TABULATED_PROFILE, "level": 90}, "non-parametric ICC profile"),
    ],
)
def test_jpeg_xl_that_would_be_decoded_wrongly_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        read_first_plane(imagecodecs.jpegxl_encode(generate_noise(8, 8, 4), **options))


def test_invalid_profile_is_rejected_for_jpeg_xl():
    with pytest.raises(InputError, match="JPEG XL cannot store this colour profile"):
        rewrite_file(encode_with_pillow(RGB, "PNG", icc_profile=bytes(200)), "jxl")


def test_jpeg_xl_stores_negative_floats():
    pixels = generate_noise(64, 64, dtype="f4")
    result = rewrite_file(encode_with_tifffile(pixels), "jxl")
    assert_identical(imagecodecs.jpegxl_decode(result), pixels)


def test_floats_that_libjxl_cannot_encode_are_rejected(monkeypatch):
    pixels, encode = generate_noise(5, 7, dtype="f4"), imagecodecs.jpegxl_encode

    def encode_only_integers(samples, *arguments, **options):
        if samples.dtype.kind == "f":
            raise imagecodecs.JpegxlError("JxlEncoderProcessOutput", 1)
        return encode(samples, *arguments, **options)

    monkeypatch.setattr(imagecodecs, "jpegxl_encode", encode_only_integers)
    with pytest.raises(InputError, match="JPEG XL cannot store these float32 values; write TIFF"):
        rewrite_file(encode_with_tifffile(pixels), "jxl")


def test_rotated_pixels_have_no_orientation_in_xmp():
    exif = Image.Exif()
    exif[274] = 6
    xmp = b'<d xmlns:t="http://ns.adobe.com/tiff/1.0/" t:Orientation="6" t:Make="Maker"/>'
    result = rewrite_file(encode_with_pillow(RGB, "JPEG", exif=exif, xmp=xmp), "jxl")
    assert imagecodecs.jpegxl_decode(result).shape == (30, 20, 3)
    assert xmp.replace(b' t:Orientation="6"', b"") in result


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_narrow_range_png_is_expanded_but_not_its_alpha(dtype):
    scale, white = 256 ** (dtype().itemsize - 1), np.iinfo(dtype).max
    grey = np.array([0, 16, 89, 235, 255]) * scale
    row = np.column_stack([grey, grey]).astype(np.dtype(dtype).newbyteorder(">")).tobytes()
    result = rewrite_file(
        assemble_png(5, 1, 8 * dtype().itemsize, 4, [row], (b"cICP", b"\1\r\0\0"))
    )
    expected = np.column_stack([[0, 0, white // 3, white, white], grey])
    np.testing.assert_array_equal(imagecodecs.png_decode(result)[0], expected)
    assert b"cICP\1\r\0\1" in result


def test_maker_note_that_exceeds_a_jpeg_segment_is_omitted():
    exif = Image.Exif()
    exif.update({271: "Maker", 34665: {34855: 800, 37500: bytes(70_000)}})
    result = rewrite_file(encode_with_pillow(RGB, "WEBP", exif=exif), "jpeg")
    result_exif = open_with_pillow(result).getexif()
    assert (result_exif[271], result_exif.get_ifd(34665)) == ("Maker", {34855: 800})


def test_heic_is_decoded_within_the_thread_limit(monkeypatch):
    pillow_heif.from_bytes("RGB", (16, 16), bytes(768)).save(stream := io.BytesIO())
    extension, thread_counts = pillow_heif.heif._pillow_heif, set()
    load_file = extension.load_file

    def record_thread_count(content, n_threads, *options):
        thread_counts.add(n_threads)
        return load_file(content, n_threads, *options)

    monkeypatch.setattr(extension, "load_file", record_thread_count)
    with limit_threads(1):
        read_first_plane(stream.getvalue())
    assert thread_counts == {1}


def test_gain_maps_and_depth_maps_are_reported_as_omitted():
    avif = imagecodecs.avif_encode(RGB, speed=10)
    jxl = imagecodecs.jpegxl_encode(RGB, effort=1, usecontainer=True)
    depth_type = bytes(4) + b"urn:mpeg:mpegB:cicp:systems:auxiliary:depth\0"
    for plain, extended in [
        (avif, add_avif_property(avif, b"auxC", depth_type)),
        (jxl, jxl + b"\0\0\0\x09jhgm\0"),
        (assemble_png(1, 1, 8, 0, [b"\0"]), assemble_png(1, 1, 8, 0, [b"\0"], (b"gdAT", b"\0"))),
    ]:
        with open_image(plain) as plain_image, open_image(extended) as extended_image:
            assert plain_image.find_omitted_content() is None
            assert "gain map" in extended_image.find_omitted_content()


def test_hdr_tiff_has_a_profile_of_its_colour_model():
    for pixels, colour_space in (RGB, b"RGB "), (RGB[..., 0].copy(), b"GRAY"):
        content = imagecodecs.avif_encode(pixels, speed=10, primaries=9, transfer=16)
        profile = read_icc_profile(rewrite_file(content, "tiff"))
        assert profile[16:20] == colour_space
        assert "sRGB" not in imagecodecs.cms_info(profile)["description"]
