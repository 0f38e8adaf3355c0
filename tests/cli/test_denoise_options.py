"""Options of the `denoise` command, and its handling of stack axes."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from ksvd_denoise import denoise


@pytest.mark.parametrize("channels", ["rgb", "separate"])
def test_colour_grain_and_crop_options_match_the_library(run_cli, read_pixels, channels):
    command_line = "noisy.png -o out.png --colour-strength 2 --keep-grain 0.2 --crop 8,16,40,24"
    assert run_cli(command_line, "--channels", channels).status == 0
    options = {"colour_strength": 2, "keep_grain": 0.2, "crop": (8, 16, 40, 24)}
    expected = denoise(read_pixels("noisy.png"), channel_axis=2, channels=channels, **options)
    np.testing.assert_array_equal(read_pixels("out.png"), expected)


@pytest.mark.parametrize("name", ["out.png", "out.tif", "out.npy"])
def test_crop_is_applied_when_sigma_is_zero(run_cli, read_pixels, name):
    command_line = f"noisy.png -o {name} --sigma 0 --crop 1,2,30,20 --reference noisy.png --json"
    [record] = run_cli(command_line).records
    result = np.load(name) if name.endswith("npy") else read_pixels(name)
    np.testing.assert_array_equal(result, read_pixels("noisy.png")[2:22, 1:31])
    assert record["ssim"] == 1


@pytest.mark.parametrize(
    ("command_line", "message", "status"),
    [
        ("noisy.png -o out.png --crop 60,0,8,8", "noisy.png: crop=60,0,8,8 is not within", 1),
        ("noisy.png -o out.png --crop 1,2,3", "four integers", 2),
        ("noisy.png -o noisy.png --force --crop 0,0,8,8", "cannot replace", 2),
        ("noisy.png -o out.png --dtype float32", "PNG cannot store", 1),
        (
            "deep.tif -o out.tif --dtype uint8",
            "deep.tif: dtype=uint8 cannot represent the input range [0, 51000]",
            1,
        ),
        ("noisy.png -o out.png --noise-from bad.json", "bad.json: invalid noise model", 1),
        ("noisy.png -o out.png --noise-from empty.json", "empty.json: invalid noise model", 1),
    ],
)
def test_invalid_option_writes_no_file(
    run_cli, read_pixels, snapshot_files, command_line, message, status
):
    tifffile.imwrite("deep.tif", read_pixels("grey_noisy.png") * np.uint16(200))
    Path("bad.json").write_text('{"sigma": 3')
    Path("empty.json").touch()
    files_before = snapshot_files()
    assert run_cli(command_line).has_error(message, status)
    assert snapshot_files() == files_before


@pytest.mark.parametrize(
    ("encoding", "indent"), [("utf-8", None), ("utf-8-sig", 2), ("utf-16", None)]
)
def test_noise_from_accepts_a_json_model(run_cli, read_pixels, encoding, indent):
    [record] = run_cli("noise noisy.png --json").records
    Path("noise.txt").write_text(json.dumps(record, indent=indent) + "\r\n", encoding)
    assert run_cli("clean.png -o a.png --noise-from noise.txt").status == 0
    assert run_cli("clean.png -o b.png --noise-from noisy.png").status == 0
    np.testing.assert_array_equal(read_pixels("a.png"), read_pixels("b.png"))
    assert (read_pixels("a.png") != read_pixels("clean.png")).any()


def test_hot_pixels_are_removed_and_counted(run_cli):
    pixels = np.random.default_rng(0).normal(1000, 10, (96, 96)).astype(np.uint16)
    pixels[[10, 40, 80], [70, 12, 50]] = 3000
    tifffile.imwrite("hot.tif", pixels)
    assert "3 hot pixels removed" in run_cli("hot.tif -o a.tif").stderr
    assert run_cli("hot.tif -o b.tif --hot-pixels keep --json").records[0]["hot_pixels"] == 0
    assert tifffile.imread("a.tif").max() < 1020 < 2900 < tifffile.imread("b.tif").max()


@pytest.mark.parametrize(
    ("output_arguments", "dtype", "expected_note"),
    [
        ("out.tif", "float32", "written as float32"),
        ("out.png", "uint16", "dithered"),
        ("out.tif --dtype same", "uint16", None),
    ],
)
def test_low_photon_counts_are_written_as_floats_where_possible(
    run_cli, read_pixels, output_arguments, dtype, expected_note
):
    intensity = np.kron(read_pixels("grey_clean.png"), np.ones((2, 2))) / 200
    counts = np.random.default_rng(0).poisson(intensity)
    Image.fromarray(counts.astype(np.uint16)).save("counts.png")
    command_line = f"counts.png -o {output_arguments}"
    if expected_note:
        assert expected_note in run_cli(command_line).stderr
    else:
        [record] = run_cli(command_line, "--json").records
        assert "note" not in record
    result = read_pixels(output_arguments.split()[0])
    assert result.dtype == dtype and result.mean() == pytest.approx(counts.mean(), rel=0.02)


@pytest.mark.parametrize("axes", ["TCYX", "ZCYX", "TZYX"])
def test_time_and_depth_are_denoised_jointly_but_channels_are_not(run_cli, read_pixels, axes):
    scene = 100.0 + read_pixels("grey_clean.png")[:32, :32]
    noisy = np.random.default_rng(0).normal([[scene, scene.T]] * 6, 20).astype(np.uint16)
    tifffile.imwrite("stack.tif", noisy, imagej=True, metadata={"axes": axes})
    assert run_cli("stack.tif -o out.tif --sigma 20").status == 0
    expected = np.stack([denoise(noisy[:, channel], 20) for channel in range(2)], axis=1)
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)
    assert (expected[:, 0] != denoise(noisy[:, 0], 20, neighbours=0)).any()


@pytest.mark.parametrize("is_related", [True, False])
def test_pages_without_axes_are_denoised_jointly_only_if_similar(run_cli, read_pixels, is_related):
    scene = 1.0 * read_pixels("grey_clean.png")
    pages = [scene if is_related else np.rot90(scene, index) for index in range(4)]
    with tifffile.TiffWriter("pages.tif") as writer:
        for page in np.random.default_rng(0).normal(pages, 20):
            writer.write(page.astype(np.float32), metadata=None)
    run_cli("pages.tif -o a.tif --sigma 20")
    run_cli("pages.tif -o b.tif --sigma 20 --neighbours 0")
    assert (tifffile.imread("a.tif") != tifffile.imread("b.tif")).any() == is_related
