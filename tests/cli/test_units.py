"""A header's scale or white level holds for `dtype`, conversion, `noise_from` and `reference`."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from PIL import Image

from ksvd_denoise import InputError, denoise_file

RAMP = np.add.outer(np.linspace(20, 120, 48), np.linspace(0, 110, 64))
NOISY = np.random.default_rng(0).normal(RAMP, 5)
STORED = np.int16(NOISY)


def write_nifti(path, values, slope, intercept):
    scan = nibabel.Nifti1Image(np.int16(np.rint((values - intercept) / slope)).T, np.eye(4))
    scan.header.set_slope_inter(slope, intercept)
    nibabel.save(scan, path)


def write_pgm(path, values, white):
    Path(path).write_bytes(b"P5 64 48 %d\n" % white + values.astype(">u2").tobytes())


@pytest.fixture(params=["nii", "fits", "imagej.tif", "gdal.tif"])
def scaled_path(request):
    """A file whose physical values are `STORED / 4 - 10`."""
    path = f"in.{request.param}"
    if request.param == "nii":
        write_nifti(path, STORED / 4 - 10, 0.25, -10)
    elif request.param == "fits":
        hdu = fits.PrimaryHDU(STORED)
        hdu.header.update(BSCALE=0.25, BZERO=-10)
        hdu.writeto(path)
    elif request.param == "imagej.tif":
        tifffile.imwrite(path, STORED, imagej=True, metadata={"cf": 0, "c0": -10, "c1": 0.25})
    else:
        xml = '<GDALMetadata><Item role="offset">-10</Item><Item role="scale">0.25</Item>'
        tifffile.imwrite(path, STORED, extratags=[(42112, "s", 0, xml + "</GDALMetadata>")])
    return path


@pytest.mark.parametrize("dtype", [None, "float32", "int16"])
def test_another_format_gets_physical_values(scaled_path, dtype):
    denoise_file(scaled_path, "out.npy", sigma=0, dtype=dtype)
    expected = STORED / 4 - 10
    np.testing.assert_array_equal(
        np.load("out.npy"), expected.round() if dtype == "int16" else expected
    )


def test_inpainting_into_another_format_gives_physical_values(run_cli, scaled_path):
    mask = np.pad([[True]], [(20, 27), (30, 33)])
    Image.fromarray(mask).save("mask.png")
    assert run_cli(f"inpaint {scaled_path} --mask mask.png -o out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy")[~mask], STORED[~mask] / 4 - 10)


def test_physical_values_outside_the_dtype_are_rejected():
    write_nifti("in.nii", NOISY - 100, 1, -1000)
    with pytest.raises(InputError, match="dtype=uint16 cannot represent the input range"):
        denoise_file("in.nii", "out.png", sigma=0, dtype="uint16")


def test_blank_pixels_stay_missing_among_physical_values():
    hdu = fits.PrimaryHDU(np.int16([[-32768, 4], [8, 12]]))
    hdu.header.update(BSCALE=0.25, BZERO=1, BLANK=-32768)
    hdu.writeto("in.fits")
    denoise_file("in.fits", "out.tif", sigma=0)
    with tifffile.TiffFile("out.tif") as file:
        assert file.asarray().tolist() == [[file.pages.first.nodata, 2], [3, 4]]


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_more_bits_keep_white_and_opacity(extension):
    pixels = np.dstack([np.uint8(NOISY), np.uint8(RAMP)])
    Image.fromarray(pixels).save("in.png")
    denoise_file("in.png", f"deep.{extension}", sigma=0, dtype="uint16")
    denoise_file(f"deep.{extension}", "out.tif", sigma=0)
    np.testing.assert_array_equal(tifffile.imread("out.tif"), pixels * np.uint16(257), strict=True)


def test_more_bits_keep_the_counts_of_a_microscope():
    tifffile.imwrite("in.tif", np.uint8(NOISY), imagej=True)
    denoise_file("in.tif", "out.tif", sigma=0, dtype="uint16")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), np.uint16(NOISY), strict=True)


def test_fewer_bits_keep_a_declared_white(read_pixels):
    write_pgm("in.pgm", STORED * 16, 4095)
    denoise_file("in.pgm", "out.png", sigma=0, dtype="uint8")
    np.testing.assert_array_equal(read_pixels("out.png"), np.rint(STORED * 16.0 * 255 / 4095))


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535)])
@pytest.mark.parametrize("peak", [1, 255])
def test_floats_are_scaled_only_from_the_unit_range(read_pixels, dtype, white, peak):
    tifffile.imwrite("in.tif", values := NOISY / 255 * peak)
    denoise_file("in.tif", "out.png", sigma=0, dtype=dtype)
    assert abs(read_pixels("out.png") - values * (white if peak == 1 else 1)).max() <= 0.5


@pytest.mark.parametrize(("peak", "output"), [(3, "out.png"), (1e-4, "out.png"), (1, "out.npy")])
def test_integers_that_leave_few_levels_are_rejected(peak, output):
    tifffile.imwrite("in.tif", NOISY / 255 * peak)
    with pytest.raises(InputError, match="dtype=uint8 is too coarse for the input range"):
        denoise_file("in.tif", output, preset="fast", dtype="uint8")


@pytest.mark.parametrize("noise_from", ["first.nii", "first.json"])
def test_noise_is_converted_between_scales(run_cli, noise_from):
    write_nifti("first.nii", NOISY, 0.01, 100)
    write_nifti("second.nii", NOISY, 0.1, -50)
    Path("first.json").write_text(run_cli("noise first.nii --json --jobs 1").stdout)
    record = denoise_file("second.nii", "out.nii", preset="fast", noise_from=noise_from)
    assert record["sigma"] * 0.1 == pytest.approx(5, rel=0.1)
    assert np.std(nibabel.load("out.nii").get_fdata().T - RAMP) < 2


@pytest.mark.parametrize("option", ["noise_from", "reference"])
def test_different_white_levels_are_rejected(option):
    write_pgm("other.pgm", STORED * 16, 4095)
    write_pgm("in.pgm", NOISY * 257, 65535)
    with pytest.raises(InputError, match=r"white level .*4095"):
        denoise_file("in.pgm", "out.pgm", **{option: "other.pgm"})


@pytest.mark.parametrize(
    "edits",
    [
        {"scaling": "x"},
        {"scaling": [0, 0]},
        {"sigmas": [[1e300] * 65]},
        {"pixel_type": "\n" * 9999},
    ],
)
def test_invalid_noise_file_gets_one_short_line(run_cli, edits):
    [record] = run_cli("noise grey_noisy.png --json").records
    Path("noise.json").write_text(json.dumps(record | edits))
    result = run_cli("grey_noisy.png -o out.png --noise-from noise.json")
    assert result.status == 1 and result.stderr.count("\n") == 1 and len(result.stderr) < 300


def test_reference_is_compared_in_physical_values():
    write_nifti("clean.nii", RAMP, 0.01, 100)
    write_nifti("in.nii", NOISY, 0.1, -50)
    record = denoise_file("in.nii", "out.nii", sigma=0, reference="clean.nii")
    expected = 10 * np.log10(np.ptp(RAMP) ** 2 / np.mean((NOISY - RAMP) ** 2))
    assert record["input_psnr"] == pytest.approx(expected, abs=0.01)


def test_peak_of_the_reference_is_its_white_level():
    write_pgm("clean.pgm", STORED * 16, 4095)
    write_pgm("in.pgm", STORED * 16 + 10, 4095)
    record = denoise_file("in.pgm", "out.pgm", sigma=0, reference="clean.pgm")
    assert record["input_psnr"] == pytest.approx(20 * np.log10(4095 / 10), abs=0.01)
