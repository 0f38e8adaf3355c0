"""A `--json` line says which dictionary was used, and its options repeat the run."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.raw import encode_noisy_dng
from ksvd_denoise import Dictionary, denoise_file, save_dictionary


@pytest.fixture(autouse=True)
def input_files(working_directory, read_pixels):
    """An image that repeats one random tile, a dictionary of random atoms, and camera raw."""
    rng = np.random.default_rng(0)
    tiles = np.tile(rng.choice([60, 190], (6, 6)), (16, 16))
    Image.fromarray(rng.normal(tiles, 15).clip(0, 255).astype(np.uint8)).save("tiles.png")
    save_dictionary(Dictionary(rng.normal(size=(40, 36)), (6, 6)), "mine.npz")
    Path("shot.dng").write_bytes(encode_noisy_dng(read_pixels("clean.png"), 1000, 0))


@pytest.mark.parametrize(
    ("arguments", "dictionary", "mode", "used"),
    [
        (
            "noisy.png --strength 0.8 --hot-pixels keep --crop 1,2,30,40",
            "natural",
            "fixed",
            "natural",
        ),
        ("tiles.png --sigma 15", None, "learn", "learned from the image ("),
        ("grey_noisy.png --dictionary mine.npz", "natural", "fixed", "natural"),
        (
            "grey_noisy.png --dictionary mine.npz --mode tune --seed 3",
            "mine.npz",
            "tune",
            "mine.npz, tuned",
        ),
        ("grey_clean.png --mode learn --atoms 20 --sigma 0", "natural", "fixed", "natural"),
        ("shot.dng --preset fast", "natural", "fixed", "natural"),
    ],
)
def test_options_of_a_record_repeat_the_run(run_cli, arguments, dictionary, mode, used):
    [record] = run_cli(f"{arguments} -o first.tif --json").records
    assert record["version"] == version("ksvd-denoise")
    assert (record["dictionary"], record["mode"]) == (dictionary, mode)
    assert record["dictionary_used"].startswith(used)
    is_rejected = "mine.npz" in arguments and dictionary != "mine.npz"
    assert record.get("dictionary_note", "").startswith("mine.npz was not used") == is_rejected
    repeated = denoise_file(record["input"], "second.tif", **record["options"])
    assert Path("second.tif").read_bytes() == Path("first.tif").read_bytes()
    assert repeated["options"] == record["options"]


@pytest.mark.parametrize(
    "arguments",
    [
        "denoise noisy.png --preset fast --noise-region 0,0,32,32 --nodata 7 --quality 60",
        "inpaint damaged.png --mask mask.png --dictionary dct",
        "demosaic bayer.png --pattern GRBG",
    ],
)
def test_options_of_a_record_are_a_config_file(run_cli, arguments):
    [record] = run_cli(f"{arguments} -o first.jpg --json").records
    lines = (f"{name} = {json.dumps(value)}" for name, value in record["options"].items())
    Path("c.toml").write_text("\n".join(lines))
    run_cli(f"{arguments.split()[0]} {record['input']} -o second.jpg --config c.toml")
    assert Path("second.jpg").read_bytes() == Path("first.jpg").read_bytes()


def test_summary_says_why_a_dictionary_was_not_used(run_cli):
    summary = run_cli("grey_noisy.png -o out.png --dictionary mine.npz --preset fast").stderr
    assert "dictionary natural, mine.npz was not used, because " in summary
