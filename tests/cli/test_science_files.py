"""Files as telescopes, scanners and microscopes write them are read whole, or are rejected."""

import re
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import tifffile
from astropy.io import fits

from ksvd_denoise import InputError, denoise_file

CLEAN = np.add.outer(np.linspace(400, 700, 48), np.linspace(0, 300, 64))
NOISY = np.random.default_rng(0).normal(CLEAN, 20).astype(np.int16)


def denoise_hdus(*hdus, **options):
    fits.HDUList(list(hdus)).writeto("in.fits")
    denoise_file("in.fits", "out.fits", preset="fast", **options)
    result = fits.HDUList.fromstring(Path("out.fits").read_bytes())
    result.verify("exception")
    return result


@pytest.mark.parametrize(
    ("science_names", "other_names"),
    [
        (["SCI"], ["ERR", "DQ", "BACKGROUND"]),
        (["CCD1", "CCD2"], ["UNCERT", "CCD1.MASK", "VAR_FLAT"]),
        (["IMAGE"], ["THUMBNAIL"]),
        (["EXP1", "EXP2"], []),
    ],
)
def test_only_science_images_are_denoised(science_names, other_names):
    hdus = [fits.ImageHDU(NOISY, name=name) for name in other_names + science_names]
    result = denoise_hdus(fits.PrimaryHDU(), *hdus)
    assert [hdu.name for hdu in result[1:] if (hdu.data != NOISY).any()] == science_names


def test_crop_omits_a_preview_extension():
    preview = fits.ImageHDU(NOISY[::4, ::4], name="PREVIEW")
    psf = fits.ImageHDU(np.eye(5), name="PSF")
    result = denoise_hdus(fits.PrimaryHDU(NOISY), preview, psf, sigma=0, crop=(30, 20, 16, 16))
    assert [(hdu.name, hdu.shape) for hdu in result] == [("PRIMARY", (16, 16)), ("PSF", (5, 5))]


def test_bright_object_on_a_clipped_background_keeps_its_integers():
    signal = 2000.0 * (np.hypot(*(np.indices((48, 64)) - 24)) < 9)
    counts = np.random.default_rng(0).normal(signal - 12, 5 + signal / 25).clip(0)
    assert denoise_hdus(fits.PrimaryHDU(np.int16(counts)))[0].header["BITPIX"] == 16


def test_compressed_primary_image_becomes_a_valid_extension():
    packed = fits.CompImageHDU(NOISY, fits.PrimaryHDU(NOISY).header)
    assert np.std(denoise_hdus(fits.PrimaryHDU(), packed)[1].data - CLEAN) < 8


def test_only_the_faint_extension_becomes_float():
    faint = np.int16(np.random.default_rng(0).poisson(0.3, NOISY.shape))
    result = denoise_hdus(fits.PrimaryHDU(faint), fits.ImageHDU(NOISY))
    assert [hdu.header["BITPIX"] for hdu in result] == [-32, 16]


@pytest.mark.parametrize(("crop", "window"), [(None, ...), ((8, 4, 32, 20), np.s_[4:24, 8:40])])
def test_colours_of_a_bayer_mosaic_are_not_mixed(crop, window):
    offsets = np.tile(np.int16([[0, 900], [900, 15]]), (24, 32))
    frame = fits.PrimaryHDU((NOISY + offsets)[:47, :63], fits.Header({"BAYERPAT": "RGGB"}))
    errors = denoise_hdus(frame, crop=crop)[0].data - (CLEAN + offsets)[:47, :63][window]
    assert np.sqrt(np.mean(errors**2)) < 8


def test_bayer_mosaic_is_inpainted_from_its_own_colours(run_cli):
    mosaic = np.float32(CLEAN + np.tile([[0, 900], [500, 15]], (24, 32)))
    damaged = mosaic.copy()
    damaged[20:30, 30:40] = np.nan
    fits.writeto("in.fits", damaged, fits.Header({"BAYERPAT": "RGGB"}))
    assert run_cli("inpaint in.fits -o out.fits").status == 0
    np.testing.assert_allclose(fits.getdata("out.fits"), mosaic, atol=20)


def test_noise_region_of_a_bayer_mosaic_is_in_pixels(run_cli):
    mosaic = np.random.default_rng(0).normal(500, np.where(np.arange(128) < 64, 30, 10), (64, 128))
    fits.writeto("in.fits", mosaic, fits.Header({"BAYERPAT": "RGGB"}))
    [record] = run_cli("noise in.fits --noise-region 64,0,64,64 --json").records
    assert record["sigma"] == pytest.approx(10, rel=0.1)
    assert run_cli("in.fits -o out.fits --noise-region 0,0,20,20").has_error("smaller than 32×32")


def test_crop_that_changes_the_bayer_pattern_is_rejected():
    with pytest.raises(InputError, match="crop=1,0,8,8 must be four even numbers"):
        denoise_hdus(fits.PrimaryHDU(NOISY, fits.Header({"BAYERPAT": "GRBG"})), crop=(1, 0, 8, 8))


def test_control_character_in_a_fits_header_becomes_a_space():
    fits.writeto("in.fits", NOISY, fits.Header({"OBSERVER": "A_B", "OBJECT": "M 13 " * 30 + "x"}))
    Path("in.fits").write_bytes(Path("in.fits").read_bytes().replace(b"A_B", b"A\tB"))
    denoise_file("in.fits", "out.fits", sigma=0, dtype="float32")
    header = fits.getheader("out.fits")
    assert (header["OBSERVER"], header["OBJECT"]) == ("A B", "M 13 " * 30 + "x")


@pytest.mark.parametrize(
    ("keyword", "value"), [("NAXIS1", -12), ("NAXIS", 2**31 - 1), ("PCOUNT", -9000)]
)
def test_impossible_size_in_a_fits_header_is_rejected(keyword, value):
    fits.HDUList([fits.PrimaryHDU(NOISY), fits.ImageHDU(NOISY)]).writeto("in.fits")
    card = f"({keyword:8}=).{{21}}".encode()
    Path("in.fits").write_bytes(re.sub(card, rb"\1%21d" % value, Path("in.fits").read_bytes()))
    with pytest.raises(InputError, match=f"{keyword} is {value}"):
        denoise_file("in.fits", "out.fits")


@pytest.mark.parametrize("width", [64, 0x0AFF, 0x4D42])  # The last two start like JPEG XL and BMP.
@pytest.mark.parametrize("has_identifier", [False, True])
def test_mrc_is_recognized_by_its_structure(width, has_identifier):
    mrcfile.write("in.mrc", pixels := np.resize(NOISY, (2, width)))
    content = Path("in.mrc").read_bytes()
    Path("in.mrc").write_bytes(
        content if has_identifier else content[:208] + bytes(8) + content[216:]
    )
    denoise_file("in.mrc", "out.mrc", sigma=0, dtype="float32")
    np.testing.assert_array_equal(mrcfile.read("out.mrc"), pixels)


@pytest.mark.parametrize(
    "options", [{"rowsperstrip": 48}, {"rowsperstrip": 16, "predictor": True}, {"tile": (32, 32)}]
)
def test_short_strip_or_tile_is_rejected(options):
    tifffile.imwrite("in.tif", NOISY, compression="lzw", **options)
    with tifffile.TiffFile("in.tif", mode="r+") as file:
        first_count, *counts = file.pages.first.databytecounts
        file.pages.first.tags[325 if "tile" in options else 279].overwrite(
            [first_count - 40, *counts]
        )
    with pytest.raises(InputError, match="decodes to fewer samples"):
        denoise_file("in.tif", "out.png", sigma=0, dtype="uint16")


def test_scan_behind_a_thumbnail_becomes_the_first_page():
    with tifffile.TiffWriter("in.nef") as writer:
        make = [(271, "s", 0, "Nikon")]
        writer.write(NOISY[::4, ::4], subfiletype=1, subifds=1, extratags=make, metadata=None)
        writer.write(NOISY, metadata=None)
    denoise_file("in.nef", "out.tif", sigma=0)
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.tags.valueof("Make") == "Nikon"
        np.testing.assert_array_equal(file.pages.first.asarray(), NOISY)


def test_stack_in_subifds_follows_the_main_stack():
    stacks = NOISY + np.arange(4, dtype=np.int16).reshape(2, 2, 1, 1)
    with tifffile.TiffWriter("in.tif") as writer:
        writer.write(stacks[0], subifds=1)
        writer.write(stacks[1])
    denoise_file("in.tif", "out.tif", sigma=0, dtype="float32")
    np.testing.assert_array_equal([tifffile.imread("out.tif", series=i) for i in (0, 1)], stacks)


@pytest.mark.parametrize(
    ("steps", "first_subfile_type", "expected_offsets"),
    [((1, 1, 1), 0, [0, 1, 2]), ((1, 2, 4), 0, [0]), ((4, 1), 1, [1])],
)
def test_full_resolution_subifds_are_planes(steps, first_subfile_type, expected_offsets):
    with tifffile.TiffWriter("in.tif") as writer:
        for index, step in enumerate(steps):
            options = (
                {} if index else {"subifds": len(steps) - 1, "subfiletype": first_subfile_type}
            )
            writer.write(NOISY[::step, ::step] + index, metadata=None, **options)
    denoise_file("in.tif", "out.tif", sigma=0, dtype="float32")
    with tifffile.TiffFile("out.tif") as file:
        pages = [page.asarray() for page in file.pages]
    np.testing.assert_array_equal(pages, [NOISY + offset for offset in expected_offsets])
