"""`denoise_file` does to a file what the command does, and both agree with `denoise`."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

from benchmarks.raw import encode_noisy_dng
from ksvd_denoise import InputError, denoise, denoise_file, estimate_noise


@pytest.fixture(autouse=True)
def input_files(working_directory, read_pixels):
    """A hyperstack, an image of few photons and a camera raw file, beside the sample images."""
    rng = np.random.default_rng(0)
    grey = read_pixels("grey_clean.png")
    hyperstack = rng.normal(np.tile(grey + 100.0, (3, 2, 1, 1)), 15).astype(np.uint16)
    tifffile.imwrite("stack.tif", hyperstack, imagej=True, metadata={"axes": "TCYX"})
    tifffile.imwrite("photons.tif", rng.poisson(grey / 80).astype(np.uint16))
    Path("shot.dng").write_bytes(encode_noisy_dng(read_pixels("clean.png"), 1000, 0))


@pytest.mark.parametrize(
    ("source", "extension", "flags", "options"),
    [
        ("noisy.png", "png", "", {}),
        (
            "noisy.png",
            "jpg",
            "--quality 70 --keep-grain 0.3",
            {"quality": np.int64(70), "keep_grain": 0.3},
        ),
        ("noisy.png", "png", "--reference clean.png", {"reference": "clean.png"}),
        ("noisy.png", "dat", "--format bmp --sigma 9", {"format": "bmp", "sigma": 9}),
        ("clean.png", "png", "--noise-from noisy.png", {"noise_from": Path("noisy.png")}),
        ("grey_noisy.png", "tif", "--nodata 99 --dtype float32", {"nodata": 99, "dtype": "f4"}),
        ("stack.tif", "tif", "--crop 8,4,30,40", {"crop": (8, 4, 30, 40)}),
        ("photons.tif", "tif", "--preset fast", {"preset": "fast"}),
        ("shot.dng", "tif", "--strength 0.7", {"strength": 0.7}),
    ],
)
def test_bytes_and_record_equal_those_of_the_command(run_cli, source, extension, flags, options):
    output = Path(f"out.{extension}")
    [expected_record] = run_cli(f"{source} -o {output} --json {flags}").records
    expected_bytes = output.read_bytes()
    output.unlink()
    record = denoise_file(source, output, **options)
    assert output.read_bytes() == expected_bytes
    assert record["status"] == "ok"
    assert record | {"seconds": 0} == expected_record | {"seconds": 0}


def test_auxiliary_outputs_equal_those_of_the_command(run_cli):
    run_cli("grey_noisy.png -o a.png --mode tune --comparison a.bmp --save-dictionary a.npz")
    denoise_file(
        "grey_noisy.png", "b.png", mode="tune", comparison="b.bmp", save_dictionary="b.npz"
    )
    assert Path("a.bmp").read_bytes() == Path("b.bmp").read_bytes()
    with np.load("a.npz") as expected, np.load("b.npz") as actual:
        np.testing.assert_array_equal(actual["atoms"], expected["atoms"])


@pytest.mark.parametrize("nodata", [None, 90, 140])
def test_file_and_array_give_the_same_pixels(read_pixels, nodata):
    noisy = read_pixels("noisy.png")
    denoise_file("noisy.png", "out.png", nodata=nodata)
    result = denoise(noisy, channel_axis=-1, nodata=nodata)
    np.testing.assert_array_equal(read_pixels("out.png"), result)
    np.testing.assert_array_equal(result == nodata, noisy == nodata)


def test_given_sigma_is_reported_exactly():
    assert denoise_file("stack.tif", "out.tif", sigma=7.3, preset="fast")["sigma"] == 7.3


def test_noise_model_applies_to_a_file(read_pixels):
    model = estimate_noise(read_pixels("noisy.png"), channel_axis=-1)
    assert denoise_file("clean.png", "out.png", noise=model)["sigma"] == model.sigma


@pytest.mark.parametrize(
    ("source", "destination", "options", "message"),
    [
        ("noisy.png", "clean.png", {}, "clean.png: already exists"),
        ("noisy.png", "noisy.png", {}, "noisy.png: is the input"),
        ("noisy.png", "noisy.png", {"overwrite": True, "crop": (0, 0, 8, 8)}, "crop"),
        ("noisy.png", "clean.png", {"overwrite": True, "reference": "clean.png"}, "also an input"),
        ("noisy.png", "out.png", {"comparison": "clean.png"}, "clean.png: already exists"),
        ("noisy.png", "out.png", {"quality": 80}, "quality=80"),
        ("noisy.png", "out.jpg", {"quality": 101}, "quality must be at most 100, got 101"),
        ("noisy.png", "out.png", {"sigma": 5, "noise_from": "clean.png"}, "not both"),
        ("noisy.png", "out.png", {"dictionary": "none.npz"}, "none.npz: no such file"),
        ("noisy.png", "out.png", {"max_pixels": 10}, "noisy.png: .*max_pixels"),
        ("noisy.png", "noisy.png", {"overwrite": True, "comparison": "a.pgm"}, "RGB figure"),
        ("noisy.png", "new/", {"format": "png"}, "destination must be a file"),
        ("noisy.png", "out.xyz", {}, "out.xyz"),
        ("none.png", "out.png", {}, "none.png: no such file"),
        ("stack.tif", "out.png", {"reference": "stack.tif"}, "stack.tif: PNG cannot"),
    ],
)
def test_invalid_request_changes_no_file(snapshot_files, source, destination, options, message):
    before = snapshot_files()
    with pytest.raises(InputError, match=message) as error:
        denoise_file(source, destination, **options)
    assert snapshot_files() == before
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)  # For process pools


def test_exception_from_progress_cancels_without_output(snapshot_files):
    class CancelledError(Exception):
        pass

    def cancel_midway(fraction):
        if fraction > 0.7:
            raise CancelledError

    before = snapshot_files()
    with pytest.raises(CancelledError):
        denoise_file("stack.tif", "out.tif", progress=cancel_midway)
    assert snapshot_files() == before


def test_nodata_photosites_of_camera_raw_are_interpolated():
    denoise_file("shot.dng", "intact.tif", hot_pixels="keep")
    mosaic = tifffile.memmap("shot.dng")
    mosaic[20:22, 10:50] = 0
    mosaic.flush()
    errors = {}
    for nodata in None, 0:
        denoise_file("shot.dng", "out.tif", nodata=nodata, overwrite=True)
        difference = tifffile.imread("out.tif").astype(float) - tifffile.imread("intact.tif")
        errors[nodata] = abs(difference[20:22, 10:50]).mean() / 257
    assert errors[0] < 8 and errors[None] > 50


def test_library_calls_change_no_process_state():
    script = """if True:
        import gc, logging, os, signal, sys, warnings
        import numba, numpy, scipy.linalg, scipy.optimize, scipy.sparse, tifffile
        from PIL import Image

        def get_state():
            return (
                list(warnings.filters), Image.MAX_IMAGE_PIXELS, dict(os.environ), numpy.geterr(),
                logging.root.manager.disable, list(logging.root.handlers), gc.isenabled(),
                signal.getsignal(signal.SIGINT), sys.stdout, numpy.random.get_state()[1].tobytes(),
            )

        before = get_state()
        import ksvd_denoise
        ksvd_denoise.denoise_file("noisy.png", "out.jpg", comparison="comparison.png")
        ksvd_denoise.denoise_file("stack.tif", "out.tif", preset="fast")
        assert get_state() == before, (get_state(), before)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Path("out.tif").exists()
