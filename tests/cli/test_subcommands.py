"""The `noise`, `train`, `show`, `inpaint` and `demosaic` subcommands."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ksvd_denoise.dictionaries.model import Dictionary
from ksvd_denoise.io.dictionaries import load_dictionary, save_dictionary

SHORT_TRAINING = "--iterations 2 --patches 2000"


def test_noise_is_reported_as_text_json_and_a_plot(run_cli, read_pixels):
    [record] = run_cli("noise noisy.png --json").records
    assert record["sigma"] == pytest.approx(25, rel=0.2)
    command_result = run_cli("noise noisy.png --plot plot.png")
    assert command_result.stdout.startswith("noisy.png: sigma 2")
    assert "By channel" in command_result.stdout
    assert "It is white" in command_result.stdout
    curve_colours = {(214, 39, 40), (44, 160, 44), (31, 119, 180)}
    plot_area = read_pixels("plot.png")[:, 100:580]
    assert curve_colours <= set(map(tuple, plot_area.reshape(-1, 3).tolist()))


def test_noise_reports_none_for_a_constant_image(run_cli):
    Image.new("L", (32, 32), 7).save("constant.png")
    assert "No noise was detected" in run_cli("noise constant.png --plot plot.png").stdout
    assert Path("plot.png").exists()


def test_noise_continues_after_an_invalid_file(run_cli):
    command_result = run_cli("noise gone.png noisy.png --json")
    assert command_result.has_error("gone.png")
    assert [record["status"] for record in command_result.records] == ["failed", "ok"]


@pytest.mark.parametrize("pursuit", ["omp", "mp", "bp"])
def test_trained_dictionary_denoises(run_cli, compute_psnr, pursuit):
    command_line = "train grey_clean.png clean.png -o d.npz --atoms 64 --patch-size 6"
    command_result = run_cli(f"{command_line} {SHORT_TRAINING} --pursuit {pursuit}")
    assert "64 grey atoms of 6x6 pixels" in command_result.stderr
    assert load_dictionary("d.npz").training["pursuit"] == pursuit
    assert run_cli("grey_noisy.png -o out.png --dictionary d.npz --sigma 25").status == 0
    input_psnr = compute_psnr("grey_noisy.png", "grey_clean.png")
    assert compute_psnr("out.png", "grey_clean.png") > input_psnr + 5

    # The default preset removes noise with any atoms. `classic` shows their quality.
    random_atoms = np.random.default_rng(0).standard_normal((64, 36))
    save_dictionary(Dictionary(random_atoms, (6, 6)), "random.npz")
    for name in "d", "random":
        command_line = f"grey_noisy.png -o {name}.png --dictionary {name}.npz --sigma 25"
        assert run_cli(command_line, "--preset", "classic").status == 0
    random_psnr = compute_psnr("random.png", "grey_clean.png")
    assert compute_psnr("d.png", "grey_clean.png") > random_psnr + 1


def test_train_continues_from_a_dictionary(run_cli):
    assert (
        run_cli(f"train clean.png -o a.npz --atoms 40 --patch-size 4 {SHORT_TRAINING}").status == 0
    )
    assert run_cli(f"train noisy.png -o b.npz --dictionary a.npz {SHORT_TRAINING}").status == 0
    initial, continued = load_dictionary("a.npz"), load_dictionary("b.npz")
    assert initial.patches.shape == continued.patches.shape == (40, 3, 4, 4)
    assert (initial.atoms != continued.atoms).any()
    correlations = (initial.atoms * continued.atoms).sum(axis=1)
    assert np.median(abs(correlations)) > 0.8


def test_train_reports_invalid_files_and_uses_the_rest(run_cli):
    assert run_cli("train gone.png -o d.npz").has_error("gone.png")
    assert not Path("d.npz").exists()
    assert run_cli(f"train gone.png grey_clean.png -o d.npz --atoms 16 {SHORT_TRAINING}").has_error(
        "gone.png"
    )
    assert len(load_dictionary("d.npz").atoms) == 16


def test_show_draws_each_atom_upright(run_cli, read_pixels):
    save_dictionary(Dictionary(np.array([[1, 0, -1, -1]]), (2, 2)), "d.npz")
    assert run_cli("show d.npz -o atoms.png").status == 0
    np.testing.assert_array_equal(read_pixels("atoms.png")[10::20, 10::20, 0], [[255, 128], [0, 0]])


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("name", ["natural", "trained"])
def test_show_draws_the_builtin_dictionaries(run_cli, read_pixels, name, colour):
    assert run_cli(f"show {name} -o atoms.png" + " --colour" * colour).status == 0
    assert np.ptp(read_pixels("atoms.png"), axis=2).any() == colour


@pytest.fixture
def scratch_mask(read_pixels):
    """A mask of lines, saved as `mask.png`. `damaged.png` is `clean.png` with them in white."""
    scratch_mask = np.zeros((64, 64), bool)
    scratch_mask[20:22] = scratch_mask[:, 40] = True
    Image.fromarray(scratch_mask).save("mask.png")
    Image.fromarray(np.where(scratch_mask[..., None], 255, read_pixels("clean.png"))).save(
        "damaged.png"
    )
    return scratch_mask


def test_inpaint_fills_only_the_mask(run_cli, read_pixels, compute_psnr, scratch_mask):
    [record] = run_cli("inpaint damaged.png --mask mask.png -o out.png --json").records
    assert record["filled_pixels"] == scratch_mask.sum()
    np.testing.assert_array_equal(
        read_pixels("out.png")[~scratch_mask], read_pixels("clean.png")[~scratch_mask]
    )
    assert compute_psnr("out.png", "clean.png") > compute_psnr("damaged.png", "clean.png") + 12


def test_inpaint_fills_transparent_pixels_and_makes_them_opaque(run_cli, read_pixels, scratch_mask):
    alpha = np.where(scratch_mask, 0, 255).astype(np.uint8)
    Image.fromarray(np.dstack([read_pixels("damaged.png"), alpha])).save("erased.png")
    run_cli("inpaint damaged.png --mask mask.png -o masked.png")
    assert run_cli("inpaint erased.png -o out.png").status == 0
    np.testing.assert_array_equal(read_pixels("out.png")[..., :3], read_pixels("masked.png"))
    assert (read_pixels("out.png")[..., 3] == 255).all()


@pytest.mark.parametrize(
    ("mask_option", "message"),
    [
        ("", "pass --mask"),
        ("--mask small.png", "mask is 9×5"),
        ("--mask full.png", "clean.png"),
        ("--mask black.png", "black.png: mask is 0 wherever it is not transparent"),
    ],
)
def test_inpaint_rejects_invalid_masks(run_cli, mask_option, message):
    Image.new("L", (9, 5)).save("small.png")
    Image.new("L", (64, 64), 255).save("full.png")
    black_on_transparent = np.eye(64, dtype=np.uint8)[..., None] * np.uint8([0, 0, 0, 255])
    Image.fromarray(black_on_transparent).save("black.png")
    assert run_cli(f"inpaint clean.png -o out.png {mask_option}").has_error(message)
    assert not Path("out.png").exists()


def test_demosaic_restores_colour(run_cli, compute_psnr):
    assert run_cli("demosaic bayer.png --pattern rggb -o out.png").status == 0
    assert compute_psnr("out.png", "clean.png") > 33


def test_demosaic_rejects_a_colour_image(run_cli):
    assert run_cli("demosaic clean.png --pattern RGGB -o out.png").has_error("clean.png")
