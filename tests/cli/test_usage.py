"""Help, usage errors, and output conflicts that are rejected before any processing."""

import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from ksvd_denoise.cli.commands import COMMAND_GROUP
from ksvd_denoise.options import MAX_ATOMS, MAX_PATCH_SIZE


@pytest.mark.parametrize("name", COMMAND_GROUP.commands)
def test_each_command_has_help_with_examples(run_cli, name):
    assert "Examples:\n    ksvd-denoise " in run_cli(f"{name} --help").stdout
    # A substring is not enough: "noise" and "denoise" occur in any help text of this program.
    first_words = [line.split()[0] for line in run_cli("-h").stdout.splitlines() if line.strip()]
    assert name in first_words or name == "denoise"  # The default command is not listed.


def test_version_option_prints_the_package_version(run_cli):
    assert version("ksvd-denoise") in run_cli("--version").stdout


def test_no_arguments_shows_help(run_cli):
    command_result = run_cli("")
    assert command_result.status == 2
    assert "Examples:" in command_result.stderr


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("noisy.png", "--output"),
        ("trian . -o d.npz", "did you mean 'train'?"),
        ("clean -o out.png", "did you mean 'clean.png'?"),
        ("noisy.png -o out.xyz", "'.xyz'"),
        ("noisy.png -o out.heic", "cannot write the file extension '.heic'"),
        ("noisy.png -o out.png --quality 80", "quality=80 needs a lossy format, got PNG"),
        ("noisy.png -o out.jpg --quality 0", "--quality"),
        ("noisy.png -o out", "end a directory with /"),
        ("noisy.png -o out/ --format xyz", "format='xyz'"),
        ("noisy.png -o out.png --format jpg", "contradicts"),
        ("noisy.png -o out.png --sigma -1", "--sigma"),
        ("noisy.png -o out.png --sigma nan", "--sigma"),
        ("noisy.png -o out.png --strength inf", "--strength"),
        ("noisy.png -o out.png --sigma 5 --noise-from clean.png", "not both"),
        ("noisy.png -o out.png --force --skip-existing", "contradict"),
        ("noisy.png -o out.png --comparison figure.pdf", "comparison 'figure.pdf'"),
        ("noisy.png -o - --json", "stdout"),
        ("- -o out/", "stdin"),
        ("noisy.png clean.png -o out.png", "must be a directory"),
        ("--force -o bayer.png clean.png noisy.png", "must be a directory"),
        (". -o out --reference clean.png", "single input"),
        ("train noisy.png -o clean.png --force", ".npz"),
        ("train noisy.png -o d.npz --patch-size 99", f"2<=x<={MAX_PATCH_SIZE}."),
        ("train noisy.png -o d.npz --atoms 0", f"1<=x<={MAX_ATOMS}."),
        ("noise noisy.png clean.png --plot plot.png", "single input"),
        ("demosaic bayer.png -o out.png", "--pattern"),
    ],
)
def test_usage_error_exits_with_status_2_and_writes_no_file(
    run_cli, snapshot_files, command_line, message
):
    files_before = snapshot_files()
    assert run_cli(command_line).has_error(message, status=2)
    assert snapshot_files() == files_before


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("-o clean.png noisy.png", "clean.png: already exists"),
        ("noisy.png -o noisy.png", "noisy.png: is the input"),
        (". -o .", "is the input"),
        ("noisy.png -o clean.png --reference clean.png --force", "clean.png: is also an input"),
        ("noisy.png -o out.png --comparison clean.png", "clean.png: already exists"),
        ("noisy.png -o out.png --comparison noisy.png --force", "is also an input"),
        ("noisy.png -o out.png --comparison out.png", "another output"),
        ("noisy.png -o out.png --save-dictionary old.npz", "old.npz: already exists"),
        ("noisy.png -o nowhere/out.png", "nowhere/out.png: cannot be written"),
        ("noisy.png -o clean.png/out/", "clean.png/out"),
        ("noisy.png sub/noisy.png -o out", "both noisy.png and sub/noisy.png"),
        ("noisy.png sub/noisy.jpg -o out --format tif", "out/noisy.tif: output of both"),
        ("empty -o out", "empty: no images"),
        ("inpaint damaged.png --mask mask.png -o mask.png --force", "is also an input"),
        ("show dct -o clean.png", "already exists"),
        ("noise noisy.png --plot noisy.png --force", "is also an input"),
    ],
)
def test_conflicting_or_unwritable_outputs_are_rejected(
    run_cli, snapshot_files, command_line, message
):
    Path("old.npz").touch()
    Path("empty").mkdir()
    Path("sub").mkdir()
    for name in ("noisy.png", "noisy.jpg"):
        shutil.copy("noisy.png", f"sub/{name}")
    files_before = snapshot_files()
    assert run_cli(command_line).has_error(message)
    assert snapshot_files() == files_before


def test_help_lists_the_common_options_first(run_cli):
    help_text = run_cli("--help").stdout
    fragments = "Common options:", "  --preset", "Noise:", "--jobs"
    offsets = [help_text.index(fragment) for fragment in fragments]
    assert offsets == sorted(offsets)


@pytest.mark.parametrize(
    ("typed_words", "expected_completion"),
    [("--preset b", "best"), ("a.png --keep", "--keep-grain"), ("train --at", "--atoms")],
)
def test_shell_completion_completes_options_and_values(
    run_cli, monkeypatch, typed_words, expected_completion
):
    monkeypatch.setenv("_KSVD_DENOISE_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"ksvd-denoise {typed_words}")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert run_cli("").stdout.split() == [f"plain,{expected_completion}"]
