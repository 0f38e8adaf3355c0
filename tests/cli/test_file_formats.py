"""The command on no-data rasters, camera raw, compressed volumes and mixed directories."""

import os
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pytest
import rawpy
import skimage.data
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks.raw import BLACK_LEVEL, READ_NOISE, WHITE_LEVEL, encode_noisy_dng
from ksvd_denoise.cli import options
from ksvd_denoise.pipeline import destinations


@pytest.fixture
def nodata_mask():
    """The no-data mask of a raster that is saved with and without a GDAL_NODATA tag."""
    heights = np.random.default_rng(0).normal(600, 5, (48, 48)).astype("f4")
    heights[10:30, :20] = -9999
    tifffile.imwrite("tagged.tif", heights, extratags=[(42113, "s", 0, "-9999")])
    tifffile.imwrite("untagged.tif", heights)
    return heights == -9999


@pytest.mark.parametrize("source", ["tagged.tif", "untagged.tif --nodata -9999"])
def test_nodata_is_preserved_and_does_not_affect_valid_pixels(run_cli, nodata_mask, source):
    assert run_cli(f"{source} -o out.tif --preset fast").status == 0
    result = tifffile.imread("out.tif")
    np.testing.assert_array_equal(result == -9999, nodata_mask)
    assert np.sqrt(np.mean((result[~nodata_mask] - 600) ** 2)) < 2
    assert run_cli(f"noise {source} --json").records[0]["sigma"] == pytest.approx(5, rel=0.15)


def test_inpaint_fills_nodata_only_inside_the_mask(run_cli, nodata_mask):
    mask = np.zeros_like(nodata_mask)
    mask[10:12] = True
    Image.fromarray(mask).save("mask.png")
    assert run_cli("inpaint tagged.tif --mask mask.png -o out.tif").status == 0
    np.testing.assert_array_equal(tifffile.imread("out.tif") == -9999, nodata_mask & ~mask)


def test_unchanged_image_is_copied_unless_quality_is_given(run_cli, read_pixels):
    Image.fromarray(read_pixels("noisy.png")).save("in.jpg", quality=70)
    assert run_cli("in.jpg -o same.jpg --sigma 0").status == 0
    assert Path("same.jpg").read_bytes() == Path("in.jpg").read_bytes()
    assert run_cli("in.jpg -o small.jpg --sigma 0 --quality 20").status == 0
    assert Path("small.jpg").stat().st_size < 0.7 * Path("in.jpg").stat().st_size


def test_stack_whose_first_plane_is_unchanged_is_still_denoised(run_cli, read_pixels):
    stack = np.stack([np.zeros((64, 64), "u1"), read_pixels("grey_noisy.png")])
    np.save("in.npy", stack)
    assert run_cli("in.npy -o out.npy --sigma 20 --preset fast").status == 0
    assert (np.load("out.npy") != stack).any(axis=(1, 2)).tolist() == [False, True]


def test_compressed_nifti_keeps_its_double_extension(run_cli, read_pixels):
    voxels = np.stack([read_pixels("grey_noisy.png")] * 2, axis=-1)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), "a.b.nii.gz")
    assert run_cli("a.b.nii.gz -o out/ --preset fast").status == 0
    result = nibabel.load("out/a.b.nii.gz").get_fdata()
    assert np.diff(result, axis=0).std() < np.diff(voxels * 1.0, axis=0).std() / 2
    assert run_cli("a.b.nii.gz -o out/ --format tif --sigma 0").status == 0
    np.testing.assert_array_equal(tifffile.imread("out/a.b.tif"), voxels.T)


@pytest.fixture
def dng_reference(read_pixels):
    """The clean RGB image from which the noisy raw file `shot.DNG` is simulated."""
    Path("shot.DNG").write_bytes(
        encode_noisy_dng(read_pixels("clean.png")[:63], electrons=500, seed=0)
    )
    return read_pixels("clean.png")[:63]


def test_denoising_raw_outperforms_denoising_after_development(run_cli, dng_reference):
    with rawpy.imread("shot.DNG") as raw:
        libraw_options = {"no_auto_bright": True, "gamma": (2.4, 12.92), "adjust_maximum_thr": 0}
        developed = raw.postprocess(use_camera_wb=True, output_bps=16, **libraw_options)
    tifffile.imwrite("developed.tif", developed)
    assert run_cli("shot.DNG developed.tif -o out/").status == 0
    raw_errors = tifffile.imread("out/shot.tif") / 257 - dng_reference
    developed_errors = tifffile.imread("out/developed.tif") / 257 - dng_reference
    assert 10 * np.log10(np.mean(developed_errors**2) / np.mean(raw_errors**2)) > 1
    assert np.abs(raw_errors.mean(axis=(0, 1))).max() < 3


@pytest.mark.parametrize("electrons", [300, 3000])
def test_sensor_noise_is_estimated_on_fine_texture(run_cli, electrons):
    grey = np.repeat(skimage.data.brick()[:200, :200, None], 3, axis=2)
    Path("brick.dng").write_bytes(encode_noisy_dng(grey, electrons, seed=0))
    gain = (WHITE_LEVEL - BLACK_LEVEL) / electrons
    intensity = tifffile.imread("brick.dng").mean() - BLACK_LEVEL
    expected = np.sqrt(gain * intensity + (gain * READ_NOISE) ** 2)
    assert run_cli("noise brick.dng --json").records[0]["sigma"] == pytest.approx(
        expected, rel=0.25
    )


def test_raw_to_jpeg_preserves_exif(run_cli, dng_reference):
    make, orientation, exposure_time, exif_ifd = 271, 274, 33434, 34665
    tags = [(make, "s", 0, "Maker"), (orientation, "H", 1, 6), (exposure_time, "2I", 1, (1, 50))]
    Path("raw.tif").write_bytes(
        encode_noisy_dng(dng_reference, electrons=500, seed=0, extra_tags=tags)
    )
    assert run_cli("raw.tif -o out.jpg --sigma 300").status == 0
    with Image.open("out.jpg") as result:
        exif = result.getexif()
        assert (exif[make], exif[orientation]) == ("Maker", 6)
        assert exif.get_ifd(exif_ifd)[exposure_time] * 50 == 1
        assert np.abs(np.asarray(result, float) - dng_reference).mean() < 7


def test_raw_hot_pixels_are_removed_and_stars_are_preserved(run_cli):
    sky = np.zeros((160, 160))
    sky[20::40, 21::40] = 0.6
    intensity = 0.02 + gaussian_filter(sky, 0.6)[..., None] * [1, 1, 1]
    gamma_encoded = 255 * intensity ** (1 / 2.2)
    Path("sky.dng").write_bytes(encode_noisy_dng(gamma_encoded, electrons=3000, seed=0))
    tifffile.memmap("sky.dng")[5::37, 8::41] += 5000
    [record] = run_cli("sky.dng -o out.tif --json").records
    result = tifffile.imread("out.tif") / 257
    assert record["hot_pixels"] == result[5::37, 8::41, 0].size
    assert abs(result[5::37, 8::41] - np.median(result)).max() < 8
    assert result[20::40, 21::40].mean() > 125


def test_raw_crop_matches_the_full_result(run_cli, dng_reference):
    assert run_cli("shot.DNG -o full.tif").status == 0
    assert run_cli("shot.DNG -o crop.tif --crop 51,49,11,9").status == 0
    full_result, cropped_result = (
        tifffile.imread(f"{name}.tif") / 257 for name in ("full", "crop")
    )
    assert abs(full_result[49:58, 51:62] - cropped_result).mean() < 1.5


def test_truncated_or_oversized_raw_is_rejected(run_cli, dng_reference):
    assert run_cli("shot.DNG -o out.tif --max-pixels 99").has_error(
        "64×63 pixels exceeds max_pixels"
    )
    os.truncate("shot.DNG", 3000)
    assert run_cli("shot.DNG -o out.tif").has_error("damaged")


def test_missing_library_error_gives_the_install_command(run_cli, dng_reference, monkeypatch):
    monkeypatch.setitem(sys.modules, "rawpy", None)
    monkeypatch.setitem(sys.modules, "astropy", None)
    for command_line in "shot.DNG -o out.tif", "grey_noisy.png -o out.fits":
        assert run_cli(command_line).has_error('pip install "ksvd-denoise[formats]"')


def test_unsupported_directory_entries_are_reported(run_cli):
    Path("mixed").mkdir()
    shutil.copy("noisy.png", "mixed")
    os.mkfifo("mixed/pipe.png")
    Path("mixed/scan.dcm").touch()
    command_result = run_cli("mixed -o out --sigma 0")
    assert (command_result.status, *Path("out").iterdir()) == (0, Path("out/noisy.png"))
    assert (
        "skipped 2 files of an unsupported format: mixed/pipe.png, mixed/scan.dcm\n"
        in command_result.stderr
    )


def test_names_that_differ_in_case_collide_only_on_case_insensitive_file_systems(
    run_cli, monkeypatch
):
    Path("other").mkdir()
    shutil.copy("clean.png", "other/NOISY.PNG")
    command_line = "noisy.png other/NOISY.PNG -o out --force --sigma 0"
    is_case_insensitive = Path("NOISY.PNG").exists()
    assert run_cli(command_line).status == (1 if is_case_insensitive else 0)
    monkeypatch.setattr(destinations, "is_case_insensitive", lambda path: True)
    assert run_cli(command_line).has_error("output of both noisy.png and other/NOISY.PNG")
    assert run_cli("noisy.png -o CLEAN.png --reference clean.png -f").has_error("is also an input")


def test_glob_patterns_are_expanded_if_the_shell_does_not(run_cli, monkeypatch):
    monkeypatch.setattr(options, "SHELL_EXPANDS_PATTERNS", False)
    shutil.copy("clean.png", "[1].png")
    assert run_cli("grey_*.png [1].png -o out --sigma 0").status == 0
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "[1].png",
        "grey_clean.png",
        "grey_noisy.png",
    ]


@pytest.mark.parametrize("name", ["in.tif", "in.fits.gz"])
def test_input_is_closed_before_it_is_replaced(run_cli, monkeypatch, name):
    original_replace, open_names = Path.replace, []

    def record_open_files(source, target):
        open_names.append([Path(file.path).name for file in psutil.Process().open_files()])
        return original_replace(source, target)

    run_cli(f"grey_noisy.png -o {name} --sigma 0")
    monkeypatch.setattr(Path, "replace", record_open_files)
    assert run_cli(f"{name} -o {name} --force --preset fast").status == 0
    assert [name in names for names in open_names] == [False]
