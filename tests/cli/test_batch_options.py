"""`--suffix`, `--dry-run`, `--preserve-times`, a directory of references, and GIF in a batch."""

import os
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from ksvd_denoise import denoise_file


@pytest.fixture(autouse=True)
def input_tree(working_directory):
    Path("shots/day").mkdir(parents=True)
    for name in "a.png", "b.v2.png", "day/c.png":
        shutil.copy("grey_noisy.png", f"shots/{name}")


def list_files(directory):
    paths = Path(directory).rglob("*")
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())


@pytest.mark.parametrize("rerun_flag", ["--force", "--skip-existing"])
def test_second_run_with_suffix_ignores_the_results_of_the_first(run_cli, rerun_flag):
    expected = ["a.png", "a_dn.tif", "b.v2.png", "b.v2_dn.tif", "day/c.png", "day/c_dn.tif"]
    for flag in "", rerun_flag:
        assert run_cli(f"shots -r --suffix _dn --format tif --sigma 0 {flag}").status == 0
        assert list_files("shots") == expected
    assert run_cli("shots --suffix _dn --format tif").has_error("a_dn.tif: already exists")


def test_named_input_is_a_result_only_if_its_original_is_an_input(run_cli):
    run_cli("shots/a.png --suffix _dn --sigma 0")
    pair = run_cli("shots/a.png shots/a_dn.png --suffix _dn --force --dry-run")
    assert pair.stdout == "shots/a.png -> shots/a_dn.png\n"
    assert "ignored 1 of the inputs" in pair.stderr
    assert run_cli("shots/a_dn.png --suffix _dn --dry-run").stdout.endswith("a_dn_dn.png\n")


def test_original_whose_stem_ends_with_the_suffix_is_denoised(run_cli):
    expected = ["a.png", "a2.png", "b.v2.png", "b.v22.png", "day/c.png"]
    for _ in range(2):
        assert run_cli("shots --suffix 2 --sigma 0 --force").status == 0
        assert list_files("shots") == expected


def test_empty_argument_is_not_the_current_directory(run_cli):
    assert run_cli("--suffix _dn --dry-run", "").has_error("the path is empty", status=2)


def test_default_suffix_does_not_rename_a_named_output(run_cli, monkeypatch):
    monkeypatch.setenv("KSVD_DENOISE_SUFFIX", "_dn")
    assert run_cli("noisy.png -o out.png --dry-run").stdout == "noisy.png -> out.png\n"
    assert run_cli("noisy.png -o out/ --dry-run").stdout == "noisy.png -> out/noisy_dn.png\n"


def test_suffix_ignores_no_input_if_the_results_go_elsewhere(run_cli):
    assert run_cli("shots -o out --suffix 2 --sigma 0").status == 0
    assert list_files("out") == ["a2.png", "b.v22.png"]


def test_suffix_precedes_a_compound_extension(run_cli):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    tifffile.imwrite("x.ome.tif", pixels)
    nibabel.save(nibabel.Nifti1Image(pixels, np.eye(4)), "y.nii.gz")
    assert run_cli("x.ome.tif y.nii.gz --suffix -dn --sigma 0").status == 0
    assert tifffile.imread("x-dn.ome.tif").shape == nibabel.load("y-dn.nii.gz").shape == (8, 8)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("shots --suffix /x", "path separator"),
        ("- --suffix _dn", "stdin has no name"),
        ("shots -o out --residual r.tif", "single input"),
        ("noisy.png -o out.png --residual r.png", "PNG cannot store float32"),
        ("- -o out.png --series", "--series cannot be used"),
    ],
)
def test_contradictory_options_are_usage_errors(run_cli, command_line, message):
    assert run_cli(command_line).has_error(message, status=2)


@pytest.mark.parametrize(
    "command", ["inpaint damaged.png --mask mask.png", "demosaic bayer.png --pattern RGGB"]
)
def test_other_commands_take_suffix_and_preserve_times(run_cli, command):
    source = Path(command.split()[1])
    os.utime(source, (1e9, 1e9))
    assert run_cli(f"{command} --suffix _x --preserve-times").status == 0
    assert source.with_stem(f"{source.stem}_x").stat().st_mtime == 1e9


@pytest.mark.parametrize("destination", ["out.tif", "noisy.png"])
def test_preserve_times_copies_the_modification_time(destination):
    os.utime("noisy.png", ns=(0, mtime_ns := 1_234_567_890_123_456_000))
    denoise_file("noisy.png", destination, sigma=0, overwrite=True, preserve_times=True)
    assert Path(destination).stat().st_mtime_ns == mtime_ns
    denoise_file("noisy.png", destination, sigma=0, overwrite=True)
    assert Path(destination).stat().st_mtime_ns > mtime_ns


def test_dry_run_prints_the_plan_and_touches_nothing(run_cli, working_directory):
    for directory in working_directory, "shots":
        os.utime(directory, (1e9, 1e9))
    result = run_cli("shots -r -o out/new --format tif --dry-run")
    assert result.status == 0
    assert result.stdout.splitlines() == [
        f"shots/{stem}.png -> out/new/{stem}.tif" for stem in ("a", "b.v2", "day/c")
    ]
    result = run_cli("shots/a.png --suffix _dn --residual r.npy --dry-run")
    assert result.stdout == "shots/a.png -> shots/a_dn.png\nshots/a.png -> r.npy\n"
    assert run_cli("shots -o shots -f --dry-run --json").records[0]["status"] == "planned"
    assert working_directory.stat().st_mtime == Path("shots").stat().st_mtime == 1e9


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("noisy.png -o clean.png", "already exists"),
        ("gone.png -o out.png", "gone.png: no such file"),
        ("noisy.png -o nowhere/out.png", "cannot be written"),
        ("shots -o clean.png/out/", "cannot be written"),
    ],
)
def test_dry_run_reports_what_a_real_run_rejects(run_cli, command_line, message):
    assert run_cli(f"{command_line} --dry-run").has_error(message)


def test_reference_directory_gives_mean_scores(run_cli, compute_psnr):
    Path("truth/day").mkdir(parents=True)
    Image.open("grey_clean.png").save("truth/a.tif")
    Image.open("grey_clean.png").rotate(180).save("truth/day/c.png")
    result = run_cli("shots -r -o out --reference truth --preset fast")
    assert result.has_error("truth/b.v2.png: no such file")
    pairs = ("out/a.png", "truth/a.tif"), ("out/day/c.png", "truth/day/c.png")
    match = re.search(r"mean PSNR (\S+) dB .*, mean SSIM (\S+)\n\Z", result.stderr)
    assert float(match[1]) == pytest.approx(np.mean([compute_psnr(*x) for x in pairs]), abs=0.01)
    ssims = list(map(float, re.findall(r", SSIM ([-\d.]+)", result.stderr)))
    assert float(match[2]) == pytest.approx(np.mean(ssims), abs=2e-4)
    assert run_cli("shots -o truth --reference truth --format tif -f").has_error("also an input")


def test_gif_becomes_png_unless_it_is_opaque_grey(run_cli, read_pixels):
    Path("gifs").mkdir()
    Image.open("noisy.png").save("gifs/colour.gif")
    Image.open("grey_noisy.png").save("gifs/grey.gif")
    Image.open("grey_noisy.png").save("gifs/holes.gif", transparency=0)
    assert run_cli("gifs -o out --sigma 0").status == 0
    assert list_files("out") == ["colour.png", "grey.gif", "holes.png"]
    expected = np.array(Image.open("gifs/colour.gif").convert("RGB"))
    np.testing.assert_array_equal(read_pixels("out/colour.png"), expected)
