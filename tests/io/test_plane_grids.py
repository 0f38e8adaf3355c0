"""Which planes of a TIFF file are neighbours in time and depth."""

import io

import pytest
import tifffile
from image_files import encode_with_pillow, encode_with_tifffile, generate_noise, read_plane_grids

GREY_OPTIONS = {"photometric": "minisblack"}


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}, {}], ids=str
)
def test_each_channel_has_its_own_grid(options):
    content = encode_with_tifffile(
        generate_noise(2, 3, 2, 5, 6), metadata={"axes": "TZCYX"}, **options
    )
    assert read_plane_grids(content) == [
        ([[0, 2, 4], [6, 8, 10]], True),
        ([[1, 3, 5], [7, 9, 11]], True),
    ]


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ("ZTYX", [([[0, 3], [1, 4], [2, 5]], True)]),
        ("RTYX", [([[0], [1], [2]], True), ([[3], [4], [5]], True)]),
        ("QQYX", [([[0, 1, 2, 3, 4, 5]], False)]),
        ("CQYX", [([[0, 1, 2]], False), ([[3, 4, 5]], False)]),
    ],
)
def test_axes_in_any_order(axes, expected):
    assert (
        read_plane_grids(
            encode_with_tifffile(
                generate_noise(2, 3, 5, 6), metadata={"axes": axes}, **GREY_OPTIONS
            )
        )
        == expected
    )


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_colour_samples_are_not_a_stack_axis(planarconfig):
    shape, axes = ((2, 5, 6, 3), "TYXS") if planarconfig == "contig" else ((2, 3, 5, 6), "TSYX")
    options = {"photometric": "rgb", "planarconfig": planarconfig, "metadata": {"axes": axes}}
    assert read_plane_grids(encode_with_tifffile(generate_noise(*shape), **options)) == [
        ([[0], [1]], True)
    ]


def test_ome_positions_have_separate_grids():
    with tifffile.TiffWriter(stream := io.BytesIO(), ome=True) as tiff:
        for _ in range(2):
            tiff.write(generate_noise(2, 5, 6), metadata={"axes": "ZYX"})
    assert read_plane_grids(stream.getvalue()) == [([[0, 1]], True), ([[2, 3]], True)]


@pytest.mark.parametrize("metadata", [None, {}])
def test_plain_pages_of_one_size_are_an_undeclared_row(metadata):
    with tifffile.TiffWriter(stream := io.BytesIO()) as tiff:
        for height in 5, 7, 5:
            tiff.write(generate_noise(height, 6), metadata=metadata)
    assert read_plane_grids(stream.getvalue()) == [([[0, 2]], False), ([[1]], False)]


def test_single_plane_is_a_grid_of_one():
    assert read_plane_grids(encode_with_pillow(generate_noise(5, 6), "PNG")) == [([[0]], False)]
