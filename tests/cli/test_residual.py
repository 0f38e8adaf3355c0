"""`--residual` holds the input minus the output, as float32 in the input's physical units."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from PIL import Image

from ksvd_denoise import denoise_file

NOISY = np.random.default_rng(0).normal(np.add.outer(np.arange(32.0), np.arange(40)) + 80, 9)
OPTIONS = {"sigma": 9, "preset": "fast"}


def test_residual_of_a_crop_with_alpha(run_cli, read_pixels):
    alpha = np.tri(64, dtype=np.uint8) * 255
    Image.fromarray(np.dstack([read_pixels("noisy.png"), alpha])).save("in.png")
    assert run_cli("in.png -o out.png --residual r.tif --crop 4,8,40,30 --preset fast").status == 0
    residual = tifffile.imread("r.tif")
    expected = np.float32(read_pixels("in.png")[8:38, 4:44]) - read_pixels("out.png")
    np.testing.assert_array_equal(residual, expected[..., :3], strict=True)
    assert residual.std() > 5


def test_residual_of_a_replaced_hyperstack_keeps_its_axes():
    stack = np.uint16(np.tile(NOISY, (3, 2, 1, 1)))
    tifffile.imwrite("in.tif", stack, imagej=True, metadata={"axes": "TCYX"})
    denoise_file("in.tif", "in.tif", overwrite=True, residual="r.tif", **OPTIONS)
    with tifffile.TiffFile("r.tif") as file:
        assert file.series[0].axes == "TCYX"
        expected = np.float32(stack) - tifffile.imread("in.tif")
        np.testing.assert_array_equal(file.asarray(), expected, strict=True)


@pytest.mark.parametrize("destination", ["out.nii", "out.npy"])
def test_residual_of_a_scaled_file_is_physical(destination):
    scan = nibabel.Nifti1Image(np.int16(NOISY).T, affine := np.diag([2, 3, 4, 1]))
    scan.header.set_slope_inter(0.25, -10)
    nibabel.save(scan, "in.nii")
    denoise_file("in.nii", destination, residual="r.nii", **OPTIONS)
    is_nifti = destination.endswith("nii")
    result = nibabel.load(destination).get_fdata() if is_nifti else np.load(destination).T
    expected = nibabel.load("in.nii").get_fdata() - result
    np.testing.assert_allclose(nibabel.load("r.nii").get_fdata().squeeze(), expected, atol=1e-4)
    np.testing.assert_array_equal(nibabel.load("r.nii").affine, affine)


def test_residual_of_a_scaled_fits_keeps_its_coordinates():
    hdu = fits.PrimaryHDU(np.int16(NOISY))
    hdu.header.update(BSCALE=0.25, BZERO=-10, BLANK=0, CRVAL1=83.5)
    hdu.writeto("in.fits")
    denoise_file("in.fits", "out.fits", residual="r.fits", **OPTIONS)
    expected = fits.getdata("in.fits") - fits.getdata("out.fits")
    np.testing.assert_allclose(fits.getdata("r.fits"), expected, atol=1e-4)
    assert fits.getval("r.fits", "CRVAL1") == 83.5


def test_missing_pixels_and_a_zero_nodata_value_do_not_alter_the_residual():
    pixels = np.float32(NOISY)
    pixels[:4, :4], pixels[9, 9] = 0, np.nan
    tifffile.imwrite(
        "in.tif", pixels, extratags=[(42113, "s", 0, "0"), (33550, "d", 3, (30, 30, 0))]
    )
    denoise_file("in.tif", "out.tif", residual="r.tif", **OPTIONS)
    with tifffile.TiffFile("r.tif") as file:
        assert 42113 not in file.pages[0].tags
        assert file.pages[0].tags["ModelPixelScaleTag"].value == (30, 30, 0)
        np.testing.assert_array_equal(file.asarray(), pixels - tifffile.imread("out.tif"))


def test_unusable_residual_leaves_no_output(run_cli):
    assert run_cli("noisy.png -o out.png --residual r.mrc").has_error("MRC cannot store RGB")
    assert run_cli("noisy.png -o r.tif --residual r.tif").has_error("another output")
    assert not [*Path().glob("r.*"), *Path().glob("out.*"), *Path().glob(".*")]
