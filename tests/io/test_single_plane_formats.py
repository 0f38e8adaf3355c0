"""Pixel values in the formats that store one plane."""

import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from image_files import (
    assemble_png,
    assert_identical,
    create_palette_image,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    open_with_pillow,
    read_first_plane,
    rewrite_file,
)
from PIL import Image, JpegImagePlugin

from ksvd_denoise.io.image import open_image, write_image
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.parallel import limit_threads


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(("colour_type", "n_samples"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_png_keeps_every_colour_type_and_depth(dtype, colour_type, n_samples):
    samples = generate_noise(5, 7, n_samples, dtype=dtype)
    rows = [row.astype(">" + dtype).tobytes() for row in samples]
    content = assemble_png(7, 5, 8 * samples.itemsize, colour_type, rows)
    plane = read_first_plane(content)
    assert_identical(plane.interleave_samples(), samples)
    assert (plane.alpha is not None) == (n_samples % 2 == 0)
    assert_identical(imagecodecs.png_decode(rewrite_file(content)), samples.squeeze())


def test_png_of_two_bits_spans_the_8_bit_range():
    content = assemble_png(4, 1, 2, 0, [bytes([0b00_01_10_11])])
    assert read_first_plane(content).pixels.tolist() == [[0, 85, 170, 255]]


def test_png_transparent_colour_becomes_alpha():
    content = assemble_png(3, 1, 8, 0, [bytes([5, 9, 7])], (b"tRNS", b"\0\x09"))
    assert np.asarray(open_with_pillow(rewrite_file(content))).tolist() == [
        [[5, 255], [9, 0], [7, 255]]
    ]


@pytest.mark.parametrize("palette", [[1, 2, 3, 4, 5, 6], [1, 1, 1, 4, 4, 4]])
def test_png_palette_alpha_is_kept(palette):
    chunks = (b"PLTE", bytes(palette)), (b"tRNS", b"\x80")
    result = open_with_pillow(rewrite_file(assemble_png(2, 1, 8, 3, [b"\0\1"], *chunks)))
    assert np.asarray(result.convert("RGBA")).tolist() == [
        [[*palette[:3], 128], [*palette[3:], 255]]
    ]


def test_large_png_is_exact_for_any_thread_count():
    samples = generate_noise(700, 400, 4, dtype="u2")
    results = []
    for count in (1, 2):
        with limit_threads(count):
            results.append(rewrite_file(imagecodecs.png_encode(samples, level=0)))
    assert results[0] == results[1]
    assert_identical(imagecodecs.png_decode(results[0]), samples)


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize("n_colours", [2, 16, 256])
@pytest.mark.parametrize("is_grey", [False, True])
def test_palette_is_expanded_to_grey_or_rgb(format, n_colours, is_grey):
    colours = (
        generate_noise(n_colours, 1).repeat(3, axis=1) if is_grey else generate_noise(n_colours, 3)
    )
    indices = generate_noise(9, 11) & (n_colours - 1)
    expected = colours[indices, 0] if is_grey else colours[indices]
    content = encode_with_pillow(create_palette_image(indices, colours), format)
    assert_identical(read_first_plane(content).pixels, expected)
    assert_identical(np.asarray(open_with_pillow(rewrite_file(content, "tiff"))), expected)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF"])
def test_one_bit_reads_as_black_and_white(format):
    bits = generate_noise(5, 11) > 127
    assert_identical(
        read_first_plane(encode_with_pillow(bits, format)).pixels, bits * np.uint8(255)
    )


@pytest.mark.parametrize("size", [(1, 1), (9, 1), (6, 7)])
@pytest.mark.parametrize(
    ("format", "channels"),
    [
        *[(format, ()) for format in ("png", "tiff", "webp", "bmp", "gif", "pgm", "ppm")],
        *[(format, (3,)) for format in ("png", "tiff", "webp", "bmp", "ppm")],
        *[(format, (n,)) for format in ("png", "tiff", "webp", "bmp") for n in (2, 4)],
    ],
)
def test_lossless_formats_are_exact(format, channels, size):
    samples = generate_noise(*size, *channels)
    if channels in [(2,), (4,)]:
        samples[0, 0, -1] = 0  # The colour of a transparent pixel must be preserved too.
    expected = np.asarray(Image.fromarray(samples).convert("RGBA"))
    result = rewrite_file(encode_with_pillow(samples, "PNG"), format)
    for content in (result, rewrite_file(result)):
        assert_identical(np.asarray(open_with_pillow(content).convert("RGBA")), expected)


def test_gif_transparency_becomes_alpha():
    image = create_palette_image(np.uint8([[0, 1]]), np.uint8([[9, 8, 7], [1, 2, 3]]))
    plane = read_first_plane(encode_with_pillow(image, "GIF", transparency=1))
    assert plane.interleave_samples().tolist() == [[[9, 8, 7, 255], [1, 2, 3, 0]]]


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_is_read_like_pillow_and_written_at_high_quality(mode, progressive):
    image = Image.fromarray(generate_noise(30, 40, 3)).resize((600, 500)).convert(mode)
    content = encode_with_pillow(image, "JPEG", progressive=progressive)
    expected = np.asarray(open_with_pillow(content))
    assert_identical(read_first_plane(content).pixels, expected)
    result = open_with_pillow(rewrite_file(content))
    assert result.mode == mode
    assert np.abs(np.asarray(result, float) - expected).mean() < 1.5
    assert mode != "RGB" or JpegImagePlugin.get_sampling(result) == 0


def test_jpeg_with_unreadable_exif_is_still_read():
    content = encode_with_pillow(
        generate_noise(8, 8), "JPEG", exif=b"Exif\0\0nonsense", dpi=(72, 72)
    )
    assert_identical(read_first_plane(content).pixels, np.asarray(open_with_pillow(content)))


def test_jpeg_header_with_a_fragmented_profile_and_padding_is_parsed():
    icc = generate_noise(150_000).tobytes()  # Three segments.
    content = encode_with_pillow(generate_noise(8, 8, 3), "JPEG", icc_profile=icc, dpi=(300, 200))
    end_of_jfif_segment = 20
    padded = content[:end_of_jfif_segment] + b"ab\xff\xff" + content[end_of_jfif_segment:]
    with open_image(padded) as image:
        assert (image.metadata.icc, image.metadata.dpi) == (icc, (300, 200))
        assert_identical(image.read_plane(0).pixels, np.asarray(open_with_pillow(content)))


@pytest.mark.parametrize("n_samples", [3, 4])
def test_lossy_webp_is_read_like_pillow(n_samples):
    content = encode_with_pillow(generate_noise(9, 11, n_samples), "WEBP")
    expected = np.asarray(open_with_pillow(content))
    assert_identical(read_first_plane(content).interleave_samples(), expected)


def test_cmyk_converts_between_jpeg_and_tiff():
    content = encode_with_pillow(Image.new("CMYK", (8, 8), (10, 80, 160, 240)), "JPEG", quality=100)
    as_tiff = rewrite_file(content, "tiff")
    for result in map(open_with_pillow, (as_tiff, rewrite_file(as_tiff, "jpeg"))):
        assert (result.mode, result.getpixel((0, 0))) == ("CMYK", (10, 80, 160, 240))


def test_mpo_reads_as_its_main_image():
    preview = Image.new("RGB", (4, 4))
    content = encode_with_pillow(
        generate_noise(16, 24, 3), "MPO", save_all=True, append_images=[preview]
    )
    assert_identical(read_first_plane(content).pixels, np.asarray(open_with_pillow(content)))


def test_ppm_keeps_twelve_bits_and_comments():
    pixels = generate_noise(2, 3, 3, dtype="u2") >> 4
    content = b"P6\n# 5 ms\n3 2\n4095\n" + pixels.astype(">u2").tobytes()
    assert_identical(read_first_plane(content).pixels, pixels)
    assert rewrite_file(content) == content


def test_text_pgm_reads_like_binary():
    content = b"P2\r\n# comment\r\n2 2\r\n100\r\n0 1 # first row\r\n99  100\r\n"
    assert_identical(read_first_plane(content).pixels, np.uint8([[0, 1], [99, 100]]))


def test_zero_is_white_is_inverted_for_png():
    pixels = generate_noise(4, 5)
    content = encode_with_tifffile(pixels, photometric="miniswhite")
    assert_identical(np.asarray(open_with_pillow(rewrite_file(content, "png"))), 255 - pixels)


@pytest.mark.parametrize("format", ["png", "tiff", "pgm"])
def test_array_of_any_byte_order_and_stride_is_written_by_value(format):
    pixels = generate_noise(6, 8, dtype="u2")
    write_image(stream := io.BytesIO(), format, [Plane(pixels.astype(">u2").T[::-1])])
    assert np.asarray(open_with_pillow(stream.getvalue())).tolist() == pixels.T[::-1].tolist()


def test_transparent_pixels_are_masked():
    plane = read_first_plane(encode_with_pillow(np.uint8([[[1, 2, 3, 0], [4, 5, 6, 1]]]), "PNG"))
    assert plane.to_masked_array().tolist() == [[[None] * 3, [4, 5, 6]]]


@pytest.mark.parametrize("name", ["a.JPG", "no extension", "what?*.tif", "a.zip/b.png"])
def test_format_is_detected_from_content_and_paths_are_literal(tmp_path, name):
    (tmp_path / "a.zip").mkdir()
    (tmp_path / name).write_bytes(encode_with_tifffile(generate_noise(4, 5)))
    with open_image(tmp_path / name) as image:
        assert image.format == "tiff"
        assert_identical(image.read_plane(0).pixels, generate_noise(4, 5))


def test_png_needs_no_other_format_library():
    script = """
import io, sys
from ksvd_denoise.io.image import open_image, write_image
with open_image(sys.stdin.buffer.read()) as image:
    write_image(io.BytesIO(), "png", [image.read_plane(0)], template=image)
print(*{"tifffile", "scipy", "PIL", "numba", "imageio", "skimage"} & set(sys.modules))
"""
    content = encode_with_pillow(generate_noise(4, 4), "PNG")
    assert subprocess.check_output([sys.executable, "-c", script], input=content).split() == []
