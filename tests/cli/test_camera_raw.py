"""Developing camera raw: highlights, the colour profile, and the corrections in a DNG."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ImageCms

from benchmarks.raw import BLACK_LEVEL, NEUTRAL_RESPONSE, WHITE_LEVEL, encode_noisy_dng
from ksvd_denoise.io.image import open_image

SIZE = 48
Y, X = np.indices((SIZE, SIZE))
RAMP = 0.05 + (X + 2 * Y) / 800
BLACK_REPEAT, BLACK_PATTERN, BLACK_BY_COLUMN = 50713, 50714, 50715


def encode_grey_dng(intensity, *tags, black_level=BLACK_LEVEL, saturation=WHITE_LEVEL):
    """Return a DNG of a neutral scene, in which an `intensity` of 1 is the stated white level."""
    response = NEUTRAL_RESPONSE[Y % 2 + X % 2] * (WHITE_LEVEL - BLACK_LEVEL)
    counts = (black_level + intensity * response).round().clip(0, saturation)
    content = encode_noisy_dng(np.zeros((SIZE, SIZE, 3)), 1, seed=0, extra_tags=tags)
    return content[: -2 * counts.size] + counts.astype("<u2").tobytes()


def convert_to_srgb(intensity):
    """Return the 8-bit grey level, with a channel axis."""
    return (255 * (1.055 * intensity ** (1 / 2.4) - 0.055))[..., None]


def encode_gain_maps(code, maps):
    """Return an opcode list for (top, left, plane, pitch, 2×2 gains at the image's corners)."""
    content = len(maps).to_bytes(4)
    for top, left, plane, pitch, gains in maps:
        area = top, left, SIZE, SIZE, plane, 1, pitch, pitch
        body = struct.pack(">10I4dI4f", *area, 2, 2, 1, 1, 0, 0, 1, *np.ravel(gains))
        content += struct.pack(">4I", 9, 0x01030000, 0, len(body)) + body
    return code, 7, len(content), content


@pytest.fixture(params=["sensor", "LibRaw"])
def develop_dng(request, run_cli):
    """Return a function from a DNG to 8-bit levels, by the command or by LibRaw's demosaicking."""

    def develop_content(content):
        if request.param == "LibRaw":
            with open_image(content) as image:
                pixels = image.read_plane(0).pixels
                assert pixels.shape[:2] == image.plane_infos[0][:2]
                return pixels / 257
        Path("in.dng").write_bytes(content)
        assert run_cli("in.dng -o out.tif --sigma 0 --force").status == 0
        return tifffile.imread("out.tif") / 257

    return develop_content


def test_developed_raw_has_an_srgb_profile(run_cli):
    Path("in.dng").write_bytes(encode_grey_dng(RAMP))
    assert run_cli("in.dng -o out.tif --sigma 0").status == 0
    with tifffile.TiffFile("out.tif") as file:
        profile = file.pages.first.tags.valueof("InterColorProfile")
    assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(profile))


@pytest.mark.parametrize("intensity", [1.1, 5])  # The first saturates only green.
def test_saturation_below_the_white_level_is_white(develop_dng, intensity):
    is_lamp = (abs(X - 24) < 14) & (abs(Y - 24) < 14)
    result = develop_dng(encode_grey_dng(np.where(is_lamp, intensity, RAMP), saturation=12000))
    assert result[16:32, 16:32].min() > 252


def test_saturation_does_not_change_the_exposure(run_cli):
    Path("in.dng").write_bytes(encode_grey_dng(np.where(X > 30, 5, RAMP), saturation=12000))
    assert run_cli("in.dng -o out.tif --sigma 0").status == 0
    assert abs(tifffile.imread("out.tif") / 257 - convert_to_srgb(RAMP))[:, :20].mean() < 1


def test_bright_magenta_is_not_taken_for_saturation(develop_dng):
    intensity = np.where((X + Y) % 2, 0.6, 0.9) * np.random.default_rng(0).normal(1, 0.01, X.shape)
    red, green, blue = develop_dng(encode_grey_dng(intensity)).mean(axis=(0, 1))
    assert green < min(red, blue) - 40


def test_scattered_stars_are_not_taken_for_saturation(develop_dng):
    stars = np.where((X % 6 < 2) & (Y % 6 < 2) & (Y < 24), 0.55 + 0.4 * (X + 8 * Y) / 200, 0)
    result = develop_dng(encode_grey_dng(np.maximum(RAMP, stars)))
    assert abs(result - convert_to_srgb(RAMP))[32:].mean() < 1


def test_saturated_glints_have_white_centres(run_cli):
    centres = [(12, 12), (12, 35), (35, 12), (35, 35)]  # One on each Bayer position
    glints = sum(60 * np.exp(-((Y - y) ** 2 + (X - x) ** 2) / 2.4) for y, x in centres)
    intensity = np.random.default_rng(0).normal(0.03 + glints, 0.001)
    Path("in.dng").write_bytes(encode_grey_dng(intensity))
    assert run_cli("in.dng -o out.tif --preset fast").status == 0
    assert tifffile.imread("out.tif")[*np.transpose(centres)].min() > 240 * 257


def test_default_crop_is_relative_to_the_active_area(develop_dng):
    active_area = 50829, "H", 4, (2, 4, SIZE, SIZE)
    origin, size = (50719, "2I", 2, (5, 1, 6, 2)), (50720, "H", 2, (30, 25))
    result = develop_dng(encode_grey_dng(RAMP, active_area, origin, size))
    assert abs(result - convert_to_srgb(RAMP[5:30, 9:39])).mean() < 0.5


def test_non_square_pixels_are_resampled(develop_dng):
    default_scale = 50718, "2I", 2, (2, 1, 1, 1)
    assert develop_dng(encode_grey_dng(RAMP, default_scale)).shape == (SIZE, 2 * SIZE, 3)


@pytest.mark.parametrize("is_before_demosaicking", [True, False])
def test_gain_maps_remove_colour_shading(develop_dng, is_before_demosaicking):
    slopes = np.array([1.5, 1, 0.5])  # Of red, green and blue, from left to right
    if is_before_demosaicking:
        maps = [(y, x, 0, 2, [[1, 1 + slopes[y + x]]] * 2) for y, x in np.ndindex(2, 2)]
    else:
        maps = [(0, 0, plane, 1, [[1, 1 + slope]] * 2) for plane, slope in enumerate(slopes)]
    opcodes = encode_gain_maps(51009 if is_before_demosaicking else 51022, maps)
    shading = 1 + slopes[Y % 2 + X % 2] * (X + 0.5) / SIZE
    result = develop_dng(encode_grey_dng(RAMP / shading, opcodes))
    assert abs(result - convert_to_srgb(RAMP)).mean() < 1.5


def test_crop_gets_the_gains_of_its_region(run_cli):
    opcodes = encode_gain_maps(51009, [(0, 0, 0, 1, [[1, 1], [3, 3]])])
    Path("in.dng").write_bytes(encode_grey_dng(RAMP / (1 + 2 * (Y + 0.5) / SIZE), opcodes))
    assert run_cli("in.dng -o out.tif --sigma 0 --crop 5,31,12,10").status == 0
    assert abs(tifffile.imread("out.tif") / 257 - convert_to_srgb(RAMP[31:41, 5:17])).mean() < 1.5


def test_black_level_pattern_and_column_offsets_are_subtracted(run_cli):
    rng = np.random.default_rng(0)
    pattern, offsets = rng.integers(450, 600, (4, 4)), rng.integers(-60, 60, SIZE)
    tags = [
        (BLACK_REPEAT, "H", 2, (4, 4)),
        (BLACK_PATTERN, "H", 16, pattern.ravel().tolist()),
        (BLACK_BY_COLUMN, "2i", SIZE, np.c_[offsets, np.ones(SIZE, int)].ravel().tolist()),
    ]
    intensity, black_level = np.full(X.shape, 0.02), pattern[Y % 4, X % 4] + offsets
    Path("in.dng").write_bytes(encode_grey_dng(intensity, *tags, black_level=black_level))
    assert run_cli("in.dng -o out.tif --sigma 0").status == 0
    assert abs(tifffile.imread("out.tif") / 257 - convert_to_srgb(intensity)).max() < 1


def test_truncated_dng_prints_nothing_from_libraw(capfd):
    with (
        pytest.raises(ValueError, match="truncated sensor data"),
        open_image(encode_grey_dng(RAMP)[:-2000]),
    ):
        pass
    assert capfd.readouterr() == ("", "")
