"""Option values from `--config` and from environment variables."""

import shutil
from pathlib import Path

import pytest

COPY = "noisy.png -o out.png --sigma 0 --json"


def test_command_line_overrides_variables_and_those_the_file(run_cli, monkeypatch):
    Path("c.toml").write_text('preset = "best"\nstrength = 2\nkeep-grain = 0.5\nneighbours = 1')
    monkeypatch.setenv("KSVD_DENOISE_CONFIG", "c.toml")
    monkeypatch.setenv("KSVD_DENOISE_PRESET", "fast")
    monkeypatch.setenv("KSVD_DENOISE_STRENGTH", "3")
    options = run_cli(f"{COPY} --strength 4").records[0]["options"]
    assert options.items() >= {"preset": "fast", "strength": 4, "keep_grain": 0.5}.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(run_cli, encoding):
    text = 'keep_grain = 0.5\r\ncolor-strength = "2"\r\ncrop = [1, 2, 30, 40]\r\njson = true\r\n'
    Path("c.toml").write_bytes(text.encode(encoding))
    options = run_cli("noisy.png -o out.png --sigma 0 --config c.toml").records[0]["options"]
    expected = {"keep_grain": 0.5, "colour_strength": 2, "crop": [1, 2, 30, 40]}
    assert options.items() >= expected.items()


@pytest.mark.parametrize(
    ("value", "region_count"),
    [('"0,0,16,16"', 1), ("[0, 0, 16, 16]", 1), ('[[0, 0, 16, 16], "0,0,16,16"]', 2)],
)
def test_repeated_option_takes_one_value_or_a_list(run_cli, value, region_count):
    Path("c.toml").write_text(f"noise_region = {value}\nstrength = 0")
    [record] = run_cli("noisy.png -o out.png --json --config c.toml").records
    assert record["options"]["noise_region"] == [[0, 0, 16, 16]] * region_count


def test_paths_are_relative_to_the_config_file(run_cli):
    Path("project").mkdir()
    shutil.copy("clean.png", "project/truth.png")
    text = 'output = "out/"\nreference = "truth.png"\ndictionary = "dct"'
    Path("project/c.toml").write_text(text)
    [record] = run_cli("noisy.png --sigma 0 --json --config project/c.toml").records
    assert (record["output"], record["dictionary"]) == ("project/out/noisy.png", "dct")
    assert record["psnr"] == record["input_psnr"]


@pytest.mark.parametrize(
    ("text", "message", "status"),
    [
        ("strenght = 1", "c.toml: unknown key 'strenght' for denoise; did you mean 'strength'?", 2),
        ("[denoise]\nmask = 'm.png'", "unknown key 'mask'", 2),
        ("config = 'c.toml'", "unknown key 'config'", 2),
        ("jobs = 2.5", "c.toml: Invalid value for '-j' / '--jobs'", 2),
        ("force = 'perhaps'", "c.toml: Invalid value for '-f' / '--force'", 2),
        ("strength = true", "strength must be a string or a number", 2),
        ("preset = ['fast']", "preset must be a string or a number", 2),
        ("keep-grain = 0\nkeep_grain = 1", "a second time", 2),
        ("preset = fast", "c.toml: invalid TOML", 1),
    ],
)
def test_invalid_config_is_one_error(run_cli, text, message, status):
    Path("c.toml").write_text(text)
    assert run_cli(f"{COPY} --config c.toml").has_error(message, status)


def test_invalid_variable_is_named(run_cli, monkeypatch):
    monkeypatch.setenv("KSVD_DENOISE_PRESET", "quick")
    assert run_cli(COPY).has_error("KSVD_DENOISE_PRESET: Invalid value", status=2)


def test_command_line_cancels_flags_and_alternatives_of_the_file(run_cli):
    Path("c.toml").write_text("force = true\nsigma = 0\nstrength = 0")
    command_line = "noisy.png -o clean.png --json --config c.toml"
    assert run_cli(f"{command_line} --no-force").has_error("already exists")
    assert run_cli(f"{command_line} --skip-existing").records[0]["status"] == "skipped"
    assert run_cli(f"{command_line} --noise-from noisy.png").records[0]["sigma"] > 10


def test_variables_and_tables_apply_to_their_own_command(run_cli, monkeypatch):
    monkeypatch.setenv("KSVD_DENOISE_FORCE", "1")
    assert run_cli("show dct -o clean.png").has_error("already exists")
    assert run_cli("inpaint damaged.png -o clean.png").has_error("already exists")
    monkeypatch.setenv("KSVD_DENOISE_INPAINT_FORCE", "1")
    monkeypatch.setenv("KSVD_DENOISE_QUIET", "1")
    Path("c.toml").write_text("[inpaint]\nmask = 'mask.png'\n[denoise]\nsigma = 0")
    for command in "inpaint", "denoise":
        result = run_cli(f"{command} damaged.png -o clean.png --config c.toml")
        assert (result.status, result.stderr) == (0, "")
