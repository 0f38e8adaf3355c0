"""`noise_region`: the noise that is measured in featureless regions, and the rejected regions."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter

from benchmarks.raw import encode_noisy_dng
from ksvd_denoise import Denoiser, InputError, denoise, denoise_file, estimate_noise

REGION = 0, 0, 64, 64


def create_grain(shape, width, seed=0):
    """Return Gaussian noise of sigma 1 that is blurred by `width` pixels along the last axes."""
    grain = gaussian_filter(np.random.default_rng(seed).normal(size=shape), width, axes=(-2, -1))
    return grain / grain.std()


def create_scene():
    """Return a 128×128 image with a curved gradient in `REGION`, and squares to the right of it."""
    y, x = np.indices((128, 128))
    return 60 + y / 2 + x**2 / 200 + 60 * (x >= 64) * ((x // 32 + y // 32) % 2)


@pytest.mark.parametrize("size", [16, 23, 64])
def test_white_noise_is_measured_without_the_trend(size):
    noisy = create_scene() + 2 * create_grain((24, 128, 128), 0)
    model = estimate_noise(noisy, noise_region=(0, 0, size, size))
    assert model.sigma == pytest.approx(2, rel=0.05)
    assert model.is_white and not model.depends_on_brightness


def test_coarse_grain_is_measured_and_removed():
    clean = create_scene()
    noisy = clean + 6 * create_grain(clean.shape, 1.5)
    model = estimate_noise(noisy, noise_region=REGION)
    assert model.sigma == pytest.approx(6, rel=0.15)
    assert model.spectrum[0, 1] > 20 * model.spectrum[0, 5]
    result = denoise(noisy, noise_region=REGION)
    assert np.std(result - clean) < 3
    np.testing.assert_array_equal(result, denoise(noisy, noise=model))
    assert Denoiser.fit([noisy], noise_region=[REGION]).noise.as_dict() == model.as_dict()


def test_sigma_includes_grain_that_is_as_large_as_a_block():
    grain = 6 * create_grain((384, 384), 3)
    assert estimate_noise(grain, noise_region=(0, 0, 384, 384)).sigma == pytest.approx(6, rel=0.06)


def test_regions_of_different_intensity_give_the_variance_curve():
    rng, clean = np.random.default_rng(0), np.repeat([[20.0, 100, 200, 400]], 64, axis=1)
    clean, regions = clean.repeat(64, axis=0), [REGION, (128, 0, 64, 64)]
    model = estimate_noise(rng.poisson(clean), noise_region=regions)
    levels = [20, 100, 200, 400]
    sigmas = np.interp(levels, model.levels[0], model.sigmas[0])
    np.testing.assert_allclose(sigmas, np.sqrt(levels), rtol=0.06)
    assert not estimate_noise(rng.normal(clean, 5), noise_region=regions).depends_on_brightness


def test_luma_grain_is_measured_in_the_first_opponent_channel():
    noise = 5 * create_grain((128, 128), 1) + create_grain((3, 128, 128), 0, seed=1)
    model = estimate_noise(100 + noise, channel_axis=0, channels="rgb", noise_region=REGION)
    np.testing.assert_allclose(model.sigma * model.spectrum[1:], 1, rtol=0.06)
    assert model.sigma == pytest.approx(26**0.5, rel=0.1)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_missing_values_and_scale_do_not_bias_the_measurement(scale):
    noisy = scale * (create_scene() + 3 * create_grain((128, 128), 0))
    noisy[np.random.default_rng(1).random(noisy.shape) < 0.3] = np.nan
    assert estimate_noise(noisy, noise_region=REGION).sigma / scale == pytest.approx(3, rel=0.05)


def test_constant_region_means_no_noise():
    image = create_scene()
    image[:64, :64] = 7.3
    np.testing.assert_array_equal(denoise(image, noise_region=REGION), image)


def test_command_uses_the_reported_model_for_a_stack(run_cli):
    clean = create_scene()[:64, :96]
    noisy = np.float32(clean + 6 * create_grain((5, 64, 96), 1.5))
    tifffile.imwrite("stack.tif", noisy)
    options = "--noise-region 0,0,64,32 --noise-region 0,32,64,32 --json"
    [report] = run_cli(f"noise stack.tif {options}").records
    [record] = run_cli(f"stack.tif -o out.tif --preset fast {options}").records
    assert record["sigma"] == pytest.approx(report["sigma"]) == pytest.approx(6, rel=0.15)
    assert np.std(tifffile.imread("out.tif") - clean) < 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_region": (0, 0, 15, 40)}, "noise_region=0,0,15,40 is too small"),
        ({"noise_region": [REGION, (60, 0, 16, 16)]}, "60,0,16,16 is not within the 64×64 image"),
        ({"noise_region": (-1, 0, 16, 16)}, "noise_region=-1,0,16,16 is not within"),
        ({"noise_region": (0, 0, 16)}, "noise_region must be four integers"),
        ({"noise_region": "0,0,16,16"}, "noise_region must be four integers"),
        ({"noise_region": 5}, "noise_region must be four integers"),
        ({"noise_region": REGION, "sigma": 3}, "sigma=3 or noise_region=0,0,64,64, not both"),
        ({"noise_region": REGION, "noise": "model"}, "noise or noise_region=0,0,64,64, not both"),
        ({"noise_region": REGION, "noise_from": "a.png"}, "noise_region=0,0,64,64 or noise_from"),
    ],
)
def test_invalid_regions_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        denoise_file("noisy.png", "out.png", **options)


def test_region_of_missing_values_is_rejected():
    image = create_scene()
    image[:64, :64] = np.nan
    with pytest.raises(InputError, match="noise_region=0,0,64,64 has fewer than 128 valid pixels"):
        estimate_noise(image, noise_region=REGION)


@pytest.mark.parametrize("command", ["noise noisy.png", "noisy.png -o out.png"])
def test_commands_reject_invalid_regions(run_cli, command):
    assert run_cli(f"{command} --noise-region 0,0,8,8").has_error("too small", status=2)
    assert run_cli(f"{command} --noise-region 0,0").has_error("four integers", status=2)
    assert run_cli(f"{command} --noise-region 0,0,65,64").has_error("not within")


@pytest.mark.parametrize("command", ["noise shot.dng", "shot.dng -o out.tif"])
def test_camera_raw_is_rejected(run_cli, read_pixels, command):
    Path("shot.dng").write_bytes(encode_noisy_dng(read_pixels("clean.png"), 500, seed=0))
    result = run_cli(f"{command} --noise-region 0,0,32,32")
    assert result.has_error("noise_region=0,0,32,32 does not apply to camera raw")
