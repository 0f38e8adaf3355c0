"""A file of one bit for each pixel keeps that depth while the result has only its two colours."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from ksvd_denoise import denoise_file
from ksvd_denoise.io.image import open_image
from ksvd_denoise.io.plane import Plane
from ksvd_denoise.pipeline.result import open_result
from ksvd_denoise.pipeline.task import FileOptions, FileTask
from ksvd_denoise.pipeline.volumes import InputFile

EXTENSIONS = "png", "tif", "bmp"
BITS = np.random.default_rng(0).random((5, 7)).repeat(7, axis=0).repeat(5, axis=1) > 0.5


def read_bit_depth(path):
    """Return the bits for each sample, from the header of the file at `path`."""
    if path.endswith("tif"):
        with tifffile.TiffFile(path) as file:
            return file.pages.first.bitspersample
    return Path(path).read_bytes()[24 if path.endswith("png") else 28]


def read_rgb(path):
    """Return the colours that Pillow displays for the file at `path`."""
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


@pytest.mark.parametrize("output_extension", EXTENSIONS)
@pytest.mark.parametrize("input_extension", EXTENSIONS)
def test_black_and_white_keeps_one_bit_and_its_resolution(input_extension, output_extension):
    source, destination = f"in.{input_extension}", f"out.{output_extension}"
    Image.fromarray(BITS).save(source, dpi=(254, 254))
    denoise_file(source, destination, crop=(1, 2, 27, 30))
    assert read_bit_depth(destination) == 1
    with Image.open(destination) as result:
        np.testing.assert_array_equal(result, BITS[2:32, 1:28])
        assert result.info["dpi"] == pytest.approx((254, 254), abs=0.01)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize(
    "palette", [[255] * 3 + [0] * 3, [200] * 3 + [30] * 3, [250, 240, 200, 10, 20, 120]]
)
def test_two_colour_palette_keeps_one_bit(palette, extension):
    image = Image.fromarray(np.uint8(BITS))
    image.putpalette(palette)
    image.save("in.png", bits=1)
    # The second step reads what the first wrote.
    for source, destination in ("in.png", f"first.{extension}"), (f"first.{extension}", "last.png"):
        denoise_file(source, destination, sigma=0, crop=(0, 0, 33, 33))
        is_supported = extension != "tif" or set(palette) == {0, 255}
        assert read_bit_depth(destination) == (1 if is_supported else 8)
        np.testing.assert_array_equal(read_rgb(destination), read_rgb("in.png")[:33, :33])


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_fax_polarity_is_kept(extension):
    tifffile.imwrite("in.tif", BITS, photometric="miniswhite")
    denoise_file("in.tif", f"out.{extension}", crop=(0, 0, 33, 33))
    assert read_bit_depth(f"out.{extension}") == 1
    np.testing.assert_array_equal(read_rgb(f"out.{extension}")[..., 0] == 0, BITS[:33, :33])


def test_grey_results_and_8_bit_inputs_get_8_bits():
    Image.fromarray(BITS).save("1.png")
    Image.fromarray(BITS).convert("L").save("8.png")
    denoise_file("1.png", "smoothed.png", sigma=100, preset="fast")
    denoise_file("8.png", "converted.tif")
    assert read_bit_depth("smoothed.png") == read_bit_depth("converted.tif") == 8


@pytest.mark.parametrize(("value", "dtype"), [(255, bool), (128, np.uint8)])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_planes_of_a_stack_get_one_bit_depth(value, dtype, order):
    stack = np.stack([BITS, ~BITS, BITS])
    tifffile.imwrite("in.tif", stack, photometric="minisblack")
    expected = stack * np.uint8(255)
    expected[0], expected[2, 0] = expected[1], value
    task = FileTask(Path("in.tif"), Path("out.tif"), None, FileOptions())
    with open_image(task.source) as reader, open_result(task, InputFile(reader)) as result:
        for index in order:
            result.write_plane(index, Plane(expected[index]))
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected.astype(dtype), strict=True)
