"""`--reference` and `--comparison` compare corresponding, valid pixels in the same units."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from ksvd_denoise import InputError, denoise_file

CLEAN = np.linspace(0, 255, 24 * 32).reshape(24, 32).round().astype(np.uint8)
NOISY = np.random.default_rng(0).normal(CLEAN, 5).clip(0, 255).astype(np.uint8)


def compute_expected_psnr(clean, noisy, peak=255):
    return pytest.approx(10 * np.log10(peak**2 / np.mean((noisy - 1.0 * clean) ** 2)), abs=1e-3)


def score_input(source, reference, **options):
    return denoise_file(source, "out.tif", sigma=0, reference=reference, **options)["psnr"]


def write_oriented(path, pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("reference_kind", ["displayed", "stored", "tagged"])
def test_reference_is_aligned_with_a_rotated_input(orientation, reference_kind):
    write_oriented("in.png", NOISY, orientation)
    write_oriented("truth.png", CLEAN, 1 if reference_kind == "stored" else orientation)
    if reference_kind == "displayed":
        Image.fromarray(np.array(ImageOps.exif_transpose(Image.open("truth.png")))).save(
            "truth.png"
        )
    assert score_input("in.png", "truth.png") == compute_expected_psnr(CLEAN, NOISY)


def test_crop_selects_the_displayed_region_of_the_reference():
    write_oriented("in.png", np.rot90(NOISY), 6)
    write_oriented("truth.png", CLEAN[::-1], 4)
    expected = compute_expected_psnr(CLEAN[2:12, 3:19], NOISY[2:12, 3:19])
    assert score_input("in.png", "truth.png", crop=(3, 2, 16, 10)) == expected


@pytest.mark.parametrize(
    ("pixels", "photometric", "message"),
    [(CLEAN.T, "minisblack", "24×32×1, the input 32×24×1"), (~CLEAN, "miniswhite", "inverted")],
)
def test_mismatched_reference_is_rejected(pixels, photometric, message):
    tifffile.imwrite("in.tif", NOISY)
    tifffile.imwrite("truth.tif", pixels, photometric=photometric)
    with pytest.raises(InputError, match=f"reference is {message}"):
        score_input("in.tif", "truth.tif")


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.parametrize("float_name", ["in.tif", "truth.tif"])
def test_floats_are_compared_with_integers_on_either_scale(float_name, white):
    for name, pixels in ("in.tif", NOISY), ("truth.tif", CLEAN):
        tifffile.imwrite(name, pixels * (white / 255) if name == float_name else pixels)
    assert score_input("in.tif", "truth.tif") == compute_expected_psnr(CLEAN, NOISY)


@pytest.mark.parametrize("fill_value", [-9999, np.finfo(np.float32).min])
def test_missing_pixels_affect_neither_the_scores_nor_the_contrast(read_pixels, fill_value):
    for name, pixels in ("in.tif", NOISY), ("truth.tif", CLEAN):
        tifffile.imwrite(
            name, np.pad(np.float32(pixels), [(0, 8), (0, 0)], constant_values=fill_value)
        )
    psnr = score_input("in.tif", "truth.tif", nodata=-9999, comparison="figure.png")
    assert psnr == compute_expected_psnr(CLEAN, NOISY)
    np.testing.assert_allclose(read_pixels("figure.png")[26:50, 6:38, 0], NOISY, atol=2)
