"""Reconstructing RGB images from Bayer mosaics with `demosaic`."""

import numpy as np
import pytest
from restoration_helpers import (
    add_noise,
    assert_progress_completes,
    build_dct_dictionary,
    compute_psnr,
    compute_psnr_gain,
    load_photo,
)
from scipy.ndimage import convolve

from ksvd_denoise import InputError, demosaic, limit_threads
from ksvd_denoise.restoration import tiling

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
parametrize_pattern = pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG"])
CLEAN = load_photo(65, colour=True)[:, :63]


def create_mosaic(image, pattern="RGGB"):
    """Return the channel of `image` that a Bayer sensor records at each pixel."""
    block_channels = np.array(["RGB".index(colour) for colour in pattern]).reshape(2, 2)
    rows, columns = np.indices(image.shape[:2])
    return image[rows, columns, block_channels[rows % 2, columns % 2]]


def demosaic_bilinear(mosaic, pattern="RGGB"):
    """Return the bilinear interpolation of `mosaic`, as a baseline."""
    channels = create_mosaic(np.broadcast_to([0, 1, 2], (*mosaic.shape, 3)), pattern)
    red_blue_kernel = np.outer([1, 2, 1], [1, 2, 1])
    green_kernel = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]])
    return np.dstack(
        [
            convolve(mosaic * (channels == channel), kernel / 4, mode="mirror")
            for channel, kernel in enumerate([red_blue_kernel, green_kernel, red_blue_kernel])
        ]
    )


@parametrize_pattern
@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), (">u2", 257), ("f4", 1e-20)])
def test_outperforms_bilinear_interpolation_and_preserves_recorded_values(pattern, dtype, scale):
    mosaic = create_mosaic(CLEAN * scale, pattern).astype(dtype)
    mosaic.flags.writeable = False
    result = demosaic(mosaic, pattern)
    assert result.dtype == mosaic.dtype
    np.testing.assert_array_equal(create_mosaic(result, pattern), mosaic)
    baseline = demosaic_bilinear(create_mosaic(CLEAN, pattern), pattern)
    assert compute_psnr_gain(result / scale, baseline, CLEAN) > 4


@parametrize_pattern
@pytest.mark.parametrize("shape", [(2, 2), (2, 41), (3, 3), (37, 34)])
def test_constant_colour_is_exact_at_any_size(pattern, shape):
    constant = np.full((*shape, 3), (250, 100, 3), np.uint8)
    np.testing.assert_array_equal(demosaic(create_mosaic(constant, pattern), pattern), constant)


@pytest.mark.parametrize(("sigma", "min_gain"), [(5, 0.5), (20, 4)])
def test_sigma_enables_denoising(sigma, min_gain):
    noisy, fractions = add_noise(create_mosaic(CLEAN), sigma), []
    result = demosaic(noisy, "RGGB", sigma=sigma, progress=fractions.append)
    assert compute_psnr_gain(result, demosaic(noisy, "RGGB"), CLEAN) > min_gain
    assert_progress_completes(fractions)


def test_nan_and_masked_values_are_filled():
    mosaic = create_mosaic(CLEAN)
    mosaic[0, 0] = mosaic[30:34, 20:24] = np.nan
    result = demosaic(mosaic, "RGGB")
    assert np.isfinite(result).all() and compute_psnr(result, CLEAN) > 30
    masked = np.ma.array(np.nan_to_num(mosaic, nan=1e9), mask=np.isnan(mosaic))
    np.testing.assert_array_equal(demosaic(masked, "RGGB"), result)


@pytest.mark.parametrize(
    "dictionary", ["dct", build_dct_dictionary((8, 8)), build_dct_dictionary((4, 9), "opponent")]
)
def test_other_dictionaries_outperform_bilinear_interpolation(dictionary):
    mosaic = create_mosaic(CLEAN)
    result = demosaic(mosaic, "RGGB", dictionary=dictionary)
    assert not np.array_equal(result, demosaic(mosaic, "RGGB"))
    assert compute_psnr_gain(result, demosaic_bilinear(mosaic), CLEAN) > 1


def test_tiled_result_is_independent_of_thread_count_and_close_to_untiled(monkeypatch):
    clean = load_photo(131, colour=True)[:, :51]
    mosaic, results = create_mosaic(clean, "GBRG"), []
    untiled = demosaic(mosaic, "GBRG")
    monkeypatch.setattr(tiling, "TILE_SIZE", 50)
    for thread_count in 1, 3:
        with limit_threads(thread_count):
            results.append(demosaic(mosaic, "GBRG"))
    np.testing.assert_array_equal(*results)
    assert compute_psnr_gain(results[0], untiled, clean) > -0.3


@pytest.mark.parametrize(
    ("mosaic", "options", "message"),
    [
        (CLEAN, {}, "one channel"),
        (np.zeros((1, 9)), {}, "2×2"),
        (np.zeros((9, 9), bool), {}, "bool"),
        (np.full((9, 9), np.nan), {}, "missing"),
        (np.zeros((9, 9)), {"pattern": "RGBG"}, "pattern"),
        (np.zeros((9, 9)), {"sigma": -1}, "sigma"),
    ],
)
def test_invalid_arguments_are_rejected(mosaic, options, message):
    with pytest.raises(InputError, match=message):
        demosaic(mosaic, **{"pattern": "RGGB", **options})
