"""A crop keeps the axes, units and coordinates of its pixels."""

from pathlib import Path

import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from astropy.wcs import WCS

from ksvd_denoise import denoise_file

PIXELS = np.random.default_rng(0).integers(0, 4096, (2, 3, 2, 24, 32), np.uint16)
PLANE, WINDOW = PIXELS[0, 0, 0], np.s_[..., 3:13, 5:25]


def crop_file(extension):
    denoise_file(f"in.{extension}", f"out.{extension}", sigma=0, crop=(5, 3, 20, 10))


@pytest.mark.parametrize("kind", ["imagej", "ome", "shaped"])
def test_tiff_keeps_its_axes_and_calibration(kind):
    metadata = {"axes": "TZCYX", "PhysicalSizeX": 0.25, "spacing": 1.5, "xorigin": 7}
    options = {"imagej": kind == "imagej", "ome": kind == "ome", "resolution": (4, 4)}
    tifffile.imwrite("in.tif", PIXELS, photometric="minisblack", metadata=metadata, **options)
    crop_file("tif")
    with tifffile.TiffFile("out.tif") as file:
        assert (file.series[0].kind, file.series[0].axes) == (kind, "TZCYX")
        np.testing.assert_array_equal(file.asarray(), PIXELS[WINDOW])
        assert file.pages.first.resolution == (4, 4)
        expected = {
            "imagej": "xorigin=2.0",
            "ome": 'PhysicalSizeX="0.25"',
            "shaped": '"spacing": 1.5',
        }
        assert expected[kind] in file.pages.first.description


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({33922: [0, 0, 0, 500, 900, 0], 33550: [2, 4, 0]}, [0, 0, 0, 510, 888, 0]),
        ({33922: [0, 0, 0, 1, 2, 0, 9, 9, 0, 3, 4, 0]}, [-5, -3, 0, 1, 2, 0, 4, 6, 0, 3, 4, 0]),
        (
            {34264: [2, 1, 0, 500, 1, -4, 0, 900, *[0] * 7, 1]},
            [2, 1, 0, 513, 1, -4, 0, 893, *[0] * 7, 1],
        ),
    ],
)
def test_geotiff_keeps_its_coordinates(tags, expected):
    extratags = [(code, "d", len(values), values) for code, values in tags.items()]
    tifffile.imwrite("in.tif", PLANE, extratags=extratags)
    crop_file("tif")
    with tifffile.TiffFile("out.tif") as file:
        assert list(file.pages.first.tags.valueof(next(iter(tags)))) == expected


def test_imagej_file_keeps_its_labels_but_not_its_selection():
    tifffile.imwrite("in.tif", PLANE, imagej=True, metadata={"Labels": ["GFP"], "ROI": b"Iout"})
    crop_file("tif")
    with tifffile.TiffFile("out.tif") as file:
        assert (file.imagej_metadata["Labels"], "ROI" in file.imagej_metadata) == (["GFP"], False)


def test_tiff_keeps_its_mask_and_bit_depth():
    with tifffile.TiffWriter("in.tif") as writer:
        writer.write(PLANE, bitspersample=12, metadata=None)
        writer.write(PLANE > 999, photometric="mask", subfiletype=4, metadata=None)
    crop_file("tif")
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.bitspersample == 12
        np.testing.assert_array_equal(file.pages[1].asarray(), PLANE[WINDOW] > 999)


def test_pgm_keeps_its_white_level():
    Path("in.pgm").write_bytes(b"P5 32 24 4095\n" + PLANE.astype(">u2").tobytes())
    crop_file("pgm")
    assert (
        Path("out.pgm").read_bytes() == b"P5\n20 10\n4095\n" + PLANE[WINDOW].astype(">u2").tobytes()
    )


def test_fits_keeps_its_coordinates_and_the_alignment_of_its_flags():
    wcs = WCS({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": -0.01, "CRPIX1": 9})
    science = fits.ImageHDU(np.int16(PLANE), wcs.to_header(), name="SCI")
    science.header.update(BSCALE=0.5, BZERO=10)
    others = fits.CompImageHDU(PIXELS[0, 1], name="DQ"), fits.ImageHDU(np.eye(4), name="PSF")
    fits.HDUList([fits.PrimaryHDU(), science, *others]).writeto("in.fits")
    crop_file("fits")
    with fits.open("out.fits") as result:
        result.verify("exception")
        np.testing.assert_array_equal(result["SCI"].data, PLANE[WINDOW] / 2 + 10)
        np.testing.assert_array_equal(result["DQ"].data, PIXELS[0, 1][WINDOW])
        np.testing.assert_array_equal(result["PSF"].data, np.eye(4))
        corner = WCS(result["SCI"].header).all_pix2world([[0, 0]], 0)
    np.testing.assert_allclose(corner, wcs.all_pix2world([[5, 3]], 0))


@pytest.mark.parametrize("slice_axis", [0, 1, 2])
def test_nifti_keeps_its_coordinates(slice_axis):
    affine = np.array([[0, 2, 0, 10], [3, 0, 0, -20], [0, 0, 4, 30], [0, 0, 0, 1.0]])
    scan = nibabel.Nifti1Image(np.expand_dims(PLANE.T, slice_axis), affine)
    scan.set_qform(affine, 1)
    nibabel.save(scan, "in.nii")
    crop_file("nii")
    window = [slice(5, 25), slice(3, 13)]
    window.insert(slice_axis, slice(None))
    result, expected = nibabel.load("out.nii"), scan.slicer[*window]
    np.testing.assert_array_equal(result.get_fdata(), expected.get_fdata())
    np.testing.assert_allclose(
        [result.get_sform(), result.get_qform()], [expected.affine] * 2, atol=1e-5
    )


@pytest.mark.parametrize(
    ("origin", "expected"), [((0, 0, 0), ((0, 0, 0), 5, 3)), ((7, 8, 9), ((17, 17, 9), 0, 0))]
)
def test_mrc_keeps_its_voxel_size_and_coordinates(origin, expected):
    with mrcfile.new("in.mrc", PIXELS[0, 0]) as file:
        file.voxel_size, file.header.origin = (2, 3, 4), origin
    crop_file("mrc")
    with mrcfile.open("out.mrc") as file:
        assert file.voxel_size.item() == (2, 3, 4)
        assert (file.header.origin.item(), file.header.nxstart, file.header.nystart) == expected
        np.testing.assert_array_equal(file.data, PIXELS[0, 0][WINDOW])
