"""`--series` gives each frame its plane of the denoised stack, and `--along` selects the axis."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from ksvd_denoise import denoise
from ksvd_denoise.pipeline.frames import FrameSequence

NAMES = [f"t{number}.tif" for number in range(7, 16)]
FLAGS = "--sigma 20 --preset fast --neighbours 1 --json"
OPTIONS = {"sigma": 20, "preset": "fast", "neighbours": 1}


@pytest.fixture
def frames(read_pixels, monkeypatch):
    """A drifting scene in `frames/`, which is processed in slabs of at most 3 planes."""
    monkeypatch.setattr("ksvd_denoise.restoration.tiling.SLAB_PLANE_RANGE", (3, 3))
    monkeypatch.setattr("ksvd_denoise.restoration.tiling.MAX_TILE_VALUES", 6 * 32**2)
    scene = read_pixels("grey_clean.png")
    stack = np.random.default_rng(0).normal([scene[:32, x : x + 32] for x in range(9)], 20)
    stack = np.uint16(stack + 200)
    Path("frames").mkdir()
    for name, frame in zip(NAMES, stack, strict=True):
        tifffile.imwrite(f"frames/{name}", frame, description=f"frame {name}", metadata=None)
    return stack


def read_frames(directory, names=NAMES):
    return np.array([tifffile.imread(Path(directory, name)) for name in names])


@pytest.mark.parametrize("output", ["out", "frames"])
def test_frames_equal_the_denoised_stack_and_keep_their_metadata(run_cli, frames, output):
    records = run_cli(f"frames -o {output} --series --force {FLAGS}").records
    assert [(record["output"], record["along"]) for record in records] == [
        (f"{output}/{name}", "t") for name in NAMES
    ]
    expected = denoise(frames, **OPTIONS)
    assert (expected != denoise(frames, **OPTIONS | {"neighbours": 0})).any()
    np.testing.assert_array_equal(read_frames(output), expected)
    assert sorted(path.name for path in Path(output).iterdir()) == sorted(NAMES)
    with tifffile.TiffFile(f"{output}/t10.tif") as file:
        assert file.pages[0].description == "frame t10.tif"


def test_resumed_series_has_the_same_results(run_cli, frames):
    run_cli(f"frames -o out --series {FLAGS}")
    expected = read_frames("out")
    Path("out/t15.tif").unlink()
    Path("out/t14.tif").write_text("kept")
    records = run_cli(f"frames -o out --series --skip-existing {FLAGS}").records
    assert [record["status"] for record in records] == ["skipped"] * 8 + ["ok"]
    np.testing.assert_array_equal(tifffile.imread("out/t15.tif"), expected[-1])
    assert Path("out/t14.tif").read_text() == "kept"


def test_frames_are_written_before_the_last_is_read(run_cli, frames, monkeypatch):
    output_counts, read_plane = {}, FrameSequence.read_plane

    def record_output_count(self, index):
        output_counts[index] = len(list(Path("out").glob("t*")))
        return read_plane(self, index)

    monkeypatch.setattr(FrameSequence, "read_plane", record_output_count)
    run_cli(f"frames -o out --series {FLAGS}")
    assert output_counts[8] == 6


def test_damaged_and_different_frames_do_not_affect_the_others(run_cli, frames):
    Path("frames/t9.tif").write_bytes(Path("frames/t9.tif").read_bytes()[:1000])
    Image.open("noisy.png").save("frames/t11 overview.tif")
    result = run_cli(f"frames -o out --series {FLAGS}")
    assert result.has_error("frames/t9.tif: ")
    expected = denoise(np.delete(frames, 2, axis=0), **OPTIONS)
    np.testing.assert_array_equal(read_frames("out", NAMES[:2] + NAMES[3:]), expected)
    assert result.records[-1]["output"] == "out/t11 overview.tif"
    assert result.records[-1]["note"].startswith("denoised alone")


def test_error_of_the_whole_series_fails_each_frame(run_cli, frames):
    records = run_cli(f"frames -o out --series --crop 0,0,40,40 {FLAGS}").records
    assert [record["error"] for record in records] == [
        f"frames/{name}: crop=0,0,40,40 is not within the 32×32 image" for name in NAMES
    ]
    assert not any(Path("out").iterdir())


def test_hot_pixels_are_counted_in_their_own_frame(run_cli, frames):
    frames[4, 10, 10] = 5000
    tifffile.imwrite(f"frames/{NAMES[4]}", frames[4])
    records = run_cli(f"frames -o out --series --hot-pixels remove {FLAGS}").records
    assert [record["hot_pixels"] for record in records] == [0, 0, 0, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("along", ["t", "z"])
def test_along_selects_the_axis_of_a_file_a_series_and_an_array(run_cli, frames, along):
    volume = frames[:8].reshape(4, 2, 32, 32)
    stacks = volume if along == "t" else volume.swapaxes(0, 1)
    expected = np.stack(
        [denoise(stacks[:, i], along="z", **OPTIONS) for i in range(stacks.shape[1])], 1
    )
    expected = expected if along == "t" else expected.swapaxes(0, 1)
    np.testing.assert_array_equal(denoise(volume, along=along, **OPTIONS), expected)

    tifffile.imwrite("in.tif", volume, imagej=True, metadata={"axes": "TZYX"})
    [record] = run_cli(f"in.tif -o out.tif --along {along} {FLAGS}").records
    assert record["along"] == record["axis_used"] == along
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)

    for name, stack in zip(NAMES[:4], volume, strict=True):
        tifffile.imwrite(name, stack, imagej=True, metadata={"axes": "ZYX"})
    run_cli(f"-o out --series --along {along} {FLAGS}", *sorted(NAMES[:4]))
    np.testing.assert_array_equal(read_frames("out", NAMES[:4]), expected)


def test_summary_names_the_axis_and_an_absent_axis_is_rejected(run_cli, frames):
    tifffile.imwrite("in.tif", frames[:3], imagej=True, metadata={"axes": "TYX"})
    command_line = "in.tif -o out.tif --force --preset fast"
    assert ", along t, " in run_cli(command_line).stderr
    assert ", each plane alone, " in run_cli(f"{command_line} --neighbours 0").stderr
    assert run_cli(f"{command_line} --along z").has_error("only stack axis is t")
