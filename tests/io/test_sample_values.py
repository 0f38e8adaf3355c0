"""White levels, no-data values, and results of another dtype."""

import io
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_files import (
    assert_identical,
    create_cast_transform,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    halve_pixels,
    open_with_pillow,
    open_with_tifffile,
    read_first_plane,
    rewrite_file,
)

from ksvd_denoise.errors import InputError
from ksvd_denoise.io.image import check_format_supports, open_image


def encode_with_nodata(pixels, nodata_text, **options):
    return encode_with_tifffile(pixels, extratags=[(42113, "s", 0, nodata_text)], **options)


def create_fill_transform(value):
    return lambda plane: replace(plane, pixels=np.full_like(plane.pixels, value))


@pytest.mark.parametrize("format", ["png", "tiff", "bmp", "webp"])
def test_pgm_maximum_is_rescaled_to_full_range(format):
    result = open_with_pillow(rewrite_file(b"P2 3 1 15\n0 5 15\n", format)).convert("L")
    assert np.asarray(result).tolist() == [[0, 85, 255]]


def test_packed_tiff_keeps_its_bit_depth_or_is_rescaled():
    pixels = np.uint16([[0, 819, 4095]])
    content = encode_with_tifffile(pixels, bitspersample=12)
    page = open_with_tifffile(
        rewrite_file(content, transform=lambda p: replace(p, pixels=p.pixels * 2))
    ).pages[0]
    assert (page.bitspersample, page.asarray().tolist()) == (12, [[0, 1638, 4095]])
    assert imagecodecs.png_decode(rewrite_file(content, "png")).tolist() == [[0, 13107, 65535]]
    assert_identical(np.load(io.BytesIO(rewrite_file(content, "npy"))), pixels)


@pytest.mark.parametrize(
    ("dtype", "nodata_text", "valid", "expected"),
    [
        ("u1", "0", [3, 200], [1, 1]),
        ("u1", "255", [3, 200], [254, 254]),
        ("i2", "-9999", [-12000, 5], [-10000, -9998]),
        ("u8", str(2**64 - 1), [3, 4], [2**64 - 2] * 2),
        ("f4", "-9999", [-12000, 5], [-9999 - 2**-10, -9999 + 2**-10]),
        ("f4", "-3.4028234663852886e+38", [1, 5], [-(2.0**128) + 2.0**105] * 2),
    ],
)
def test_nodata_is_masked_and_no_valid_pixel_becomes_nodata(dtype, nodata_text, valid, expected):
    value = float(nodata_text) if dtype == "f4" else int(nodata_text)
    content = encode_with_nodata(np.array([[value, *valid]], dtype), nodata_text)
    assert read_first_plane(content).to_masked_array().tolist() == [[None, *valid]]
    page = open_with_tifffile(rewrite_file(content, transform=create_fill_transform(value))).pages[
        0
    ]
    assert page.asarray().tolist() == [[value, *expected]]
    assert page.tags[42113].value == nodata_text
    assert open_with_tifffile(
        rewrite_file(content, transform=create_fill_transform(9))
    ).asarray().tolist() == [[value, 9, 9]]


@pytest.mark.parametrize("nodata_text", ["-9999", "nan", "0.5", "none"])
def test_unrepresentable_nodata_value_masks_nothing(nodata_text):
    assert not np.ma.is_masked(
        read_first_plane(encode_with_nodata(np.uint8([[0, 241]]), nodata_text)).to_masked_array()
    )


def test_nodata_argument_adds_to_the_file_value():
    plane = read_first_plane(
        encode_with_nodata(np.uint8([[[0, 7, 9]]]), "0", photometric="rgb"), nodata=9
    )
    assert plane.to_masked_array().tolist() == [[[None, 7, None]]]


def test_nodata_palette_index_becomes_transparent():
    content = encode_with_nodata(
        np.uint8([[0, 1]]), "0", colormap=generate_noise(3, 256, dtype="u2")
    )
    page = open_with_tifffile(rewrite_file(content)).pages[0]
    assert page.asarray()[..., 3].tolist() == [[0, 255]]
    assert 42113 not in page.tags


def test_internal_mask_is_applied_and_written_back():
    pixels, is_valid = generate_noise(6, 9, 3), generate_noise(6, 9) > 99
    with tifffile.TiffWriter(stream := io.BytesIO()) as tiff:
        for step, subfile_type in (1, 0), (2, 1):
            tiff.write(pixels[::step, ::step], subfiletype=subfile_type, metadata=None)
            tiff.write(
                is_valid[::step, ::step],
                subfiletype=subfile_type + 4,
                photometric="mask",
                metadata=None,
            )
    assert_identical(read_first_plane(stream.getvalue()).to_masked_array().mask[..., 1], ~is_valid)
    image, mask = open_with_tifffile(rewrite_file(stream.getvalue(), transform=halve_pixels)).pages
    assert_identical(image.asarray(), np.where(is_valid[..., None], pixels // 2, pixels))
    assert mask.is_mask
    assert_identical(mask.asarray(), is_valid)


def test_nodata_value_is_copied_between_tiff_and_fits():
    content = rewrite_file(
        rewrite_file(encode_with_nodata(np.uint16([[7, 8]]), "7"), "fits"), "tiff"
    )
    assert open_with_tifffile(content).pages[0].nodata == 7


@pytest.mark.parametrize("nodata_text", ["-9999", "0.5"])
def test_unrepresentable_nodata_value_is_not_written_to_fits(nodata_text):
    content = rewrite_file(encode_with_nodata(np.uint8([[0, 241]]), nodata_text), "fits")
    assert b"BLANK" not in content
    assert read_first_plane(content).to_masked_array().tolist() == [[0, 241]]


def test_result_dtype_must_be_valid_for_format_and_nodata():
    with open_image(encode_with_nodata(np.float32([[1]]), "-9999")) as image:
        check_format_supports(image, "tiff", dtypes=[np.dtype("i2")])
        with pytest.raises(InputError, match="uint16 cannot represent the no-data value -9999"):
            check_format_supports(image, "tiff", dtypes=[np.dtype("u2")])
    with open_image(encode_with_tifffile(np.float32([[1]]))) as image:
        check_format_supports(image, "png", dtypes=[np.dtype("u2")])
        with pytest.raises(InputError, match="JPEG cannot store 16-bit"):
            check_format_supports(image, "jpeg", dtypes=[np.dtype("u2")])


@pytest.mark.parametrize(("dtype", "name"), [("u1", "uint8"), ("f4", "float")])
def test_ome_xml_declares_the_result_dtype(dtype, name):
    pixels = generate_noise(2, 3, 5, 6).astype("u2")
    metadata = {"axes": "TZYX", "PhysicalSizeZ": 0.5, "SignificantBits": 12}
    content = encode_with_tifffile(
        pixels, ome=True, metadata=metadata, extratags=[(281, "H", 1, 4095)]
    )
    result = open_with_tifffile(rewrite_file(content, transform=create_cast_transform(dtype)))
    attributes = tifffile.xml2dict(result.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (attributes["Type"], attributes["PhysicalSizeZ"], attributes.get("SignificantBits")) == (
        name,
        0.5,
        None,
    )
    assert 281 not in result.pages[0].tags
    assert_identical(result.asarray(), pixels.astype(dtype))


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_imagej_stack_in_another_type(dtype, truncate):
    pixels, table = generate_noise(2, 3, 5, 6), np.tile(np.arange(256, dtype="u2") * 257, (3, 1))
    metadata = {"axes": "TZYX", "spacing": 0.5, "max": 99}
    content = encode_with_tifffile(
        pixels, imagej=True, metadata=metadata, colormap=table, truncate=truncate
    )
    result = open_with_tifffile(rewrite_file(content, transform=create_cast_transform(dtype)))
    assert (result.series[0].axes, result.imagej_metadata["spacing"]) == ("TZYX", 0.5)
    assert_identical(result.asarray(), pixels.astype(dtype))


@pytest.mark.parametrize(("dtype", "expected"), [("u2", [0, 13107, 65535]), ("f4", [0, 0.2, 1])])
def test_alpha_is_rescaled_to_the_result_dtype(dtype, expected):
    content = encode_with_pillow(np.uint8([[[9, 0], [9, 51], [9, 255]]]), "PNG")
    result = open_with_tifffile(
        rewrite_file(content, "tiff", create_cast_transform(dtype))
    ).asarray()
    assert_identical(result[0, :, 1], np.array(expected, dtype))
