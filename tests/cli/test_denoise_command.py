"""The `denoise` command on a single input."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from ksvd_denoise import denoise, estimate_noise


@pytest.mark.parametrize("prefix", ["", "grey_"])
def test_default_options_remove_noise(run_cli, compute_psnr, prefix):
    command_result = run_cli(f"{prefix}noisy.png -o out.png")
    assert (command_result.status, command_result.stdout) == (0, "")
    assert command_result.stderr.splitlines()[-1].startswith(
        f"{prefix}noisy.png -> out.png: sigma "
    )
    assert "\r" not in command_result.stderr
    reference = f"{prefix}clean.png"
    assert compute_psnr("out.png", reference) > compute_psnr(f"{prefix}noisy.png", reference) + 6


def test_options_match_the_library(run_cli, read_pixels):
    command_line = (
        "noisy.png -o out.png --sigma 20 --strength 1.2 --preset fast --dictionary dct -q -j 1"
    )
    assert run_cli(command_line, "--mode", "tune").stderr == ""
    options = {"strength": 1.2, "preset": "fast", "dictionary": "dct", "mode": "tune"}
    expected = denoise(read_pixels("noisy.png"), 20, channel_axis=-1, **options)
    np.testing.assert_array_equal(read_pixels("out.png"), expected)


def test_sigma_zero_leaves_pixels_unchanged(run_cli, read_pixels):
    [record] = run_cli("noisy.png -o out.png --sigma 0 --reference noisy.png --json").records
    np.testing.assert_array_equal(read_pixels("out.png"), read_pixels("noisy.png"))
    assert (record["psnr"], record["ssim"]) == (None, 1)


def test_reference_metrics_match_the_written_pixels(run_cli, compute_psnr):
    [record] = run_cli("noisy.png -o out.png --reference clean.png --json").records
    assert record["psnr"] == pytest.approx(compute_psnr("out.png", "clean.png"), abs=1e-3)
    assert record["input_psnr"] == pytest.approx(compute_psnr("noisy.png", "clean.png"), abs=1e-3)
    assert 0.6 < record["ssim"] < 1
    summary = run_cli("noisy.png -o out.png --reference clean.png --force").stderr
    assert f"PSNR {record['psnr']:.2f} dB" in summary


def test_comparison_contains_input_and_result(run_cli, read_pixels):
    assert run_cli("noisy.png -o out.png --comparison comparison.png").status == 0
    figure = read_pixels("comparison.png")
    assert read_pixels("noisy.png")[30].tobytes() in figure.tobytes()
    assert read_pixels("out.png")[30].tobytes() in figure.tobytes()


def test_saved_dictionary_gives_similar_quality_in_the_default_preset(run_cli, compute_psnr):
    assert run_cli("grey_noisy.png -o a.png --mode tune --save-dictionary d.npz").status == 0
    assert run_cli("grey_noisy.png -o b.png --dictionary d.npz").status == 0
    assert compute_psnr("b.png", "grey_clean.png") == pytest.approx(
        compute_psnr("a.png", "grey_clean.png"), abs=0.3
    )


def test_saved_dictionary_reproduces_the_result(run_cli, read_pixels):
    """Only `classic` uses a dictionary file in the same way as a dictionary that it tuned."""
    Image.fromarray(np.tile(read_pixels("grey_noisy.png"), (2, 2))).save("input.png")
    command_line = "input.png --preset classic"
    assert run_cli(f"{command_line} -o tuned.png --mode tune --save-dictionary d.npz").status == 0
    assert run_cli(f"{command_line} -o reused.png --dictionary d.npz").status == 0
    assert run_cli(f"{command_line} -o untuned.png --mode fixed").status == 0
    np.testing.assert_array_equal(read_pixels("reused.png"), read_pixels("tuned.png"))
    assert (read_pixels("reused.png") != read_pixels("untuned.png")).any()


@pytest.mark.parametrize("mode", ["fixed", "tune"])
def test_saving_the_dictionary_does_not_change_the_result(run_cli, read_pixels, mode):
    run_cli(f"noisy.png -o a.png --mode {mode}")
    run_cli(f"noisy.png -o b.png --mode {mode} --save-dictionary d.npz")
    np.testing.assert_array_equal(read_pixels("a.png"), read_pixels("b.png"))


def test_grey_stored_as_rgb_stays_grey(run_cli, read_pixels):
    Image.fromarray(np.dstack([read_pixels("grey_noisy.png")] * 3)).save("rgb.png")
    run_cli("rgb.png -o out.png")
    run_cli("grey_noisy.png -o grey.png")
    np.testing.assert_array_equal(read_pixels("out.png"), np.dstack([read_pixels("grey.png")] * 3))


def test_small_magnitude_floats_with_nan_are_denoised_and_scored(run_cli, read_pixels):
    clean, noisy = (
        read_pixels(f"grey_{name}.png") * np.float32(1e-25) for name in ("clean", "noisy")
    )
    noisy[10:14, 10:30] = np.nan
    tifffile.imwrite("clean.tif", clean)
    tifffile.imwrite("noisy.tif", noisy)
    [record] = run_cli("noisy.tif -o out.tif --reference clean.tif --json").records
    result = tifffile.imread("out.tif").astype(float)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(noisy))
    rms_error = np.sqrt(np.nanmean((result - clean) ** 2))
    assert record["psnr"] == pytest.approx(20 * np.log10(np.ptp(clean) / rms_error), abs=0.1)
    assert record["psnr"] > record["input_psnr"] + 5


def test_noise_from_accepts_an_image(run_cli):
    [noise_record] = run_cli("noise noisy.png --json").records
    [record] = run_cli("clean.png -o out.png --noise-from noisy.png --json").records
    assert record["sigma"] == pytest.approx(noise_record["sigma"], rel=1e-3)


def test_force_allows_denoising_in_place(run_cli, read_pixels):
    run_cli("noisy.png -o out.png")
    assert run_cli("noisy.png -o noisy.png --force").status == 0
    np.testing.assert_array_equal(read_pixels("noisy.png"), read_pixels("out.png"))


def test_alpha_and_fully_transparent_pixels_are_preserved(run_cli, read_pixels):
    rgba = np.dstack([read_pixels("noisy.png"), np.full((64, 64), 200, np.uint8)])
    rgba[:16, :, 3] = 0
    Image.fromarray(rgba).save("rgba.png")
    assert run_cli("rgba.png -o out.png --sigma 25").status == 0
    result = read_pixels("out.png")
    np.testing.assert_array_equal(result[..., 3], rgba[..., 3])
    np.testing.assert_array_equal(result[:16], rgba[:16])
    assert (result[16:] != rgba[16:]).any()


@pytest.fixture
def stack(read_pixels):
    """The clean plane and the pixels of `stack.tif`: 3 slices of 2 channels, σ 60 and 240."""
    clean = 1000 + 10.0 * read_pixels("grey_clean.png")
    noise = np.random.default_rng(0).standard_normal((3, 2, 64, 64))
    pixels = (clean + noise * np.reshape([60, 240], (2, 1, 1))).clip(0).astype(np.uint16)
    tifffile.imwrite("stack.tif", pixels, imagej=True, metadata={"axes": "ZCYX"})
    return clean, pixels


def test_each_channel_of_a_stack_has_its_own_noise_model(run_cli, stack):
    clean, noisy = stack
    sigmas = [record["sigma"] for record in run_cli("noise stack.tif --json").records]
    assert sigmas == pytest.approx([60, 240], rel=0.3)
    assert run_cli("stack.tif -o out.tif --comparison comparison.png").status == 0
    result = tifffile.imread("out.tif")
    assert (result.shape, result.dtype) == (noisy.shape, noisy.dtype)
    assert ((result - clean).std(axis=(2, 3)) < 0.85 * (noisy - clean).std(axis=(2, 3))).all()


def test_planes_of_a_stack_use_one_noise_model(run_cli, stack):
    _, pixels = stack
    assert run_cli("stack.tif -o out.tif --neighbours 0 --hot-pixels keep").status == 0
    planes = pixels[:, 1]
    expected = denoise(planes[2], noise=estimate_noise(planes), hot_pixels="keep")
    # The order of float32 operations differs between a stack and a plane, which affects rounding.
    assert not np.allclose(denoise(planes[2], hot_pixels="keep"), expected, rtol=0, atol=1)
    np.testing.assert_allclose(tifffile.imread("out.tif")[2, 1], expected, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("nosy.png -o out.png", "nosy.png: no such file; did you mean noisy.png?"),
        ("truncated.png -o out.png", "truncated.png: damaged"),
        ("stack.tif -o out.png", "stack.tif: PNG cannot store a stack"),
        ("stack.tif -o out.tif --save-dictionary d.npz", "the image has 2 series"),
        ("stack.tif -o out.tif --noise-from grey_noisy.png", "noise_from is uint8"),
        ("noisy.png -o out.png --max-pixels 100", "exceeds max_pixels=100"),
        ("noisy.png -o out.png --reference grey_clean.png", "grey_clean.png: reference is 64×64×1"),
        ("noisy.png -o out.png --dictionary clean.png", "clean.png: not a dictionary"),
        ("noisy.png -o out.png --dictionary gone.npz", "gone.npz: no such file"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_no_file(
    run_cli, snapshot_files, stack, command_line, message
):
    Path("truncated.png").write_bytes(Path("noisy.png").read_bytes()[:5000])
    files_before = snapshot_files()
    assert run_cli(command_line).has_error(message)
    assert snapshot_files() == files_before


def test_control_characters_in_file_names_are_escaped(run_cli):
    assert run_cli("-o out.png", "a\x1b[2J\n.png").has_error(r"a\x1b[2J\n.png: no such file")
