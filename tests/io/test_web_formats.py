"""HEIC, AVIF and JPEG XL, and the quality of lossy output."""

import io

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from image_files import (
    assert_identical,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    open_with_pillow,
    read_first_plane,
    rewrite_file,
)
from PIL import Image, ImageCms, ImageOps

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.image import open_image

SMOOTH_IMAGE = np.asarray(Image.fromarray(generate_noise(3, 4, 3)).resize((48, 32)))
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b"<x:xmpmeta>A &amp; B</x:xmpmeta>"


def encode_photograph(orientation):
    exif = Image.Exif()
    exif.update({271: "Maker", 274: orientation})
    return encode_with_pillow(
        SMOOTH_IMAGE, "WEBP", lossless=True, exif=exif, icc_profile=ICC_PROFILE, xmp=XMP
    )


def compute_mean_error(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_keeps_metadata_and_orientation(orientation):
    result = open_with_pillow(rewrite_file(rewrite_file(encode_photograph(orientation), "avif")))
    assert (result.getexif()[271], result.getexif()[274]) == ("Maker", orientation)
    assert (result.info["icc_profile"], result.info["xmp"]) == (ICC_PROFILE, XMP)
    assert compute_mean_error(result, SMOOTH_IMAGE) < 2


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize("bit_depth", [8, 10, 12])
def test_avif_and_jpeg_xl_keep_depth_and_alpha(bit_depth, channels):
    samples = (
        generate_noise(9, 11, *channels, dtype="u2") >> 16 - bit_depth
        if bit_depth > 8
        else generate_noise(9, 11, *channels)
    )
    avif = imagecodecs.avif_encode(samples, 100, bitspersample=bit_depth, speed=10)
    assert_identical(imagecodecs.avif_decode(rewrite_file(avif, quality=100)), samples)
    jxl = imagecodecs.jpegxl_encode(samples, lossless=True, bitspersample=bit_depth, effort=1)
    assert_identical(imagecodecs.jpegxl_decode(rewrite_file(jxl)), samples)
    rescaled = (samples / (2**bit_depth - 1) * np.iinfo(samples.dtype).max).round()
    for content in avif, jxl:
        np.testing.assert_array_equal(
            imagecodecs.png_decode(rewrite_file(content, "png")), rescaled
        )


def test_hdr_colours_stay_declared():
    samples = generate_noise(8, 8, 3, dtype="u2") >> 6
    content = imagecodecs.avif_encode(samples, 90, bitspersample=10, primaries=9, transfer=16)
    assert b"nclx\0\x09\0\x10" in rewrite_file(content)
    assert b"cICP\x09\x10\0\1" in rewrite_file(rewrite_file(content, "jxl"), "png")


def test_jpeg_xl_is_upright_and_keeps_metadata():
    content = rewrite_file(encode_photograph(6), "jxl")
    expected = np.asarray(ImageOps.exif_transpose(open_with_pillow(encode_photograph(6))))
    assert_identical(imagecodecs.jpegxl_decode(content), expected)
    result = open_with_pillow(rewrite_file(content, "webp"))
    assert (dict(result.getexif()), result.info["xmp"]) == ({271: "Maker", 274: 1}, XMP)


def test_16_bit_jpeg_xl_is_not_declared_linear():
    pixels = SMOOTH_IMAGE * np.uint16(257)
    for quality in None, 95:
        content = rewrite_file(encode_with_tifffile(pixels), "jxl", quality=quality)
        assert compute_mean_error(imagecodecs.jpegxl_decode(content), pixels) < 3 * 257
        assert b"cICP" not in rewrite_file(content, "png")


def test_jpeg_recompressed_as_jpeg_xl_keeps_its_profile_and_orientation():
    exif = Image.Exif()
    exif[274] = 6
    profile = ICC_PROFILE.replace("sRGB".encode("utf-16-be"), "Mine".encode("utf-16-be"))
    jpeg = encode_with_pillow(SMOOTH_IMAGE, "JPEG", icc_profile=profile, exif=exif, quality=95)
    content = imagecodecs.jpegxl_encode_jpeg(jpeg)
    with open_image(content) as image:
        assert image.plane_infos[0][:2] == (48, 32)
    result = open_with_pillow(rewrite_file(content, "png"))
    assert result.info["icc_profile"] == profile
    assert compute_mean_error(ImageOps.exif_transpose(result), np.rot90(SMOOTH_IMAGE, -1)) < 4
    assert imagecodecs.jpegxl_info(rewrite_file(content))["iccprofile"] == profile


@pytest.mark.parametrize("shape", [(8, 8), (256, 512), (300, 400), (1, 9000), (90, 160)])
def test_jpeg_xl_size_comes_from_its_header(shape):
    content = imagecodecs.jpegxl_encode(np.zeros(shape, "u1"), lossless=True, effort=1)
    with pytest.raises(InputError, match=f"{shape[1]}×{shape[0]} pixels exceeds max_pixels=10"):
        read_first_plane(content, max_pixels=10)


def encode_with_libheif(samples, mode, **options):
    file = pillow_heif.from_bytes(mode, samples.shape[1::-1], samples.tobytes())
    file.save(stream := io.BytesIO(), quality=-1, chroma=444, **options)
    return stream.getvalue()


def test_heic_is_rotated_once_and_keeps_metadata():
    exif = open_with_pillow(encode_photograph(6)).getexif().tobytes()
    result = open_with_pillow(
        rewrite_file(
            encode_with_libheif(SMOOTH_IMAGE, "RGB", exif=exif, icc_profile=ICC_PROFILE), "png"
        )
    )
    assert compute_mean_error(ImageOps.exif_transpose(result), np.rot90(SMOOTH_IMAGE, -1)) < 1
    assert (result.getexif()[271], result.info["icc_profile"]) == ("Maker", ICC_PROFILE)


def test_10_bit_heic_keeps_its_intensity_in_16_and_8_bits():
    content = encode_with_libheif(SMOOTH_IMAGE * np.uint16(257), "RGB;16")
    assert read_first_plane(content).pixels.max() in range(256, 1024)
    assert (
        compute_mean_error(imagecodecs.png_decode(rewrite_file(content, "png")) / 257, SMOOTH_IMAGE)
        < 1
    )
    assert compute_mean_error(open_with_pillow(rewrite_file(content, "webp")), SMOOTH_IMAGE) < 1


@pytest.mark.parametrize("format", ["jpeg", "webp", "avif", "jxl"])
def test_quality_trades_size_for_accuracy(format):
    pixels = SMOOTH_IMAGE // 2 + generate_noise(32, 48, 1) // 8
    low, high = (
        rewrite_file(encode_with_pillow(pixels, "PNG"), format, quality=quality)
        for quality in (20, 90)
    )
    assert len(low) < len(high)
    assert (
        compute_mean_error(read_first_plane(high).pixels, pixels)
        < compute_mean_error(read_first_plane(low).pixels, pixels)
        < 15
    )


@pytest.mark.parametrize("format", ["avif", "jxl", "heic"])
def test_truncated_file_is_rejected(format, capfd):
    content = (
        encode_with_libheif(SMOOTH_IMAGE, "RGB")
        if format == "heic"
        else rewrite_file(encode_photograph(1), format)
    )
    for length in np.linspace(32, len(content) - 40, 8, dtype=int):
        with pytest.raises(InputError, match="truncated"):
            read_first_plane(content[:length])
    assert capfd.readouterr() == ("", "")


def test_heic_with_truncated_last_box_is_rejected_although_it_decodes():
    content = encode_with_libheif(SMOOTH_IMAGE, "RGB")
    size_offset = content.index(b"mdat") - 4
    larger_size = (int.from_bytes(content[size_offset : size_offset + 4]) + 100).to_bytes(4)
    with pytest.raises(InputError, match="truncated box"):
        read_first_plane(content[:size_offset] + larger_size + content[size_offset + 4 :])


def test_animations_are_rejected():
    avif = encode_with_pillow(
        SMOOTH_IMAGE, "AVIF", save_all=True, append_images=[Image.fromarray(~SMOOTH_IMAGE)]
    )
    for content in (
        avif,
        imagecodecs.jpegxl_encode(np.stack([SMOOTH_IMAGE, ~SMOOTH_IMAGE]), effort=1),
    ):
        with pytest.raises(InputError, match="animated"):
            read_first_plane(content)


@pytest.mark.parametrize("format", ["avif", "jxl"])
@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 3), (3, 4), (1, 1, 2), (3, 2, 2), (1, 1, 3), (4, 3, 4)]
)
def test_small_dimensions_are_not_read_as_channels(format, shape):
    content = rewrite_file(encode_with_pillow(generate_noise(*shape), "PNG"), format, quality=100)
    assert_identical(
        read_first_plane(content).interleave_samples(), np.atleast_3d(generate_noise(*shape))
    )
