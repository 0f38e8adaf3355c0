"""The default keeps detail that resembles impulses, and "remove" removes every isolated pixel."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from ksvd_denoise import denoise
from ksvd_denoise.noise.impulses import remove_impulses

SIZE = 160
ROWS, COLUMNS = np.indices((SIZE, SIZE))
SQUARE = (abs(ROWS - 70) < 30) & (abs(COLUMNS - 90) < 40)


def find_impulses(image):
    """Return a mask of the pixels of the 2-D `image` that the policy "auto" replaces."""
    return remove_impulses(np.float32(image)[None, None], "auto")[0, 0]


def render_table_of_contents():
    """Return a mask of aliased text with dot leaders."""
    canvas = Image.new("1", (SIZE, SIZE))
    text = "\n".join(f"Section {index}{' .' * 17} {7 * index}" for index in range(10))
    ImageDraw.Draw(canvas).text((3, 3), text, 1, ImageFont.load_default(11))
    return np.array(canvas)


DETAIL_MASKS = {
    "diagonal line": ROWS + COLUMNS == SIZE,
    "oblique line": (0.4 * COLUMNS).round() + 20 == ROWS,
    "checks": SQUARE & ((ROWS + COLUMNS) % 2 == 0),
    "corners": SQUARE,
    "dot leaders": render_table_of_contents(),
}


@pytest.mark.parametrize("contrast", [-40, 15, 100, 10_000])
@pytest.mark.parametrize("name", DETAIL_MASKS)
def test_aliased_detail_is_kept(name, contrast):
    noisy = np.random.default_rng(0).normal(contrast * DETAIL_MASKS[name])
    assert not find_impulses(noisy)[DETAIL_MASKS[name]].any()


def test_hot_pixels_are_removed_beside_a_line_and_a_very_bright_area():
    noisy = np.random.default_rng(0).normal(1e4 * SQUARE + 30 * (ROWS == COLUMNS + 70))
    defect_indices = [10, 20, 130], [30, 140, 120]
    noisy[defect_indices] += 60
    assert find_impulses(noisy)[defect_indices].all()


@pytest.mark.parametrize("psf_sigma", [0.5, 0.8])
def test_crowded_stars_keep_their_peaks(psf_sigma):
    rng = np.random.default_rng(0)
    sources = (rng.random((SIZE, SIZE)) < 0.08) * 40 * (1 + rng.pareto(1.2, (SIZE, SIZE)))
    assert not find_impulses(rng.normal(ndimage.gaussian_filter(sources, psf_sigma))).any()


def test_telegraph_noise_leaves_no_pits():
    rng = np.random.default_rng(0)
    noisy = rng.normal(500 - 100 * (rng.random((SIZE, SIZE)) < 0.03), 20)
    assert np.mean(find_impulses(noisy)) < 0.002


@pytest.mark.parametrize("levels", [np.uint8([0, 255]), np.uint16([0, 1]), np.float32([0.2, 0.9])])
def test_remove_restores_a_bilevel_scan_exactly(levels):
    modules = np.random.default_rng(0).integers(2, size=(SIZE // 8,) * 2)
    clean = modules[ROWS // 8, COLUMNS // 8]
    # Each speck is two pixels from the next module, which must not enter its replacement.
    speckled = levels[clean ^ ((ROWS % 16 == 1) & (COLUMNS % 8 == 6))]
    np.testing.assert_array_equal(denoise(speckled, hot_pixels="remove"), levels[clean])
    np.testing.assert_array_equal(denoise(speckled), speckled)


def test_remove_keeps_the_lines_of_a_bilevel_scan():
    clean = 255 * np.uint8(DETAIL_MASKS["diagonal line"] | SQUARE)
    np.testing.assert_array_equal(denoise(clean, hot_pixels="remove"), clean)
