"""Reading CZI, ND2 and LIF, and writing them as OME-TIFF."""

from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from image_files import (
    assert_identical,
    generate_noise,
    open_with_tifffile,
    read_plane_grids,
    rewrite_file,
)
from microscopy_files import ND2_SIGNATURE, create_nd2_class, encode_czi, encode_lif

from ksvd_denoise.cli.commands import run_command
from ksvd_denoise.errors import InputError
from ksvd_denoise.io.formats.microscopy import nd2
from ksvd_denoise.io.image import open_image

STACK = generate_noise(2, 3, 2, 6, 7, dtype="u2")
CZI_METADATA = """
<Scaling><Items>
  <Distance Id="X"><Value>2e-7</Value></Distance><Distance Id="Y"><Value>3e-7</Value></Distance>
  <Distance Id="Z"><Value>1.5e-6</Value></Distance>
</Items></Scaling>
<Information><Image><Dimensions>
  <Channels><Channel Id="0" Name="DAPI"/><Channel Id="1" Name="α &lt;GFP&gt;"/></Channels>
  <S><Scenes><Scene Index="1" Name="Well B2"/></Scenes></S>
</Dimensions></Image></Information>
"""
CZI = encode_czi(
    [({"S": s, "Z": z, "C": c}, STACK[s, z, c]) for c, s, z in np.ndindex(2, 2, 3)], CZI_METADATA
)


def convert_to_ome(content):
    """Return the name, axes, pixels, spacings and channel names of each image of the result."""
    file = open_with_tifffile(rewrite_file(content, "tiff"))
    elements = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")
    keys = {axis: f"PhysicalSize{axis}" for axis in "XYZ"} | {"T": "TimeIncrement"}
    return [
        SimpleNamespace(
            name=series.name,
            axes=series.axes,
            pixels=series.asarray(),
            spacings={
                axis: float(pixels.get(key)) for axis, key in keys.items() if pixels.get(key)
            },
            channel_names=[channel.get("Name") for channel in pixels.findall("{*}Channel")],
        )
        for series, pixels in zip(file.series, elements, strict=True)
    ]


def test_czi_keeps_scenes_axes_spacings_and_channel_names():
    images = convert_to_ome(CZI)
    assert [image.name for image in images] == ["Scene 0", "Well B2"]
    for image, expected in zip(images, STACK, strict=True):
        assert_identical(image.pixels, expected)
        assert (image.axes, image.channel_names) == ("ZCYX", ["DAPI", "α <GFP>"])
        assert image.spacings == {"X": 0.2, "Y": 0.3, "Z": 1.5}


def test_neighbours_are_the_slices_of_one_scene_and_channel():
    assert read_plane_grids(CZI) == [([[i, i + 2, i + 4]], True) for i in (0, 1, 6, 7)]


def test_czi_tiles_are_assembled_and_absent_data_is_zero():
    tile = STACK[0, 0, 0]
    starts = [{"X": 10, "Z": 1, "M": 0}, {"X": 17, "Z": 1, "M": 1}, {"X": 17, "Z": 3, "M": 1}]
    [image] = convert_to_ome(encode_czi([(start, tile) for start in starts]))
    expected = np.zeros((3, 6, 14), "u2")
    expected[0, :, :7] = expected[0, :, 7:] = expected[2, :, 7:] = tile
    assert_identical(image.pixels, expected)
    assert not image.spacings


def test_colour_images_are_written_as_rgb(monkeypatch):
    bgr = generate_noise(6, 7, 3)
    monkeypatch.setattr(nd2, "ND2File", create_nd2_class("YXS", bgr))
    for content in encode_czi([({"C": 0}, bgr)]), ND2_SIGNATURE:
        [image] = convert_to_ome(content)
        assert image.axes == "YXS"
        assert_identical(image.pixels, bgr[..., ::-1])


def test_nd2_positions_are_scenes(monkeypatch):
    timing = SimpleNamespace(periodMs=1500, periodDiff=SimpleNamespace(avg=0))
    points = SimpleNamespace(points=[SimpleNamespace(name=name) for name in ("A1", None, "C3")])
    loops = [
        SimpleNamespace(type="TimeLoop", parameters=timing),
        SimpleNamespace(type="XYPosLoop", parameters=points),
    ]
    monkeypatch.setattr(nd2, "ND2File", create_nd2_class("TPCYX", STACK, ["GFP", "Cy5"], loops))
    images = convert_to_ome(ND2_SIGNATURE)
    assert [image.name for image in images] == ["A1", "P1", "C3"]
    assert_identical(np.stack([image.pixels for image in images], axis=1), STACK)
    assert (images[2].axes, images[2].channel_names) == ("TCYX", ["GFP", "Cy5"])
    assert images[2].spacings == {"X": 0.25, "Y": 0.25, "T": 1.5}


def test_lif_images_keep_their_own_axes_types_and_spacings():
    steps, sweep = {"X": 1e-7, "Y": 2e-7, "Z": 5e-7, "T": 4, "λ": 1e-8}, generate_noise(2, 2, 4, 5)
    sources = [
        ("stack", "TCZYX", STACK),
        ("side", "YZX", STACK[0, :, 0].copy()),
        ("sweep", "MλYX", sweep),
    ]
    stack, side, *tiles = convert_to_ome(encode_lif([(*source, steps) for source in sources]))
    assert_identical(stack.pixels, STACK.swapaxes(1, 2))
    assert (stack.axes, stack.channel_names) == ("TZCYX", ["Dye 0", "Dye 1", "Dye 2"])
    assert stack.spacings == {"X": 0.1, "Y": 0.2, "Z": 0.5, "T": 4}
    assert_identical(side.pixels, STACK[0, :, 0])
    assert (side.axes, side.spacings) == ("ZYX", {"X": 0.1, "Y": 0.5, "Z": 0.2})
    assert_identical(np.stack([tile.pixels for tile in tiles]), sweep)
    assert tiles[1].name == "sweep M1"
    assert tiles[1].channel_names == ["emission 500 nm", "emission 510 nm"]


def test_only_scenes_of_one_acquisition_share_a_noise_model():
    lif = encode_lif([(name, "YX", STACK[0, 0, 0], {}) for name in "ab"])
    for content, expected in (lif, [[0], [1]]), (CZI, [[*range(0, 12, 2)], [*range(1, 12, 2)]]):
        with open_image(content) as image:
            assert image.get_series() == expected


LIF = encode_lif([("a", "ZYX", STACK[0, 0], {})])


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ("truncated CZI", CZI[:3000]),
        ("truncated LIF", LIF[:-10]),
        ("truncated ND2", ND2_SIGNATURE + bytes(5000)),
        ("span several files", encode_czi([({}, STACK[0, 0, 0])], file_part=1)),
        ("over the limit", encode_czi([({"T": t}, STACK[0, 0, 0]) for t in (0, 2**30)])),
        ("non-planar data", encode_lif([("a", "X", STACK[0, 0, 0, 0], {})])),
        ("contains no image", encode_lif([])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_is_rejected(message, content):
    with pytest.raises(InputError, match=message):
        rewrite_file(content, "tiff")


def test_directory_batch_writes_denoised_ome_tiff(tmp_path):
    rng = np.random.default_rng(0)
    # The first channel has so few photons that the whole scene needs floats.
    clean = np.broadcast_to(np.array([0.3, 900])[:, None, None], (2, 32, 32))
    noisy = rng.poisson(clean).astype("u2")
    (tmp_path / "a.czi").write_bytes(encode_czi([({"C": c}, noisy[c]) for c in range(2)]))
    (tmp_path / "b.lif").write_bytes(encode_lif([("a", "CYX", noisy, {})]))
    options = ["--preset", "fast", "--crop", "4,4,24,20", "--quiet"]
    assert run_command([str(tmp_path), "-o", str(tmp_path / "out"), *options]) == 0
    for name in "a.ome.tif", "b.ome.tif":
        with tifffile.TiffFile(tmp_path / "out" / name) as file:
            [series] = file.series
            assert (series.kind, series.axes, series.shape) == ("ome", "CYX", (2, 20, 24))
            assert (series.asarray().std(axis=(1, 2)) < noisy.std(axis=(1, 2)) / 2).all()
