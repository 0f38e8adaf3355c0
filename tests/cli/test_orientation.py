"""Masks, rectangles and the comparison refer to the image as its EXIF orientation displays it."""

import numpy as np
import pytest
from PIL import Image, ImageOps

DEFECT = np.pad(np.full((2, 5), 255, np.uint8), [(3, 19), (4, 23)])


def write_oriented(path, pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif)


def write_displayed_mask(orientation):
    write_oriented("mask.png", DEFECT, orientation)
    with Image.open("mask.png") as mask:
        Image.fromarray(np.array(ImageOps.exif_transpose(mask))).save("mask.png")


@pytest.mark.parametrize(
    ("orientation", "mask_kind"),
    [
        (2, "displayed"),
        (3, "displayed"),
        (5, "displayed"),
        (6, "displayed"),
        (8, "displayed"),
        (6, "stored"),
        (3, "tagged"),
        (6, "tagged"),
    ],
)
def test_defect_is_filled(run_cli, read_pixels, orientation, mask_kind):
    write_oriented("in.png", DEFECT.clip(50), orientation)
    if mask_kind == "displayed":
        write_displayed_mask(orientation)
    else:
        write_oriented("mask.png", DEFECT, orientation if mask_kind == "tagged" else 1)
    assert run_cli("inpaint in.png --mask mask.png -o out.png").status == 0
    assert (read_pixels("out.png") == 50).all()


def read_displayed(path):
    with Image.open(path) as image:
        return np.array(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_crop_and_comparison_show_the_displayed_region(run_cli, read_pixels, orientation):
    write_oriented("in.png", read_pixels("noisy.png")[:40], orientation)
    command_line = "in.png -o out.png --sigma 0 --crop 3,5,30,20 --comparison figure.png --json"
    assert run_cli(command_line).records[0]["options"]["crop"] == [3, 5, 30, 20]
    expected = read_displayed("in.png")[5:25, 3:33]
    np.testing.assert_array_equal(read_displayed("out.png"), expected)
    np.testing.assert_array_equal(read_displayed("figure.png")[26:46, 6:36], expected)


def test_crop_is_checked_against_the_displayed_size(run_cli, read_pixels):
    write_oriented("in.png", read_pixels("noisy.png")[:40], 6)
    assert run_cli("in.png -o a.png --sigma 0 --crop 0,0,40,64").status == 0
    assert run_cli("in.png -o b.png --crop 0,0,64,40").has_error("not within the 40×64 image")


@pytest.mark.parametrize("command", ["noise in.png", "in.png -o out.png --preset fast"])
def test_noise_region_is_in_the_displayed_image(run_cli, command):
    sigmas = np.repeat([3, 20], 32)[:, None]  # The stored top is the displayed right.
    write_oriented("in.png", np.random.default_rng(0).normal(128, sigmas, (64, 32)).astype("u1"), 6)
    [record] = run_cli(f"{command} --noise-region 32,0,32,32 --json").records
    assert record["sigma"] == pytest.approx(3, rel=0.2)
