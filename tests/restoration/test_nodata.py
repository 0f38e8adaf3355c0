"""Missing values are decided for the whole image, whatever the tiles, slabs and crop are."""

import numpy as np
import pytest
from restoration_helpers import add_noise, compute_psnr_gain, load_photo

from ksvd_denoise import InputError, denoise
from ksvd_denoise.arrays.volume import Volume
from ksvd_denoise.restoration import tiling

CLEAN = load_photo(64) + 100
NOISY = add_noise(CLEAN, 10)


def read_mask(image, fill_policy="all"):
    """Return the mask that a `Volume` builds for a grey image or stack, one plane at a time."""
    volume = Volume.from_array(image, None, fill_policy)
    masks = [volume.read_plane(0, depth).mask for depth in range(volume.shape[1])]
    planes = [np.zeros(volume.size, bool) if mask is None else mask[0, 0] for mask in masks]
    return np.reshape(planes, image.shape)


@pytest.mark.parametrize(
    ("value", "region", "fill_policy", "is_missing"),
    [
        (-9999, np.s_[10:20, 5:30], "all", True),
        (9999, np.s_[10:20, 5:30], "all", True),
        (-9999, np.s_[10, 5], "all", True),
        (-9999, np.s_[10, 5], "except_dead_pixels", False),
        (9999, np.s_[10, 5], "all", False),
        (1e20, np.s_[10, 5], "all", True),
        (500, np.s_[10:20, 5:30], "all", False),
        (-9999, np.s_[10:20, 5:30], "none", False),
        (np.nan, np.s_[10, 5], "none", True),
        (-3.4e38, np.s_[10, 5], "none", True),
    ],
)
def test_mask_holds_exactly_the_missing_values(value, region, fill_policy, is_missing):
    image, expected = NOISY.copy(), np.zeros(NOISY.shape, bool)
    image[region], expected[region] = value, is_missing
    np.testing.assert_array_equal(read_mask(image, fill_policy), expected)


@pytest.mark.parametrize("region", [np.s_[1], np.s_[1, 10:20], np.s_[-1]])
def test_fill_value_is_found_in_any_plane_of_a_long_stack(region):
    stack = add_noise(np.tile(CLEAN, (60, 1, 1)), 10)  # Plane 1 is not among the sample planes.
    stack[region] = -9999
    np.testing.assert_array_equal(read_mask(stack), stack == -9999)


def test_fill_value_is_found_beside_a_page_of_wider_range():
    pages = np.array([NOISY, 100 * NOISY.T])
    pages[0, 10:20, 5:30] = -9999
    np.testing.assert_array_equal(read_mask(pages), pages == -9999)


@pytest.mark.parametrize("crop", [None, (0, 0, 64, 64)])
def test_bright_area_within_the_image_range_is_signal_in_every_tile(monkeypatch, crop):
    # In the left tiles alone, the plateau would be far enough from the rest to be a fill value.
    clean = np.hstack([np.full((64, 192), 100.0), np.tile(np.linspace(100, 990, 128), (64, 1))])
    noisy = add_noise(clean, 5)
    noisy[20:24, 20:24] = 1020
    whole = denoise(noisy, 5)
    monkeypatch.setattr(tiling, "TILE_SIZE", 64)
    tiled = denoise(noisy, 5, crop=crop)
    assert np.ptp(whole[20:24, 20:24]) > 0  # A fill value would be returned unchanged.
    assert np.ptp(tiled[20:24, 20:24]) > 0


def test_fill_area_does_not_affect_the_other_pixels():
    filled, masked = NOISY.copy(), NOISY.copy()
    filled[:20], masked[:20] = -9999, np.nan
    result = denoise(filled)
    np.testing.assert_array_equal(result[20:], denoise(masked)[20:])
    assert (result[:20] == -9999).all()
    assert compute_psnr_gain(result[20:], NOISY[20:], CLEAN[20:]) > 2


def test_dtype_that_cannot_represent_nodata_is_rejected():
    image = (NOISY / 2).astype(np.int16)
    image[:4] = -1
    with pytest.raises(InputError, match="dtype=uint8 cannot represent nodata=-1"):
        denoise(image, nodata=-1, dtype="uint8")


@pytest.mark.parametrize("region", [np.s_[10, 5], np.s_[10:20, 5:30]])
@pytest.mark.parametrize(("brightness", "n_bright_rows"), [(3000, 4), (60000, 4), (1e6, 40)])
def test_bright_region_does_not_hide_a_negative_fill_value(region, brightness, n_bright_rows):
    image = NOISY.copy()
    image[-n_bright_rows:] += brightness
    image[region] = -9999
    np.testing.assert_array_equal(read_mask(image), image == -9999)


@pytest.mark.parametrize("distribution", ["standard_normal", "laplace", "standard_cauchy"])
def test_negative_tail_beside_a_bright_region_is_signal(distribution):
    image = getattr(np.random.default_rng(0), distribution)(size=(200, 200))
    image[-4:] += 1e5
    assert not read_mask(image).any()
