"""TIFF sample types, storage and stacks."""

import io
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from image_files import (
    assert_identical,
    encode_with_pillow,
    encode_with_tifffile,
    generate_noise,
    halve_pixels,
    open_with_pillow,
    open_with_tifffile,
    read_first_plane,
    rewrite_file,
)

from ksvd_denoise.io.formats.tiff import writer
from ksvd_denoise.io.image import open_image, write_image


def convert_to_rgb(plane):
    return replace(plane, pixels=np.dstack([plane.pixels] * 3))


def read_series(content):
    with open_image(content) as image:
        return image.get_series()


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_sample_types_are_kept(dtype, byteorder, compression):
    pixels = generate_noise(9, 7, dtype=dtype)
    content = encode_with_tifffile(pixels, byteorder=byteorder, compression=compression)
    assert_identical(read_first_plane(content).pixels, pixels)
    assert_identical(open_with_tifffile(rewrite_file(content)).asarray(), pixels)


def test_tiny_floats_and_nan_are_kept():
    pixels = np.float32([[1e-40, np.nan], [-np.inf, 3e-12]])
    assert_identical(
        open_with_tifffile(
            rewrite_file(encode_with_tifffile(pixels, compression="zlib"))
        ).asarray(),
        pixels,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "packbits"},
        {"compression": "zstd", "predictor": True},
        {"tile": (16, 16)},
        {"rowsperstrip": 3},
        {"bigtiff": True, "byteorder": ">"},
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "compression": "zlib"},
    ],
    ids=str,
)
def test_storage_does_not_change_the_pixels(options):
    pixels = generate_noise(20, 35, 3, dtype="u2")
    stored = np.moveaxis(pixels, 2, 0) if "planarconfig" in options else pixels
    content = encode_with_tifffile(stored, photometric="rgb", **options)
    assert_identical(read_first_plane(content).pixels, pixels)
    result = open_with_tifffile(rewrite_file(content))
    assert_identical(result.asarray(), stored)
    assert result.is_bigtiff == ("bigtiff" in options)


def test_jpeg_compression_is_replaced_by_a_lossless_one():
    content = encode_with_tifffile(generate_noise(32, 32, 3), compression="jpeg")
    assert_identical(
        np.asarray(open_with_pillow(rewrite_file(content))), open_with_tifffile(content).asarray()
    )


def test_unknown_resolution_unit_becomes_none():
    stream = io.BytesIO(encode_with_tifffile(generate_noise(4, 5), resolution=(7, 7)))
    tifffile.TiffFile(stream).pages.first.tags["ResolutionUnit"].overwrite(0)
    page = open_with_tifffile(rewrite_file(stream.getvalue())).pages.first
    assert (page.resolution, page.resolutionunit) == ((7, 7), tifffile.RESUNIT.NONE)


def test_fax_page_keeps_its_polarity():
    bits = generate_noise(8, 20) > 127
    result = open_with_pillow(rewrite_file(encode_with_pillow(bits, "TIFF", compression="group4")))
    assert_identical(np.asarray(result), bits * np.uint8(255))


def test_premultiplied_alpha_is_undone_and_redone():
    samples = np.uint8([[[10, 20, 40, 51], [0, 0, 0, 0], [7, 8, 9, 255]]])
    content = encode_with_tifffile(samples, photometric="rgb", extrasamples=["assocalpha"])
    assert read_first_plane(content).pixels.tolist() == [[[50, 100, 200], [0, 0, 0], [7, 8, 9]]]
    result = open_with_tifffile(rewrite_file(content))
    assert_identical(result.asarray(), samples)
    assert result.pages.first.extrasamples == (1,)


def test_alpha_between_other_channels_keeps_its_index():
    samples = generate_noise(4, 6, 5)
    content = encode_with_tifffile(
        samples,
        photometric="rgb",
        planarconfig="contig",
        extrasamples=["unassalpha", "unspecified"],
    )
    expected = samples // 2
    expected[..., 3] = samples[..., 3]
    assert_identical(
        open_with_tifffile(rewrite_file(content, transform=halve_pixels)).asarray(), expected
    )


def test_undeclared_fourth_sample_is_alpha():
    samples = generate_noise(4, 6, 4)
    extra_samples, unknown_tag = b"\x52\x01\x03\0", b"\xe8\xfd\x03\0"
    content = encode_with_tifffile(samples, photometric="rgb").replace(extra_samples, unknown_tag)
    assert open_with_tifffile(content).pages.first.extrasamples == ()
    assert_identical(read_first_plane(content).alpha, samples[..., 3])


@pytest.mark.parametrize(("dtype", "imagej"), [("u1", True), ("u2", False)])
def test_lookup_table_is_copied_and_not_applied(dtype, imagej):
    pixels = generate_noise(6, 5, dtype=dtype)
    table = np.zeros((3, 256**pixels.itemsize), "u2")
    table[1] = np.linspace(0, 65535, table.shape[1])
    content = encode_with_tifffile(pixels, colormap=table, imagej=imagej)
    result = open_with_tifffile(rewrite_file(content, transform=halve_pixels))
    assert_identical(result.asarray(), pixels // 2)
    assert_identical(result.pages.first.colormap, table)


def test_stack_of_indexed_colours_becomes_rgb_pages():
    indices, colours = generate_noise(2, 6, 6), generate_noise(3, 256)
    content = encode_with_tifffile(indices, colormap=colours * np.uint16(257))
    assert_identical(open_with_tifffile(rewrite_file(content)).asarray(), colours.T[indices])


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True},
        {"imagej": True, "byteorder": ">"},
        {"imagej": True, "truncate": True},
        {"imagej": True, "compression": "zlib"},
        {"ome": True},
        {"ome": True, "compression": "zlib", "bigtiff": True},
        {},
        {"truncate": True},
        {"description": "a caption"},
    ],
    ids=str,
)
def test_stack_follows_its_axes(options):
    pixels = generate_noise(3, 2, 6, 5, dtype="u2")
    content = encode_with_tifffile(pixels, metadata={"axes": "ZCYX"}, **options)
    assert read_series(content) == [[0, 2, 4], [1, 3, 5]]
    result = open_with_tifffile(rewrite_file(content, transform=halve_pixels))
    assert result.series[0].axes == "ZCYX"
    assert result.pages.first.description == open_with_tifffile(content).pages.first.description
    assert_identical(result.asarray(), pixels // 2)


def test_several_series_with_long_tags_stay_separate():
    stacks = [generate_noise(5, 6, 7), ~generate_noise(2, 6, 7)]
    with tifffile.TiffWriter(stream := io.BytesIO()) as tiff:
        for pixels in stacks:
            tiff.write(pixels, metadata={"notes": "long " * 500})
    result = open_with_tifffile(rewrite_file(stream.getvalue()))
    for series, pixels in zip(result.series, stacks, strict=True):
        assert_identical(series.asarray(), pixels)


def test_channel_axis_before_depth_defines_the_series():
    content = encode_with_tifffile(
        generate_noise(2, 3, 6, 5), ome=True, photometric="minisblack", metadata={"axes": "CZYX"}
    )
    assert read_series(content) == [[0, 1, 2], [3, 4, 5]]


def test_three_slices_are_not_rgb():
    content = encode_with_tifffile(generate_noise(3, 6, 5), imagej=True, metadata={"axes": "ZYX"})
    assert read_series(content) == [[0, 1, 2]]
    assert_identical(read_first_plane(content).pixels, generate_noise(3, 6, 5)[0])


def test_imagej_calibration_labels_and_ranges_are_kept():
    metadata = {
        "spacing": 0.5,
        "unit": "um",
        "Labels": list("abcd"),
        "Ranges": (0.0, 9.0, 1.0, 8.0),
    }
    content = encode_with_tifffile(
        generate_noise(2, 2, 6, 5),
        imagej=True,
        byteorder=">",
        resolution=((1000, 65), (1000, 130)),
        metadata={"axes": "ZCYX", **metadata},
    )
    result = open_with_tifffile(rewrite_file(content))
    assert {name: result.imagej_metadata[name] for name in metadata} == metadata
    assert result.pages.first.resolution == pytest.approx((1000 / 65, 1000 / 130))
    assert result.pages.first.resolutionunit == tifffile.RESUNIT.NONE
    assert result.series[0].dataoffset is not None  # ImageJ needs contiguous planes.


@pytest.mark.parametrize(
    "description", ["ImageJ=1.54f\nimages=50\nslices=50\n", '{"shape": [50, 6, 5]}']
)
def test_slice_saved_with_its_stacks_description_is_read(description):
    content = encode_with_pillow(
        generate_noise(6, 5), "TIFF", description=description, compression="tiff_lzw"
    )
    assert_identical(read_first_plane(content).pixels, generate_noise(6, 5))


def test_renamed_ome_result_does_not_point_at_the_original(tmp_path):
    pixels = generate_noise(2, 6, 5)
    ome = open_with_tifffile(
        encode_with_tifffile(pixels, ome=True, metadata={"axes": "ZYX"})
    ).ome_metadata
    reference = '"><UUID FileName="noisy.ome.tif">urn:uuid:1</UUID></TiffData>'
    xml_with_file_name = ome.replace('PlaneCount="2"/>', 'PlaneCount="2' + reference)
    assert xml_with_file_name != ome
    tifffile.imwrite(
        tmp_path / "noisy.ome.tif", pixels, description=xml_with_file_name, metadata=None
    )
    (tmp_path / "clean.ome.tif").write_bytes(
        rewrite_file(tmp_path / "noisy.ome.tif", transform=halve_pixels)
    )
    assert_identical(tifffile.imread(tmp_path / "clean.ome.tif"), pixels // 2)


def test_mixed_pages_keep_their_tags_and_thumbnails_are_omitted():
    pages = {
        "one": generate_noise(6, 5),
        "two": generate_noise(4, 7, 3, dtype="u2"),
        "three": generate_noise(6, 5),
    }
    with tifffile.TiffWriter(stream := io.BytesIO()) as tiff:
        tiff.write(generate_noise(2, 2), subfiletype=1, metadata=None)
        for caption, pixels in pages.items():
            tiff.write(pixels, description=caption, metadata=None)
    assert read_series(stream.getvalue()) == [[0, 2], [1]]
    result = open_with_tifffile(rewrite_file(stream.getvalue())).pages
    assert [page.description for page in result] == list(pages)
    for page, pixels in zip(result, pages.values(), strict=True):
        assert_identical(page.asarray(), pixels)


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"ome": True}, {}, {"truncate": True}], ids=str
)
def test_grey_stack_converted_to_rgb_keeps_all_planes(options):
    pixels = generate_noise(2, 6, 5)
    content = encode_with_tifffile(pixels, metadata={"axes": "TYX"}, **options)
    result = open_with_tifffile(rewrite_file(content, transform=convert_to_rgb))
    assert_identical(result.asarray(), np.stack([pixels] * 3, axis=-1))


@pytest.mark.parametrize(("imagej", "n_pages"), [(True, 1), (False, 5)])
def test_stack_too_large_for_classic_tiff(monkeypatch, imagej, n_pages):
    monkeypatch.setattr(writer, "CLASSIC_TIFF_BYTES", 100)
    pixels = generate_noise(5, 6, 7)
    result = open_with_tifffile(rewrite_file(encode_with_tifffile(pixels, imagej=imagej)))
    assert (result.is_bigtiff, len(result.pages)) == (not imagej, n_pages)
    assert_identical(result.asarray(), pixels)


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}], ids=str)
def test_stack_is_never_in_memory_at_once(tmp_path, options):
    pixels = np.zeros((40, 512, 512), "u2")
    tifffile.imwrite(tmp_path / "in.tif", pixels, metadata={"axes": "ZYX"}, **options)
    tracemalloc.start()
    try:
        with open_image(tmp_path / "in.tif") as image, (tmp_path / "out.tif").open("x+b") as out:
            write_image(out, "tiff", map(image.read_plane, range(image.n_planes)), template=image)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * pixels[0].nbytes
    assert tifffile.imread(tmp_path / "out.tif").shape == pixels.shape


@pytest.mark.parametrize("describes_thumbnail", [False, True])
def test_ome_pages_are_renumbered_after_an_omitted_thumbnail(describes_thumbnail):
    pixels, ome = generate_noise(2, 6, 5), tifffile.OmeXml()
    ome.addimage("u1", (2, 2), (1, 1, 1, 2, 2, 1), axes="YX")
    ome.addimage("u1", pixels.shape, (2, 1, 1, 6, 5, 1), axes="ZYX")
    xml = re.sub("<Image.*?</Image>", r"\g<0>" * describes_thumbnail, ome.tostring(), count=1)
    with tifffile.TiffWriter(stream := io.BytesIO()) as tiff:
        tiff.write(generate_noise(2, 2), subfiletype=1, description=xml, metadata=None)
        tiff.write(pixels, metadata=None)
    [series] = open_with_tifffile(rewrite_file(stream.getvalue(), transform=halve_pixels)).series
    assert series.axes == "ZYX"
    assert_identical(series.asarray(), pixels // 2)


def test_single_plane_with_metamorph_tags_is_read_and_loses_their_pointers():
    tags = [(33628, "I", 2, (0, 0)), (33629, "2I", 1, (0, 0))]
    content = encode_with_tifffile(generate_noise(6, 5), ome=True, extratags=tags)
    result = open_with_tifffile(rewrite_file(content))
    assert not result.is_stk
    assert_identical(result.asarray(), generate_noise(6, 5))
